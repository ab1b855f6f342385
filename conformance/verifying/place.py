"""Where some elements of an output lie, in words."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from zeroulp.conformance.diagnosis.place import telling
from zeroulp.conformance.diagnosis.words import listed
from zeroulp.conformance.verifying.comparison import Comparison
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.jit.values import LANES
from zeroulp.simulator.ptx.traffic.instrument import Traffic
from zeroulp.simulator.ptx.traffic.ledger import blocks_in, sites_in, threads_in

_ENOUGH = 16
"""Fewer elements than this share a warp or a lane by chance."""
_CHUNK_ELEMENTS = 1 << 18


def marked_by_kind(x: Comparison) -> dict[str, Array]:
    """The elements that are off, for each kind of `Difference`."""
    beyond = x.beyond & ~(x.unwritten | x.not_finite)
    return {"unwritten": x.unwritten, "not_finite": x.not_finite, "beyond_bound": beyond}


def place_of(marked: Array) -> str:
    count, parts = int(np.count_nonzero(marked)), []
    nouns = ["element"] if marked.ndim == 1 else [*["slice"] * (marked.ndim - 2), "row", "column"]
    for axis, (size, noun) in enumerate(zip(marked.shape, nouns, strict=True)):
        others = tuple(x for x in range(marked.ndim) if x != axis)
        lines = np.flatnonzero(marked.any(axis=others))
        if len(lines := telling(lines, size, count) if others and size > 1 else lines) < size:
            parts.append(listed(lines, size, noun) + (f" of axis {axis}" if noun == "slice" else ""))
    if parts:
        return f"only {'; '.join(parts)}"
    if count == marked.size:
        return "every element"
    return f"all over the output, in {min(100 * count / marked.size, 99.99):.4g}% of it"


class _Storers(NamedTuple):
    """The distinct numbers of those that stored some elements."""

    sites: Array
    blocks: Array
    threads: Array


def _storers(marks: Array, is_wanted: Callable[[slice], Array]) -> _Storers:
    """In chunks, since an array of numbers for all elements takes several times the output's room."""
    found = [np.zeros(0, np.int64)] * len(_Storers._fields)
    for start in range(0, len(marks), _CHUNK_ELEMENTS):
        part = slice(start, start + _CHUNK_ELEMENTS)
        wanted = marks[part][is_wanted(part)]
        new = (np.flatnonzero(np.bincount(x(wanted))) for x in (sites_in, blocks_in, threads_in))
        found = [*map(np.union1d, found, new)]
    return _Storers(*found)


def storers_of(marked: Array, marks: Array, traffic: Traffic) -> str:
    """The few blocks, warps, lanes or the one line that stored them all, if one launch did."""
    marked, marks, sites = marked.ravel(), marks.ravel(), traffic.ledger.sites
    if (count := int(np.count_nonzero(marked))) < _ENOUGH:
        return ""
    wrong = _storers(marks, lambda part: marked[part])
    blamed = [sites[number] for number in wrong.sites]
    if (launch := blamed[0].launch) is None or any(x.launch != launch for x in blamed):
        return ""
    is_of_launch, geometry = np.array([x.launch == launch for x in sites]), traffic.launches[launch][1]
    present = _storers(marks, lambda part: is_of_launch[sites_in(marks[part])])
    parts = _few_blocks(wrong.blocks, present.blocks, geometry.grid, count)
    if not any(x.is_bulk for x in blamed):  # there one thread stores what others have computed
        warps = -(-prod(geometry.block) // LANES)
        parts += _few(wrong.threads // LANES, present.threads // LANES, warps, "warp", count)
        parts += _few(wrong.threads % LANES, present.threads % LANES, LANES, "lane", count)
    if len({x.place for x in blamed}) == 1 < len({sites[number].place for number in present.sites}):
        parts.append(f"the line {blamed[0].place}")
    return f"stored only by {'; '.join(parts)}" if parts else ""


def _few(wrong: Array, present: Array, total: int, noun: str, elements: int) -> Iterator[str]:
    """Those that stored the wrong elements, if they are at most half of those that stored any."""
    few = np.unique(wrong)
    if 2 * len(few) <= len(np.unique(present)) and 4 * len(few) <= elements:
        yield listed(few, total, noun)


def _few_blocks(wrong: Array, present: Array, grid: tuple[int, ...], elements: int) -> list[str]:
    along = zip("xyz", grid, *(np.unravel_index(x, grid, order="F") for x in (wrong, present)), strict=True)
    by_axis = [
        f"{words} along {axis}" for axis, size, a, b in along for words in _few(a, b, size, "block", elements)
    ]
    if by_axis and max(grid) < prod(grid):
        return by_axis
    return [*_few(wrong, present, prod(grid), "block", elements)]
