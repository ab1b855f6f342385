"""The approximate functions and divisions, by the tables of an H100. `arithmetic` has their definitions."""

from collections.abc import Callable

from zeroulp.simulator.arithmetic.float32 import FLOAT32_BITS_OF_FLOAT64
from zeroulp.simulator.arithmetic.sfu_tables import FRACTION, LG2_FRACTION_BITS, ONE_BINADE, table
from zeroulp.simulator.arithmetic.special_functions import LARGEST_INVERTIBLE
from zeroulp.simulator.arithmetic.trigonometry import (
    ONE_OVER_TWO_PI,
    TANH_DROPPED_BITS,
    TANH_EXPONENTS,
    TANH_STARTS,
    TURN_BITS,
)
from zeroulp.simulator.ptx.forms import FLOATS, Form, each
from zeroulp.simulator.ptx.instructions.floats import fma, operate
from zeroulp.simulator.ptx.jit.records import Pointer
from zeroulp.simulator.ptx.jit.values import (
    F32,
    F64,
    S32,
    S64,
    U16,
    U32,
    U64,
    Type,
    Value,
    clip,
    constant,
    intrinsic,
    minimum,
    select,
)
from zeroulp.simulator.ptx.operands import FormError
from zeroulp.simulator.ptx.parabolas import table_entry
from zeroulp.simulator.ptx.rounding import (
    NAN,
    SMALLEST_NORMAL,
    flushed,
    is_nan,
    is_negative,
    with_gpu_nan,
    with_sign,
)

_INFINITY = float("inf")


def _looked_up(name: str, index: Value) -> Value:
    """Tables are loaded once and never freed, so their addresses can be constants."""
    entries = table(name)
    return Pointer(entries.ctypes.data, Type("s", 8 * entries.itemsize))[index]


def _cut_to_24_bits(x: Value) -> Value:
    return (x.code & FLOAT32_BITS_OF_FLOAT64).view(F64)


def _exponent(x: Value) -> Value:
    return (x.view(S32) >> 23 & 0xFF) - 127


def _is_tiny(x: Value) -> Value:
    return abs(x) < SMALLEST_NORMAL


def _normal_or_zero(code: Value) -> Value:
    return select(code >= ONE_BINADE, code, 0).view(F32)


def _nan_where(condition: Value, x: Value) -> Value:
    return select(condition, NAN, x.code).view(F32)


def _ex2(x: Value) -> Value:
    fixed = (minimum(abs(x), 128) * ONE_BINADE).to(S32)
    fixed = select(is_negative(x), -fixed - (fixed & FRACTION != 0), fixed)
    code = table_entry("ex2", fixed & FRACTION) + ((fixed >> 23) - 1 << 23)
    return _nan_where(is_nan(x), _normal_or_zero(code))


def _rcp(x: Value) -> Value:
    magnitude = _normal_or_zero(table_entry("rcp", x.code & FRACTION) - (_exponent(x) << 23))
    return _nan_where(is_nan(x), with_sign(select(_is_tiny(x), _INFINITY, magnitude), x))


def _lg2(x: Value) -> Value:
    fixed = (_exponent(x).to(S64) << LG2_FRACTION_BITS) + _looked_up("lg2", x.code & FRACTION)
    cut = _cut_to_24_bits((fixed + (fixed < 0)).to(F64) * 2.0**-LG2_FRACTION_BITS).to(F32)
    found = _nan_where(~(x > 0), select(x == _INFINITY, x, select(x == 1, 0, cut)))
    return select(_is_tiny(x), -_INFINITY, found)


def _root(name: str, x: Value) -> Value:
    exponent, is_reciprocal = _exponent(x), name == "rsqrt"
    step = exponent >> 1 << 23
    code = _looked_up(name, (exponent & 1) << 23 | x.code & FRACTION) + (-step if is_reciprocal else step)
    at_zero, at_infinity = (_INFINITY, 0) if is_reciprocal else (0, _INFINITY)
    found = _nan_where(~(x > 0), select(x == _INFINITY, at_infinity, code.view(F32)))
    return select(_is_tiny(x), with_sign(constant(at_zero, F32), x), found)


def _tanh(x: Value) -> Value:
    exponent, index = _exponent(x), constant(0, U32)
    for row_exponent, start, dropped in zip(TANH_EXPONENTS, TANH_STARTS, TANH_DROPPED_BITS, strict=True):
        index = select(exponent == row_exponent, start + ((x.code & FRACTION) >> dropped), index)
    magnitude = select(exponent >= TANH_EXPONENTS.stop, 1, _looked_up("tanh", index).view(F32))
    return _nan_where(is_nan(x), select(exponent < TANH_EXPONENTS.start, x, with_sign(magnitude, x)))


def _sine(name: str, x: Value) -> Value:
    """The product with 1/2π is exact in float64, and is cut to 24 bits."""
    turns = _cut_to_24_bits(abs(x).to(F64) * ONE_OVER_TWO_PI)
    fixed = (clip(turns - intrinsic("floor", turns), 0, 1) * 2.0**TURN_BITS).to(S32)
    quadrant = (fixed >> 23) + int(name == "cos")
    size = _looked_up("sin", select(quadrant & 1 == 0, fixed, ~fixed) & FRACTION).view(F32)
    flips = (quadrant & 2 != 0) ^ (is_negative(x) & (name == "sin"))
    return _nan_where(~(abs(x) < _INFINITY), select(flips, -size, size))


