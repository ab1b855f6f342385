"""Reading results.json. The records in `results` say what it must hold, and their defaults fill the gaps."""

import json
import math
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from zeroulp.conformance.results import FORMAT, CacheError, Curve, Document, ErrorProfile, MismatchMap, Result
from zeroulp.simulator.errors import InputError

_ADVICE = "give the results.json that zeroulp run or check wrote"
_MAX_BYTES = 1 << 30
_MAX_MAP_CELLS = 1024  # along each axis
_hints = cache(get_type_hints)


def _is_drawable(where: MismatchMap) -> bool:
    pairs = [where.shape, where.cell, where.tile or [1, 1]]
    if not all(len(pair) == 2 and min(pair) > 0 for pair in pairs):
        return False
    grid = [-(-size // step) for size, step in zip(where.shape, where.cell, strict=True)]
    inside = [len(cell) == 3 and cell[0] < grid[0] and cell[1] < grid[1] for cell in where.cells]
    return max(grid) <= _MAX_MAP_CELLS and bool(inside) and all(inside)


_RULES: dict[type, Callable[[Any], bool]] = {
    Document: lambda document: bool(document.results),
    Result: lambda result: result.status != "exact" or not result.mismatches,
    ErrorProfile: lambda profile: profile.sampled > 0,
    MismatchMap: _is_drawable,
    Curve: lambda curve: len(curve.k) == len(curve.error) > 0 and min(*curve.k, *curve.error) > 0,
    CacheError: lambda row: len(row.lengths) == len(row.quantisation) == len(row.arithmetic) > 0,
}
"""What drawing relies on, beyond the types."""


def read_results(path: Path) -> tuple[bytes, dict[str, Any]]:
    """The file's bytes, and its object with every field that this release knows and no other."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise InputError(
                f"{path}: {'not a results file' if path.exists() else 'no such file'}; {_ADVICE}"
            )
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
        return content, _conform(stored, Document, "")
    except ValueError as error:
        raise InputError(f"{path}: damaged: {error}; {_ADVICE}") from None


def _conform(value: Any, kind: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if is_dataclass(kind) and isinstance(value, dict):
        return _record(value, kind, where)
    if origin is list and isinstance(value, list):
        return [_conform(item, arguments[0], f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _conform(item, arguments[1], f"{where}[{key!r:.30}]") for key, item in value.items()}
    if origin in (Union, UnionType):
        if value is not None and arguments[1:] == (NoneType,):
            return _conform(value, arguments[0], where)
        if any(_is_plain(value, choice) for choice in arguments):
            return value
    if kind is Any or (origin is Literal and value in arguments) or _is_plain(value, kind):
        return value
    raise ValueError(f"{where} cannot be {value!r:.30}")


def _is_plain(value: Any, kind: Any) -> bool:
    if kind is float:
        return abs(value) < 2**64 if type(value) is int else type(value) is float and math.isfinite(value)
    if kind is int:  # every whole number in the file is a count or an index
        return type(value) is int and 0 <= value < 2**64
    return type(value) is kind


def _record(stored: dict[str, Any], kind: Any, where: str) -> dict[str, Any]:
    record = {}
    for field in fields(kind):
        place = f"{where}.{field.name}".lstrip(".")
        if field.name in stored:
            record[field.name] = _conform(stored[field.name], _hints(kind)[field.name], place)
        elif field.default is not MISSING:
            record[field.name] = field.default
        elif field.default_factory is not MISSING:
            default = field.default_factory
            record[field.name] = _record({}, default, place) if is_dataclass(default) else default()
        else:
            raise ValueError(f"{place} is missing")
    if kind in _RULES and not _RULES[kind](kind(**record)):
        raise ValueError(f"the values of {where or 'the file'} do not fit together")
    return record
