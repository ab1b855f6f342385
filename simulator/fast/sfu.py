"""The Numba form of the special functions that our models use. Tests hold it equal to the definitions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.arithmetic import sfu_operations
from zeroulp.simulator.arithmetic.logarithms import LN_2, LOG1P_TERMS
from zeroulp.simulator.arithmetic.sfu_tables import FRACTION, ONE_BINADE, table
from zeroulp.simulator.arithmetic.special_functions import LOG2_E_HIGH, LOG2_E_LOW, LOG2_E_OVER_252
from zeroulp.simulator.fast.common import compiled, fused
from zeroulp.simulator.formats import Array

_NAN_BITS, _INFINITY = 0x7FFFFFFF, 0x7F800000


@compiled
def _code(x: Any) -> Any:
    return np.int32(_NAN_BITS) if np.isnan(x) else np.float32(x).view(np.int32)


@compiled
def _ex2_of(x: Any, results: Array) -> Any:
    fixed = np.int32(abs(x) * np.float32(ONE_BINADE)) if abs(x) < 128 else np.int32(128 * ONE_BINADE)
    if x < 0:
        fixed = np.int32(~fixed if fixed & FRACTION else -fixed)
    code = np.int32(results[fixed & FRACTION] + ((fixed >> 23) - 1 << 23))
    return x if np.isnan(x) else np.int32(code if code >= ONE_BINADE else 0).view(np.float32)


@compiled
def _ex2(x: Array, results: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = _code(_ex2_of(x[i], results))


@compiled
def _rcp(x: Array, results: Array, out: Array) -> None:
    for i in range(len(x)):
        given = np.float32(x[i]).view(np.int32)
        code = results[given & FRACTION] - ((given & _INFINITY) - 127 * ONE_BINADE)
        magnitude = _INFINITY if given & _INFINITY == 0 else code if code >= ONE_BINADE else 0
        out[i] = _NAN_BITS if np.isnan(x[i]) else magnitude | given & -(1 << 31)


@compiled
def _exp2f(x: Array, results: Array, out: Array) -> None:
    for i in range(len(x)):
        tiny = x[i] < -126
        power = _ex2_of(x[i] * np.float32(0.5) if tiny else x[i], results)
        out[i] = _code(power * power if tiny else power)


@compiled
def _expf(x: Array, results: Array, out: Array) -> None:
    for i in range(len(x)):
        position = np.float64(fused(x[i], LOG2_E_OVER_252, np.float32(0.5)))
        n = np.int32(252 * (1.0 if position > 1 else position if position > 0 else 0.0)) - 126
        rest = fused(x[i], LOG2_E_LOW, fused(x[i], LOG2_E_HIGH, np.float32(-n)))
        out[i] = _code(_ex2_of(rest, results) * np.int32(n + 127 << 23).view(np.float32))


@compiled
def _lg2(x: Array, results: Array, out: Array) -> None:
    for i in range(len(x)):
        code = np.int64(np.float32(x[i]).view(np.int32))
        fixed = ((code >> 23) - 127 << 36) + results[code & FRACTION]
        exact = np.float64((fixed + (fixed < 0)) * 2.0**-36)
        cut = np.float32(0 if x[i] == 1 else np.int64(exact.view(np.int64) & -1 << 29).view(np.float64))
        out[i] = _logarithm_code(x[i], cut, abs(x[i]) < 2.0**-126)


@compiled
def _logf(x: Array, terms: Array, out: Array) -> None:
    for i in range(len(x)):
        tiny = x[i] < 2.0**-126
        code = np.int64(np.float32(x[i] * np.float32(ONE_BINADE) if tiny else x[i]).view(np.int32))
        n = code - 0x3F2AAAAB >> 23
        m, series = np.int32(code - (n << 23)).view(np.float32) - np.float32(1), terms[0]
        for j in range(1, 9):
            series = fused(series, m, terms[j])
        out[i] = _logarithm_code(
            x[i], fused(np.float32(n - 23 * tiny), LN_2, fused(m * series, m, m)), x[i] == 0
        )


@compiled
def _logarithm_code(x: Any, result: Any, is_zero: bool) -> Any:
    return _code(np.float32(-np.inf if is_zero else x if x == np.inf else result if x > 0 else np.nan))


_LOOPS: dict[str, tuple[Any, Callable[[], Array]]] = {
    "ex2.approx.ftz": (_ex2, lambda: table("ex2")),
    "rcp.approx.ftz": (_rcp, lambda: table("rcp")),
    "exp2f": (_exp2f, lambda: table("ex2")),
    "ex2.approx": (_exp2f, lambda: table("ex2")),
    "expf": (_expf, lambda: table("ex2")),
    "lg2.approx.ftz": (_lg2, lambda: table("lg2")),
    "logf": (_logf, lambda: LOG1P_TERMS),
}


def evaluate(op: sfu_operations.Op, x: ArrayLike, divisor: ArrayLike | None = None) -> Array:
    """The definition serves for those that have no loop here."""
    if op not in _LOOPS or divisor is not None:
        return sfu_operations.evaluate(op, x, divisor)
    out = np.empty(np.shape(x), np.float32)
    source = np.require(x, np.float32, ["C", "A", "W"]).reshape(-1)
    loop, constants = _LOOPS[op]
    loop(source, constants(), out.reshape(-1).view(np.int32))
    return out
