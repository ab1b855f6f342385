"""The plots and captures in a report's folder. A list of their digests tells them from the user's files."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from zeroulp.conformance.files import make_folder, write_atomically
from zeroulp.simulator.errors import InputError

LIST_NAME = ".zeroulp-files"
_LINE = re.compile(r"^([0-9a-f]{64})  ((?:plots|captures)/[a-z0-9_-]+\.[a-z]+)$", re.MULTILINE)
_STEM_LENGTH = 100


def _listed(folder: Path) -> list[tuple[str, str]]:
    """Digests and names. A name comes twice where a report was interrupted."""
    with suppress(OSError):
        if (folder / LIST_NAME).is_file():
            return _LINE.findall((folder / LIST_NAME).read_text("ascii", "replace"))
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


def ignore_in_git(folder: Path, patterns: Iterable[str]) -> None:
    """Give the folder a .gitignore, unless it has one."""
    if not os.path.lexists(path := folder / ".gitignore"):
        lines = ["# Written by zeroulp. Empty this file to commit what it names.", "/.gitignore", *patterns]
        write_atomically(path, "\n".join(lines) + "\n")


def add_capture(folder: Path, label: str, content: bytes) -> str:
    """Save a failure under a name that no other file has, unless it is saved already. Gives that name."""
    make_folder(folder / "captures")
    ignore_in_git(folder / "captures", ["/failed-*.safetensors"])
    names = _names("captures/failed-", label, "safetensors")
    while not _reserve(folder / (name := next(names))):
        if _holds(folder / name, content):
            return name
    try:
        _write(folder, name, content)
    finally:
        if not (folder / name).stat().st_size:
            (folder / name).unlink()
    return name


def replace_plots(folder: Path, plots: Iterable[tuple[str, bytes]]) -> None:
    """Delete the plots of earlier reports, and save these under their labels."""
    for digest, name in _listed(folder):
        if name.startswith("plots/") and _has_digest(path := folder / name, digest):
            try:
                path.unlink()
            except OSError as error:
                raise InputError(f"cannot delete the stale {path}: {error.strerror}") from None
            with suppress(OSError):  # other files are still in it
                path.parent.rmdir()
    kept = (f"{digest}  {name}\n" for digest, name in _listed(folder) if os.path.lexists(folder / name))
    write_atomically(folder / LIST_NAME, "".join(kept))
    for label, png in plots:
        free = (name for name in _names("plots/", label, "png") if not os.path.lexists(folder / name))
        _write(folder, next(free), png)


def _names(prefix: str, label: str, suffix: str) -> Iterator[str]:
    words = re.findall("[a-z0-9_]+", label.lower().replace(".safetensors", ""))
    stem = "-".join(words)[-_STEM_LENGTH:].strip("-")
    return (f"{prefix}{stem}{f'-{n}' if n > 1 else ''}.{suffix}" for n in count(1))


def _reserve(path: Path) -> bool:
    """Make an empty file unless the name is taken, in one step, since another run may want the same name."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another place") from None
    return True


def _holds(path: Path, capture: bytes) -> bool:
    """Whether the file is this capture. Its bytes may differ, as safetensors shuffles the header's keys."""
    end = 8 + int.from_bytes(capture[:8], "little")
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size == len(capture):
            saved = path.read_bytes()
            same_header = saved[:8] == capture[:8] and json.loads(saved[8:end]) == json.loads(capture[8:end])
            return same_header and saved[end:] == capture[end:]
    return False


def _write(folder: Path, name: str, content: bytes) -> None:
    try:  # the list first, so that an interruption leaves no file unlisted
        with (folder / LIST_NAME).open("a", encoding="ascii") as file:
            file.write(f"{hashlib.sha256(content).hexdigest()}  {name}\n")
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}; choose another place") from None
    write_atomically(folder / name, content)
