"""The special function unit. Its tables are measurements; with the rules here they give all 2^32 results."""

import io
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.arithmetic.float32 import NAN, fma, mul
from zeroulp.simulator.arithmetic.logarithms import lg2, logf
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import Array

Op = Literal["ex2.approx.ftz", "rcp.approx.ftz", "exp2f", "expf", "lg2.approx.ftz", "logf"]

LOG2_E_HIGH, LOG2_E_LOW, LOG2_E_OVER_252 = np.array([0x3FB8AA3B, 0x32A57060, 0x3BBB989D], np.uint32).view(
    np.float32
)
TABLES = Path(__file__).parent / "tables" / "sfu.npz"
_FRACTION, _INFINITY, _ONE_BINADE = 0x7FFFFF, 0x7F800000, 1 << 23


@cache
def table(name: str) -> Array:
    """The bits that a function gives for each input of one period, measured on an H100.

    For `ex2` and `rcp` those are the 2^23 inputs in [1, 2).
    """
    with np.load(TABLES if name in ("ex2", "rcp") else TABLES.with_name("mufu.npz")) as stored:
        if name in stored:  # of a 16-bit function, by the input's bits
            return np.asarray(stored[name])
        results = np.concatenate([stored[f"{name}_first"].astype(np.int32).ravel(), stored[f"{name}_steps"]])
    return np.cumsum(results, out=results)


def pack_tables(tables: Mapping[str, Array]) -> bytes:
    """The file that `table` reads. Neighbouring results differ by a few units, which compresses well."""
    arrays: dict[str, Any] = {}
    file = io.BytesIO()
    for name, results in tables.items():
        steps = np.diff(results.view(np.int32))
        small = np.abs(steps).max() < 128
        arrays |= {
            f"{name}_first": results.view(np.uint32)[0],
            f"{name}_steps": steps.astype(np.int8 if small else np.int32),
        }
    np.savez_compressed(file, **arrays)
    return file.getvalue()


@in_default_mode
def ex2(x: ArrayLike) -> Array:
    """`ex2.approx.ftz.f32`. The input is cut to fixed point, whose fraction indexes the table."""
    x = np.asarray(x, np.float32)
    with np.errstate(invalid="ignore"):
        fixed = (np.fmin(np.abs(x), 128) * _ONE_BINADE).astype(np.int32)
    # A negative input takes the ones' complement, or the two's where its fraction is zero.
    fixed = np.where(np.signbit(x), -fixed - (fixed & _FRACTION != 0), fixed)
    code = table("ex2")[fixed & _FRACTION] + ((fixed >> 23) - 1 << 23)
    return np.where(np.isnan(x), NAN, np.asarray(code * (code >= _ONE_BINADE)).view(np.float32))


@in_default_mode
def rcp(x: ArrayLike) -> Array:
    """`rcp.approx.ftz.f32`. Subnormal inputs and results are flushed, and the sign is kept."""
    x = np.asarray(x, np.float32)
    field = x.view(np.int32) & _INFINITY
    code = table("rcp")[x.view(np.int32) & _FRACTION] - (field - 127 * _ONE_BINADE)
    magnitude = np.where(field == 0, np.int32(_INFINITY), code * (code >= _ONE_BINADE)).view(np.float32)
    return np.where(np.isnan(x), NAN, np.copysign(magnitude, x))


@in_default_mode
def exp2f(x: ArrayLike) -> Array:
    """CUDA's `exp2f` without fast math. Below -126 it squares ex2(x/2), to reach the subnormals."""
    root = ex2(mul(x, 0.5))
    return np.where(np.asarray(x, np.float32) < -126, mul(root, root), ex2(x))


@in_default_mode
def expf(x: ArrayLike) -> Array:
    """CUDA's `expf` without fast math: 2^n · ex2(x·log2(e) − n), with n kept within the normal exponents."""
    position = np.fmin(np.fmax(fma(x, LOG2_E_OVER_252, 0.5).astype(np.float64), 0), 1)  # NaN gives 0
    n = np.floor(position * 252).astype(np.int32) - 126  # exact; on the GPU, an fma that rounds down
    rest = fma(x, LOG2_E_LOW, fma(x, LOG2_E_HIGH, -n))
    return mul(ex2(rest), np.ldexp(1.0, n))


def evaluate(op: Op, x: Array) -> Array:
    return (ex2, rcp, exp2f, expf, lg2, logf)[get_args(Op).index(op)](x)
