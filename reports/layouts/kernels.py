"""Pictures of the kernels' layouts: registers, scales, descriptors, nibbles and the order of tiles."""

from dataclasses import replace
from typing import Any

import numpy as np

from zeroulp.reports.layouts.from_layout import formulas, grid_of, thread_grid
from zeroulp.reports.layouts.grid import Grid, check_size
from zeroulp.reports.layouts.picture import Picture
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import U4, Array, NibbleOrder, bits, pack_nibbles, unpack_nibbles
from zeroulp.simulator.layouts.core import Axes, Descriptor, Layout
from zeroulp.simulator.layouts.mma import Rearrangement
from zeroulp.simulator.layouts.scaled_gmma import OP_K, OP_M, V_BLOCK, ScaledGmma
from zeroulp.simulator.layouts.scheduler import v5_schedule
from zeroulp.simulator.matrices import ceil_div

_WARPGROUP = ("warp", 4), ("lane", 32)


def of_layout(name: str, layout: Layout, colour_by: str = "") -> Picture:
    grid = grid_of(layout)
    if colour_by:
        grid = replace(grid, colour=grid.values[colour_by], legend=colour_by)
    return Picture(name, formulas(layout), [grid])


def _indices(axes: Axes) -> dict[str, Array]:
    return {name: x.ravel() for (name, _), x in zip(axes, np.indices([n for _, n in axes]), strict=True)}


def frag_u(name: str, **sizes: int) -> Picture:
    gmma = ScaledGmma(**sizes)
    rows = gmma.frag_u_rows().reshape(4, 32, -1)
    holder = *_WARPGROUP, ("value", rows.shape[2])
    values = _indices(holder) | {"row": rows.ravel(), "column": np.zeros(rows.size, int)}
    grid = thread_grid((("row", gmma.tile_m), ("column", gmma.tile_n)), holder, values, (1, gmma.tile_n))
    return Picture(name, ["A row has one scale, of which several lanes keep a copy."], [grid])


def frag_v(name: str, tile: int, **sizes: int) -> Picture:
    gmma = ScaledGmma(**sizes)
    first_column = tile * gmma.tile_n
    of_strip = gmma.frag_v_of_strips(first_column)
    values = _indices((*_WARPGROUP, ("strip", len(of_strip))))
    strip = values.pop("strip")
    values |= {"value": of_strip[strip], "row": np.zeros_like(strip), "column": strip * gmma.strip}
    axes, holder = (("row", gmma.tile_m), ("column", gmma.tile_n)), (*_WARPGROUP, ("value", gmma.frag_v_size))
    grid = thread_grid(axes, holder, values, (gmma.tile_m, gmma.strip))
    note = (
        f"This tile starts at column {first_column} of the output, where {V_BLOCK} columns share a scale. "
        f"All threads keep the same {gmma.frag_v_size} values, and pick one for each {gmma.strip} columns."
    )
    return Picture(name, [note], [replace(grid, colour=values["value"], legend="value")])


def descriptor_steps(name: str, operand: str, **sizes: int) -> Picture:
    gmma = ScaledGmma(**sizes)
    rows, atom_rows = (gmma.tile_m, OP_M) if operand == "a" else (gmma.tile_n, gmma.op_n)
    check_size(rows, gmma.tile_k)
    down, along = (gmma.descriptor_steps[step] for step in (("ma", "ka") if operand == "a" else ("nb", "kb")))
    first = Descriptor(0, gmma.tile_k, 8 * gmma.tile_k)
    holder = ("atom", rows // atom_rows), ("step", gmma.tile_k // OP_K)
    starts = np.arange(holder[0][1])[:, None] * down + np.arange(holder[1][1]) * along
    offset = np.ravel([first.plus(int(start)).addresses(atom_rows) for start in starts.flat])

    values = _indices((*holder, ("row", atom_rows), ("k", OP_K)))
    atom, step = values["atom"], values["step"]
    values["start"] = starts[atom, step]
    values["row"] += atom * atom_rows
    values["k"] += step * OP_K
    values["stored row"], values["stored byte"] = np.divmod(offset, gmma.tile_k)
    axes = ("stored row", rows), ("stored byte", gmma.tile_k)
    chunk = offset // 16
    grid = Grid(axes, holder, values, ("atom", "step"), ("start",), ("k",), step, "step", together=chunk)
    note = (
        "Which instruction reads each byte of the swizzled tile. The start in its descriptor moves by "
        f"{along} bytes for each step along K, and by {down} for each atom of {atom_rows} rows. "
        f"For a tile at address 0, the first descriptor is {first.bits:#x}."
    )
    return Picture(name, [note], [grid])


def epilogue(name: str, side: str, **sizes: int) -> Picture:
    rearrangement = Rearrangement(**sizes)
    picture = of_layout(name, getattr(rearrangement, side))
    note = f"thread = 32 * warp + lane. In shared memory a row is {rearrangement.pitch_words} words long."
    return replace(picture, notes=[*picture.notes, note])


def nibbles(name: str, order: NibbleOrder, elements: int) -> Picture:
    if elements not in range(2, 257):
        raise InputError(f"elements is {elements}, but must be from 2 to 256")
    # An element's number has two hexadecimal digits. Each is packed, and read back in the order of storage.
    digits = np.array(np.divmod(np.arange(elements), 16), np.uint8)
    high, low = bits(unpack_nibbles(pack_nibbles(digits, order), U4, "low_first")).astype(int)
    byte, nibble = np.divmod(np.arange(elements), 2)
    values = {"element": 16 * high + low, "byte": byte, "nibble": nibble}
    axes, colour = (("nibble", 2), ("byte", elements // 2)), values["element"] % 2
    grid = Grid(axes, (("element", elements),), values, ("element",), ("element",), (), colour, "parity")
    return Picture(name, ["Nibble 0 is the low four bits of its byte."], [grid])


def tile_order(name: str, m: int, n: int, offsets: tuple[int, ...] | None, **options: Any) -> Picture:
    tile_m, tile_n = options["tile_m"], options["tile_n"]
    row_tiles, column_tiles = ceil_div(m, max(tile_m, 1)) + len(offsets or ()), ceil_div(n, max(tile_n, 1))
    check_size(row_tiles, column_tiles, options["multicast_a"], options["multicast_b"])
    schedule = v5_schedule(m, n, offsets, **options)
    ticket, block = busy = np.nonzero(schedule.block_has_work)
    check_size(len(ticket))
    group, row, column = (x[busy] for x in (schedule.group, schedule.row, schedule.column))
    first_rows, row_tile = np.unique(group * m + row, return_inverse=True)

    values = {"ticket": ticket, "block": block, "row_tile": row_tile, "column_tile": column // tile_n}
    if offsets is not None:
        values["group"] = group
    axes = ("row_tile", len(first_rows)), ("column_tile", column_tiles)
    holder = ("ticket", len(schedule.row)), ("block", schedule.row.shape[1])
    grid = Grid(axes, holder, values, ("ticket",), ("ticket",), (), block, "block")
    note = (
        f"{m} × {n} in tiles of {tile_m} × {tile_n}. Clusters take tickets in order, and the blocks of one"
        f" share its ticket. {schedule.row.size - len(ticket)} of {schedule.row.size} blocks have no tile."
    )
    return Picture(name, [note], [grid])
