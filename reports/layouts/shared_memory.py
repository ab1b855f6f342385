"""Pictures of shared memory: a tile, the banks that it lands in, and the cycles of one access to it."""

from dataclasses import replace

import numpy as np

from zeroulp.reports.layouts.grid import Grid, check_size, span
from zeroulp.reports.layouts.picture import Picture
from zeroulp.reports.text import count
from zeroulp.simulator.layouts.banks import (
    BANKS,
    LINE_BYTES,
    WORD_BYTES,
    Along,
    BankConflicts,
    SharedTile,
    bank_conflicts,
)
from zeroulp.simulator.layouts.core import Axes

CHUNK_BYTES = 16


def shared_tile(
    name: str,
    rows: int,
    columns: int,
    element_bytes: int,
    padding_bytes: int,
    swizzle: int | tuple[int, ...],
    access: str,
    along: Along,
    addresses: tuple[int | None, ...] | None,
    active: tuple[int, ...] | None,
) -> Picture:
    tile = SharedTile(rows, columns * element_bytes, padding_bytes, swizzle)
    check_size(rows, tile.row_bytes)
    served = bank_conflicts(tile.addresses(access, along) if addresses is None else addresses, access, active)
    row, byte = (index.ravel() for index in np.indices((rows, tile.row_bytes)))
    offset = tile.offsets(row, byte)
    line, bank = np.divmod(offset // WORD_BYTES, BANKS)
    values = {"row": row, "column": byte // element_bytes, "line": line, "bank": bank, "offset": offset}
    lines = int(line.max()) + 1
    moved_bytes = min(CHUNK_BYTES, 1 << swizzle[1]) if isinstance(swizzle, tuple) else CHUNK_BYTES

    holder, chunk = (("offset", lines * LINE_BYTES),), byte // CHUNK_BYTES
    piece = row * tile.row_bytes + byte // moved_bytes

    def side(caption: str, axes: Axes, label: str, detail: str) -> Grid:
        grid = Grid(axes, holder, values, ("offset",), (label,), (detail,), chunk, "chunk")
        return replace(grid, caption=caption, together=piece)

    padding = f", with {count(padding_bytes, 'byte')} of padding after each row" if padding_bytes else ""
    notes = [
        *describe_access(served, describe_walk(along if addresses is None else None)),
        f"{rows} × {columns} elements of {count(element_bytes, 'byte')}{padding}. Offsets are in bytes."
        f" A chunk is {CHUNK_BYTES} bytes of a row, and a line is {LINE_BYTES} bytes"
        f" of memory: {BANKS} banks of {WORD_BYTES}.",
        _describe_swizzle(swizzle, element_bytes),
    ]
    grids = [
        side("The tile, and where each part goes.", (("row", rows), ("column", columns)), "bank", "line"),
        side("Shared memory, and what it holds.", (("line", lines), ("bank", BANKS)), "row", "column"),
        cycles_grid(served, 1),
    ]
    return Picture(name, notes, grids, served)


def describe_walk(along: Along | None) -> str:
    if along is None:
        return "at the given addresses"
    return f"lanes going {'down the columns' if along == 'column' else 'along the rows'}"


def describe_access(served: BankConflicts, pattern: str) -> list[str]:
    access, is_partial = served.access, len(served.lanes) < served.access.lanes
    active = f", with only {span(served.lanes.tolist())} active" if is_partial else ""
    conflict = "conflict-free" if served.ways == 1 else f"{served.ways}-way bank conflict"
    cost = f"{count(served.cycles, 'cycle')} for {count(served.phases, 'phase')}"
    notes = [f"{access.name}, {pattern}{active}: {conflict}, {cost}."]
    if is_partial and access.may_pair:
        notes.append(
            "For wide loads by part of a warp, Nsight Compute differed from this count in 4 of 125 patterns."
        )
    return notes


def _describe_swizzle(swizzle: int | tuple[int, ...], element_bytes: int) -> str:
    if not swizzle:
        return "No swizzle."
    # The hardware's modes are this XOR too; a test holds these words to what they do.
    bits, base, shift = swizzle if isinstance(swizzle, tuple) else (swizzle.bit_length() - 5, 4, 3)
    text = f"offset ^= offset >> {shift} & {((1 << bits) - 1) << base:#x}. "
    text += f"In CuTe's terms that is Swizzle<{bits},{base},{shift}> on bytes"
    if 0 < (log_size := element_bytes.bit_length() - 1) <= base:
        text += f", or Swizzle<{bits},{base - log_size},{shift}> on these elements"
    return f"{text}."


def cycles_grid(served: BankConflicts, element_bytes: int) -> Grid:
    """With an entry for each element, or for each word of a longer one, and offsets in elements."""
    step = min(element_bytes, WORD_BYTES)
    within = np.arange(0, served.access.width_bytes, step)
    address, part = served.addresses[:, None] + within, within // WORD_BYTES
    values = {
        "cycle": served.cycle[:, part].ravel(),
        "bank": served.word[:, part].ravel() % BANKS,
        "phase": served.phase[:, part].ravel(),
        "lane": served.lanes.repeat(len(within)),
        "offset": address.ravel() // element_bytes,
    }
    axes, holder = (("cycle", served.cycles), ("bank", BANKS)), (("offset", int(values["offset"].max()) + 1),)
    caption = "The access: the lane that each bank serves in each cycle."
    return Grid(axes, holder, values, ("offset",), ("lane",), (), values["phase"], "phase", caption)
