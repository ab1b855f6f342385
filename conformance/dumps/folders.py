"""The walk through a folder of dumps, and which of its files could hold one."""

import errno
import mimetypes
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from zeroulp.conformance.dumps.unused import holds_numbers, is_numbers
from zeroulp.simulator.errors import InputError

_LOOK_BYTES = 1 << 16


def folders_under(top: Path, is_left_out: Callable[[Path], bool]) -> Iterator[Path]:
    """Each folder once, through links too, but for one that leads back up."""
    seen = set[Path]()
    for folder, children, _ in os.walk(top, onerror=_refuse, followlinks=True):
        real = Path(folder).resolve()
        if real in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = [
            name
            for name in sorted(children)
            if not (real.is_relative_to(Path(folder, name).resolve()) or is_left_out(Path(folder, name)))
        ]
        yield Path(folder)


def files_in(folder: Path) -> list[Path]:
    """Without macOS's side files, and links that lead only to each other."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        _refuse(error)
    return [x for x in paths if not (x.name.startswith("._") or os.path.isdir(x) or _is_circular(x))]


def could_hold_tensors(path: Path, top: Path, describes_a_dump: bool) -> bool:
    """For a file whose suffix tells nothing. Only prose, pictures and tools' hidden files could not.

    Where it `describes_a_dump`, JSON with any number in it counts. Elsewhere it takes a list of numbers.
    """
    hidden = any(part.startswith(".") or part == "__pycache__" for part in path.relative_to(top).parts)
    if hidden or (mimetypes.guess_type(path.name)[0] or "").startswith(("image/", "application/pdf")):
        return False
    try:
        if not path.is_file():
            return True
        with path.open("rb") as file:
            start = file.read(_LOOK_BYTES)
    except OSError:
        return True
    if re.search(rb"[\0-\6\x0e-\x1a]", start):
        return True
    text = start.decode(errors="replace")
    if "\ufffd" in text[:-3] and path.suffix.lower() not in (".txt", ".md", ".log"):
        return True
    if text.lstrip().startswith(("{", "[")) and path.suffix.lower() == ".json":
        return holds_numbers(text) if describes_a_dump else bool(re.search(r"\[\s*\[\s*-?\d", text))
    lines = text.splitlines()
    return is_numbers(" ".join(lines[1:-1] or lines))  # a table may have a heading, and be cut short here


def _is_circular(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def _refuse(error: OSError) -> NoReturn:
    raise InputError(f"{error.filename}: cannot be read: {error.strerror}") from None
