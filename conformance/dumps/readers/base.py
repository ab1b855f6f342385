"""What all readers share: the limits, and the step from bytes to an array."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BufferedIOBase
from math import prod
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import E5M2, Array, find_format
from zeroulp.simulator.matrices import memory_bytes
from zeroulp.simulator.models.codes import E2M1_PAIR

MAX_TENSOR_BYTES = 16 << 30
MAX_INFLATED_BYTES = 1 << 30
"""For a tensor that takes under a hundredth of its size in the file, through compression or a stride of 0."""
MAX_AXES = 16
MAX_ENTRIES = 500_000
_CHUNK_BYTES = 16 << 20
_DESCRIPTION = re.compile(r"[<>|=]?(b1|[iuf][1248]|V[124]|U[1-9][0-9]{0,4})")

Entry = Callable[[], Array]
"""Reads one tensor, so that an odd or huge one does no harm until it is needed. Errors leave its name out."""


@dataclass(frozen=True)
class Contents:
    entries: Mapping[str, Entry]
    metadata: Mapping[str, str] = field(default_factory=dict)
    lone: bool = False
    """The file is one tensor, which has the file's name."""


def add_entry(entries: dict[str, Entry], name: str, entry: Entry) -> None:
    """Add an entry without replacing one: a name that is taken gets a number."""
    while name in entries:
        name += f"#{len(entries)}"
    entries[name] = entry


def unreadable(reason: str) -> Entry:
    def refuse() -> Array:
        raise InputError(reason)

    return refuse


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        if not path.is_file():
            raise InputError(
                "not a regular file; name a file of tensors"
                if path.exists()
                else "no such file; check the path"
            )
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from None


def first_bytes(path: Path) -> bytes:
    with opened(path) as file:
        start = file.read(64)
    if not start:
        raise InputError("the file is empty; write or copy it again")
    if start.startswith(b"version https://git-lfs"):
        raise InputError("this is a Git LFS pointer, not the file; run: git lfs pull")
    return start


def named_dtype(name: str) -> np.dtype[Any] | None:
    """The type that we, NumPy, ml_dtypes or PyTorch call so."""
    if fmt := find_format(name):
        return fmt.dtype
    if name == "float4_e2m1fn_x2":
        return E2M1_PAIR
    if name in (
        "float64",
        "bool",
        *(f"{kind}{width}" for kind in ("int", "uint") for width in (8, 16, 32, 64)),
    ):
        return np.dtype(name)
    return (
        np.dtype(getattr(ml_dtypes, name))
        if name.startswith("float8_") and hasattr(ml_dtypes, name)
        else None
    )


def described_dtype(description: object) -> tuple[np.dtype[Any], bool]:
    """The type that NumPy writes as '<f4' or the like, and whether it is big-endian."""
    if not isinstance(description, str) or not (match := _DESCRIPTION.fullmatch(description)):
        shown = f"{description:.20}" if isinstance(description, str) else "of a record"
        raise InputError(
            f"it holds the type {shown}; save plain arrays of real numbers, as np.savez(file, a=a, b=b) does"
        )
    return E5M2.dtype if match[1] == "f1" else np.dtype(match[1]), description[0] == ">"


def is_count(x: object) -> bool:
    return type(x) is int and 0 <= x < 1 << 63


def checked_bytes(shape: Any, dtype: np.dtype[Any]) -> int:
    """The size of an array whose shape came from a file."""
    if not (isinstance(shape, list | tuple) and len(shape) <= MAX_AXES and all(map(is_count, shape))):
        raise InputError(f"its shape is not up to {MAX_AXES} sizes of 0 or more; write it again")
    limit = min(MAX_TENSOR_BYTES, memory_bytes())
    if prod(filter(None, shape)) * dtype.itemsize > limit:
        raise InputError(
            f"its shape {list(shape)!s:.60} is over the limit of {limit / 2**30:.0f} GiB for a tensor "
            f"({MAX_TENSOR_BYTES >> 30} GiB, or this machine's memory); dump fewer rows"
        )
    return int(prod(shape) * dtype.itemsize)


def limit_inflation(size_bytes: int, stored_bytes: int) -> None:
    if size_bytes > max(MAX_INFLATED_BYTES, 100 * stored_bytes):
        raise InputError(
            f"its {stored_bytes:,} stored bytes would grow to {size_bytes:,}, which is over the limit of "
            f"{MAX_INFLATED_BYTES >> 30} GiB for such growth; store it uncompressed and contiguous"
        )


def read_exactly(file: IO[bytes], size_bytes: int) -> Array:
    assert isinstance(file, BufferedIOBase)
    data = np.empty(size_bytes, np.uint8)
    for start in range(0, size_bytes, _CHUNK_BYTES):
        part = data[start : start + _CHUNK_BYTES]
        if (count := file.readinto(part.data)) < len(part):
            raise InputError(
                f"truncated: it needs {size_bytes} bytes, but has {start + count}; write or copy it again"
            )
    return data


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def dense_strides(shape: Sequence[int], fortran: bool = False) -> list[int]:
    return [prod(shape[:axis] if fortran else shape[axis + 1 :]) for axis in range(len(shape))]


def as_array(
    data: Array, dtype: np.dtype[Any], shape: Sequence[int], strides: Sequence[int], big_endian: bool = False
) -> Array:
    """A view of bytes, which it may change. Strides count elements, and are kept: they hint at a layout."""
    if big_endian and dtype.itemsize > 1:
        data.view(f"u{4 if dtype.kind == 'U' else dtype.itemsize}").byteswap(inplace=True)
    steps = [
        step * dtype.itemsize * (size > 1 and 0 not in shape)
        for size, step in zip(shape, strides, strict=True)
    ]
    return np.ndarray(shape, dtype, data, strides=steps)
