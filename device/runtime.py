"""Loading a compiled kernel through CuPy, and launching it on the caller's GPU and stream."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from zeroulp.device.arrays import View, is_on_gpu
from zeroulp.device.compiler import Kernel, cubin_path
from zeroulp.device.errors import INSTALL_HINT, DeviceUnavailable, LaunchError
from zeroulp.device.launch_cache import note_launch
from zeroulp.device.machine import Gpu, driver_library, find_gpu, import_cupy, require_hopper
from zeroulp.device.stand_in import STAND_IN


@dataclass(frozen=True)
class _ForeignStream:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@contextmanager
def on_stream(stream: Any, like: View) -> Iterator[None]:
    """Make the array's GPU and a stream current. No stream means the current one of the array's library."""
    cuda = import_cupy().cuda
    with cuda.Device(like.device):
        if stream is None:
            stream = (
                sys.modules["torch"].cuda.current_stream(like.device)
                if like.is_torch
                else cuda.get_current_stream()
            )
        if not hasattr(stream, "ptr"):
            handle = getattr(stream, "cuda_stream", stream)
            if type(handle) is not int:
                raise LaunchError(f"stream is {stream!r:.60}; pass a CuPy or PyTorch stream, or its handle")
            stream = cuda.Stream.from_external(_ForeignStream(handle)) if handle else cuda.Stream.null
        with stream:
            yield


def for_gpu(kernel: Kernel, gpu: Gpu) -> Kernel:
    """The kernel with the target that this GPU runs."""
    if kernel.target == "sm_90a":
        require_hopper(gpu)
        return kernel
    if gpu.capability < divmod(int(kernel.target.removeprefix("sm_")), 10):
        raise DeviceUnavailable(f"{gpu.name} is too old for this kernel; use one of {kernel.target} or later")
    return replace(kernel, target="sm_{}{}".format(*gpu.capability))


@cache
def _load(kernel: Kernel, device: int, shared_bytes: int) -> Any:
    kernel = for_gpu(kernel, find_gpu(device))
    function = import_cupy().RawModule(path=str(cubin_path(kernel))).get_function(kernel.name)
    function.max_dynamic_shared_size_bytes = shared_bytes
    return function


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("value", ctypes.c_uint64 * 8))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_uint * 7),  # the grid, the block, and the bytes of shared memory
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


_STARTS_EARLY = _Attribute(6, (1,))  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


def launch(
    kernel: Kernel,
    grid: tuple[int, ...],
    threads: int,
    arguments: tuple[Any, ...],
    shared_bytes: int = 0,
    early: bool = False,
) -> None:
    """Launch on CuPy's current GPU and stream. Scalars must be NumPy's, so that their width is known.

    With `early` the kernel may start before the one ahead of it has ended, so it must `await_earlier_launch`.
    """
    if stand_in := STAND_IN.get():
        stand_in.launch(kernel, grid, threads, arguments, shared_bytes)
        return
    cuda = import_cupy().cuda
    cuda.runtime.setDevice(device := cuda.runtime.getDevice())  # a new thread has no context yet
    values = [np.uint64(x.data.ptr) if is_on_gpu(x) else x for x in arguments]
    buffers = [ctypes.create_string_buffer(x.tobytes()) for x in values]
    pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
    vars(pointers)["buffers"] = buffers  # kept for as long as the launch may be repeated
    config = _LaunchConfig(
        (*(*grid, 1, 1)[:3], threads, 1, 1, shared_bytes),
        cuda.get_current_stream().ptr,
        ctypes.pointer(_STARTS_EARLY),
        early and find_gpu(device).capability >= (9, 0),
    )
    function = ctypes.c_void_p(_load(kernel, device, shared_bytes).kernel.ptr)
    again = partial(driver_library().cuLaunchKernelEx, ctypes.byref(config), function, pointers, None)
    if status := again():
        raise RuntimeError(f"the launch of {kernel.name} failed: {import_driver().CUresult(status).name}")
    note_launch(again, device)


@cache
def resident_clusters(kernel: Kernel, gpu: Gpu, cluster: int, threads: int, shared_bytes: int) -> int:
    """How many clusters run at once, with one block to a multiprocessor."""
    if cluster == 1 or STAND_IN.get():
        return gpu.multiprocessors // cluster
    driver, function = import_driver(), _load(kernel, gpu.index, shared_bytes)
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = cluster, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    count = checked(*driver.cuOccupancyMaxActiveClusters(driver.CUfunction(function.kernel.ptr), config))
    return min(int(count), gpu.multiprocessors // cluster)


def import_driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceUnavailable(f"cuda-bindings is not installed; {INSTALL_HINT}") from None
    return driver


def checked(status: Any, value: Any) -> Any:
    """The value of a driver call."""
    if int(status):
        raise LaunchError(f"the CUDA driver refused the launch's set-up: {status!r}")
    return value
