"""Layouts of the `mma.sync` kernels: fragments, matrix moves, the rearrangement and the block order."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.core import Layout


@cache
def mma_fragment(operand: Literal["a", "b", "c"], dtype: Literal["f16", "bf16", "int8"] = "f16") -> Layout:
    """(lane, element) to (row, k) of A, (column, k) of B, or (row, column) of C.

    The instruction is m16n8k16, or m16n8k32 for int8. Elements count through the registers, low bits first.
    """
    if operand not in ("a", "b", "c") or dtype not in ("f16", "bf16", "int8"):
        raise InputError("operand must be a, b or c, and dtype must be f16, bf16 or int8")
    return warp_fragment(operand, 16, 32, 8) if dtype == "int8" else warp_fragment(operand, 16, 16, 16)


@cache
def warp_fragment(operand: str, m: int, depth: int, element_bits: int) -> Layout:
    """As `mma_fragment`, for any m×8×depth instruction in which the whole warp makes one product."""
    run = 2 if operand == "c" else max(32 // element_bits, 1)  # neighbours along a row that one lane holds
    rows, width = 8 if operand == "b" else m, 8 if operand == "c" else depth

    def place(lane: Array, element: Array) -> tuple[Array, Array]:
        across, down = np.divmod(element // run, rows // 8)
        return lane // 4 + 8 * down, (lane % 4 + 4 * across) * run + element % run

    target = ("column" if operand == "b" else "row", rows), ("column" if operand == "c" else "k", width)
    return Layout(
        f"mma.m{m}n8k{depth}.{operand}", (("lane", 32), ("element", rows * width // 32)), target, place
    )


@cache
def ldmatrix(count: int = 4, transposed: bool = False) -> Layout:
    """(lane, register, half) to (the lane that gave the row's address, 16-bit column).

    `stmatrix` is the same map, with the data going the other way.
    """
    if count not in (1, 2, 4):
        raise InputError(f"count is {count}, but ldmatrix moves 1, 2 or 4 matrices")

    def place(lane: Array, register: Array, half: Array) -> tuple[Array, Array]:
        row, column = lane // 4, 2 * (lane % 4) + half
        return (8 * register + column, row) if transposed else (8 * register + row, column)

    source, target = (("lane", 32), ("register", count), ("half", 2)), (("row", 8 * count), ("column", 8))
    return Layout(f"ldmatrix.x{count}{'.trans' if transposed else ''}", source, target, place)


@cache
def stmatrix(count: int = 4, transposed: bool = False) -> Layout:
    """Where each half of each register is stored: see `ldmatrix`."""
    load = ldmatrix(count, transposed)
    return Layout(load.name.replace("ld", "st"), load.source, load.target, load.function)


@dataclass(frozen=True)
class Rearrangement:
    """How a tile passes through shared memory, from `mma.sync` fragments to runs of four columns a thread."""

    tile_m: int = 64
    tile_n: int = 64
    warps_m: int = 2
    warps_n: int = 2
    k_groups: int = 1

    def __post_init__(self) -> None:
        if (
            min(self.tile_m, self.tile_n, self.warps_m, self.warps_n, self.k_groups) < 1
            or self.tile_m % (16 * self.warps_m)
            or self.tile_n % (8 * self.warps_n)
            or self.tile_m * self.tile_n % (4 * self.threads)
        ):
            raise InputError(f"{self} must give each warp whole 16×8 atoms, and each thread whole runs")

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n * self.k_groups

    @property
    def pitch_words(self) -> int:
        """A row in shared memory. The padding keeps a warp's pairs in different banks."""
        return self.tile_n + 8

    @cached_property
    def writes(self) -> Layout:
        """(thread, register) to (K group, row, column). Warps count through N, then M, then the K groups."""
        height, width = self.tile_m // self.warps_m, self.tile_n // self.warps_n

        def place(thread: Array, register: Array) -> tuple[Array, Array, Array]:
            group, down, across, lane = np.unravel_index(
                thread, (self.k_groups, self.warps_m, self.warps_n, 32)
            )
            i, j, element = np.unravel_index(register, (height // 16, width // 8, 4))
            row, column = mma_fragment("c")(lane, element)
            return group, down * height + 16 * i + row, across * width + 8 * j + column

        source = ("thread", self.threads), ("register", height * width // 32)
        return Layout("epilogue.writes", source, (("k_group", self.k_groups), *self.reads.target), place)

    @cached_property
    def reads(self) -> Layout:
        """(thread, run, element) to (row, column). The thread reads that place of every K group."""
        source = (
            ("thread", self.threads),
            ("run", self.tile_m * self.tile_n // 4 // self.threads),
            ("element", 4),
        )
        return Layout(
            "epilogue.reads",
            source,
            (("row", self.tile_m), ("column", self.tile_n)),
            lambda thread, run, element: divmod(4 * (run * self.threads + thread) + element, self.tile_n),
        )


def threadblock_swizzle(row_tiles: int, column_tiles: int, swizzle: int) -> Layout:
    """A block's (x, y) to its (row tile, column tile). The latter are padded to bands of 2^swizzle."""
    if min(row_tiles, column_tiles) < 1 or swizzle < 0:
        raise InputError("tile counts start at 1, and swizzle at 0")
    band = 1 << swizzle
    bands = -(-column_tiles // band)
    return Layout(
        f"grid.swizzle{swizzle}",
        (("x", row_tiles * band), ("y", bands)),
        (("row_tile", row_tiles), ("column_tile", bands * band)),
        lambda x, y: (x // band, y * band + x % band),
    )
