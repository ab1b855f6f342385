"""Which warp, lane and register of a block holds each element of its tile."""

from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.core import Layout, wgmma_accumulator
from zeroulp.simulator.layouts.mma import Rearrangement
from zeroulp.simulator.layouts.scaled_gmma import ScaledGmma


def wgmma_tile(tile_m: int, tile_n: int, *batch_and_pipe: int) -> Layout:
    """(warp, lane, register) to (row, column), with up to two warpgroups one above the other."""
    groups = min(tile_m // 64, 2)
    if tile_m // groups == 64:  # atoms side by side hold their columns as one wide atom would
        one = wgmma_accumulator(tile_n)
    else:
        one = ScaledGmma(tile_m // groups, tile_n, 128, *batch_and_pipe).accumulator

    def place(warp: Array, lane: Array, register: Array) -> tuple[Array, Array]:
        row, column = one(warp % 4, lane, register)
        return warp // 4 * (tile_m // groups) + row, column

    return Layout(
        "tile", (("warp", 4 * groups), *one.source[1:]), (("row", tile_m), ("column", tile_n)), place
    )


def mma_tile(tile_m: int = 64, tile_n: int = 64, warps_m: int = 2, warps_n: int = 2) -> Layout:
    writes = Rearrangement(tile_m, tile_n, warps_m, warps_n).writes
    source = ("warp", warps_m * warps_n), ("lane", 32), writes.source[1]
    return Layout(
        "tile", source, writes.target[1:], lambda warp, lane, register: writes(32 * warp + lane, register)[1:]
    )
