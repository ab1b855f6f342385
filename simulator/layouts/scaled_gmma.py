"""ScaledGmmaFP8_TN: one warpgroup's walk over a tile, register by register.

The matrix models say what the result is. This says where each part of it lives on the way.
"""

from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import product
from math import gcd, prod
from typing import Any

import numpy as np

from zeroulp.simulator.architectures import tensor_core
from zeroulp.simulator.arithmetic.float32 import fma, mul
from zeroulp.simulator.arithmetic.tensor_core import chain
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import E4M3, Array, bits
from zeroulp.simulator.layouts.core import Descriptor, Layout, swizzle, wgmma_accumulator

ATOM_WIDTHS = (256, 224, 192, 160, 128, 96, 64)
OP_M, OP_K = 64, 32
V_BLOCK = 128  # columns that share a value of V


def wgmma_fp8(memory: Array, a: Descriptor, b: Descriptor, n: int, registers: Array | None = None) -> Array:
    """One 64×n×32 e4m3 instruction on the bytes of shared memory. Registers are [warp, lane, n/2]."""
    layout = wgmma_accumulator(n)
    x, y = memory[a.addresses(OP_M)].view(E4M3.dtype), memory[b.addresses(n)].view(E4M3.dtype)
    c = None if registers is None else registers[layout.inverse.table()]
    return np.asarray(chain(x, y, c, tensor_core(x, y))[layout.table()])


