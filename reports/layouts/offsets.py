"""Pictures of any table of offsets: CuTe's layouts, Triton's shared ones, a user's own, and tiled scales."""

from dataclasses import dataclass, replace

import numpy as np

from zeroulp.reports.layouts.grid import Grid, check_size
from zeroulp.reports.layouts.picture import Picture
from zeroulp.reports.layouts.shared_memory import CHUNK_BYTES, cycles_grid, describe_access, describe_walk
from zeroulp.reports.text import count
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.accesses import Access, find_access
from zeroulp.simulator.layouts.banks import (
    BANKS,
    LINE_BYTES,
    WORD_BYTES,
    Along,
    BankConflicts,
    bank_conflicts,
    lane_addresses,
)
from zeroulp.simulator.layouts.scales import TILE_COLS, TILE_ROWS, offset_128x4, padded_128x4

_MOST_LINES = 512
"""Of a picture of memory. The tile's own picture gives each element's bank in any case."""
_USUAL_ACCESS = "ldmatrix.x4"


@dataclass(frozen=True)
class Request:
    """The settings that say which access to count. Without any, the usual one is counted if it fits."""

    access: str | None = None
    along: Along | None = None
    addresses: tuple[int | None, ...] | None = None
    active: tuple[int, ...] | None = None


def tile_picture(
    name: str, offsets: Array, element_bytes: int, request: Request, axes: tuple[str, str] = ("row", "column")
) -> Picture:
    """`offsets` is [row, column], in elements."""
    grids = _sides(offsets, element_bytes, axes)
    units = (
        f"{' × '.join(map(str, offsets.shape))} elements of {count(element_bytes, 'byte')}. Offsets count "
        f"elements. A line is {LINE_BYTES} bytes of memory: {BANKS} banks of {WORD_BYTES}."
    )
    try:
        served, pattern = _serve(offsets, element_bytes, request)
    except InputError:
        if request != Request():
            raise
        return Picture(name, [f"{_USUAL_ACCESS} does not fit; set access to count conflicts.", units], grids)
    grids.append(cycles_grid(served, element_bytes))
    return Picture(name, [*describe_access(served, pattern), units], grids, served)


def _serve(offsets: Array, element_bytes: int, request: Request) -> tuple[BankConflicts, str]:
    access = find_access(_USUAL_ACCESS if request.access is None else request.access)
    if request.addresses is not None:
        return bank_conflicts(request.addresses, access.name, request.active), describe_walk(None)
    if _runs_down(offsets, access, element_bytes):
        along = request.along or "row"
        addresses = lane_addresses(offsets.T, element_bytes, access, "column" if along == "row" else "row")
    else:
        along = request.along or "column"
        addresses = lane_addresses(offsets, element_bytes, access, along)
    return bank_conflicts(addresses, access.name, request.active), describe_walk(along)


def _runs_down(offsets: Array, access: Access, element_bytes: int) -> bool:
    """Whether the elements that one lane moves lie in a column."""
    return access.width_bytes > element_bytes and _is_column_major(offsets)


def _is_column_major(offsets: Array) -> bool:
    down, across = (np.count_nonzero(np.diff(offsets, axis=axis) == 1) for axis in (0, 1))
    return bool(down > across)


def _sides(offsets: Array, element_bytes: int, axes: tuple[str, str]) -> list[Grid]:
    """The tile, and memory unless that is too long. A chunk is 16 bytes along the contiguous axis."""
    row, column = (index.ravel() for index in np.indices(offsets.shape))
    offset, byte = offsets.ravel(), offsets.ravel() * element_bytes
    line, bank = np.divmod(byte // WORD_BYTES, BANKS)
    values = {axes[0]: row, axes[1]: column, "offset": offset, "address": byte, "line": line, "bank": bank}
    slow, fast, names = (column, row, axes[::-1]) if _is_column_major(offsets) else (row, column, axes)
    chunk, holder = fast * element_bytes // CHUNK_BYTES, (("offset", int(offset.max()) + 1),)

    tile_axes = tuple(zip(axes, offsets.shape, strict=True))
    tile = Grid(tile_axes, holder, values, ("offset",), ("offset",), (), chunk, "chunk")
    grids = [replace(tile, caption="The tile, and where each part goes.", together=offset - column)]
    if (lines := int(line.max()) + 1) <= _MOST_LINES:
        memory = Grid(
            (("line", lines), ("bank", BANKS)),
            holder,
            values,
            ("offset",),
            names[:1],
            names[1:],
            chunk,
            "chunk",
        )
        cell = 1, max(element_bytes // WORD_BYTES, 1)
        grids.append(replace(memory, caption="Shared memory, and what it holds.", cell=cell, together=slow))
    return grids


def scales_128x4(name: str, rows: int, columns: int) -> Picture:
    check_size(rows, columns)
    row, column = (index.ravel() for index in np.indices((rows, columns)))
    offset, padded = offset_128x4(row, column, columns), padded_128x4(rows, columns)
    values, tile = {"row": row, "column": column, "offset": offset}, offset // (TILE_ROWS * TILE_COLS)
    axes, holder = (("row", rows), ("column", columns)), (("offset", padded[0] * padded[1]),)
    notes = [
        f"offset = 512 * (row // 128 * {padded[1] // TILE_COLS} + column // 4) + 16 * (row % 32)"
        " + 4 * (row % 128 // 32) + column % 4",
        f"A column is a block along K. The matrix is stored padded to {padded[0]} × {padded[1]} scales.",
    ]
    grid = Grid(axes, holder, values, ("offset",), ("offset",), (), tile, "tile", together=offset - column)
    return Picture(name, notes, [grid])
