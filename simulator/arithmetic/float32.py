"""Float32 arithmetic as a GPU does it: one rounding to nearest even, and every NaN is 0x7fffffff.

With `ftz` a subnormal input counts as a zero of its sign. The exact result is then rounded to 24 bits as if
the exponent had no bound, and becomes a zero of its sign if that is below 2^-126. Measured on H100.
"""

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import F32, Array

SMALLEST_NORMAL = 2.0**-126
NAN = np.uint32(F32.nan_code or 0).view(np.float32)
FLOAT32_BITS_OF_FLOAT64 = -1 << 29

# Halfway between 2^-126 and the 24-bit value below it. The tie itself goes up, to the even neighbour.
_FLUSH_BELOW = SMALLEST_NORMAL * (1 - 2.0**-25)


@in_default_mode
def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike, *, ftz: bool = False) -> Array:
    """`fma.rn.f32`: a·b + c, rounded once."""
    with np.errstate(all="ignore"):
        x, y, z = (np.asarray(v, np.float32).astype(np.float64) for v in (a, b, c))
        if ftz:
            x, y, z = (_flush(v, SMALLEST_NORMAL) for v in (x, y, z))
        total = sum_to_odd(x * y, z)  # the product has 48 bits at most, so it is exact
        if ftz:
            total = _flush(total, _FLUSH_BELOW)
        return np.where(np.isnan(total), NAN, total.astype(np.float32))


def add(a: ArrayLike, b: ArrayLike, *, ftz: bool = False) -> Array:
    """`add.rn.f32`."""
    return fma(a, 1.0, b, ftz=ftz)


def mul(a: ArrayLike, b: ArrayLike, *, ftz: bool = False) -> Array:
    """`mul.rn.f32`."""
    return fma(a, b, -0.0, ftz=ftz)  # adding -0 changes nothing, not even the sign of a zero


@in_default_mode
def div(a: ArrayLike, b: ArrayLike) -> Array:
    """`div.rn.f32`."""
    with np.errstate(all="ignore"):
        quotient = np.asarray(a, np.float32) / np.asarray(b, np.float32)
    return np.where(np.isnan(quotient), NAN, quotient)


def is_tiny(x: ArrayLike) -> Array:
    """Whether a float32 is zero or subnormal."""
    return np.asarray(np.abs(np.asarray(x, np.float32)) < SMALLEST_NORMAL)


def cut_to_float32(x: Array) -> Array:
    """Float64 values, cut toward zero to 24 bits."""
    return (np.asarray(x).view(np.int64) & FLOAT32_BITS_OF_FLOAT64).view(np.float64).astype(np.float32)


def _flush(x: Array, below: float) -> Array:
    return np.where(np.abs(x) < below, np.copysign(0.0, x), x)


def sum_to_odd(x: Array, y: Array) -> Array:
    """x + y, with an inexact sum moved to its odd neighbour so that a second rounding stays correct."""
    total = np.asarray(x + y)
    from_y = total - x
    error = (x - (total - from_y)) + (y - from_y)  # Knuth's two-sum: exact
    even = (total.view(np.int64) & 1) == 0
    move = even & (error != 0) & np.isfinite(total)
    return np.where(move, np.nextafter(total, np.copysign(np.inf, error)), total)
