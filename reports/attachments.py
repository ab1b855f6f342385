"""The plots and captures in a report's folder. A list of their digests tells them from the user's files."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from zeroulp.conformance.files import write_atomically
from zeroulp.simulator.errors import InputError

_LIST_NAME = ".zeroulp-files"
_SUFFIXES = {"plots": "png", "captures": "safetensors"}
_LINE = re.compile(r"^([0-9a-f]{64})  ((?:plots|captures)/[a-z0-9_-]+\.[a-z]+)$", re.MULTILINE)
_STEM_LENGTH = 100


def _listed(folder: Path) -> list[tuple[str, str]]:
    """Digests and names. A name comes twice where a report was interrupted."""
    with suppress(OSError):
        if (folder / _LIST_NAME).is_file():
            return _LINE.findall((folder / _LIST_NAME).read_text("ascii", "replace"))
    return []


def _has_digest(path: Path, digest: str) -> bool:
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == digest
    return False


def is_attachment(path: Path) -> bool:
    """Whether a report wrote this file, and nobody has changed it."""
    path = path.absolute()
    own_name = f"{path.parent.name}/{path.name}"
    return any(_has_digest(path, digest) for digest, name in _listed(path.parent.parent) if name == own_name)


class Attachments:
    """Those of a new report. Names are relative to the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._current = folder, dict[str, str]()
        self._earlier = {
            name: digest for digest, name in _listed(folder) if _has_digest(folder / name, digest)
        }

    @property
    def names(self) -> set[str]:
        return set(self._current)

    def retain(self, paths: Iterable[Path]) -> list[str]:
        """Carry over whichever of these files an earlier report wrote here. Gives their names."""
        wanted = set(map(os.path.realpath, paths))
        names = [name for name in self._earlier if os.path.realpath(self._folder / name) in wanted]
        self._current |= {name: self._earlier[name] for name in names}
        return names

    def add(self, kind: str, label: str, content: bytes) -> str:
        words = re.findall("[a-z0-9_]+", label.lower().replace(".safetensors", ""))
        stem = "-".join(words)[-_STEM_LENGTH:].strip("-")
        names = (f"{kind}/{stem}{f'-{n}' if n > 1 else ''}.{_SUFFIXES[kind]}" for n in count(1))
        name = next(filter(self._is_free, names))
        self._write(name, content)
        return name

    def copy(self, other: "Attachments", names: Iterable[str]) -> None:
        """Those of these files that a report left in another folder, where their names are free here."""
        for name in filter(self._is_free, other._earlier.keys() & names):
            self._write(name, (other._folder / name).read_bytes())

    def _write(self, name: str, content: bytes) -> None:
        digest = hashlib.sha256(content).hexdigest()
        if self._earlier.get(name) != digest:
            self._note(name, digest)  # first, so that an interruption leaves no file unlisted
            write_atomically(self._folder / name, content)
        self._current[name] = digest

    def _is_free(self, name: str) -> bool:
        return name not in self._current and (
            name in self._earlier or not os.path.lexists(self._folder / name)
        )

    def _note(self, name: str, digest: str) -> None:
        try:
            with (self._folder / _LIST_NAME).open("a", encoding="ascii") as file:
                file.write(f"{digest}  {name}\n")
        except OSError as error:
            raise InputError(
                f"cannot write in {self._folder}: {error.strerror}; choose another place"
            ) from None

    def drop_earlier(self) -> None:
        for name in self._earlier.keys() - self._current.keys():
            if _has_digest(path := self._folder / name, self._earlier[name]):
                try:
                    path.unlink()
                except OSError as error:
                    raise InputError(f"cannot delete the stale {path}: {error.strerror}") from None
                with suppress(OSError):  # other files are still in it
                    path.parent.rmdir()
        lines = (f"{digest}  {name}\n" for name, digest in sorted(self._current.items()))
        write_atomically(self._folder / _LIST_NAME, "".join(lines))
