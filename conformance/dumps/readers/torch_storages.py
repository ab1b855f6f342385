"""Where the bytes of PyTorch's tensors lie: outside the pickle that describes them."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any

from zeroulp.conformance.dumps.readers.base import named_dtype, read_exactly
from zeroulp.conformance.dumps.readers.pickles import Name, Reference, read_pickle
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array

STORAGE_TYPES = {
    **{"Double": "float64", "Float": "f32", "Half": "f16", "BFloat16": "bf16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8"},
    **{"Byte": "u8", "Untyped": "u8", "Bool": "bool"},
}
_UNSUPPORTED_SIZES = {"ComplexFloat": 8, "ComplexDouble": 16, "QInt8": 1, "QUInt8": 1, "QInt32": 4}


def _not_found(key: str, first: int, count: int) -> Array:
    raise InputError("its storage cannot be found; save it again in PyTorch's zip format")


@dataclass(frozen=True)
class Storages:
    read: Callable[[str, int, int], Array] = _not_found
    """From a storage's key, the first byte and the number of bytes."""
    big_endian: bool = False


def storage_of(reference: Any) -> tuple[str, str] | None:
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
    kinds, places = dict(filter(None, map(storage_of, references))), dict[str, tuple[int, int]]()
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
    dtype = named_dtype(STORAGE_TYPES.get(kind, ""))
    return _UNSUPPORTED_SIZES.get(kind) if dtype is None else dtype.itemsize
