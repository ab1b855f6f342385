"""The tensors, NumPy arrays and plain values that a pickle's records stand for, and where their bytes lie."""

import io
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from math import prod
from typing import IO, Any

import numpy as np

from zeroulp.conformance.dumps.readers.base import (
    as_array,
    checked_bytes,
    dense_strides,
    described_dtype,
    is_count,
    limit_inflation,
    named_dtype,
    read_exactly,
    span,
)
from zeroulp.conformance.dumps.readers.pickles import Call, Name, Reference, read_pickle
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, find_format

_DAMAGED = "its record is damaged; write or copy the file again"
_STORAGE_TYPES = {
    **{"Double": "float64", "Float": "f32", "Half": "f16", "BFloat16": "bf16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8"},
    **{"Byte": "u8", "Untyped": "u8", "Bool": "bool"},
}
_UNSUPPORTED_SIZES = {"ComplexFloat": 8, "ComplexDouble": 16, "QInt8": 1, "QUInt8": 1, "QInt32": 4}


def _not_found(key: str, first: int, count: int) -> Array:
    raise InputError("its storage cannot be found; save it again in PyTorch's zip format")


@dataclass(frozen=True)
class Storages:
    """The bytes of PyTorch's tensors, which lie outside the pickle that describes them."""

    read: Callable[[str, int, int], Array] = _not_found
    """From a storage's key, the first byte and the number of bytes."""
    big_endian: bool = False


def _storage_of(reference: Any) -> tuple[str, str] | None:
    """A storage's key and its kind, such as Float. The old format also refers to the classes of modules."""
    match reference:
        case Reference(
            ("storage", Name(_, kind), str(key), _, _) | ("storage", Name(_, kind), str(key), _, _, None)
        ):
            return key, kind.removesuffix("Storage")
    return None


def require_inside(end: int, size: int) -> None:
    if end > size:
        raise InputError(f"truncated: it reaches byte {end} of a storage of {size}; write or copy it again")


def read_old_format(
    content: Any, reopen: Callable[[], AbstractContextManager[IO[bytes]]]
) -> tuple[Any, Storages]:
    """The saved object and its storages, from a run of five pickles and then the storages' bytes."""
    references: list[Reference] = []
    _magic, _version, _system, root, keys = (read_pickle(content, references) for _ in range(5))
    kinds, places = dict(filter(None, map(_storage_of, references))), dict[str, tuple[int, int]]()
    start = content.tell()
    content.seek(0, os.SEEK_END)
    end = content.tell()
    for key in keys if isinstance(keys, list) else ():
        if not isinstance(key, str) or (itemsize := _element_bytes(kinds.get(key, ""))) is None:
            break  # its length is unknown, and so are the places of the rest
        content.seek(start)
        size = int.from_bytes(content.read(8), "little") * itemsize
        places[key] = start + 8, size
        if (start := start + 8 + size) > end:
            raise InputError("truncated: it ends inside a tensor; write or copy it again")

    def read(key: str, first: int, count: int) -> Array:
        if key not in places:
            return _not_found(key, first, count)
        start, size = places[key]
        require_inside(first + count, size)
        with reopen() as file:
            file.seek(start + first)
            return read_exactly(file, count)

    return root, Storages(read)


def _element_bytes(kind: str) -> int | None:
    dtype = named_dtype(_STORAGE_TYPES.get(kind, ""))
    return _UNSUPPORTED_SIZES.get(kind) if dtype is None else dtype.itemsize


def are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float) for value in values)


def to_array(x: Any, storages: Storages) -> Array:
    """Read one record. The name of a type or a device, and a path, become text."""
    match x:
        case Call(Name("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state"), (data, *_)):
            x = data
    match x:
        case Call(
            Name("torch._tensor", "_rebuild_from_type_v2"),
            (Name(_, "_rebuild_wrapper_subclass"), Name(module, name), *_),
        ):
            raise InputError(
                f"it is of the tensor subclass {module:.60}.{name:.60}, whose values only its code can give; "
                "save the plain tensors that it wraps, or name them with --map"
            )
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
        case Call(Name(_, "_frombuffer"), (data, dtype, shape, "K", tuple(axes))):
            stored = _numpy_array(data, dtype, shape, False)
            if not all(map(is_count, axes)) or sorted(axes) != [*range(stored.ndim)]:
                raise InputError(_DAMAGED)
            return stored.transpose(axes)
        case Call(Name(_, "scalar"), (dtype, data)):
            return _numpy_array(data, dtype, (), False)
        case Call(Name("numpy", "dtype")):
            return np.asarray(_numpy_dtype(x)[0].name)
        case Name("torch" | "numpy" | "ml_dtypes", name):  # such as an out_dtype
            return np.asarray(name)
        case Call(Name("torch", "device"), (str(text), *_)):
            return np.asarray(text)
        case Call(Name("pathlib" | "pathlib._local", _), [*parts]) if all(type(p) is str for p in parts):
            return np.asarray("/".join(parts))
        case str() | int() | float():
            return np.asarray(x)
        case list() | tuple() if are_numbers(x):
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
    match storage:
        case Call(Name("torch.storage", "_load_from_bytes"), (data,)):  # in a plain pickle
            content = io.BytesIO(_bytes(data))
            storage, storages = read_old_format(content, lambda: nullcontext(content))
    if (stored := _storage_of(storage)) is None:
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
        case [{"neg": True}]:  # PyTorch negates lazily. Its other such flag, conj, changes no real number.
            fmt = find_format(dtype)
            if not (dtype.kind in "iuf" or (fmt and fmt.signed)):
                raise InputError("it is a negated view of a type that cannot be negated; save a plain tensor")
            np.negative(data.view(dtype), out=data.view(dtype))  # in place, so that the strides stay
    return x


def _numpy_dtype(description: Any) -> tuple[np.dtype[Any], bool]:
    match description:
        case Call(Name("numpy", "dtype"), (str(code), *_), (_, str(order), *_)):
            return described_dtype(order + code)
        case Call(Name("numpy", "dtype"), (Name(_, name), *_)) if (known := named_dtype(name)) is not None:
            return known, False
    raise InputError("its NumPy type is not supported; save it as real numbers")


def _numpy_array(data: Any, description: Any, shape: Any, fortran: bool) -> Array:
    if isinstance(data, list) and are_numbers(data):  # an object array
        checked_bytes(shape, np.dtype(object))
        if len(data) != prod(shape):
            raise InputError(_DAMAGED)
        return np.reshape(data, shape)
    (dtype, big_endian), data = _numpy_dtype(description), _bytes(data)
    if len(data) != checked_bytes(shape, dtype):
        raise InputError(_DAMAGED)
    return as_array(
        np.frombuffer(data, np.uint8).copy(), dtype, shape, dense_strides(shape, fortran), big_endian
    )


def _bytes(data: Any) -> bytes | bytearray:
    match data:  # the protocols before 3, of which PyTorch uses one, have no bytes
        case Call(Name("_codecs", "encode"), (str(text), "latin1")):
            return text.encode("latin-1", "ignore")
        case Call(Name(_, "bytes"), ()):
            return b""
        case bytes() | bytearray():
            return data
    raise InputError(_DAMAGED)
