"""A layout's settings, checked and brought into one form."""

import numbers
import re
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.layouts.attention import HEAD_SIZES
from zeroulp.simulator.layouts.banks import Along
from zeroulp.simulator.models.parameters import Parameter

LONGEST_TEXT = 20_000
_LARGEST = 1 << 20
_SHAPES = ("shape", "tile")
_LISTS = ("active", "addresses", "offsets", "page_table", *_SHAPES)
_TEXTS = ("access", "memory")
_CHOICES = {
    "along": get_args(Along),
    "element_bytes": (1, 2, 4, 8, 16),
    "head_size": HEAD_SIZES,
    "raster": ("row", "column"),
}


def checked_setting(defaults: Mapping[str, Any], key: str, value: Any) -> Any:
    default, choices = defaults[key], _CHOICES.get(key, ())
    if value is None:
        return default
    if isinstance(value, np.ndarray | range):
        value = np.asarray(value).tolist()
    if key in _TEXTS:
        if not isinstance(value, str) or len(value) > LONGEST_TEXT:
            raise InputError(f"{key} is {value!r:.60}, but must be text of up to {LONGEST_TEXT:,} characters")
        return value
    is_several = isinstance(value, list | tuple) or (isinstance(value, str) and "," in value)
    if (key in _LISTS and not isinstance(default, int)) or (
        key == "swizzle" and "access" in defaults and is_several
    ):
        return _whole_numbers(key, value)
    value = Parameter(key, default, type(choices[0] if choices else default), choices).check(value)
    if isinstance(value, int) and not 0 <= value <= _LARGEST:
        raise InputError(f"{key} is {value!r:.60}, but must be from 0 to {_LARGEST}")
    return value


def _whole_numbers(key: str, value: Any) -> tuple[int | None, ...]:
    items = _typed_list(value) if isinstance(value, str) else value
    if key in _SHAPES and isinstance(items, numbers.Integral):
        items = [items]
    least = 1 if key in _SHAPES else -_LARGEST
    if isinstance(items, list | tuple) and all(
        key == "addresses" if x is None else isinstance(x, numbers.Integral) and least <= int(x) <= _LARGEST
        for x in items
    ):
        return tuple(None if x is None else int(x) for x in items)
    example = "128,64" if key in _SHAPES else "0,2,8-15"
    raise InputError(
        f"{key} is {value!r:.60}, but must be a list of whole numbers up to {_LARGEST}, such as {example}"
    )


def _typed_list(text: str) -> list[int | None] | None:
    """Such as `0,2,8-15`, `(16, 64)` or `128x64`. A lone - is a gap. None if it is no list."""
    items = list[int | None]()
    for part in re.split(
        r",|(?<=[1-9])\s*[x×]|(?<=\d0)\s*[x×]", text.strip().strip("()[]").removesuffix(",")
    ):
        if part.strip().lower() in ("-", "none", "null"):
            items.append(None)
        elif re.fullmatch(r"\s*-?\d{1,12}\s*", part):
            items.append(int(part))
        elif (ends := re.fullmatch(r"\s*(\d{1,3})[-–](\d{1,3})\s*", part)) and int(ends[1]) <= int(ends[2]):
            items += range(int(ends[1]), int(ends[2]) + 1)
        else:
            return None
    return items
