"""Not PTX: tests for the values that make a decision of the assembler matter, where that is in doubt.

The first operand of each is its line in the PTX.
"""

import itertools
from collections.abc import Callable

from zeroulp.simulator.ptx.forms import Form, each
from zeroulp.simulator.ptx.jit.control import when
from zeroulp.simulator.ptx.jit.values import BOOL, S64, Value, constant, mask_of
from zeroulp.simulator.ptx.rounding import is_nan

_OF_A_NAN = "the machine code does not show the sign or payload of a NaN"
_OF_A_LOOK_UP = "it removed the look-up of an approximate function"


def _are_unequal_nans(*values: Value) -> Value:
    found = constant(0, BOOL)
    for a, b in itertools.combinations(values, 2):
        found |= is_nan(a) & is_nan(b) & (a.code != b.code)
    return found


def _is_ordinary(x: Value) -> Value:
    """For 0, infinity and NaN a table gives what correct rounding does."""
    return (abs(x) > 0) & (abs(x) < float("inf"))


def _has_inexact_reciprocal(x: Value) -> Value:
    return _is_ordinary(x) & ((x.code & 0x7FFFFF != 0) | (abs(x) > 2.0**126))


_TESTS: dict[str, tuple[Callable[..., Value], str]] = {
    "doubt.nan": (is_nan, _OF_A_NAN),
    "doubt.unequal_nans": (_are_unequal_nans, _OF_A_NAN),
    "doubt.argument": (_is_ordinary, _OF_A_LOOK_UP),
    "doubt.divisor": (_has_inexact_reciprocal, _OF_A_LOOK_UP),
}
REASONS = [_OF_A_NAN, _OF_A_LOOK_UP]
"""In the order of a launch's `doubted_lines`."""


def _doubt(name: str, form: Form) -> None:
    (test, reason), type = _TESTS[name], form.type(("f32", "f64"))
    line, *values = form.operands(*((3, 4) if test is _are_unequal_nans else (2,)))
    with when(mask_of(test(*(x.read(type) for x in values))) & form.mask):
        form.warp.launch.doubted_lines[REASONS.index(reason)] = line.read(S64)[0]


TABLE = each(_TESTS, _doubt)
