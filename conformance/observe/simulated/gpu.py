"""A simulated H100, on which the launchers of our own kernels run as they do on a real one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from zeroulp.conformance.observe.simulated import cupy
from zeroulp.conformance.observe.simulated.compiling import module_of
from zeroulp.conformance.observe.simulated.cupy_memory import allocations, ndarray
from zeroulp.conformance.observe.simulated.session import current_session
from zeroulp.device.compiler import Kernel
from zeroulp.device.machine import Gpu
from zeroulp.device.runtime import for_gpu
from zeroulp.device.stand_in import STAND_IN
from zeroulp.simulator.errors import KernelError
from zeroulp.simulator.ptx.arguments import Argument, Buffer, TiledMap
from zeroulp.simulator.ptx.machine import MAX_SHARED_BYTES
from zeroulp.simulator.ptx.special_registers import MULTIPROCESSORS

H100 = Gpu(0, "a simulated H100", (9, 0), MULTIPROCESSORS, MAX_SHARED_BYTES)
Edit = Callable[[Kernel], Kernel]


def unedited(kernel: Kernel) -> Kernel:
    return kernel


@dataclass(frozen=True)
class _SimulatedGpu:
    edit: Edit
    gpu: ClassVar[Gpu] = H100
    cupy: ClassVar[Any] = cupy

    def encode_map(
        self,
        address: int,
        itemsize: int,
        shape: tuple[int, ...],
        strides: tuple[int, int],
        box_rows: int,
        box_bytes: int,
    ) -> TiledMap:
        buffer = Buffer.strided("a tensor map's array", address, itemsize, shape, (*strides[::-1], itemsize))
        box, swizzle = (box_bytes // itemsize, box_rows, 1), box_bytes if box_bytes in (32, 64, 128) else 0
        return TiledMap(buffer, f"u{8 * itemsize}", shape[::-1], strides, box, swizzle)

    def launch(
        self,
        kernel: Kernel,
        grid: tuple[int, ...],
        threads: int,
        arguments: tuple[Any, ...],
        shared_bytes: int,
    ) -> None:
        module = module_of(self.edit(for_gpu(kernel, H100)))
        code = module.kernel(kernel.name)
        values = [_argument(number, x) for number, x in enumerate(arguments, 1)]
        for index, (value, parameter) in enumerate(zip(values, code.parameters, strict=False)):
            if isinstance(value, bytes) and value[parameter.size :] == bytes(-parameter.size % 8):
                values[index] = value[: parameter.size]  # `c_struct` pads to 8 bytes, which no driver reads
        try:
            current_session().launch(
                code,
                grid,
                (threads,),
                values,
                shared_bytes=shared_bytes,
                reachable=allocations(),
            )
        except (KernelError, KeyboardInterrupt):
            cupy.Stream.ptr -= 1  # the old stream's workspace may hold locks that were never released
            raise


def _argument(number: int, x: Any) -> Argument:
    if isinstance(x, TiledMap):
        return x
    return Buffer.of_array(f"argument {number}", x) if isinstance(x, ndarray) else bytes(x.tobytes())


@contextmanager
def simulated_gpu(edit: Edit = unedited) -> Iterator[None]:
    """Inside, this thread's launchers take the arrays of `cupy`. Each kernel goes through `edit` first."""
    token = STAND_IN.set(_SimulatedGpu(edit))
    try:
        yield
    finally:
        STAND_IN.reset(token)
