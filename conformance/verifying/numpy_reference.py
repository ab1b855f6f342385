"""What a reference in NumPy does. Its operations cannot be changed, so its code is read as it runs."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import numpy as np

from zeroulp.conformance.verifying.callers import is_users
from zeroulp.conformance.verifying.habits import Habits
from zeroulp.simulator.ptx.places import Place
from zeroulp.simulator.ptx.shadows.planes import is_float

_NARROW_TYPES = (
    "float32",
    "float16",
    "bfloat16",
    "float8_",
    "float6_",
    "float4_",
    "single",
    "half",
    "f4",
    "f2",
)
_TO_WHOLE = ("round", "rint", "floor", "ceil", "trunc", "around", "fix", "int8", "uint8")


def _first_use(code: CodeType, words: tuple[str, ...]) -> Place | None:
    """As an attribute, a global or a string. A word that ends in `_` stands for all that start so."""
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_CONST") and isinstance(
            step.argval, str
        ):
            stem, separator, _ = step.argval.partition("_")
            if stem + separator in words:
                return Place(
                    code.co_filename, (step.positions and step.positions.lineno) or code.co_firstlineno
                )
    return None


def _is_narrow(x: object) -> bool:
    return isinstance(x, np.ndarray | np.generic) and is_float(np.asarray(x)) and x.itemsize < 8


@contextmanager
def reading(habits: Habits) -> Iterator[None]:
    seen = set[CodeType]()

    def on_event(frame: FrameType, event: str, result: Any) -> None:
        if event != "return" or (code := frame.f_code) in seen or not is_users(frame):
            return
        seen.add(code)
        holds_narrow = any(map(_is_narrow, (*frame.f_locals.values(), result)))
        whole_function = Place(code.co_filename, code.co_firstlineno) if holds_narrow else None
        habits.rounds = habits.rounds or _first_use(code, _NARROW_TYPES) or whole_function
        habits.quantises |= bool(_first_use(code, _TO_WHOLE))

    before = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(before if callable(before) else None)
