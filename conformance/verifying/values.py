"""The inputs and outputs of a kernel and its reference: tensors, and tuples, lists and dicts of them."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from zeroulp.conformance.observe.host import to_numpy
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.shadows.planes import is_float
from zeroulp.simulator.ptx.variables import aligned_zeros

_ALIGNMENT = 128


def is_tensor(x: object) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def _is_module(x: object) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].nn.Module)


def array_of(name: str, x: Any) -> Array:
    """In the same memory, where the shadows are. Inside `simulate()`, `.cpu()` would make a copy."""
    with sys.modules["torch"]._C.DisableTorchFunction() if is_tensor(x) else nullcontext():
        return to_numpy(name, x)


def mapped(change: Callable[[Any], Any], x: Any) -> Any:
    if type(x) is dict:
        return {name: mapped(change, item) for name, item in x.items()}
    if isinstance(x, tuple) and hasattr(x, "_make"):
        return x._make(mapped(change, item) for item in x)
    if type(x) in (tuple, list):
        return type(x)(mapped(change, item) for item in x)
    return change(x)


def named(x: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """All that it holds, but for None. A tensor alone is `out`, as in a tuple of one."""
    if isinstance(x, Mapping):
        for key, item in x.items():
            yield from named(item, f"{name}.{key}" if name else str(key))
    elif isinstance(x, tuple | list):
        for number, item in enumerate(x):
            yield from named(item, name if len(x) == 1 else f"{name or 'out'}[{number}]")
    elif x is not None:
        yield name or "out", x


def arrays_in(inputs: Mapping[str, Any]) -> dict[str, Array]:
    """They share the memory of those that are on the CPU."""
    return {name: array_of(name, x) for name, x in named(inputs) if is_tensor(x) or isinstance(x, np.ndarray)}


def tensors_of(inputs: Mapping[str, Any]) -> Iterator[Any]:
    """Those of modules too."""
    for _, x in named(inputs):
        if _is_module(x):
            yield from (*x.parameters(), *x.buffers())
        elif is_tensor(x):
            yield x


def output_arrays(whose: str, given: Any) -> dict[str, Array]:
    found = dict(pairs := list(named(given)))
    if len(found) < len(pairs):
        raise InputError(f"two of the {whose}'s outputs have one name; give them other keys")
    return {name: array_of(f"the {whose}'s {name:.60}", x) for name, x in found.items()}


def copied(inputs: dict[str, Any]) -> dict[str, Any]:
    """On the CPU, with their strides, their alignment, and the memory that they share."""
    copies: dict[int, Any] = {}

    def of_tensor(x: Any) -> Any:
        to_numpy("an input", x.flatten()[:0] if x.is_contiguous() else x)  # refuses what has no plain values
        x, needs_gradient = x.detach().resolve_neg(), x.requires_grad
        if (key := (storage := x.untyped_storage()).data_ptr()) not in copies:
            copies[key] = storage.clone() if x.is_cpu else storage.cpu()
        made = x.new_empty(0, device="cpu").set_(copies[key], x.storage_offset(), x.shape, x.stride())
        return made.requires_grad_(needs_gradient)

    def of_array(x: Array) -> Array:
        whole = x.base if isinstance(x.base, np.ndarray) else x
        start, end = byte_bounds(whole)
        start -= start % _ALIGNMENT
        if id(whole) not in copies:
            copies[id(whole)] = aligned_zeros(end - start + 1)
            _in_room(whole, copies[id(whole)], start)[...] = whole
        return _in_room(x, copies[id(whole)], start)

    def of_any(x: Any) -> Any:
        if is_tensor(x):
            return of_tensor(x)
        if "cupy" in sys.modules and isinstance(x, sys.modules["cupy"].ndarray):
            return to_numpy("an input", x)
        if isinstance(x, np.ndarray) and x.size:
            return of_array(to_numpy("an input", x))
        return copy.deepcopy(x).cpu() if _is_module(x) else x

    return dict(mapped(of_any, inputs))


def _in_room(x: Array, room: Array, start: int) -> Array:
    return np.ndarray(x.shape, x.dtype, room, x.ctypes.data - start, x.strides)


def in_float64(inputs: dict[str, Any]) -> dict[str, Any]:
    """Copies, whose floats are widened."""

    def widened(x: Any) -> Any:
        if is_tensor(x):
            made = (
                x.detach().double() if x.is_floating_point() and x.element_size() < 8 else x.detach().clone()
            )
            return made.requires_grad_(x.requires_grad)
        if isinstance(x, np.ndarray | np.generic):
            return x.astype(np.float64) if is_float(np.asarray(x)) else x.copy()
        return copy.deepcopy(x).double() if _is_module(x) else x

    return dict(mapped(widened, inputs))
