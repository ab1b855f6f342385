"""Approximate functions and divisions of constants, which the assembler works out itself, with no table."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from zeroulp.simulator.ptx.assembler.evidence import SIGNS, Arithmetic, Evidence, float32, immediate
from zeroulp.simulator.ptx.assembler.passing import is_argument
from zeroulp.simulator.ptx.forms import TYPES
from zeroulp.simulator.ptx.rounding import SMALLEST_NORMAL
from zeroulp.simulator.ptx.syntax import Immediate, Register

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
}
_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.fmin,
    "max": np.fmax,
    "abs": np.abs,
    "neg": np.negative,
}
"""In float64, from which a second rounding to float32 is still correct."""


def _flushed(x: float) -> float:
    return float(np.copysign(0, x)) if abs(x) < SMALLEST_NORMAL else x


def _evaluated(function: Callable[..., Any], codes: list[int], *, ftz: bool) -> int:
    with np.errstate(all="ignore"):
        x = float(function(*(np.float64(_flushed(x) if ftz else x) for x in map(float32, codes))))
    code = immediate(x).code
    return code & SIGNS["f32"] if ftz and abs(float32(code)) < SMALLEST_NORMAL else code


def _folded(function: Callable[..., Any], code: int, *, ftz: bool) -> Immediate:
    with np.errstate(all="ignore"):
        unrounded = float(function(np.float64(float32(code))))
    return Immediate(_evaluated(function, [code], ftz=ftz), 32, unrounded)


def _known_result(evidence: Evidence, index: int) -> int | None:
    statement, own = evidence.statements[index], evidence.arithmetic.get(index)
    name, *modifiers = statement.parts
    if (name not in ("mov", "cvt") and not own) or not modifiers or modifiers[-1] not in TYPES:
        return None
    type = modifiers[-1]
    found = [evidence.constant(x, index, type) for x in statement.operands[1:]]
    if not (codes := [x for x in found if x is not None]) or len(codes) < len(found):
        return None
    if name == "mov":
        return codes[0]
    if modifiers in (["rn", "f32", "u32"], ["rn", "f32", "s32"]):
        return immediate(codes[0] - (codes[0] >> 31 << 32 if type == "s32" else 0)).code
    if own and name in _EXACT and type == "f32" and own.modifiers <= {"rn", "ftz"}:
        return _evaluated(_EXACT[name], codes, ftz=bool(own.ftz))
    return None


def _multiply_by_reciprocal(evidence: Evidence, index: int, own: Arithmetic, code: int) -> None:
    """The steps of `div.approx` and `div.full` stay, but the reciprocal is correctly rounded."""
    numerator, divisor, scale = evidence.statements[index].operands[1], float32(code), 1.0
    if abs(divisor) < SMALLEST_NORMAL and not own.ftz:
        scale = 2.0**24
    elif abs(divisor) > 2.0**126 and "full" in own.modifiers:
        scale = 0.25
    if scale != 1:
        scaled = Register(f"scaled:{index}", 32)
        evidence.before[index].append(
            evidence.like(index, f"mul{own.ftz}.f32", scaled, numerator, immediate(scale))
        )
        numerator = scaled
    reciprocal = _folded(np.reciprocal, immediate(divisor * scale).code, ftz=True)
    evidence.lower(index, f"mul{own.ftz}.f32", numerator, reciprocal)


def _table_key(evidence: Evidence, index: int) -> Hashable:
    """Equal for those that can share one look-up, as divisions by one divisor do."""
    name = evidence.arithmetic[index].name
    return name.replace("div", "rcp"), evidence.flow.key(evidence.statements[index].operands[-1], index)


def fold_constants(evidence: Evidence) -> None:
    """Also notes every constant result, for those who read on."""
    keys = {i: _table_key(evidence, i) for i, own in evidence.arithmetic.items() if own.is_approximate}
    look_ups: dict[Hashable, int] = defaultdict(int)
    for index, key in keys.items():
        look_ups[key] += len(evidence.on_lines([evidence.statements[index].line], ["MUFU"]))
    for index, statement in enumerate(evidence.statements):
        if index in keys and not look_ups[keys[index]]:
            own, code = evidence.arithmetic[index], evidence.constant(statement.operands[-1], index, "f32")
            if code is None and own.name in ("sin", "cos"):
                evidence.doubt(index, "it removed the look-up of an approximate function")
            elif code is None:  # mostly of padding, which the assembler has found to be constant or unused
                kind = "divisor" if own.name in ("rcp", "div") else "argument"
                evidence.before[index] += evidence.test(index, kind, statement.operands[-1])
            elif own.name == "div":
                _multiply_by_reciprocal(evidence, index, own, code)
            else:
                evidence.lower(index, "mov.f32", _folded(_FUNCTIONS[own.name], code, ftz=bool(own.ftz)))
        if len(evidence.flow.results[index]) == 1 and (code := _known_result(evidence, index)) is not None:
            evidence.constants[index] = code
            for x in statement.operands[1:]:
                if is_argument(x) or not evidence.late_constants.isdisjoint(evidence.flow.writers(x, index)):
                    evidence.late_constants.add(index)
