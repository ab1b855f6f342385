"""Where some elements of an output lie, in words."""

from collections.abc import Iterator
from math import prod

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


def storers_of(marked: Array, marks: Array, traffic: Traffic) -> str:
    """The few blocks, warps, lanes or the one line that stored them all, if one launch did."""
    wrong, sites = marks[marked], traffic.ledger.sites
    blamed = [sites[number] for number in _distinct(sites_in(wrong))]
    if (
        len(wrong) < _ENOUGH
        or (launch := blamed[0].launch) is None
        or any(x.launch != launch for x in blamed)
    ):
        return ""
    present = marks[np.array([x.launch == launch for x in sites])[sites_in(marks)]]
    geometry = traffic.launches[launch][1]
    parts = [*_few_blocks(blocks_in(wrong), blocks_in(present), geometry.grid)]
    wrong_threads, threads = threads_in(wrong), threads_in(present)
    if not any(x.is_bulk for x in blamed):  # there one thread stores what others have computed
        parts += _few(wrong_threads // LANES, threads // LANES, -(-prod(geometry.block) // LANES), "warp")
        parts += _few(wrong_threads % LANES, threads % LANES, LANES, "lane")
    if len({x.place for x in blamed}) == 1 < len({sites[n].place for n in _distinct(sites_in(present))}):
        parts.append(f"the line {blamed[0].place}")
    return f"stored only by {'; '.join(parts)}" if parts else ""


def _distinct(numbers: Array) -> Array:
    return np.flatnonzero(np.bincount(numbers))


def _few(wrong: Array, present: Array, count: int, noun: str) -> Iterator[str]:
    """Those that stored the wrong elements, if they are at most half of those that stored any."""
    few = _distinct(wrong)
    if 2 * len(few) <= len(_distinct(present)) and 4 * len(few) <= len(wrong):
        yield listed(few, count, noun)


def _few_blocks(wrong: Array, present: Array, grid: tuple[int, ...]) -> list[str]:
    along = zip("xyz", grid, *(np.unravel_index(x, grid, order="F") for x in (wrong, present)), strict=True)
    by_axis = [f"{words} along {axis}" for axis, size, a, b in along for words in _few(a, b, size, "block")]
    return by_axis if by_axis and max(grid) < prod(grid) else [*_few(wrong, present, prod(grid), "block")]
