"""Where the hardware keeps things: accumulator registers, swizzled shared memory, and its descriptors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array

Axes = tuple[tuple[str, int], ...]

_SWIZZLE_MODES = {0: 0, 128: 1, 64: 2, 32: 3}  # width in bytes: the descriptor's code for it


@dataclass(frozen=True)
class Layout:
    """A one-to-one map between two boxes of named coordinates. Call it with integers or arrays of them."""

    name: str
    source: Axes
    target: Axes
    function: Callable[..., tuple[Any, ...]] = field(compare=False, repr=False)

    def __call__(self, *coordinates: ArrayLike) -> tuple[Any, ...]:
        if len(coordinates) != len(self.source):
            raise InputError(f"{self.name} takes {', '.join(axis for axis, _ in self.source)}")
        index = np.broadcast_arrays(*coordinates)
        for (axis, size), values in zip(self.source, index, strict=True):
            if values.dtype.kind not in "iu" or ((values < 0) | (values >= size)).any():
                raise InputError(f"in {self.name}, {axis} is a whole number from 0 to {size - 1}")
        result = self.function(*(values.astype(np.int64) for values in index))
        return tuple(values if np.ndim(values) else int(values) for values in result)

    def table(self) -> tuple[Array, ...]:
        """Each target coordinate, as an array over all of the source."""
        return self(*np.indices([size for _, size in self.source]))

    @cached_property
    def inverse(self) -> "Layout":
        origin = np.full((len(self.source), *(size for _, size in self.target)), -1)
        index = np.indices([size for _, size in self.source])
        np.moveaxis(origin, 0, -1)[self.table()] = np.moveaxis(index, 0, -1)
        if index.size != origin.size or (origin < 0).any():
            raise InputError(f"{self.name} is not one-to-one, so it has no inverse")
        name = (
            self.name.removesuffix(".inverse") if self.name.endswith(".inverse") else f"{self.name}.inverse"
        )
        return Layout(name, self.target, self.source, lambda *at: tuple(origin[:, *at]))


@cache
def wgmma_accumulator(n: int) -> Layout:
    """(warp, lane, register) to (row, column), for the float32 accumulator of a 64×n `wgmma`."""
    if n not in range(8, 257, 8):
        raise InputError(f"n is {n}, but a wgmma is 8 to 256 columns wide, in steps of 8")

    def place(warp: Array, lane: Array, register: Array) -> tuple[Array, Array]:
        return 16 * warp + lane // 4 + 8 * (register // 2 % 2), 8 * (register // 4) + 2 * (
            lane % 4
        ) + register % 2

    threads = ("warp", 4), ("lane", 32), ("register", n // 2)
    return Layout(f"wgmma.m64n{n}k32.acc", threads, (("row", 64), ("column", n)), place)


def _swizzled(address: Array, width_bytes: int) -> Array:
    """The 16-byte chunk's number within its row is XORed with the number of its 128-byte line."""
    return np.asarray(address ^ (address >> 3 & (width_bytes - 1) & ~15))


@cache
def swizzle(width_bytes: int, rows: int = 8) -> Layout:
    """(row, byte) to the byte's offset in shared memory, for rows as long as the swizzle is wide."""
    if width_bytes not in (32, 64, 128) or rows < 1:
        raise InputError(f"a swizzle is 32, 64 or 128 bytes wide and has rows; got {width_bytes} and {rows}")
    return Layout(
        f"smem.swizzle{width_bytes}",
        (("row", rows), ("byte", width_bytes)),
        (("offset", rows * width_bytes),),
        lambda row, byte: (_swizzled(row * width_bytes + byte, width_bytes),),
    )


@dataclass(frozen=True)
class Descriptor:
    """How `wgmma` finds an operand whose fast axis is K. Each distance is a multiple of 16 below 2^18."""

    start_bytes: int
    swizzle_bytes: int
    """32, 64, 128, or 0 for none."""
    stride_bytes: int
    """From one group of eight rows to the next."""
    leading_bytes: int = 0
    """From the first 16 bytes of K to the second. A swizzled operand ignores it."""

    def __post_init__(self) -> None:
        if self.swizzle_bytes not in _SWIZZLE_MODES:
            raise InputError(f"swizzle_bytes is {self.swizzle_bytes}, but must be 0, 32, 64 or 128")
        for name in ("start_bytes", "stride_bytes", "leading_bytes"):
            if getattr(self, name) not in range(0, 1 << 18, 16):
                raise InputError(f"{name} is {getattr(self, name)}, but must be a multiple of 16 below 2^18")

    @property
    def bits(self) -> int:
        fields = self.start_bytes >> 4 | self.leading_bytes >> 4 << 16 | self.stride_bytes >> 4 << 32
        return fields | _SWIZZLE_MODES[self.swizzle_bytes] << 62

    @classmethod
    def from_bits(cls, bits: int) -> Self:
        if bits & ~0xC000_3FFF_3FFF_3FFF:
            raise InputError(
                f"descriptor {bits:#x} sets a base offset or reserved bits, which are not modelled"
            )
        start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        return cls(
            start,
            next(width for width, mode in _SWIZZLE_MODES.items() if mode == bits >> 62),
            stride,
            leading,
        )

    def plus(self, step_bytes: int) -> Self:
        return replace(self, start_bytes=self.start_bytes + step_bytes)

    def addresses(self, rows: int) -> Array:
        """The address of each byte that one instruction reads: [rows, 32]."""
        row, byte = np.indices((rows, 32))
        group = self.start_bytes + row // 8 * self.stride_bytes
        if not self.swizzle_bytes:
            return np.asarray(group + byte // 16 * self.leading_bytes + row % 8 * 16 + byte % 16)
        # The XOR applies to the finished address, which is why a step along K is a plain addition.
        return _swizzled(group + row % 8 * self.swizzle_bytes + byte, self.swizzle_bytes)
