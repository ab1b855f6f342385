"""Files of pickles: plain ones, and the zip archive and the older format that `torch.save` writes."""

import io
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from zeroulp.conformance.dumps.readers.archives import Archive
from zeroulp.conformance.dumps.readers.base import Contents, opened, read_exactly
from zeroulp.conformance.dumps.readers.nesting import contents_of
from zeroulp.conformance.dumps.readers.pickles import read_pickle, read_pickles
from zeroulp.conformance.dumps.readers.torch_objects import Storages, read_old_format, require_inside
from zeroulp.simulator.formats import Array

OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def pickle_member(archive: Archive) -> str | None:
    return next((name for name in archive.members if name.partition("/")[2] == "data.pkl"), None)


def read_zip(archive: Archive, pickle_name: str) -> Contents:
    folder = pickle_name.removesuffix("data.pkl")

    def read(key: str, first: int, count: int) -> Array:
        with archive.open(name := f"{folder}data/{key}") as file:
            require_inside(first + count, archive.members[name].file_size)
            file.seek(first)
            return read_exactly(file, count)

    root, big_endian = read_pickle(io.BytesIO(archive.read(pickle_name))), False
    if f"{folder}byteorder" in archive.members:
        with archive.open(f"{folder}byteorder") as file:
            big_endian = file.read(3) == b"big"
    return contents_of(archive.path, root, Storages(read, big_endian))


def read_old(path: Path) -> Contents:
    with mapped(path) as content:
        return contents_of(path, *read_old_format(content, partial(opened, path)))


def read_plain(path: Path) -> Contents:
    with mapped(path) as content:
        return contents_of(path, read_pickles(content), Storages())


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap]:
    """A file whose `read` allocates no more than is there, whatever length a pickle claims."""
    with opened(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content
