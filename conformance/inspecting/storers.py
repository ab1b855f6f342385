"""From the marks of a run to who stored an element, and to the picture of a tensor."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from zeroulp.conformance.compare import MapGrid, matrix_shape
from zeroulp.conformance.inspecting.paths import short
from zeroulp.conformance.results import Owner, OwnerWindow, StoredTensor
from zeroulp.conformance.verifying.verdict import Storer
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.jit.values import LANES
from zeroulp.simulator.ptx.places import Place
from zeroulp.simulator.ptx.traffic.instrument import Traffic
from zeroulp.simulator.ptx.traffic.ledger import HOST, NOBODY, blocks_in, sites_in, threads_in

MOST_TENSORS = 4
"""Of one case, that are drawn."""
_ROWS, _RUNS, _COLUMNS = 16, 96, 4096
"""The most that a window has."""
_CHUNK_ELEMENTS = 1 << 18
_RUNS_BEFORE = 4
"""So few lie left of the worst element that a narrow screen shows it."""


def storer_of(mark: Array, traffic: Traffic) -> Storer:
    if (number := int(sites_in(mark))) in (NOBODY, HOST):
        return Storer("host" if number == HOST else "nothing")
    if (site := traffic.ledger.sites[number]).launch is None:
        return Storer("pytorch", *site.place)
    kernel, geometry = traffic.launches[site.launch]
    kind: Literal["atomic", "tma", "thread"] = "atomic" if site.adds else "tma" if site.is_bulk else "thread"
    block, thread = (
        _coordinates(blocks_in(mark), geometry.grid),
        _coordinates(threads_in(mark), geometry.block),
    )
    warp, lane = divmod(int(threads_in(mark)), LANES)
    return Storer(kind, *site.place, kernel, site.launch, block, thread, warp, lane)


def _coordinates(number: Array, sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(number, sizes, order="F")))


def _owner(storer: Storer) -> Owner:
    if not storer.file:
        return Owner("the host's code" if storer.kind == "host" else "nothing")
    place = Place(short(storer.file), storer.line or 0)
    if storer.block is None:
        return Owner(f"PyTorch, at {place}")
    how = {"atomic": ", the last to update it", "tma": ", with TMA"}.get(storer.kind, "")
    return Owner(f"{storer.kernel:.80}, at {place}{how}", [*storer.block], storer.warp, storer.lane)


def stored_tensor(
    name: str, x: Array, marks: Array | None, traffic: Traffic, wrong: Array, worst: Sequence[int] | None
) -> StoredTensor:
    """The window lies round the worst element, or else round the first that a thread stored."""
    grid, window, flags = MapGrid(x), None, wrong.ravel()
    for start in range(0, x.size, _CHUNK_ELEMENTS):
        grid.add(start + np.flatnonzero(flags[start : start + _CHUNK_ELEMENTS]))
    if marks is not None and x.size:
        at = int(np.ravel_multi_index(tuple(worst), wrong.shape) if worst else np.argmax(marks != 0))
        window = _window(matrix_shape(x), marks.ravel(), flags, at, worst is not None, traffic)
    return StoredTensor(name, x.dtype.name, [*x.shape], grid.map(), window)


def _window(
    matrix: list[int], marks: Array, wrong: Array, at: int, is_worst: bool, traffic: Traffic
) -> OwnerWindow:
    (height, width), (row, column) = matrix, divmod(at, matrix[1])
    top = max(min(row - row % _ROWS, height - _ROWS), 0)

    def part(x: Array, number: int, left: int, right: int) -> Array:
        return x[number * width + left : number * width + right]

    def edges(number: int, left: int, right: int) -> Array:
        """Where the runs of a row start."""
        own, flags = part(marks, number, left, right), part(wrong, number, left, right)
        return left + np.flatnonzero(np.r_[True, (own[1:] != own[:-1]) | (flags[1:] != flags[:-1])])

    before = edges(row, max(column - _COLUMNS // 2, 0), column + 1)
    left = 0 if column < _RUNS // 8 else int(before[-_RUNS_BEFORE:][0])
    right = min(left + _COLUMNS, width)
    numbers = [n for n in range(top, min(top + _ROWS, height)) if n * width + left < marks.size]
    for number in numbers:
        right = max(min([right, *edges(number, left, right)[_RUNS:][:1].tolist()]), column + 1)
    indices: dict[int, int] = {}
    rows = []
    for number in numbers:
        starts, end = edges(number, left, right), left + len(part(marks, number, left, right))
        places = number * width + starts
        runs = zip(
            np.diff([*starts, end]).tolist(), marks[places].tolist(), wrong[places].tolist(), strict=True
        )
        rows.append([(length, indices.setdefault(mark, len(indices)), flag) for length, mark, flag in runs])
    owners = [_owner(storer_of(np.array(mark), traffic)) for mark in indices]
    return OwnerWindow(matrix, (top, left), owners, rows, (row, column) if is_worst else None)
