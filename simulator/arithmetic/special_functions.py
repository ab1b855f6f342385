"""Powers, reciprocals, roots and divisions. With the tables, the rules here give all 2^32 results of an H100.

The unit itself flushes subnormals. A form without `.ftz` scales them into range first, and the result back.
Every NaN result is 0x7fffffff.
"""

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.arithmetic.float32 import NAN, fma, is_tiny, mul
from zeroulp.simulator.arithmetic.sfu_tables import FRACTION, ONE_BINADE, table
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import Array

LOG2_E_HIGH, LOG2_E_LOW, LOG2_E_OVER_252 = np.array([0x3FB8AA3B, 0x32A57060, 0x3BBB989D], np.uint32).view(
    np.float32
)
LARGEST_INVERTIBLE = 2.0**126
"""The reciprocal of anything larger is subnormal."""


def exponent_and_fraction(x: Array) -> tuple[Array, Array]:
    """The fields of a float32. The exponent is unbiased: -127 for a subnormal, and 128 for infinity."""
    return (x.view(np.int32) >> 23 & 0xFF) - 127, x.view(np.int32) & FRACTION


def _normal_or_zero(code: Array) -> Array:
    return np.asarray(code * (code >= ONE_BINADE), np.int32).view(np.float32)


@in_default_mode
def ex2(x: ArrayLike, *, ftz: bool = True) -> Array:
    """`ex2.approx.ftz.f32`. The input is cut to fixed point, whose fraction indexes the table.

    Without `ftz` it squares ex2(x/2) below -126, to reach the subnormals.
    """
    x = np.asarray(x, np.float32)
    if not ftz:
        root = ex2(mul(x, 0.5))
        return np.where(x < -126, mul(root, root), ex2(x))
    with np.errstate(invalid="ignore"):
        fixed = (np.fmin(np.abs(x), 128) * ONE_BINADE).astype(np.int32)
    # A negative input takes the ones' complement, or the two's where its fraction is zero.
    fixed = np.where(np.signbit(x), -fixed - (fixed & FRACTION != 0), fixed)
    code = table("ex2")[fixed & FRACTION] + ((fixed >> 23) - 1 << 23)
    return np.where(np.isnan(x), NAN, _normal_or_zero(code))


def exp2f(x: ArrayLike) -> Array:
    """CUDA's `exp2f` without fast math, which is `ex2.approx.f32`."""
    return ex2(x, ftz=False)


@in_default_mode
def expf(x: ArrayLike) -> Array:
    """CUDA's `expf` without fast math: 2^n · ex2(x·log2(e) − n), with n kept within the normal exponents."""
    position = np.fmin(np.fmax(fma(x, LOG2_E_OVER_252, 0.5).astype(np.float64), 0), 1)  # NaN gives 0
    n = np.floor(position * 252).astype(np.int32) - 126  # exact; on the GPU, an fma that rounds down
    rest = fma(x, LOG2_E_LOW, fma(x, LOG2_E_HIGH, -n))
    return mul(ex2(rest), np.ldexp(1.0, n))


@in_default_mode
def rcp(x: ArrayLike, *, ftz: bool = True) -> Array:
    """`rcp.approx.ftz.f32`. Subnormal inputs and results are flushed, and the sign is kept.

    Without `ftz` it is rcp(x·s)·s, for a power of two s that keeps both normal.
    """
    x = np.asarray(x, np.float32)
    if not ftz:
        scale = np.select([is_tiny(x), np.abs(x) > LARGEST_INVERTIBLE], [2.0**24, 0.25], 1)
        return mul(rcp(mul(x, scale)), scale)
    exponent, fraction = exponent_and_fraction(x)
    magnitude = np.where(is_tiny(x), np.inf, _normal_or_zero(table("rcp")[fraction] - (exponent << 23)))
    return np.where(np.isnan(x), NAN, np.copysign(magnitude, x))


@in_default_mode
def div_approx(a: ArrayLike, b: ArrayLike, *, ftz: bool = False) -> Array:
    """`div.approx.f32`: a·rcp(b). So a divisor above 2^126 gives zero, or NaN if a is infinite.

    Without `ftz`, a subnormal divisor first multiplies both by 2^24.
    """
    scale = 1.0 if ftz else np.where(is_tiny(b), 2.0**24, 1)
    return mul(mul(a, scale), rcp(mul(b, scale)), ftz=ftz)


@in_default_mode
def div_full(a: ArrayLike, b: ArrayLike, *, ftz: bool = False) -> Array:
    """`div.full.f32`, which is Triton's `/`: `div.approx`, but a divisor above 2^126 first quarters both."""
    scale = np.where(np.abs(np.asarray(b, np.float32)) > LARGEST_INVERTIBLE, 0.25, 1)
    return div_approx(mul(a, scale, ftz=ftz), mul(b, scale, ftz=ftz), ftz=ftz)


@in_default_mode
def sqrt(x: ArrayLike, *, ftz: bool = True) -> Array:
    """`sqrt.approx.ftz.f32`. A subnormal gives a zero of its sign, and other negative values give NaN."""
    x = np.asarray(x, np.float32)
    if not ftz:
        return np.where(is_tiny(x), mul(sqrt(mul(x, 2.0**24)), 2.0**-12), sqrt(x))
    index, quadruplings = _within_one_to_four(x)
    root = np.asarray(table("sqrt")[index] + (quadruplings << 23)).view(np.float32)
    return np.asarray(np.select([is_tiny(x), x == np.inf, x > 0], [np.copysign(0, x), x, root], NAN))


@in_default_mode
def rsqrt(x: ArrayLike, *, ftz: bool = True) -> Array:
    """`rsqrt.approx.ftz.f32`. A subnormal gives an infinity of its sign, and other negative values NaN."""
    x = np.asarray(x, np.float32)
    if not ftz:
        return np.where(is_tiny(x), mul(rsqrt(mul(x, 2.0**24)), 2.0**12), rsqrt(x))
    index, quadruplings = _within_one_to_four(x)
    root = np.asarray(table("rsqrt")[index] - (quadruplings << 23)).view(np.float32)
    return np.select([is_tiny(x), x == np.inf, x > 0], [np.copysign(np.inf, x), 0, root], NAN)


def _within_one_to_four(x: Array) -> tuple[Array, Array]:
    """For |x| = m·4^n with 1 ≤ m < 4: the place of m among the float32 values of that range, and n."""
    exponent, fraction = exponent_and_fraction(x)
    return (exponent & 1) << 23 | fraction, exponent >> 1
