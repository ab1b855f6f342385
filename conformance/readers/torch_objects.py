"""The tensors, NumPy arrays and plain values among the records of a .pt file's pickle."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from zeroulp.conformance.readers.base import (
    MAX_ENTRIES,
    Entry,
    as_array,
    checked_bytes,
    dense_strides,
    is_count,
    limit_inflation,
    named_dtype,
    span,
)
from zeroulp.conformance.readers.numpy_files import described_dtype
from zeroulp.conformance.readers.pickles import Call, Name, Reference
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array

MAX_DEPTH = 100
MAX_NAME_LENGTH = 1000
_DAMAGED = "its record is damaged; write or copy the file again"
_STORAGE_TYPES = {
    **{"Double": "float64", "Float": "f32", "Half": "f16", "BFloat16": "bf16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8"},
    **{"Byte": "u8", "Untyped": "u8", "Bool": "bool"},
}
_UNSUPPORTED_SIZES = {"ComplexFloat": 8, "ComplexDouble": 16, "QInt8": 1, "QUInt8": 1, "QInt32": 4}


@dataclass(frozen=True)
class Storages:
    read: Callable[[str, int, int], Array]
    """From a storage's key, the first byte and the number of bytes."""
    big_endian: bool = False


def storage_of(reference: Any) -> tuple[str, str] | None:
    """Its key and its kind, such as Float. The old format also refers to the classes of modules."""
    match reference:
        case Reference(
            ("storage", Name(_, kind), str(key), _, _) | ("storage", Name(_, kind), str(key), _, _, None)
        ):
            return key, kind.removesuffix("Storage")
    return None


def element_bytes(kind: str) -> int | None:
    dtype = named_dtype(_STORAGE_TYPES.get(kind, ""))
    return _UNSUPPORTED_SIZES.get(kind) if dtype is None else dtype.itemsize


def find_entries(root: Any, storages: Storages) -> dict[str, Entry]:
    """Named by their keys, joined with dots. The name of a root that holds nothing else is empty."""
    entries: dict[str, Entry] = {}
    seen: set[int] = set()

    def visit(path: str, x: Any, depth: int) -> None:
        if depth > MAX_DEPTH or len(path) > MAX_NAME_LENGTH or len(entries) + len(seen) > MAX_ENTRIES:
            raise InputError(
                f"it is over the limits of {MAX_DEPTH} levels, {MAX_ENTRIES:,} entries and names of "
                f"{MAX_NAME_LENGTH} characters; save a flat dict of the tensors that are needed"
            )
        if x is None or id(x) in seen:  # a container may be shared, or hold itself
            return
        if (children := _children(x)) is None:
            entries[path if path not in entries else f"{path}#{len(entries)}"] = partial(_array, x, storages)
            return
        seen.add(id(x))
        for key, child in children:
            visit(".".join(filter(None, (path, str(key)))), child, depth + 1)

    visit("", root, 0)
    return entries


def _children(x: Any) -> Iterable[tuple[Any, Any]] | None:
    match x:
        case dict():
            return x.items()
        case [] | [int() | float(), *_]:
            return None
        case list() | tuple():
            return enumerate(x)
        case Call(Name("collections", _), items=items):
            return items.items()
        case Call(items=items, state=state) if items or isinstance(state, dict):  # a module, or the like
            return (items or state).items()
    return None


def _array(x: Any, storages: Storages) -> Array:
    for _ in range(MAX_DEPTH):
        match x:
            case Call(
                Name("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state"), (data, *_)
            ):
                x = data
            case Call(Name("torch._tensor", "_rebuild_from_type_v2"), (function, _, arguments, _)):
                x = Call(function, arguments)
    match x:
        case Call(Name("torch._utils", "_rebuild_tensor_v2"), (storage, offset, shape, strides, _, _, *more)):
            return _tensor(storages, storage, None, offset, shape, strides, more)
        case Call(
            Name("torch._utils", "_rebuild_tensor_v3"),
            (storage, offset, shape, strides, _, _, Name(_, kind), *more),
        ):
            return _tensor(storages, storage, kind, offset, shape, strides, more)
        case Call(Name(_, "_reconstruct"), state=(_, shape, dtype, bool(fortran), data)):
            return _numpy_array(data, dtype, shape, fortran)
        case Call(Name(_, "_frombuffer"), (data, dtype, shape, "C" | "F" as order)):
            return _numpy_array(data, dtype, shape, order == "F")
        case Call(Name(_, "scalar"), (dtype, data)):
            return _numpy_array(data, dtype, (), False)
        case Name("torch", name):  # such as an out_dtype
            return np.asarray(name)
        case str() | int() | float():
            return np.asarray(x)
        case list() | tuple() if all(isinstance(value, int | float) for value in x):
            return np.asarray(x)
        case Call(Name(module, name)) | Name(module, name):
            raise InputError(
                f"it needs {module:.60}.{name:.60}, and no code from a file is ever run; "
                "save plain dense tensors"
            )
    raise InputError("it is not a tensor; save plain dense tensors")


def _tensor(
    storages: Storages,
    storage: Any,
    type_name: str | None,
    offset: Any,
    shape: Any,
    strides: Any,
    more: Any,
) -> Array:
    if (stored := storage_of(storage)) is None:
        raise InputError(_DAMAGED)
    key, kind = stored
    if (dtype := named_dtype(type_name or _STORAGE_TYPES.get(kind, ""))) is None:
        raise InputError("its type is not supported; save it as real numbers, or view it as uint8")
    size_bytes = checked_bytes(shape, dtype)
    if not (
        isinstance(strides, tuple) and len(strides) == len(shape) and all(map(is_count, (offset, *strides)))
    ):
        raise InputError(_DAMAGED)
    stored_bytes = checked_bytes([span(shape, strides)], dtype)
    limit_inflation(size_bytes, stored_bytes)
    data = storages.read(key, offset * dtype.itemsize if stored_bytes else 0, stored_bytes)
    x = as_array(data, dtype, shape, strides, storages.big_endian)
    match more:
        case [{"neg": True}] if dtype.kind == "f":  # PyTorch negates lazily
            return np.asarray(-x)
    return x


def _numpy_array(data: Any, description: Any, shape: Any, fortran: bool) -> Array:
    match description:
        case Call(Name("numpy", "dtype"), (str(code), *_), (_, str(order), *_)):
            dtype, big_endian = described_dtype(order + code)
        case Call(Name("numpy", "dtype"), (Name(_, name), *_)) if (known := named_dtype(name)) is not None:
            dtype, big_endian = known, False
        case _:
            raise InputError("its NumPy type is not supported; save it as real numbers")
    match data:  # the protocol that PyTorch uses has no bytes
        case Call(Name("_codecs", "encode"), (str(text), "latin1")):
            data = text.encode("latin-1", "ignore")
        case Call(Name(_, "bytes"), ()):
            data = b""
    if not isinstance(data, bytes | bytearray) or len(data) != checked_bytes(shape, dtype):
        raise InputError(_DAMAGED)
    return as_array(
        np.frombuffer(data, np.uint8).copy(), dtype, shape, dense_strides(shape, fortran), big_endian
    )
