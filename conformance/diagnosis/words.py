"""Sets of indices and parameters' values, in words."""

from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np

from zeroulp.simulator.formats import Array

_PERIODS = (2, 4, 8, 16, 32, 64, 96, 128, 192, 256)


def _runs(indices: Array) -> list[str]:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]


def _pattern(indices: Array, count: int, noun: str) -> str | None:
    size, runs = len(indices), _runs(indices)
    if size == count:
        return f"every {noun}" if count > 1 else f"the one {noun}"
    if size == 1:
        return f"the last {noun} ({runs[0]})" if indices[0] == count - 1 else f"{noun} {runs[0]}"
    if len(runs) == 1 and (indices[0] == 0 or indices[-1] == count - 1):
        end, other = ("first", "last") if indices[0] == 0 else ("last", "first")
        if 8 * (count - size) <= size:
            return f"the {noun}s {runs[0]} (all but the {other} {count - size})"
        return f"the {end} {size:,} {noun}s ({runs[0]})"
    for period in _PERIODS if len(runs) > 2 else ():
        places = np.unique(indices % period)
        would_be = np.isin(np.arange(count) % period, places).sum()
        if len(_runs(places)) < 3 and 0.9 * would_be <= size and len(places) < period:
            return f"{noun}s {', '.join(_runs(places))} of every {period}"
    return f"{noun}s {', '.join(runs)}" if len(runs) <= 4 else None


def first_few(things: Iterable[object], count: int) -> str:
    words = [*map(str, islice(things, count + 1))]
    return ", ".join([*words[:count], "…"] if len(words) > count else words)


def has_pattern(indices: Array, count: int) -> bool:
    return _pattern(indices, count, "") is not None


def listed(indices: Array, count: int, noun: str) -> str:
    """Some of `count` things, given in ascending order."""
    scattered = f"{len(indices):,} of the {count:,} {noun}s, from {indices[0]} to {indices[-1]}"
    return _pattern(indices, count, noun) or scattered


def spelled(params: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={x if isinstance(x, str) else str(x).lower()}" for name, x in params.items())
