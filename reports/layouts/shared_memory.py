"""Pictures of shared memory: a tile, the banks that it lands in, and the cycles of one load from it."""

from dataclasses import replace

import numpy as np

from zeroulp.reports.layouts.grid import Grid, check_size
from zeroulp.reports.layouts.picture import Picture
from zeroulp.reports.text import count
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.banks import (
    BANKS,
    LINE_BYTES,
    WORD_BYTES,
    Access,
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
    access: Access,
    along: Along,
    addresses: tuple[int, ...] | None,
) -> Picture:
    tile = SharedTile(rows, columns * element_bytes, padding_bytes, swizzle)
    check_size(rows, tile.row_bytes)
    load = bank_conflicts(tile.addresses(access, along) if addresses is None else addresses, access)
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

    pattern = f"lanes going {'down the columns' if along == 'column' else 'along the rows'}"
    padding = f", with {count(padding_bytes, 'byte')} of padding after each row" if padding_bytes else ""
    notes = [
        f"{access}, {pattern if addresses is None else 'at the given addresses'}: {_verdict(load)}.",
        f"{rows} × {columns} elements of {count(element_bytes, 'byte')}{padding}. Offsets are in bytes."
        f" A chunk is {CHUNK_BYTES} bytes of a row, and a line is {LINE_BYTES} bytes"
        f" of memory: {BANKS} banks of {WORD_BYTES}.",
        _describe_swizzle(swizzle, element_bytes),
    ]
    grids = [
        side("The tile, and where each part goes.", (("row", rows), ("column", columns)), "bank", "line"),
        side("Shared memory, and what it holds.", (("line", lines), ("bank", BANKS)), "row", "column"),
        _cycles(load),
    ]
    return Picture(name, notes, grids, load)


def _verdict(load: BankConflicts) -> str:
    conflict = "conflict-free" if load.ways == 1 else f"{load.ways}-way bank conflict"
    return f"{conflict}, {count(load.cycles, 'cycle')} for {count(load.phases, 'phase')}"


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


def _cycles(load: BankConflicts) -> Grid:
    def by_byte(values: Array) -> Array:
        return np.repeat(np.broadcast_to(values, load.word.shape).ravel(), WORD_BYTES)

    offset = (load.word[..., None] * WORD_BYTES + np.arange(WORD_BYTES)).ravel()
    values = {
        "cycle": by_byte(load.cycle),
        "bank": by_byte(load.word % BANKS),
        "phase": by_byte(load.phase),
        "lane": by_byte(np.arange(len(load.word))[:, None]),
        "offset": offset,
    }
    axes, holder = (("cycle", load.cycles), ("bank", BANKS)), (("offset", int(offset.max()) + 1),)
    caption = "The load: the lane that each bank serves in each cycle."
    return Grid(axes, holder, values, ("offset",), ("lane",), (), values["phase"], "phase", caption)
