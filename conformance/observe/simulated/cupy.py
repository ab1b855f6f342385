"""What stands in for CuPy in a simulation. Its arrays lie on the host."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zeroulp.conformance.observe.simulated.cupy_memory import (
    Device,
    Memory,
    MemoryPointer,
    UnownedMemory,
    ndarray,
    on_device,
)


class Stream:
    ptr = -1
    """Negative, so that nothing kept for a stream of a real GPU is taken for this one's."""

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        """A simulated launch has ended when it returns."""


def empty(shape: Any, dtype: DTypeLike = float) -> ndarray:
    return ndarray(shape, dtype)


def zeros(shape: Any, dtype: DTypeLike = float) -> ndarray:
    return on_device(np.zeros(shape, dtype))


def asarray(a: Any, dtype: DTypeLike | None = None) -> ndarray:
    return a if isinstance(a, ndarray) and dtype in (None, a.dtype) else on_device(np.asarray(a, dtype))


cuda = SimpleNamespace(
    Device=Device,
    Memory=Memory,
    MemoryPointer=MemoryPointer,
    UnownedMemory=UnownedMemory,
    Stream=Stream,
    get_current_stream=Stream,
    runtime=SimpleNamespace(getDevice=lambda: Device.id, deviceSynchronize=Device().synchronize),
)
