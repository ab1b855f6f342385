"""What a float constant was rounded from. A guess that is wrong costs only time: see `Setting.nudged`."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from zeroulp.simulator.formats import FORMATS

_LOG2_E = 1 / math.log(2)
_KNOWN = (
    *(
        _LOG2_E,
        math.log(2),
        math.log(10),
        1 / math.log(10),
        math.log2(10),
        math.log10(2),
        math.pi,
        1 / math.pi,
    ),
    *(math.sqrt(2), math.sqrt(2 / math.pi), 1 / math.sqrt(math.pi), 0.044715 * math.sqrt(2 / math.pi)),
    *(3 * 0.044715 * math.sqrt(2 / math.pi), _LOG2_E * math.sqrt(2)),
)
"""Each also stands for its products with powers of two."""
_RESTS_OF_LOG2_E = np.array([0x32A57060, 0x32A55E34], np.uint32).view(np.float32).tolist()
"""`expf` and `powf` add one to the float32 of log2(e), which is already taken for the whole."""
_MOST_WHOLE = 1 << 17
_DIGITS_OF_A_DECAY = 4
_LEAST_EVERYDAY = 2.0**-50


class Constant(NamedTuple):
    value: float
    format: str
    unrounded: float | None = None
    """Where that is known."""

    @property
    def last_place(self) -> float:
        fmt = FORMATS[self.format]
        return math.ldexp(1, max(math.frexp(self.value)[1] - 1, fmt.min_exponent) - fmt.fraction_bits)

    @property
    def is_long(self) -> bool:
        """Whether it has so many significant bits that it was probably rounded."""
        if not math.isfinite(self.value) or (self.value.is_integer() and abs(self.value) <= 2**24):
            return False
        if self.unrounded is not None:
            return self.unrounded != self.value
        low_bits = self.value / self.last_place % 2 ** (FORMATS[self.format].fraction_bits // 2 + 1)
        return bool(low_bits or self.complement)

    @property
    def complement(self) -> float | None:
        """The size that is meant, if the compiler took a short decimal from 1, as in `1 - 0.999f`."""
        rest = 1 - abs(self.value)
        decimal = round(rest, _DIGITS_OF_A_DECAY)
        is_folded = self.format == "f32" and 0.5 < rest == float(np.float32(decimal)) != decimal
        return 1 - decimal if is_folded else None

    def is_rounded_from(self, size: float) -> bool:
        return abs(size - abs(self.value)) <= self.last_place * 0.51


@cache
def meant_by(constant: Constant) -> float:
    """The simplest number that rounds to it."""
    if constant.unrounded:
        divisor = Constant(float(np.float32(1 / constant.unrounded)), "f32")
        is_reciprocal = 1 / divisor.value == constant.unrounded
        return 1 / meant_by(divisor) if is_reciprocal and divisor.is_long else constant.unrounded
    size = abs(constant.value)
    if size in _RESTS_OF_LOG2_E:
        return 0.0
    if constant.complement:
        return math.copysign(constant.complement, constant.value)
    decimals = [float(f"{size:.{digits}g}") for digits in range(1, 10)]
    known = [math.ldexp(x, round(math.log2(size / x))) for x in _KNOWN]
    wholes = [
        (top, power, round((top / size) ** power))
        for top in (1, _LOG2_E)
        for power in (1, 2)
        if 1e-6 < size < 2
    ]
    fractions = [top / n ** (1 / power) for top, power, n in wholes if 0 < n < _MOST_WHOLE]
    short = FORMATS[constant.format].fraction_bits // 5
    guesses = (*decimals[:short], *known, *fractions, *decimals[short:], size)
    return math.copysign(next(filter(constant.is_rounded_from, guesses)), constant.value)


def seeming_floats(code: int, bits: int) -> Iterator[Constant]:
    """The rounded floats of an everyday size that an integer's bits may stand for."""
    is_pair = bits == 32 and code >> 16 & 0xFFFF == code & 0xFFFF
    for format in ("f16", "bf16") if bits == 16 or is_pair else ("f32",):
        constant = Constant(float_of(code % 2**32, 32, format), format)
        least = max(_LEAST_EVERYDAY, 2.0 ** FORMATS[format].min_exponent)
        if bits <= 32 and constant.is_long and least <= abs(constant.value) < _MOST_WHOLE:
            yield constant


def is_cut_short(number: float, rounded: Constant) -> bool:
    """Whether it seems to have only the digits that its float32 needs, as 1.44269504 or an eighth of that.

    Any other is exact, be it a short decimal or worked out in float64.
    """

    def has_digits(x: float, count: int) -> bool:
        return float(f"{x:.{count}g}") == x

    if number == rounded.value or (has_digits(number, 12) and not has_digits(number, 6)):
        return True
    simplest = meant_by(rounded)
    return not has_digits(simplest, 9) and not math.isclose(number, simplest, rel_tol=2.0**-48)


def float_of(code: int, float_bits: int, type: str, element: int = 0) -> float:
    """An immediate operand, or one element of it, as an instruction of this type reads it."""
    stem = type.removesuffix("x2")
    if stem in ("f16", "bf16"):
        return float(np.array(code >> 16 * element & 0xFFFF, np.uint16).view(FORMATS[stem].dtype))
    if not float_bits:
        return float(code)
    with np.errstate(over="ignore"):
        return float(
            np.array(code, f"u{float_bits // 8}").view(f"f{float_bits // 8}").astype(f"f{int(stem[1:]) // 8}")
        )