@dataclass(frozen=True)
class ScaledGmma:
    """The template's seven parameters, and all that follows from them.

    Along each of M and N the tile is ITER × PIPE × BATCH atoms, outermost first. A batch is committed
    together, the PIPE batches of an iteration are in flight together, and iterations follow each other.
    """

    tile_m: int = 64
    tile_n: int = 96
    tile_k: int = 128
    batch_m: int = 1
    batch_n: int = 1
    pipe_m: int = 1
    pipe_n: int = 1

    def __post_init__(self) -> None:
        if min(astuple(self)) < 1 or self.tile_k not in (32, 64, 128):
            raise InputError(f"{self} needs positive sizes, and a tile_k of 32, 64 or 128")
        if self.tile_m % (OP_M * self.batch_m * self.pipe_m):
            raise InputError(f"tile_m is {self.tile_m}, but must be a multiple of 64 · batch_m · pipe_m")
        if not self.op_n:
            raise InputError(f"tile_n / (batch_n · pipe_n) must be a multiple of one of {ATOM_WIDTHS}")

    @property
    def op_n(self) -> int:
        """The widest atom that divides the tile evenly."""
        return next((n for n in ATOM_WIDTHS if self.tile_n % (n * self.batch_n * self.pipe_n) == 0), 0)

    @property
    def iter_m(self) -> int:
        return self.tile_m // (OP_M * self.batch_m * self.pipe_m)

    @property
    def iter_n(self) -> int:
        return self.tile_n // (self.op_n * self.batch_n * self.pipe_n)

    @property
    def frag_c_shape(self) -> tuple[int, ...]:
        """A thread's unscaled products of one iteration."""
        return self.pipe_m, self.pipe_n, self.batch_m, self.batch_n, self.op_n // 2

    @property
    def accum_shape(self) -> tuple[int, ...]:
        return self.iter_m, self.iter_n, *self.frag_c_shape

    @property
    def frag_u_shape(self) -> tuple[int, ...]:
        """A thread's scales of A: two rows, 8 apart, of each atom."""
        return self.iter_m, self.pipe_m, self.batch_m, 2

    @property
    def strip(self) -> int:
        """Tiles start at multiples of tile_n, so within one V changes only at multiples of this."""
        return gcd(self.tile_n, V_BLOCK)

    @property
    def frag_v_size(self) -> int:
        """Two neighbouring blocks of V, or more where a tile can span more (224 columns span three)."""
        return max(2, -(-(V_BLOCK - self.strip + self.tile_n) // V_BLOCK))

    @property
    def descriptor_steps(self) -> dict[str, int]:
        """Bytes to the next atom along M in A and along N in B, and to the next instruction along K."""
        return {"ma": OP_M * self.tile_k, "nb": self.op_n * self.tile_k, "ka": OP_K, "kb": OP_K}

    def _atom_m(self, iteration: Any, pipe: Any, batch: Any) -> Any:
        return (iteration * self.pipe_m + pipe) * self.batch_m + batch

    def _atom_n(self, iteration: Any, pipe: Any, batch: Any) -> Any:
        return (iteration * self.pipe_n + pipe) * self.batch_n + batch

    @cached_property
    def accumulator(self) -> Layout:
        """(warp, lane, register) to the tile's (row, column). Registers count through `accum_shape`."""

        def place(warp: Array, lane: Array, register: Array) -> tuple[Array, Array]:
            im, jn, pm, pn, bm, bn, within = np.unravel_index(register, self.accum_shape)
            row, column = wgmma_accumulator(self.op_n)(warp, lane, within)
            return self._atom_m(im, pm, bm) * OP_M + row, self._atom_n(jn, pn, bn) * self.op_n + column

        threads = ("warp", 4), ("lane", 32), ("register", prod(self.accum_shape))
        name = f"scaled_gmma.{'x'.join(map(str, astuple(self)))}.acc"
        return Layout(name, threads, (("row", self.tile_m), ("column", self.tile_n)), place)

    def frag_u_rows(self) -> Array:
        """The row whose scale each thread holds: [warp, lane, *frag_u_shape]."""
        warp, lane, im, pm, bm, half = np.indices((4, 32, *self.frag_u_shape))
        return np.asarray(self._atom_m(im, pm, bm) * OP_M + 16 * warp + lane // 4 + 8 * half)

    def frag_v_of_strips(self, first_column: int) -> Array:
        """Which value of FragV each strip of the tile takes."""
        if first_column < 0 or first_column % self.tile_n:
            raise InputError(f"first_column is {first_column}, but tiles start at multiples of {self.tile_n}")
        return np.asarray((first_column % V_BLOCK + np.arange(0, self.tile_n, self.strip)) // V_BLOCK)

    @in_default_mode
    def walk(self, a: Array, b: Array, u: Array, v: Array, first_column: int = 0) -> Array:
        """The accumulator [warp, lane, register] after all of K.

        `a` [tile_m, K] and `b` [tile_n, K] are e4m3. For each tile_k of K, `u` has a column of tile_m scales
        and `v` a column of `frag_v_size`, starting at the block of `first_column`.
        """
        blocks = u.shape[-1]
        shapes = [(rows, blocks * self.tile_k) for rows in (self.tile_m, self.tile_n)]
        shapes += [(self.tile_m, blocks), (self.frag_v_size, blocks)]
        if [x.shape for x in (a, b, u, v)] != shapes or not a.dtype == b.dtype == E4M3.dtype:
            raise InputError(f"a and b must be e4m3, and a, b, u and v must have the shapes {shapes}")
        step, rows = self.descriptor_steps, self.tile_m + self.tile_n
        desc_a = Descriptor(0, self.tile_k, 8 * self.tile_k)
        desc_b = desc_a.plus(self.tile_m * self.tile_k)
        register = np.arange(self.op_n // 2)
        accum = np.zeros((4, 32, *self.accum_shape), np.float32)
        memory = np.empty(rows * self.tile_k, np.uint8)

        for block in range(blocks):
            depth = slice(block * self.tile_k, (block + 1) * self.tile_k)
            memory[swizzle(self.tile_k, rows).table()] = np.vstack([bits(a[:, depth]), bits(b[:, depth])])
            frag_u, strip_v = u[self.frag_u_rows(), block], v[self.frag_v_of_strips(first_column), block]
            for im, jn, pm, pn, bm, bn in product(*map(range, self.accum_shape[:-1])):
                atom_m, atom_n, frag_c = self._atom_m(im, pm, bm), self._atom_n(jn, pn, bn), None
                for k in range(self.tile_k // OP_K):
                    at_a = desc_a.plus(atom_m * step["ma"] + k * step["ka"])
                    at_b = desc_b.plus(atom_n * step["nb"] + k * step["kb"])
                    frag_c = wgmma_fp8(memory, at_a, at_b, self.op_n, frag_c)
                assert frag_c is not None
                strip = (atom_n * self.op_n + register // 4 * 8) // self.strip
                scale = mul(frag_u[:, :, im, pm, bm, register // 2 % 2], strip_v[strip], ftz=True)
                atom = accum[:, :, im, jn, pm, pn, bm, bn]
                atom[...] = fma(scale, frag_c, atom, ftz=True)
        return accum.reshape(4, 32, -1)
