"""What stands in for CuPy in a simulation: its raw kernels, and what makes or moves their arrays.

Its functions that compute are left out, since NumPy's would not give their bits.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zeroulp.conformance.observe.simulated import cupy_kernels
from zeroulp.conformance.observe.simulated.cupy_memory import (
    Device,
    Memory,
    MemoryPointer,
    UnownedMemory,
    ndarray,
    on_device,
)
from zeroulp.conformance.observe.simulated.host_arrays import host_array, is_array
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.stand_in import STAND_IN
from zeroulp.simulator.formats import Array

__version__ = "simulated"
RawKernel, RawModule = cupy_kernels.RawKernel, cupy_kernels.RawModule
_MAKERS = """
arange array ascontiguousarray asfortranarray broadcast_to concatenate copy eye full full_like ones ones_like
pad repeat stack tile zeros zeros_like
"""
_VIEWS = "dtype expand_dims inf moveaxis nan newaxis reshape squeeze swapaxes transpose"


class Stream:
    ptr = -1
    """Negative, so that nothing kept for a stream of a real GPU is taken for this one's."""

    def __init__(self, *options: object, **named: object) -> None:
        pass

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        """A simulated launch has ended when it returns."""


def _current_device() -> int:
    """The oracle, which runs outside, must not take this for a GPU."""
    if not STAND_IN.get():
        raise DeviceUnavailable(
            "CuPy is simulated in this run, and has a device only while a kernel is called"
        )
    return Device.id


cuda = SimpleNamespace(
    Device=Device,
    Memory=Memory,
    MemoryPointer=MemoryPointer,
    UnownedMemory=UnownedMemory,
    Stream=Stream,
    get_current_stream=Stream,
    runtime=SimpleNamespace(
        getDevice=_current_device, deviceSynchronize=Device().synchronize, CUDARuntimeError=()
    ),
)


def empty(shape: Any, dtype: DTypeLike = float, order: str = "C") -> ndarray:
    return ndarray(np.atleast_1d(shape)[::-1], dtype).T if order == "F" else ndarray(shape, dtype)


def empty_like(a: Array, dtype: DTypeLike | None = None) -> ndarray:
    return empty(a.shape, dtype or a.dtype, "F" if np.isfortran(a) else "C")


def asarray(a: Any, dtype: DTypeLike | None = None, order: Any = None) -> ndarray:
    """A tensor of PyTorch's shares its memory, as one on a GPU does."""
    if is_array(a) and not isinstance(a, np.ndarray):
        x = host_array("the tensor", a)
        memory = UnownedMemory(x.buffer.start, x.buffer.end - x.buffer.start, a)
        a = ndarray(x.shape, x.dtype, MemoryPointer(memory, 0), x.strides)
    return _on_device(np.asarray)(a, dtype, order)


def asnumpy(a: Any) -> Array:
    return np.array(a, order="C")


def _on_device(make: Callable[..., Any]) -> Callable[..., ndarray]:
    def made_on_device(*args: Any, **kwargs: Any) -> ndarray:
        x: Array = make(*args, **kwargs)
        is_view = any(isinstance(a, ndarray) and np.may_share_memory(a, x) for a in args)
        return x.view(ndarray) if is_view else on_device(x)

    return made_on_device


def __getattr__(name: str) -> Any:
    if name in _MAKERS.split():
        return _on_device(getattr(np, name))
    if name in _VIEWS.split() or name in np.sctypeDict:
        return getattr(np, name)
    raise AttributeError(
        f"cupy.{name} cannot be simulated: only RawKernel, RawModule and what makes or moves arrays can. "
        "Run this test on a GPU, or replay its recording"
    )
