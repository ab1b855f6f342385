"""`torch.empty` inside the block, and what becomes of junk that a kernel computed from unwritten memory.

Junk in a new tensor is no error while that may be scratch. It is one when Python reads it, or when a tensor
still has it as the block ends.
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from zeroulp.conformance.observe.simulated.host_arrays import host_array
from zeroulp.conformance.observe.simulated.session import Session, current_session
from zeroulp.simulator.errors import KernelError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.checks.unwritten import UNWRITTEN, Junk, host_bytes

_EMPTY = {
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    torch.Tensor.new_empty,
    torch.Tensor.new_empty_strided,
}
_TO_PYTHON = {
    torch.equal,
    torch.allclose,
    *(getattr(torch.Tensor, name) for name in ("item", "tolist", "numpy", "equal", "allclose")),
    *(getattr(torch.Tensor, f"__{name}__") for name in ("array", "bool", "int", "float", "index")),
}
_FILLS = 0x00, 0x7B
_MOST_BYTES = 1 << 30
"""A larger tensor, such as a cache, may be meant to stay mostly untouched."""
Call = Callable[[Any, dict[str, Any]], Any]


def _has_memory(x: Any) -> bool:
    try:
        return bool(
            type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and x.untyped_storage().data_ptr()
        )
    except RuntimeError:  # a sparse tensor, or a tracer's
        return False


def _memory_of(x: Any) -> tuple[int, int, Callable[[], bool]]:
    """Its storage's start and size, and whether the storage still has those."""
    storage = weakref.ref(x.untyped_storage())
    start, size = x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()

    def is_alive() -> bool:
        return (now := storage()) is not None and (now.data_ptr(), now.nbytes()) == (start, size)

    return start, size, is_alive


def _junk_in(x: Any) -> tuple[Junk, Array] | None:
    """With a flag for each element."""
    if not _has_memory(x) or not any(
        y.start == x.untyped_storage().data_ptr() for y in UNWRITTEN.with_junk()
    ):
        return None
    buffer, _, item_size, shape, strides = host_array("a tensor", x)
    flags = UNWRITTEN.elements(buffer, item_size, shape, strides, only_junk=True)
    allocation = UNWRITTEN.holding(buffer)
    return (allocation.junk, flags) if flags.any() and allocation and allocation.junk else None


def _filled(x: Any, fill: int) -> Any:
    """A copy in which each byte of junk is this one."""
    if (found := _junk_in(x)) is None:
        return x
    copy = x.detach().clone(memory_format=torch.contiguous_format)
    host_bytes(copy.data_ptr(), copy.data_ptr() + copy.nbytes).reshape(-1, copy.itemsize)[
        found[1].ravel()
    ] = fill
    return copy


def _follow(again: Call, args: Any, options: dict[str, Any], result: Any, junk: Junk) -> None:
    """Mark the elements of a new result that change with the junk."""
    tries = []
    for fill in _FILLS:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            given, named = tree_map(lambda x, fill=fill: _filled(x, fill), (args, options))
            try:
                tries.append(again(given, named).contiguous())
            except (RuntimeError, IndexError):  # it served as an index
                raise KernelError("uninitialised", f"{junk.story}\nPyTorch then uses it.") from None
    one, other = (host_bytes(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tries)
    if tries[0].shape == tries[1].shape == result.shape and (differs := one != other).any():
        start, size, is_alive = _memory_of(result)
        _, _, item_size, shape, strides = host_array("a result", result)
        flags = np.zeros(size, bool)
        view = np.ndarray((*shape, item_size), bool, flags, result.data_ptr() - start, (*strides, 1))
        view[...] = differs.reshape(*shape, item_size).any(axis=-1, keepdims=True)
        if allocation := UNWRITTEN.follow(start, size, is_alive):
            UNWRITTEN.add_junk(allocation, flags, junk.story, junk.owner)


def watch(func: Any, args: Any, options: dict[str, Any], result: Any, again: Call | None) -> None:
    """After each of PyTorch's functions. `again` calls it on other arguments, where that is safe."""
    __tracebackhide__ = True
    if not current_session().is_checked:
        return
    if func in _EMPTY:
        if _has_memory(result) and options.get("out") is None and result.nbytes <= _MOST_BYTES:
            UNWRITTEN.add(*_memory_of(result), result.itemsize * result.is_floating_point())
    elif UNWRITTEN.with_junk() and (func in _TO_PYTHON or (again and _has_memory(result))):
        tensors = [x for x in tree_leaves((args, options)) if _has_memory(x)]
        if found := next(filter(None, map(_junk_in, tensors)), None):
            if func in _TO_PYTHON:
                raise KernelError(
                    "uninitialised", f"{found[0].story}\nPython then reads it, by {func.__name__}."
                )
            if again and all(
                x.untyped_storage().data_ptr() != result.untyped_storage().data_ptr() for x in tensors
            ):
                _follow(again, args, options, result, found[0])


@contextmanager
def refusing_junk(session: Session) -> Iterator[None]:
    """Round a block. Of a tensor that has views, only those count: the rest may be padding."""
    __tracebackhide__ = True
    yield
    if starts := {x.start for x in UNWRITTEN.with_junk() if x.junk and x.junk.owner is session.checker}:
        gc.collect()
        tensors = [x for x in gc.get_objects() if _has_memory(x) and x.untyped_storage().data_ptr() in starts]
        bases = {id(x._base) for x in tensors}
        for found in filter(None, (_junk_in(x) for x in tensors if id(x) not in bases)):
            raise KernelError("uninitialised", f"{found[0].story}\nA tensor still has it as the block ends.")
