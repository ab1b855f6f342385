"""The `Oracle` whose instructions run on the GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from zeroulp.conformance.gpu_oracle import arrays, instructions
from zeroulp.conformance.gpu_oracle.arrays import GpuArray
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import import_cupy
from zeroulp.simulator.arithmetic.sfu_operations import Op
from zeroulp.simulator.formats import Array
from zeroulp.simulator.oracles import Oracle, tiles_of

_LARGEST_TILE = 8192
_SMALLEST_TILE = 64


@dataclass(frozen=True)
class GpuOracle(Oracle):
    """Its instructions are for use inside `fill`, on operands that came through `take`."""

    @classmethod
    def beside(cls, cpu: Oracle) -> "GpuOracle":
        def fma(a: Any, b: Any, c: Any, *, ftz: bool = False) -> Any:
            on_gpu = any(isinstance(x, GpuArray) for x in (a, b, c))
            return instructions.fma(a, b, c, ftz=ftz) if on_gpu else cpu.fma(a, b, c, ftz=ftz)

        def sfu(op: Op, x: Any, divisor: Any = None) -> Array:
            return cpu.sfu(op, np.asarray(x), None if divisor is None else np.asarray(divisor))

        own: dict[str, Any] = {
            "take": arrays.take,
            "chain": instructions.chain,
            "exact_sums": instructions.exact_sums,
            "fma": fma,
            "round_to": instructions.round_to,
            "sfu": sfu,
        }
        return cls("gpu", fma16=cpu.fma16, tile=(_LARGEST_TILE, _LARGEST_TILE), threads=cpu.threads, **own)

    def fill(self, out: Array, compute: Callable[[slice, slice], Any]) -> None:
        """A tile for which the GPU has no room is done in halves."""
        pending, done = tiles_of(out.shape, *self.tile)[::-1], 0
        with _apart_from_the_caller():
            while pending:
                tile = pending.pop()
                try:
                    compute(*tile).copy_to(out[tile])
                except import_cupy().cuda.memory.OutOfMemoryError:
                    pending += _halves(*tile)
                else:
                    done += out[tile].size
                    self.on_progress(done / out.size)


def _halves(rows: slice, cols: slice) -> list[tuple[slice, slice]]:
    longer = max(rows, cols, key=lambda side: side.stop - side.start)
    if longer.stop - longer.start <= _SMALLEST_TILE:
        raise DeviceUnavailable("the GPU's memory is full; free some, or use the oracle cpu")
    middle = (longer.start + longer.stop) // 2
    parts = slice(middle, longer.stop), slice(longer.start, middle)
    return [(part, cols) if longer is rows else (rows, part) for part in parts]


@contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """On the current GPU, but with a stream of its own, and memory that is given back at the end."""
    cuda = import_cupy().cuda
    try:
        pool = cuda.MemoryPool()
        with cuda.Stream(non_blocking=True), cuda.using_allocator(pool.malloc):
            try:
                yield
            finally:
                pool.free_all_blocks()
    except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
        raise DeviceUnavailable(f"the oracle cannot use the GPU ({error}); use the oracle cpu") from None
