"""The special function unit's sine, cosine and hyperbolic tangent. None of them has a choice of flushing."""

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.arithmetic.float32 import NAN, cut_to_float32
from zeroulp.simulator.arithmetic.sfu_tables import FRACTION, table
from zeroulp.simulator.arithmetic.special_functions import exponent_and_fraction
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import Array

ONE_OVER_TWO_PI = float.fromhex("0x1.45f306p-3")
TURN_BITS = 25
"""Of an angle in fixed point. Two tell the quadrant, and the others index the table."""
TANH_EXPONENTS = range(-8, 3)
"""Below them tanh gives x itself, and above them ±1."""
TANH_DROPPED_BITS = (6, 6, 6, 5, 5, 4, 4, 4, 3, 2, 3)
"""For each of those exponents, how many low bits of the fraction change no result."""
TANH_STARTS = tuple(sum(1 << 23 - n for n in TANH_DROPPED_BITS[:row]) for row in range(len(TANH_EXPONENTS)))
"""Where each exponent's results start in the table."""


@in_default_mode
def sin(x: ArrayLike) -> Array:
    """`sin.approx.f32`, with or without `.ftz`. Infinity gives NaN."""
    x = np.asarray(x, np.float32)
    return _sine_of_magnitude(x, quadrants_ahead=0, negated=np.signbit(x))


@in_default_mode
def cos(x: ArrayLike) -> Array:
    """`cos.approx.f32`, with or without `.ftz`. Infinity gives NaN."""
    return _sine_of_magnitude(np.asarray(x, np.float32), quadrants_ahead=1, negated=np.False_)


def _sine_of_magnitude(x: Array, quadrants_ahead: int, negated: ArrayLike) -> Array:
    """|x| becomes turns by a product that is cut toward zero. The table holds the first quadrant."""
    radians = np.where(np.isfinite(x), np.abs(x), 0).astype(np.float64)
    turns = cut_to_float32(radians * ONE_OVER_TWO_PI)  # the product has 48 bits at most, so it is exact
    angle = np.asarray(turns % 1 * 2**TURN_BITS).astype(np.int32)
    quadrant = ((angle >> 23) + quadrants_ahead) % 4
    size = np.asarray(table("sin")[np.where(quadrant % 2, ~angle, angle) & FRACTION]).view(np.float32)
    return np.where(np.isfinite(x), np.where((quadrant >= 2) != negated, -size, size), NAN)


@in_default_mode
def tanh(x: ArrayLike) -> Array:
    """`tanh.approx.f32`. Below 2^-8 it gives x, subnormals too, and from 8 on ±1."""
    x = np.asarray(x, np.float32)
    exponent, fraction = exponent_and_fraction(x)
    row = np.clip(exponent - TANH_EXPONENTS.start, 0, len(TANH_EXPONENTS) - 1)
    index = np.take(TANH_STARTS, row) + (fraction >> np.take(TANH_DROPPED_BITS, row))
    size = np.where(exponent >= TANH_EXPONENTS.stop, 1, np.asarray(table("tanh")[index]).view(np.float32))
    return np.select([np.isnan(x), exponent < TANH_EXPONENTS.start], [NAN, x], np.copysign(size, x))
