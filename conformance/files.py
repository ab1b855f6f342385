"""Writing files so that a failure never leaves half of one."""

import os
import uuid
from pathlib import Path

from zeroulp.simulator.errors import InputError


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}; choose another place") from None


def write_atomically(path: Path, content: bytes | str) -> None:
    path = Path(os.path.realpath(path))  # write through a link instead of replacing it
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file; give a file's name")
    make_folder(path.parent)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another place") from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()
