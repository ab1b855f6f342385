"""Records to JSON and back. The types in `results` say what a file must hold, and defaults fill its gaps.

The text itself goes through `json`. A file's name that is not UTF-8 has lone surrogates, which msgspec
neither writes nor reads.
"""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from zeroulp.conformance.results import FORMAT, Document, as_dict
from zeroulp.simulator.errors import InputError

_Record = TypeVar("_Record")

_ADVICE = "give the results.json that zeroulp run or check wrote"
_MAX_BYTES = 1 << 30


def to_json(record: object) -> str:
    return json.dumps(as_dict(record), indent=1, allow_nan=False) + "\n"


def from_json(text: str, kind: type[_Record]) -> _Record:
    return msgspec.convert(json.loads(text), kind)


def read_results(path: Path) -> tuple[bytes, Document]:
    """The file's bytes, and those of its fields that this release knows."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            reason = "not a results file" if path.exists() else "no such file"
            raise InputError(f"{path}: {reason}; {_ADVICE}")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError):
        raise InputError(f"{path}: not JSON, or cut short; {_ADVICE}") from None
    if not isinstance(stored, dict) or type(stored.get("format")) is not int:
        raise InputError(f"{path}: not a results file; {_ADVICE}")
    if stored["format"] != FORMAT:
        raise InputError(
            f"{path}: it has format {stored['format']!r:.20}, but this release reads {FORMAT}; update zeroulp"
        )
    try:
        return content, msgspec.convert(stored, Document)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{path}: damaged: {error!s:.160}; {_ADVICE}") from None
