"""Triton's driver inside the block: it compiles for an H100, and launches on the CPU.

Triton's cache on disk gets what an H100's would. Its caches in memory get entries under a device of their
own, and a compiled kernel gets no handle, so the same objects work on a GPU before and after.
"""

import operator
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from math import prod
from typing import Any

import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler.compiler import CompiledKernel
from triton.runtime import _allocation, driver
from triton.runtime.errors import OutOfResources

from zeroulp.conformance.observe.simulated import triton_tuning
from zeroulp.conformance.observe.simulated.h100 import FOR_TRITON, H100
from zeroulp.conformance.observe.simulated.host_arrays import buffer_of
from zeroulp.conformance.observe.simulated.patches import SharedPatches, patched
from zeroulp.conformance.observe.simulated.session import current_session
from zeroulp.conformance.observe.simulated.triton_arguments import Arguments
from zeroulp.simulator.errors import InputError, ToolUnavailable
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.ptx.arguments import Argument, Buffer
from zeroulp.simulator.ptx.kernels import Kernel
from zeroulp.simulator.ptx.machine import resident_warps
from zeroulp.simulator.ptx.toolchain import load_module
from zeroulp.simulator.ptx.variables import aligned_zeros

_NULL = bytes(8)
_KEPT_KERNELS = 256


class _DeviceNumber(int):
    """Zero, but a key of its own in dictionaries: Triton keeps a target and kernels for each device."""

    def __hash__(self) -> int:
        return hash("simulated")


class _Utils:
    def __init__(self, real_driver: Any) -> None:
        self._real_driver = real_driver

    def get_device_properties(self, device: int) -> dict[str, int]:
        return dict(FOR_TRITON)

    def set_printf_fifo_size(self, size: int) -> None:
        pass

    def load_binary(self, *args: object) -> None:
        raise InputError("a cubin alone cannot be simulated; launch the kernel as kernel[grid](...)")

    def unload_module(self, module: int) -> None:
        """A real GPU's kernel may be collected inside the block."""
        self._real_driver.utils.unload_module(module)


class _Driver(CudaDriver):  # type: ignore[misc]
    def __init__(self, real_driver: Any) -> None:
        self.utils = _Utils(real_driver)

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", 10 * H100.major + H100.minor, H100.warp_size)

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return H100.major, H100.minor

    def get_current_device(self) -> int:
        return _DeviceNumber()

    def set_current_device(self, device: int) -> None:
        pass

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return import_module("torch").device("cuda", 0)

    def get_empty_cache_for_benchmark(self) -> Any:
        return import_module("torch").empty(0)


@lru_cache(_KEPT_KERNELS)
@in_default_mode
def _load(ptx: str, cubin: bytes, name: str, file: str | None) -> Kernel:
    """Triton's cache may give the PTX of an equal kernel in another file, so the first file is set anew."""
    module = load_module(ptx, cubin)
    files = module.syntax.files
    files |= {number: file for number, path in files.items() if file and path == files.get(1)}
    return module.kernel(name)


def _file_of(compiled: Any) -> str | None:
    return compiled.src.fn.fn.__code__.co_filename if hasattr(compiled.src, "fn") else None


def _scratch(metadata: Any, blocks: int) -> tuple[Argument, object]:
    """The room for descriptors that a kernel makes, and what keeps it alive."""
    if not (size := blocks * metadata.global_scratch_size):
        return _NULL, None
    # The user's allocator must exist and give enough, as on a GPU. But its CPU tensor is aligned too little.
    given = _allocation._allocator.get()(size, metadata.global_scratch_align, 0)
    given = buffer_of("the result of the allocator", given)
    room = aligned_zeros(min(size, given.end - given.start))
    return replace(Buffer.of_array("the allocator's scratch memory", room), is_opaque=True), room


