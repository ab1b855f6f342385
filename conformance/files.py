"""Writing files so that a failure never leaves half of one, and a command replaces only what it wrote."""

import hashlib
import os
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from zeroulp.simulator.errors import InputError

_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_MAX_SIGNED_BYTES = 1 << 30


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}; choose another place") from None


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(_encoded(content))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give an empty file to write, which takes the place of `path` once it is whole."""
    path = Path(os.path.realpath(path))  # write through a link instead of replacing it
    _require_regular(path)
    make_folder(path.parent)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(exist_ok=False)
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # the safetensors library leaves a file that only its owner may read
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another place") from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def require_replaceable(
    path: Path, command: str, force: bool, is_its_own: Callable[[Path], bool] | None = None
) -> None:
    """Refuse to go on if writing `path` would lose anything but an earlier output of `command`.

    Without `is_its_own`, such an output is one that `signed` made and nobody has changed since.
    """
    _require_regular(path)
    if force or not os.path.exists(path) or not path.stat().st_size:
        return
    with suppress(OSError, InputError):
        if is_its_own(path) if is_its_own else _is_signed(path, command):
            return
    raise InputError(
        f"{path} exists, and is not as `zeroulp {command}` wrote it; "
        "choose another name, or replace it with --force"
    )


def signed(content: bytes | str, command: str) -> bytes:
    """A PNG, SVG or HTML file with a comment that holds the command's name and the digest of the rest."""
    content = _encoded(content)
    text = f"zeroulp {command} {hashlib.sha256(content).hexdigest()}".encode()
    if not content.endswith(_PNG_END):
        return content + b"<!-- " + text + b" -->\n"
    chunk = b"tEXtComment\0" + text
    framed = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    return content.removesuffix(_PNG_END) + framed + _PNG_END


def _is_signed(path: Path, command: str) -> bool:
    if path.stat().st_size > _MAX_SIGNED_BYTES:
        return False
    content = path.read_bytes()
    end = _PNG_END if content.endswith(_PNG_END) else b""
    return content == signed(content[: -len(signed(end, command))] + end, command)


def _require_regular(path: Path) -> None:
    if os.path.exists(path) and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file; give a file's name")


def _encoded(content: bytes | str) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content
