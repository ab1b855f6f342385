"""The two containers that `torch.save` writes: a zip archive, and the older run of pickles and storages."""

import io
import mmap
import os
from pathlib import Path
from typing import Any

from zeroulp.conformance.readers.archives import Archive
from zeroulp.conformance.readers.base import Contents, checked_bytes, opened, read_exactly
from zeroulp.conformance.readers.pickles import Reference, read_pickle
from zeroulp.conformance.readers.torch_objects import Storages, element_bytes, find_entries, storage_of
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import U8, Array

OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def pickle_member(archive: Archive) -> str | None:
    return next((name for name in archive.members if name.partition("/")[2] == "data.pkl"), None)


def read_zip(archive: Archive, pickle_name: str) -> Contents:
    folder = pickle_name.removesuffix("data.pkl")

    def read(key: str, first: int, count: int) -> Array:
        with archive.open(name := f"{folder}data/{key}") as file:
            _require_inside(first + count, archive.members[name].file_size)
            file.seek(first)
            return read_exactly(file, count)

    with archive.open(pickle_name) as file:
        root = read_pickle(
            io.BytesIO(file.read(checked_bytes([archive.members[pickle_name].file_size], U8.dtype)))
        )
    big_endian = False
    if f"{folder}byteorder" in archive.members:
        with archive.open(f"{folder}byteorder") as file:
            big_endian = file.read(3) == b"big"
    return _contents(archive.path, root, Storages(read, big_endian))


def read_old(path: Path) -> Contents:
    references: list[Reference] = []
    places: dict[str, tuple[int, int]] = {}
    with opened(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        _magic, _version, _system, root, keys = (read_pickle(content, references) for _ in range(5))
        kinds = dict(filter(None, map(storage_of, references)))
        for key in keys if isinstance(keys, list) else ():
            if not isinstance(key, str) or (itemsize := element_bytes(kinds.get(key, ""))) is None:
                break  # its length is unknown, and so are the places of the rest
            size = int.from_bytes(content.read(8), "little") * itemsize
            if content.tell() + size > len(content):
                raise InputError("truncated: it ends inside a tensor; write or copy it again")
            places[key] = content.tell(), size
            content.seek(size, os.SEEK_CUR)

    def read(key: str, first: int, count: int) -> Array:
        if key not in places:
            raise InputError("its storage cannot be found; save it again in PyTorch's zip format")
        start, size = places[key]
        _require_inside(first + count, size)
        with opened(path) as file:
            file.seek(start + first)
            return read_exactly(file, count)

    return _contents(path, root, Storages(read))


def _require_inside(end: int, size: int) -> None:
    if end > size:
        raise InputError(f"truncated: it reaches byte {end} of a storage of {size}; write or copy it again")


def _contents(path: Path, root: Any, storages: Storages) -> Contents:
    entries = find_entries(root, storages)
    return Contents({path.stem: entries[""]}, lone=True) if list(entries) == [""] else Contents(entries)