def _whole_ex2(x: Value) -> Value:
    power = _ex2(select(x < -126, x * 0.5, x))
    return select(x < -126, power * power, power)


def _whole_rcp(x: Value) -> Value:
    scale = select(_is_tiny(x), 2.0**24, select(abs(x) > LARGEST_INVERTIBLE, 0.25, constant(1, F32)))
    return _rcp(x * scale) * scale


def _rescued(function: Callable[[Value], Value], mend: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """The form that takes subnormals: it multiplies them by 2^24 first, and mends the result."""

    def whole(x: Value) -> Value:
        result = function(select(_is_tiny(x), x * 2.0**24, x))
        return select(_is_tiny(x), mend(result), result)

    return whole


_FLUSHING: dict[str, Callable[[Value], Value]] = {
    "ex2": _ex2,
    "rcp": _rcp,
    "lg2": _lg2,
    "sqrt": lambda x: _root("sqrt", x),
    "rsqrt": lambda x: _root("rsqrt", x),
    "tanh": _tanh,
    "sin": lambda x: _sine("sin", x),
    "cos": lambda x: _sine("cos", x),
}
_WHOLE = _FLUSHING | {
    "ex2": _whole_ex2,
    "rcp": _whole_rcp,
    "lg2": _rescued(_lg2, lambda y: y - 24),
    "sqrt": _rescued(_FLUSHING["sqrt"], lambda y: y * 2.0**-12),
    "rsqrt": _rescued(_FLUSHING["rsqrt"], lambda y: y * 2.0**12),
}


def _of_upper_word(name: str, x: Value) -> Value:
    """The float64 forms see 20 fraction bits, and give as many."""
    upper = (x.code >> 32).to(S32)
    exponent, fraction = (upper >> 20 & 0x7FF) - 1023, upper & 0xFFFFF
    if name == "rcp":
        code, is_invalid = _looked_up("rcp64h", fraction) - (exponent << 20), exponent > 1024
    else:
        code = _looked_up("rsqrt64h", (exponent & 1) << 20 | fraction) - (exponent >> 1 << 20)
        is_invalid = (upper < 0) & (exponent > -1023)
    code = select(exponent == -1023, 0x7FF00000, select((exponent == 1024) | (code < 1 << 20), 0, code))
    code = select(is_invalid | (exponent == 1024) & (fraction != 0), NAN, code | upper & 1 << 31)
    return (code.code.to(U64) << 32).view(F64)


def _refined_rsqrt(x: Value) -> Value:
    """`rsqrt.approx.f64`, as ptxas expands it: one step of third order from the upper word's estimate."""
    is_subnormal = abs(x) < 2.0**-1022
    scaled = select(is_subnormal, x * 2.0**54, x)
    estimate = _of_upper_word("rsqrt", scaled)
    error = fma(scaled, -(estimate * estimate), constant(1, F64))
    root = fma(fma(error, constant(0.375, F64), constant(0.5, F64)), estimate * error, estimate)
    found = select((x == 0) | (x == _INFINITY), estimate, select(is_subnormal, root * 2.0**27, root))
    return with_gpu_nan(found, x)


def _function(opcode: str, form: Form) -> None:
    name, held = opcode.partition(".")[0], form.choice(FLOATS)
    ftz = name != "tanh" and form.flag("ftz")
    if held == "f32":
        form.apply(lambda x: with_gpu_nan((_FLUSHING if ftz else _WHOLE)[name](x)), F32)
    elif held == "f64" and name in ("rcp", "rsqrt") and ftz:
        form.apply(lambda x: _of_upper_word(name, x), F64)
    elif held == "f64" and name == "rsqrt":
        form.apply(_refined_rsqrt, F64)
    elif held != "f64" and (name == "tanh" or (name == "ex2" and ftz == held.startswith("bf16"))):
        measured = f"{name}_{held.removesuffix('x2')}"
        form.apply(
            lambda x: _looked_up(measured, x.view(U16)).view(x.type), U32 if held.endswith("x2") else U16
        )
    else:
        raise FormError(f"it is not modelled for {held} {'with' if ftz else 'without'} .ftz")


def _division_factors(kind: str, ftz: bool, a: Value, b: Value) -> tuple[Value, Value]:
    """Two values whose product is the quotient."""
    scale = constant(1, F32) if ftz else select(_is_tiny(b), 2.0**24, constant(1, F32))
    if kind == "full":
        scale = select(abs(b) > LARGEST_INVERTIBLE, 0.25, scale)
    numerator = flushed(flushed(a) * scale) if ftz else a * scale
    return numerator, _rcp(b * scale)


def _divide(opcode: str, form: Form) -> None:
    type, ftz, kind = form.type(["f32"]), form.flag("ftz"), opcode.partition(".")[2]
    form.apply(
        lambda a, b: with_gpu_nan(operate("mul", "rn", ftz, *_division_factors(kind, ftz, a, b))), type, type
    )


def _factors(opcode: str, form: Form) -> None:
    """Not PTX: a division short of its last multiplication, which the assembler may have fused."""
    type, ftz, kind = form.type(["f32"]), form.flag("ftz"), opcode.rpartition(".")[2]
    targets, a, b = form.operands(3)
    for target, x in zip(
        targets.items(2), _division_factors(kind, ftz, a.read(type), b.read(type)), strict=True
    ):
        target.write(x)


TABLE = [
    *each((f"{name}.approx" for name in _FLUSHING), _function),
    *each(("div.approx", "div.full"), _divide),
    *each(("div.factors.approx", "div.factors.full"), _factors),
]
