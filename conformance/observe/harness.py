"""GPU memory for one launch of a case: poisoned, with guard bytes round every output."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zeroulp.device.machine import import_cupy
from zeroulp.simulator.formats import Array

_GUARD_BYTES = 4096
_INPUT_PADDING = 0xFF  # a NaN in every float format, so that reading padding shows


@dataclass(frozen=True)
class Placement:
    """How an array lies in memory, in elements. By default it is dense, row-major and well aligned."""

    row_multiple: int = 1
    """Rows are padded to a multiple of this."""
    column_major: bool = False
    shift: int = 0

    def view(self, buffer: Array | None, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """The array inside a buffer of bytes, or in memory of its own."""
        flip = self.column_major and len(shape) > 1
        *outer, width = (*shape[:-2], shape[-1], shape[-2]) if flip else shape
        padded = (*outer, width + -width % self.row_multiple)
        offset = 0 if buffer is None else start + self.shift * dtype.itemsize
        array: Array = np.ndarray(padded, dtype, buffer, offset)[..., :width]
        return array.swapaxes(-1, -2) if flip else array


DENSE = Placement()


@dataclass(frozen=True)
class _Buffer:
    on_gpu: Any
    placement: Placement
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def inside(self, buffer: Array) -> Array:
        return self.placement.view(buffer, self.start, self.shape, self.dtype)


class Harness:
    def __init__(self, poison: int) -> None:
        self._poison = poison
        self._inputs: list[_Buffer] = []  # kept alive until the launch has ended
        self._outputs: dict[str, _Buffer] = {}
        self._scratch: set[str] = set()

    def upload(self, x: Array, placement: Placement = DENSE) -> Any:
        buffer, array = self._allocate(x.shape, x.dtype, placement, 0, _INPUT_PADDING, x)
        self._inputs.append(buffer)
        return array

    def output(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike, placement: Placement = DENSE
    ) -> Any:
        self._outputs[name], array = self._allocate(
            shape, np.dtype(dtype), placement, _GUARD_BYTES, self._poison, None
        )
        return array

    def scratch(self, name: str, size: int) -> Any:
        """Guarded float32 memory, full of NaN, whose final content is not compared."""
        self._scratch.add(name)
        array = self.output(name, (size,), np.float32)
        array.fill(np.nan)
        return array

    def copy_out(self, name: str, array: Any) -> None:
        """Take an array that the launcher made as an output."""
        self.output(name, array.shape, array.dtype)[...] = array

    def collect(self) -> tuple[dict[str, Array], list[str]]:
        """The outputs, and the names of those whose guards or row padding were written."""
        import_cupy().cuda.runtime.deviceSynchronize()
        outputs, damaged = {}, []
        for name, buffer in self._outputs.items():
            host = buffer.on_gpu.get()
            outputs[name] = buffer.inside(host).copy()
            buffer.inside(host)[...] = buffer.inside(np.full_like(host, self._poison))
            if (host != self._poison).any():
                damaged.append(name)
        return {name: x for name, x in outputs.items() if name not in self._scratch}, damaged

    @staticmethod
    def _allocate(
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        placement: Placement,
        guard: int,
        fill: int,
        x: Array | None,
    ) -> tuple[_Buffer, Any]:
        cupy, model = import_cupy(), placement.view(None, 0, shape, dtype)
        start = guard + placement.shift * dtype.itemsize
        host = np.full(start + np.asarray(model.base).nbytes + guard, fill, np.uint8)
        # An allocation of its own, outside CuPy's pool, lets compute-sanitizer see where the array ends.
        memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(host.size), 0)
        buffer = _Buffer(cupy.ndarray(host.shape, np.uint8, memory), placement, guard, shape, dtype)
        if x is not None:
            buffer.inside(host)[...] = x
        buffer.on_gpu.set(host)
        return buffer, cupy.ndarray(shape, dtype, memory + start, model.strides)
