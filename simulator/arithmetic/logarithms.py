"""The GPU's logarithms: the `lg2.approx` instruction, and CUDA's `logf`, which does not use it."""

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.arithmetic.float32 import NAN, SMALLEST_NORMAL, add, cut_to_float32, fma, is_tiny, mul
from zeroulp.simulator.arithmetic.sfu_tables import FRACTION, LG2_FRACTION_BITS, table
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import Array

LN_2 = np.uint32(0x3F317218).view(np.float32)
LOG1P_TERMS = np.array(
    [
        0xBE055027,
        0x3E1039F6,
        0xBDF8CDCC,
        0x3E0F2955,
        0xBE2AD8B9,
        0x3E4CED0B,
        0xBE7FFF22,
        0x3EAAAA78,
        0xBF000000,
    ],
    np.uint32,
).view(np.float32)
_TWO_THIRDS = 0x3F2AAAAB


@in_default_mode
def lg2(x: ArrayLike, *, ftz: bool = True) -> Array:
    """`lg2.approx.ftz.f32`. The exponent joins the table's fraction, and the sum is cut toward zero.

    Without `ftz` a subnormal gives lg2(x·2^24) − 24.
    """
    x = np.asarray(x, np.float32)
    if not ftz:
        return np.where(is_tiny(x), add(lg2(mul(x, 2.0**24)), -24.0), lg2(x))
    code = x.view(np.int32).astype(np.int64)
    fixed = ((code >> 23) - 127 << LG2_FRACTION_BITS) + table("lg2")[code & FRACTION]
    exact = np.where(fixed < 0, fixed + 1, fixed) * 2.0**-LG2_FRACTION_BITS  # ones' complement
    return _with_special_cases(x, np.where(x == 1, np.float32(0), cut_to_float32(exact)), is_tiny(x))


@in_default_mode
def logf(x: ArrayLike) -> Array:
    """CUDA 13.0's `logf` without fast math: a polynomial in m − 1, for x = m·2^n and 2/3 ≤ m < 4/3."""
    x = np.asarray(x, np.float32)
    tiny = x < SMALLEST_NORMAL
    code = np.where(tiny, mul(x, 2.0**23), x).view(np.int32).astype(np.int64)
    n = code - _TWO_THIRDS >> 23
    m = add(np.asarray(code - (n << 23)).astype(np.int32).view(np.float32), -1.0)
    series = LOG1P_TERMS[0]
    for term in LOG1P_TERMS[1:]:
        series = fma(series, m, term)
    return _with_special_cases(x, fma(n - 23 * tiny, LN_2, fma(mul(m, series), m, m)), x == 0)


def _with_special_cases(x: Array, result: Array, is_zero: Array) -> Array:
    return np.select([is_zero, x == np.inf, x > 0], [np.float32(-np.inf), x, result], NAN)