class _Launcher:
    """`CompiledKernel.run`."""

    def __init__(self, compiled: Any) -> None:
        compiled._init_handles()
        self._compiled = compiled

    def __call__(self, x: int, y: int, z: int, stream: int, handle: None, packed: object, *rest: Any) -> None:
        __tracebackhide__ = True
        described, on_enter, on_exit, *values = rest
        if not PATCHES.are_applied:
            raise InputError(
                f"the launcher of {self._compiled.name:.80} is from inside simulate(); take it again"
            )
        if on_enter:
            on_enter(described)
        if grid := _in_blocks(x, y, z, self._compiled.metadata.num_ctas):
            self._launch(grid, values)
        if on_exit:
            on_exit(described)

    def _launch(self, grid: tuple[int, ...], values: list[Any]) -> None:
        __tracebackhide__ = True
        compiled, metadata = self._compiled, self._compiled.metadata
        if "ptx" not in compiled.asm:
            raise InputError("Triton kept no PTX; unset TRITON_STORE_BINARY_ONLY, and clear its cache")
        if metadata.profile_scratch_size:
            raise InputError(
                f"{compiled.name:.80} is instrumented, which is not simulated; turn the profiler off"
            )
        kernel = _load(compiled.asm["ptx"], compiled.asm["cubin"], compiled.name, _file_of(compiled))
        arguments = Arguments(compiled.src.signature, values, metadata.tensordesc_meta or ())
        scratch, _owner = _scratch(metadata, prod(grid))
        parameters = [*arguments.parameters, scratch, _NULL]
        if len(parameters) != len(kernel.parameters):
            raise ToolUnavailable(
                f"Triton {triton.__version__} gave {compiled.name:.80} {len(kernel.parameters)} "
                f"parameters, not {len(parameters)}; install a version that docs/simulate.md names"
            )
        current_session().launch(
            replace(kernel, doubts=(*kernel.doubts, *arguments.doubts)),
            grid,
            (H100.warp_size * metadata.num_warps, 1, 1),
            parameters,
            shared_bytes=metadata.shared,
            cluster=(metadata.num_ctas,) if metadata.num_ctas > 1 else (),
            reachable=arguments.reachable,
            configuration=triton_tuning.configuration(),
        )


def _in_blocks(x: int, y: int, z: int, blocks_a_program: int) -> tuple[int, ...]:
    """Empty for a grid that Triton would not launch."""
    sizes = operator.index(x) * blocks_a_program, operator.index(y), operator.index(z)
    return sizes if prod(sizes) > 0 else ()


@lru_cache(_KEPT_KERNELS)
def _registers_and_spills(cubin: bytes) -> tuple[int, int]:
    """As the driver counts them. Persistent kernels size their grids by these."""
    with tempfile.NamedTemporaryFile(prefix="zeroulp-") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    used = {name: int(number) for name, number in re.findall(r"(\w+):(\d+)", text)}
    return used["REG"], (used["STACK"] + used["LOCAL"]) // 4


def _init_handles(compiled: Any) -> None:
    """Refuse what an H100 would, as Triton does."""
    shared, threads = compiled.metadata.shared, compiled.metadata.num_warps * H100.warp_size
    if shared > H100.shared_memory_per_block_optin:
        raise OutOfResources(shared, H100.shared_memory_per_block_optin, "shared memory")
    compiled.n_regs, compiled.n_spills = _registers_and_spills(compiled.kernel)
    compiled.n_max_threads = min(H100.max_threads_per_block, H100.warp_size * resident_warps(compiled.n_regs))
    if threads > compiled.n_max_threads:
        raise OutOfResources(threads, compiled.n_max_threads, "threads")


def _patches() -> Iterator[AbstractContextManager[Any]]:
    if knobs.runtime.interpret:
        raise InputError("TRITON_INTERPRET is set, so Triton would compile nothing to simulate; unset it")
    yield patched(driver, "_default", simulated := _Driver(driver._active))
    yield patched(driver, "_active", simulated)
    yield patched(CompiledKernel, "_init_handles", _init_handles)
    yield patched(CompiledKernel, "run", property(_Launcher))


PATCHES = SharedPatches(_patches)
