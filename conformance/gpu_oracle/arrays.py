"""Arrays that stay on the GPU from one of the oracle's instructions to the next."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zeroulp.device.arrays import upload
from zeroulp.device.machine import import_cupy
from zeroulp.simulator.formats import Array, bits


@dataclass(frozen=True)
class GpuArray:
    """As much of NumPy's interface as the models use on a tile. `np.asarray` brings it to the host."""

    codes: Any
    """A CuPy array of unsigned integers."""
    dtype: np.dtype[Any]

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: DTypeLike) -> "GpuArray":
        return cls(import_cupy().empty(shape, f"u{np.dtype(dtype).itemsize}"), np.dtype(dtype))

    @classmethod
    def of(cls, x: Array) -> "GpuArray":
        return cls(upload(bits(x)), x.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    def __getitem__(self, key: Any) -> "GpuArray":
        return GpuArray(self.codes[key], self.dtype)

    def take(self, index: Array, axis: int) -> "GpuArray":
        return self[(*[slice(None)] * axis, _as_slice(index))]

    def astype(self, dtype: DTypeLike) -> "GpuArray":
        """Among NumPy's own types."""
        return GpuArray(bits(self.codes.view(self.dtype).astype(dtype)), np.dtype(dtype))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.codes.get().view(self.dtype), dtype)

    def copy_to(self, out: Array) -> None:
        if out.flags.c_contiguous:
            self.codes.get(out=bits(out))
        else:
            out[...] = self


def take(x: Array, rows: Array) -> GpuArray:
    return GpuArray.of(x[_as_slice(rows)])


def _as_slice(index: Array) -> slice | Array:
    """Indices that follow each other as a slice, which copies nothing."""
    start = int(index[0]) if len(index) else 0
    return slice(start, start + len(index)) if (np.diff(index) == 1).all() else index
