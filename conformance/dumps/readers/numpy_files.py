""".npy and .npz. NumPy's own loader cannot read back the header that it writes for e5m2."""

import ast
import io
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import IO, Any

from zeroulp.conformance.dumps.readers.archives import Archive
from zeroulp.conformance.dumps.readers.base import (
    Contents,
    Entry,
    add_entry,
    as_array,
    checked_bytes,
    dense_strides,
    described_dtype,
    first_bytes,
    opened,
    read_exactly,
    unreadable,
)
from zeroulp.conformance.dumps.readers.nesting import contents_of, find_entries
from zeroulp.conformance.dumps.readers.pickles import read_pickle
from zeroulp.conformance.dumps.readers.torch_files import mapped
from zeroulp.conformance.dumps.readers.torch_objects import Storages
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array

NPY_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 16
_OBJECTS = b"{'descr': '|O'"


def read_npy(path: Path) -> Contents:
    if _OBJECTS not in first_bytes(path):
        return Contents({path.stem: partial(_read_array, partial(opened, path))}, lone=True)
    with mapped(path) as content:
        return contents_of(path, _read_objects(content), Storages())


def read_npz(archive: Archive) -> Contents:
    entries: dict[str, Entry] = {}
    for member, start in archive.first_bytes().items():
        if member.startswith("__MACOSX/") or member.endswith("/"):
            continue
        name = member.removesuffix(".npy")
        found: dict[str, Entry] = {name: partial(_read_array, partial(archive.open, member))}
        if _OBJECTS in start:
            try:
                found = find_entries(_read_objects(io.BytesIO(archive.read(member))), Storages(), name)
            except InputError as error:
                found = {name: unreadable(str(error))}
        for key, entry in found.items():
            add_entry(entries, key, entry)
    return Contents(entries)


def _read_objects(file: Any) -> Any:
    """An object array, such as NumPy makes of a dict, is stored as a pickle."""
    _read_header(file)
    root = read_pickle(file)
    if file.read(1):
        raise InputError("oversized: more follows its objects; save one array a file")
    return root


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
