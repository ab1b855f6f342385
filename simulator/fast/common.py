"""What the Numba forms share. They release the GIL; `oracles` spreads tiles over threads.

Numba's cache misses a change to a callee in another file. So functions that call each other share one, and
after a change here the cache must be deleted.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache

from zeroulp.simulator.arithmetic.tensor_core import TF32_IGNORED_BITS
from zeroulp.simulator.formats import F32, Array, bits

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _SharedCache(FunctionCache):  # type: ignore[misc]
    """Numba's own has no lock, so two processes could save code for two signatures under one name."""

    def load_overload(self, *arguments: Any) -> Any:
        with _locked(self.cache_path, exclusively=False):
            return super().load_overload(*arguments)

    def save_overload(self, *arguments: Any) -> None:
        with _locked(self.cache_path, exclusively=True):
            super().save_overload(*arguments)


@contextmanager
def _locked(folder: str, *, exclusively: bool) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(ImportError, OSError):  # Windows and some file systems have no such lock
            import fcntl

            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX if exclusively else fcntl.LOCK_SH)
        yield


def compiled(function: _Function) -> _Function:
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # nowhere to write a cache
        dispatcher._cache = _SharedCache(function)
    return cast(_Function, dispatcher)


def _fused_signature(context: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return numba.float32(numba.float32, numba.float32, numba.float32), generate


fused = numba.extending.intrinsic(_fused_signature)


@compiled
def aligned(count: int, dtype: Any) -> Array:
    """Room that starts on a cache line, so that no vector load spans two."""
    room = np.empty(count + 64, dtype)
    first = -np.int64(room.ctypes.data) % 64 // room.itemsize
    return room[first : first + count]


def every_code(dtype: np.dtype[Any]) -> Array:
    """All operands of a type, from which to make its tables."""
    stride = 1 << TF32_IGNORED_BITS if dtype == F32.dtype else 1
    return np.arange(0, 1 << 8 * dtype.itemsize, stride).astype(f"u{dtype.itemsize}").view(dtype)


def codes_of(x: Array) -> Array:
    """Indices into the table of x's type."""
    return np.array(bits(x) >> TF32_IGNORED_BITS if x.dtype == F32.dtype else bits(x), order="C")
