"""Float arithmetic that IEEE 754 defines."""

import operator
from collections.abc import Callable, Sequence

from zeroulp.simulator.formats import F16
from zeroulp.simulator.ptx.forms import FLOATS, Definition, Form, each
from zeroulp.simulator.ptx.jit.values import F32, F64, Value, constant, intrinsic, maximum, select
from zeroulp.simulator.ptx.rounding import (
    MODES,
    SMALLEST_NORMAL,
    FloatType,
    is_nan,
    is_negative,
    rounded,
    saturated,
    sum_to_odd,
    to_odd_f32,
    with_sign,
)

_INFINITY = float("inf")


def fma(a: Value, b: Value, c: Value) -> Value:
    return intrinsic("fma", a, b, c)


_OPERATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "add": (operator.add, (1, 1)),
    "sub": (operator.sub, (1, 1)),
    "mul": (operator.mul, (2, 1)),
    "fma": (fma, (2, 1, 2)),
    "mad": (fma, (2, 1, 2)),
    "div": (operator.truediv, (2, 1)),
    "rcp": (lambda a: 1 / a, (0.5,)),
    "sqrt": (lambda a: intrinsic("sqrt", a), (1,)),
}
"""With factors for the operands that double the result, where rounding can bring a tiny one into range."""


def operate(name: str, mode: str, ftz: bool, *operands: Value) -> Value:
    """On float32 or float64. With `ftz` a result is flushed if it is tiny once rounded to 24 bits."""
    (operation, factors), type = _OPERATIONS[name], operands[0].type
    result = rounded(mode, operation, type, *operands)
    if not ftz or type != F32:
        return result
    is_tiny = abs(result) < SMALLEST_NORMAL
    if {*factors} != {1}:
        doubled = rounded(
            mode, operation, type, *(x * factor for x, factor in zip(operands, factors, strict=True))
        )
        is_tiny |= abs(doubled) < 2 * SMALLEST_NORMAL
    return select(is_tiny, with_sign(constant(0, type), result), result)


def by_nan_priority(name: str, operands: Sequence[Value]) -> list[Value]:
    """Measured for float64: the first operand's NaN comes last, except in a division."""
    return [*operands] if name == "div" else [*operands[1:], operands[0]]


def _of_halves(name: str, type: FloatType, *operands: Value) -> Value:
    """A float32 that rounds to the right result. With over twice the bits, only a fused one needs care."""
    if name != "fma":
        return _OPERATIONS[name][0](*operands)
    a, b, c = (x if type.half == F16 else x.to(F64) for x in operands)  # in which the product is exact
    return to_odd_f32(sum_to_odd(a * b, c))


def _arithmetic(name: str, form: Form) -> None:
    type = FloatType.named(form.choice(FLOATS if name in ("add", "sub", "mul", "fma") else FLOATS[:2]))
    mode = form.option(["rn"] if type.half else MODES, "rn")
    ftz, saturates, is_relu = form.flag("ftz"), form.flag("sat"), bool(type.half) and form.flag("relu")

    def result(*held: Value) -> Value:
        operands = [type.values(x, ftz=ftz) for x in held]
        x = _of_halves(name, type, *operands) if type.half else operate(name, mode, ftz, *operands)
        if (
            type.half and ftz
        ):  # as for float32: the largest tiny value lies below the tie with the least normal one
            least = 2.0**type.half.min_exponent * (1 - 2.0 ** -(type.half.fraction_bits + 2))
            x = select(abs(x) < least, with_sign(constant(0, F32), x), x)
        if is_relu:
            x = select(is_nan(x), x, maximum(x, 0))
        return type.holding(saturated(x) if saturates else x, *by_nan_priority(name, operands))

    form.apply(result, *[type.held] * len(_OPERATIONS[name][1]))


def _scaled_product(form: Form) -> None:
    """Not PTX: a product times a power of two, rounded once, which the assembler makes of two products."""
    type, ftz, saturates = FloatType.named(form.choice(["f32"])), form.flag("ftz"), form.flag("sat")

    def result(*held: Value) -> Value:
        a, b, scale = (type.values(x, ftz=ftz).to(F64) for x in held)
        exact = a * b * scale
        x = exact.to(F32)
        if ftz:
            x = select(abs((2 * exact).to(F32)) < 2 * SMALLEST_NORMAL, with_sign(constant(0, F32), x), x)
        return type.holding(saturated(x) if saturates else x)

    form.apply(result, F32, F32, F32)


def extreme(name: str, a: Value, b: Value) -> Value:
    """`min` or `max`: -0 is below +0, and a NaN is passed over."""
    a_is_less = select(a == b, is_negative(a), a < b)
    return select(is_nan(b) | ~is_nan(a) & (a_is_less == (name == "min")), a, b)


def _extreme(name: str, form: Form) -> None:
    type, ftz, keeps_nan = FloatType.named(form.choice(FLOATS)), form.flag("ftz"), form.flag("NaN")
    of_magnitudes = form.flag("xorsign") and form.flag("abs")

    def result(*held: Value) -> Value:
        a, b = (type.values(x, ftz=ftz) for x in held)
        x = extreme(name, abs(a), abs(b)) if of_magnitudes else extreme(name, a, b)
        if of_magnitudes:
            x = select(is_negative(a) == is_negative(b), x, -x)
        return type.holding(select(is_nan(a) | is_nan(b), a + b, x) if keeps_nan else x, b, a)

    form.apply(result, type.held, type.held)


def _sign(name: str, form: Form) -> None:
    """The GPU does it with an addition, so a NaN becomes its own."""
    type, ftz = FloatType.named(form.choice(FLOATS)), form.flag("ftz")

    def result(held: Value) -> Value:
        a = type.values(held, ftz=ftz)
        return type.holding(abs(a) if name == "abs" else -a, a)

    form.apply(result, type.held)


def _test(form: Form) -> None:
    type = form.type(FLOATS[:2])
    least = SMALLEST_NORMAL if type == F32 else 2.0**-1022
    tests: dict[str, Callable[[Value], Value]] = {
        "finite": lambda a: abs(a) < _INFINITY,
        "infinite": lambda a: abs(a) == _INFINITY,
        "number": lambda a: ~is_nan(a),
        "notanumber": is_nan,
        "normal": lambda a: (abs(a) < _INFINITY) & ((abs(a) >= least) | (a == 0)),
        "subnormal": lambda a: (abs(a) < least) & (a != 0),
    }
    form.apply(tests[form.choice(tests)], type)


TABLE = [
    *each(_OPERATIONS, _arithmetic, FLOATS),
    Definition("mul.scaled", _scaled_product),
    *each(("min", "max"), _extreme, FLOATS),
    *each(("abs", "neg"), _sign, FLOATS),
    Definition(
        "copysign", lambda form: form.apply(lambda a, b: with_sign(b, a), *[form.type(FLOATS[:2])] * 2)
    ),
    Definition("testp", _test),
]
