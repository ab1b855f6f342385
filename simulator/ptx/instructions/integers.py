"""Integer arithmetic."""

from collections.abc import Callable

from zeroulp.simulator.ptx.forms import INTEGERS, TYPES, Definition, Form, each
from zeroulp.simulator.ptx.jit.values import (
    S16,
    S32,
    S64,
    U16,
    U32,
    Type,
    Value,
    clip,
    flags_of,
    mask_of,
    maximum,
    minimum,
    select,
)

_PAIRS = {"u16x2": U16, "s16x2": S16}
_WORDS = ("u32", "s32")


def _doubled(x: Value) -> Value:
    return x.to(Type(x.type.kind, 2 * x.type.bits))


def _saturated(x: Value) -> Value:
    return clip(x, S32.least, S32.greatest).to(S32)


def _quotient(a: Value, b: Value) -> Value:
    """A zero divisor gives all ones, and the least value over -1 gives itself."""
    overflows = (b == -1) & (a.type.kind == "s")
    return select(b == 0, -1, select(overflows, -a, a // select((b == 0) | overflows, 1, b)))


def _remainder(a: Value, b: Value) -> Value:
    return select(b == 0, -1, a - _quotient(a, b) * b)


_OF_TWO: dict[str, Callable[[Value, Value], Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "div": _quotient,
    "rem": _remainder,
    "min": minimum,
    "max": maximum,
}
_OF_ONE: dict[str, Callable[[Value], Value]] = {"abs": abs, "neg": lambda a: -a}


def _of_two(name: str, form: Form) -> None:
    held, operation = form.choice((*INTEGERS, *_PAIRS)), _OF_TWO[name]
    type = _PAIRS.get(held, TYPES[held])
    saturates = name in ("add", "sub") and type == S32 and form.flag("sat")
    is_relu = name in ("min", "max") and form.flag("relu")

    def result(a: Value, b: Value) -> Value:
        if saturates:
            return _saturated(operation(a.to(S64), b.to(S64)))
        x = operation(a.view(type), b.view(type))
        return (maximum(x, 0) if is_relu else x).view(TYPES[held])

    form.apply(result, TYPES[held], TYPES[held])


def _of_one(name: str, form: Form) -> None:
    form.apply(_OF_ONE[name], form.type(INTEGERS))


def _product(part: str, a: Value, b: Value) -> Value:
    if part == "lo":
        return a * b
    whole = _doubled(a) * _doubled(b)
    return whole if part == "wide" else (whole >> a.type.bits).to(a.type)


def _product_of_24_bits(part: str, a: Value, b: Value) -> Value:
    whole = _doubled(a << 8 >> 8) * _doubled(b << 8 >> 8)
    return (whole >> 16 if part == "hi" else whole).to(a.type)


def _multiply(name: str, form: Form) -> None:
    is_short = name.endswith("24")
    type, product = form.type(_WORDS if is_short else INTEGERS), _product_of_24_bits if is_short else _product
    part = form.choice(("lo", "hi") if is_short else ("lo", "hi", "wide"))
    if name.startswith("mul"):
        form.apply(lambda a, b: product(part, a, b), type, type)
    elif part == "hi" and type == S32 and form.flag("sat"):
        form.apply(lambda a, b, c: _saturated(product(part, a, b).to(S64) + c), type, type, type)
    else:
        addend = Type(type.kind, 2 * type.bits) if part == "wide" else type
        form.apply(lambda a, b, c: product(part, a, b) + c, type, type, addend)


def _with_carry(name: str, form: Form) -> None:
    """After a subtraction the flag is set if there was no borrow, as on the GPU."""
    type, warp = form.type(INTEGERS), form.warp
    takes_carry, gives_carry = "." not in name, "." in name or form.flag("cc")
    part, subtracts = form.choice(("lo", "hi")) if name.startswith("mad") else None, name.startswith("sub")

    def result(*operands: Value) -> Value:
        a, b = (_product(part, *operands[:2]), operands[2]) if part else operands
        carry = flags_of(warp.carry) if takes_carry else int(subtracts)
        total = _doubled(a.code) + _doubled(~b.code if subtracts else b.code) + carry
        if gives_carry:
            warp.carry = warp.carry & ~form.mask | mask_of(total >> type.bits != 0) & form.mask
        return total.to(type)

    form.apply(result, *[type] * (3 if part else 2))


def _sad(form: Form) -> None:
    form.apply(lambda a, b, c: c + select(a < b, b - a, a - b), *[form.type(INTEGERS)] * 3)


def _dot_product(name: str, form: Form) -> None:
    count, first = (4, 0) if name == "dp4a" else (2, 2 * ("lo", "hi").index(form.choice(("lo", "hi"))))

    def field(x: Value, number: int, bits: int) -> Value:
        return (x << 32 - bits * (number + 1) >> 32 - bits).code

    def result(a: Value, b: Value, c: Value) -> Value:
        return sum((field(a, i, 32 // count) * field(b, first + i, 8) for i in range(count)), c)

    form.apply(result, form.type(_WORDS), form.type(_WORDS), U32)


TABLE = [
    *each(_OF_TWO, _of_two, (*INTEGERS, *_PAIRS)),
    *each(_OF_ONE, _of_one, INTEGERS),
    *each(("mul", "mad", "mul24", "mad24"), _multiply, INTEGERS),
    *each(("add.cc", "sub.cc", "mad.cc", "addc", "subc", "madc"), _with_carry),
    *each(("dp4a", "dp2a"), _dot_product),
    Definition("sad", _sad),
]
