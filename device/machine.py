"""What this machine has, and why a kernel cannot run on it."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

from zeroulp.device.errors import INSTALL_HINT, DeviceUnavailable
from zeroulp.device.stand_in import STAND_IN

_MAJOR, _MINOR, _MULTIPROCESSORS, _SHARED_OPT_IN = 75, 76, 16, 97  # of the driver's CUdevice_attribute
_INSUFFICIENT_DRIVER = 35  # of the runtime's cudaError
_CHECK_GPUS = "check nvidia-smi and CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most that one block can have."""


@cache
def driver_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise DeviceUnavailable(
            "no NVIDIA driver is installed; use a machine with a GPU (in a container, pass the GPU through)"
        ) from None


@cache
def driver_version() -> str:
    """The newest CUDA that the driver supports."""
    version = ctypes.c_int()
    driver_library().cuDriverGetVersion(ctypes.byref(version))
    return f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def import_cupy() -> Any:
    if stand_in := STAND_IN.get():
        return stand_in.cupy
    try:
        import cupy
    except ImportError as error:
        cause = "is not installed" if error.name == "cupy" else f"does not load ({str(error).strip():.200})"
        raise DeviceUnavailable(f"CuPy {cause}; {INSTALL_HINT}") from None
    return cupy


def find_gpu(index: int | None = None) -> Gpu:
    """The GPU of this number, which needs only the driver. By default it is CuPy's current one."""
    if stand_in := STAND_IN.get():
        return stand_in.gpu
    return _describe(_current_index() if index is None else index)


def _current_index() -> int:
    driver = driver_version()
    runtime = import_cupy().cuda.runtime
    try:
        return int(runtime.getDevice())
    except runtime.CUDARuntimeError as error:
        fix = _CHECK_GPUS
        if error.status == _INSUFFICIENT_DRIVER:
            fix = f"the driver supports {driver}, so update it or install the extra that matches it"
        raise DeviceUnavailable(f"CUDA finds no usable GPU ({error}); {fix}") from None


@cache
def _describe(index: int) -> Gpu:
    def ask(function: str, *arguments: Any) -> None:
        if status := getattr(driver_library(), function)(*arguments):
            raise DeviceUnavailable(f"CUDA finds no usable GPU ({function} gave {status}); {_CHECK_GPUS}")

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        ask("cuDeviceGetAttribute", ctypes.byref(value), number, device)
        return value.value

    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    ask("cuInit", 0)
    ask("cuDeviceGet", ctypes.byref(device), index)
    ask("cuDeviceGetName", name, len(name), device)
    capability = attribute(_MAJOR), attribute(_MINOR)
    return Gpu(index, name.value.decode(), capability, attribute(_MULTIPROCESSORS), attribute(_SHARED_OPT_IN))


def require_hopper(gpu: Gpu) -> None:
    if gpu.capability != (9, 0):
        raise DeviceUnavailable(
            f"{gpu.name} has compute capability {gpu.capability[0]}.{gpu.capability[1]}, but this kernel "
            "needs 9.0; use an H100 or H200 (CUDA_VISIBLE_DEVICES picks among several GPUs)"
        )
