"""The inputs and outputs of a kernel and its reference: tensors, and whatever holds them."""

import copy
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from types import ModuleType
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


def is_array(x: object) -> bool:
    libraries = (sys.modules.get(name) for name in ("numpy", "cupy"))
    return is_tensor(x) or any(library and isinstance(x, library.ndarray) for library in libraries)


def array_of(name: str, x: Any) -> Array:
    """In the same memory, where the shadows are. A complex tensor gets a last axis for its two parts."""
    if not is_tensor(x):
        return to_numpy(name, x)
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():  # inside `simulate()`, `.cpu()` would make a copy
        if x.is_meta or x.is_nested or x.layout != torch.strided:
            raise InputError(f"{name} is a sparse, nested or meta tensor; pass a dense one that has values")
        return to_numpy(name, torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x)


def _members(x: Any) -> dict[Any, Any]:
    """The items of a container, the state of a module, or the attributes of another object."""
    if isinstance(x, Mapping):
        return dict(x)
    if isinstance(x, tuple | list):
        return dict(enumerate(x))
    if _is_module(x):
        return dict((*x.named_parameters(), *x.named_buffers()))
    if is_array(x) or callable(x) or isinstance(x, ModuleType):
        return {}
    slots = {field.name: getattr(x, field.name, None) for field in fields(x)} if is_dataclass(x) else {}
    return {**getattr(x, "__dict__", {}), **slots}


def held(inputs: Any) -> Iterator[tuple[str, Any]]:
    """Every array in them, however deep, with the way to it."""
    queue, seen = [("", inputs)], {id(inputs)}
    for name, x in queue:
        for key, member in _members(x).items():
            way = f"{name}[{key}]" if isinstance(x, tuple | list) else f"{name}.{key}".removeprefix(".")
            if is_array(member):
                yield way, member
            elif id(member) not in seen:
                seen.add(id(member))
                queue.append((way, member))


def _mapped(change: Callable[[Any], Any], x: Any, made: dict[int, Any]) -> Any:
    """A copy of what holds arrays, with each of those changed. `made` has the copies so far, by `id`."""
    if id(x) in made:
        return made[id(x)]
    if isinstance(x, tuple):
        return getattr(x, "_make", type(x))([_mapped(change, item, made) for item in x])
    if _is_module(x):
        return made.setdefault(id(x), _module_with(change, x))
    if not isinstance(x, dict | list) and not any(held(x)):
        return change(x)
    has_items = isinstance(x, Mapping | list)
    is_read_only = has_items and not isinstance(x, MutableMapping | list)
    made[id(x)] = twin = dict(x) if is_read_only else copy.copy(x)
    for key, member in _members(x).items():
        (operator.setitem if has_items else object.__setattr__)(twin, key, _mapped(change, member, made))
    return twin


def _module_with(change: Callable[[Any], Any], module: Any) -> Any:
    """A tensor subclass is left to copy itself."""
    torch, tensors = sys.modules["torch"], {}
    for x in _members(module).values():
        if type(x) is torch.nn.Parameter:
            tensors[id(x)] = torch.nn.Parameter(change(x), x.requires_grad)
            vars(tensors[id(x)]).update(vars(x))
        elif type(x) is torch.Tensor:
            tensors[id(x)] = change(x)
    return change(copy.deepcopy(module, tensors))


def named(x: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """All the outputs in it, but for None. A tensor alone is `out`, as in a tuple of one."""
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
    return {name: array_of(name, x) for name, x in held(inputs) if not _is_wrapper(x)}


def _is_wrapper(x: Any) -> bool:
    """Whether only its own code can give its values."""
    return is_tensor(x) and type(x).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def tensors_of(inputs: Mapping[str, Any]) -> Iterator[Any]:
    return (x for _, x in held(inputs) if is_tensor(x))


def output_arrays(whose: str, given: Any) -> dict[str, Array]:
    found = dict(pairs := list(named(given)))
    if len(found) < len(pairs):
        raise InputError(f"two of the {whose}'s outputs have one name; give them other keys")
    return {name: array_of(f"the {whose}'s {name:.60}", x) for name, x in found.items()}


def copied(inputs: dict[str, Any]) -> dict[str, Any]:
    """On the CPU, with their strides, their alignment, and the memory that they share."""
    copies: dict[int, Any] = {}

    def of_tensor(x: Any) -> Any:
        array_of(
            "an input", x if x.is_cpu or x.is_meta or x.is_sparse else x.new_empty(0)
        )  # refuses what has no plain values
        x, needs_gradient = x.detach().resolve_neg().resolve_conj(), x.requires_grad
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
        return x.cpu() if _is_module(x) else x

    return dict(_mapped(of_any, inputs, {}))


def _in_room(x: Array, room: Array, start: int) -> Array:
    return np.ndarray(x.shape, x.dtype, room, x.ctypes.data - start, x.strides)


def in_float64(inputs: dict[str, Any]) -> dict[str, Any]:
    """Copies of what `copied` gave, whose floats are widened. Views of one type still share their memory."""
    wholes: dict[tuple[int, Any], Any] = {}

    def of_tensor(x: Any) -> Any:
        from zeroulp.conformance.verifying.torch_operations import wide_type

        storage = x.untyped_storage()
        if (key := (storage.data_ptr(), x.dtype)) not in wholes:
            whole = x.new_empty(0).detach().set_(storage, 0, [storage.nbytes() // x.itemsize])
            wholes[key] = whole.to(wide_type(x.dtype), copy=True)
        made = wholes[key].new_empty(0)
        made.set_(wholes[key].untyped_storage(), x.storage_offset(), x.shape, x.stride())
        return made.requires_grad_(x.requires_grad)

    def alone(x: Any) -> Any:
        with np.errstate(invalid="ignore"):
            return x.astype(np.float64) if not x.dtype.names and is_float(np.asarray(x)) else x.copy()

    def of_array(x: Array) -> Array:
        if not isinstance(room := x.base, np.ndarray) or not room.flags.forc:
            return np.asarray(alone(x))
        steps = (x.ctypes.data - room.ctypes.data, *x.strides)
        if any(step % x.itemsize for step in steps):  # a field of a record
            return np.asarray(alone(x))
        if (key := (id(room), x.dtype)) not in wholes:
            wholes[key] = alone(np.ndarray(room.nbytes // x.itemsize, x.dtype, room))
        offset, *strides = (step // x.itemsize * wholes[key].itemsize for step in steps)
        return np.ndarray(x.shape, wholes[key].dtype, wholes[key], offset, strides)

    def of_any(x: Any) -> Any:
        if is_tensor(x):
            return of_tensor(x)
        if isinstance(x, np.ndarray):
            return of_array(x) if x.size else alone(x)
        if isinstance(x, np.generic):
            return alone(x)
        return x.double() if _is_module(x) else x

    return dict(_mapped(of_any, inputs, {}))
