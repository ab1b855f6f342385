"""The CPU's floating-point mode. The oracle needs the default one: subnormals kept, rounding to nearest.

`torch.set_flush_denormal`, `fesetround` and libraries built with `-ffast-math` change it for a thread, and
for the threads that this starts. So every public entry sets the default and then gives the caller's back.
Imports do too, since Python and Numba fold constants as they compile, and keep them on disk.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from zeroulp.simulator.errors import InputError

_P = ParamSpec("_P")
_R = TypeVar("_R")
_TINY = sys.float_info.min
_FENV_BYTES = 64  # a `fenv_t` takes 32 on x86-64, and 8 or 16 on AArch64


def _is_default() -> bool:
    return _TINY / 2 * 2 == _TINY and 1 + _TINY == 1 - _TINY


@functools.cache
def _libc() -> tuple[ctypes.PyDLL, Any]:
    """The C library, and its `FE_DFL_ENV`."""
    if sys.platform not in ("linux", "darwin"):
        raise InputError("this thread flushes subnormals or does not round to nearest; turn that off first")
    libc = ctypes.PyDLL(None)
    return libc, libc["_FE_DFL_ENV"] if sys.platform == "darwin" else ctypes.c_void_p(-1)


def _get_mode() -> Any:
    """This thread's `fenv_t`, or None in the default mode."""
    if _is_default():
        return None
    mode = ctypes.create_string_buffer(_FENV_BYTES)
    _libc()[0].fegetenv(mode)
    return mode


def _set_mode(mode: Any) -> None:
    if mode is not None or not _is_default():
        libc, default = _libc()
        libc.fesetenv(default if mode is None else mode)


@contextmanager
def default_mode() -> Iterator[None]:
    """Run a block in the default mode."""
    before = _get_mode()
    try:
        _set_mode(None)
        yield
    finally:
        _set_mode(before)


def in_default_mode(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a function run in the default mode, whatever its caller's is."""
    return _in_mode(None, function)


def in_present_mode(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a user's kernel run in the mode that this thread has now, even when the oracle calls it."""
    return _in_mode(_get_mode(), function)


def _in_mode(mode: Any, function: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(function, updated=())
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        __tracebackhide__ = True
        before = _get_mode()
        try:
            _set_mode(mode)
            return function(*args, **kwargs)
        finally:
            _set_mode(before)

    return call
