"""The Numba form of `special_functions`, fast enough to compare all 2^32 inputs. Tests hold the two equal."""

from typing import Any

import numpy as np

from zeroulp.simulator.fast import compiled, fused
from zeroulp.simulator.formats import Array
from zeroulp.simulator.special_functions import LOG2_E_HIGH, LOG2_E_LOW, LOG2_E_OVER_252, Op, table

_NAN_BITS, _FRACTION, _INFINITY, _ONE_BINADE = 0x7FFFFFFF, 0x7FFFFF, 0x7F800000, 1 << 23


@compiled
def _code(x: Any) -> Any:
    return np.int32(_NAN_BITS) if np.isnan(x) else np.float32(x).view(np.int32)


@compiled
def _ex2_of(x: Any, results: Array) -> Any:
    fixed = np.int32(abs(x) * np.float32(_ONE_BINADE)) if abs(x) < 128 else np.int32(128 * _ONE_BINADE)
    if x < 0:
        fixed = np.int32(~fixed if fixed & _FRACTION else -fixed)
    code = np.int32(results[fixed & _FRACTION] + ((fixed >> 23) - 1 << 23))
    return x if np.isnan(x) else np.int32(code if code >= _ONE_BINADE else 0).view(np.float32)


@compiled
def _ex2(x: Array, results: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = _code(_ex2_of(x[i], results))


@compiled
def _rcp(x: Array, results: Array, out: Array) -> None:
    for i in range(len(x)):
        given = np.float32(x[i]).view(np.int32)
        code = results[given & _FRACTION] - ((given & _INFINITY) - 127 * _ONE_BINADE)
        magnitude = _INFINITY if given & _INFINITY == 0 else code if code >= _ONE_BINADE else 0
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


_LOOPS = {"ex2.approx.ftz": _ex2, "rcp.approx.ftz": _rcp, "exp2f": _exp2f, "expf": _expf}


def evaluate(op: Op, x: Array) -> Array:
    out = np.empty(x.shape, np.float32)
    source = np.require(x, np.float32, ["C", "A", "W"]).reshape(-1)
    _LOOPS[op](source, table("rcp" if op == "rcp.approx.ftz" else "ex2"), out.reshape(-1).view(np.int32))
    return out
