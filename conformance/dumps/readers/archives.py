"""Zip archives, which .npz and .pt files both are."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from zeroulp.conformance.dumps.readers.base import MAX_ENTRIES, checked_bytes, limit_inflation, opened
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import U8

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError)
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""Python unpacks the others with no bound on memory."""


@contextmanager
def _unzipped(path: Path) -> Iterator[zipfile.ZipFile]:
    with opened(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(
                f"the archive is truncated or damaged ({error!s:.80}); write or copy it again"
            ) from None


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        with _unzipped(path) as archive:
            self.members = {member.filename: member for member in archive.infolist()}
        if len(self.members) > MAX_ENTRIES:
            raise InputError(f"it has over the limit of {MAX_ENTRIES:,} members; save only what is needed")

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        if (member := self.members.get(name)) is None:
            raise InputError(f"the archive lacks its member {name!r:.60}; write it again")
        if member.compress_type not in _METHODS:
            raise InputError("it is compressed by another method than deflate; save it again uncompressed")
        with _unzipped(self.path) as archive:
            limit_inflation(member.file_size, min(member.compress_size, self.path.stat().st_size))
            with archive.open(name) as file:
                yield file

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read(checked_bytes([self.members[name].file_size], U8.dtype))

    def first_bytes(self) -> dict[str, bytes]:
        """How each member begins. One that cannot be read gives no bytes here, and its error from `open`."""
        starts = dict.fromkeys(self.members, b"")
        with _unzipped(self.path) as archive:
            for name, member in self.members.items():
                if member.compress_type in _METHODS:
                    with suppress(*_DAMAGE, OSError), archive.open(name) as file:
                        starts[name] = file.read(64)
        return starts
