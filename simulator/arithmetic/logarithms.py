"""The GPU's logarithms: the `lg2.approx` instruction, and CUDA's `logf`, which does not use it."""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.arithmetic.float32 import NAN, SMALLEST_NORMAL, add, fma, mul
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
_TWO_THIRDS, _FRACTION, _FIXED_BITS = 0x3F2AAAAB, 0x7FFFFF, 36


@cache
def lg2_table() -> Array:
    """log2 of each value in [1, 2), in fixed point: 64 parabolas, with a squarer that drops low terms.

    The coefficients and the squares are fitted to an H100's results, all of which they give.
    """
    with np.load(Path(__file__).parent / "tables" / "lg2.npz") as stored:
        c0, c1, c2 = (stored[name].astype(np.int64)[:, None] for name in ("constant", "linear", "quadratic"))
        squares = np.cumsum(stored["square_steps"], dtype=np.int64)
    return np.asarray(c0 + c1 * np.arange(len(squares)) - c2 * squares >> 2).ravel()


@in_default_mode
def lg2(x: ArrayLike) -> Array:
    """`lg2.approx.ftz.f32`. The exponent joins the table's fraction, and the sum is cut toward zero."""
    x = np.asarray(x, np.float32)
    code = x.view(np.int32).astype(np.int64)
    fixed = ((code >> 23) - 127 << _FIXED_BITS) + lg2_table()[code & _FRACTION]
    exact = np.where(fixed < 0, fixed + 1, fixed) * 2.0**-_FIXED_BITS  # ones' complement
    cut = (np.asarray(exact).view(np.int64) & -1 << 29).view(np.float64).astype(np.float32)
    return _with_special_cases(x, np.where(x == 1, np.float32(0), cut), np.abs(x) < SMALLEST_NORMAL)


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
