""".npy and .npz. NumPy's own loader cannot read back the header that it writes for e5m2."""

import ast
import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from zeroulp.conformance.readers.archives import Archive
from zeroulp.conformance.readers.base import (
    Contents,
    as_array,
    checked_bytes,
    dense_strides,
    opened,
    read_exactly,
)
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import E5M2, Array

NPY_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 16
_DESCRIPTION = re.compile(r"[<>|=]?(b1|[iuf][1248]|V[124]|U[1-9][0-9]{0,4})")


def read_npy(path: Path) -> Contents:
    return Contents({path.stem: partial(_read_array, partial(opened, path))}, lone=True)


def read_npz(archive: Archive) -> Contents:
    names = [name for name in archive.members if name.endswith(".npy") and not name.startswith("__MACOSX/")]
    return Contents({name[:-4]: partial(_read_array, partial(archive.open, name)) for name in names})


def described_dtype(description: object) -> tuple[np.dtype[Any], bool]:
    """The type that NumPy writes as '<f4' or the like, and whether it is big-endian."""
    if not isinstance(description, str) or not (match := _DESCRIPTION.fullmatch(description)):
        shown = f"{description:.20}" if isinstance(description, str) else "a record"
        kind = "Python objects, which are never loaded" if "O" in shown else f"the type {shown}"
        raise InputError(
            f"it holds {kind}; save plain arrays of real numbers, as np.savez(file, a=a, b=b) does"
        )
    return E5M2.dtype if match[1] == "f1" else np.dtype(match[1]), description[0] == ">"


def _read_array(open_file: Callable[[], AbstractContextManager[IO[bytes]]]) -> Array:
    with open_file() as file:
        header = _read_header(file)
        (dtype, big_endian), shape = described_dtype(header["descr"]), header["shape"]
        data = read_exactly(file, checked_bytes(shape, dtype))
        if file.read(1):  # this also has a zip member's checksum tested
            raise InputError(
                f"oversized: more follows the {len(data)} bytes of its shape; save one array a file"
            )
    return as_array(data, dtype, shape, dense_strides(shape, header["fortran_order"]), big_endian)


def _read_header(file: IO[bytes]) -> dict[str, Any]:
    start, header = file.read(8), None
    if start[:-1] in (NPY_MAGIC + bytes([version]) for version in (1, 2, 3)):
        length = int.from_bytes(file.read(2 if start[6] == 1 else 4), "little")
        text = file.read(length) if length <= _MAX_HEADER_BYTES else b""
        try:
            with warnings.catch_warnings(action="ignore"):  # of odd escapes in damaged text
                header = ast.literal_eval(text.decode("latin-1"))
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            header = None
    if not (
        isinstance(header, dict)
        and header.keys() == {"descr", "shape", "fortran_order"}
        and isinstance(header["fortran_order"], bool)
    ):
        raise InputError("its .npy header is truncated or damaged; write or copy it again")
    return header
