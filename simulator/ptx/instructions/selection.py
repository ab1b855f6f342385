"""Comparisons, selections and moves."""

import operator
from collections.abc import Callable

from zeroulp.simulator.ptx.forms import BITS, FLOATS, INTEGERS, TYPES, Definition, Form
from zeroulp.simulator.ptx.instructions.bitwise import LOGIC
from zeroulp.simulator.ptx.jit.values import BOOL, F32, LANES, U16, U32, Type, Value, constant, select
from zeroulp.simulator.ptx.operands import Operand
from zeroulp.simulator.ptx.rounding import FloatType, flushed, is_nan

_ANY = (*BITS, *INTEGERS, *FLOATS)
_Comparison = Callable[[Value, Value], Value]
_ORDERED: dict[str, _Comparison] = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_OF_INTEGERS = _ORDERED | {"ne": operator.ne}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
OF_FLOATS: dict[str, _Comparison] = _ORDERED | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(is_nan(a) | is_nan(b)),
    "nan": lambda a, b: is_nan(a) | is_nan(b),
}


def _compared(form: Form, name: str) -> tuple[Operand, list[Value], Callable[[Value], Value]]:
    """The target, the result for each element of a packed pair, and what joins one to a further predicate."""
    join = form.option(LOGIC, None)
    target, first, second, *further = form.operands(4 if join else 3)
    a, b = first.read(TYPES[name]), second.read(TYPES[name])
    if name in FLOATS:
        type, ftz = FloatType.named(name), form.flag("ftz")
        holds = OF_FLOATS[form.choice(OF_FLOATS)](type.values(a, ftz=ftz), type.values(b, ftz=ftz))
    elif unsigned := form.option(_UNSIGNED, None):
        holds = _ORDERED[_UNSIGNED[unsigned]](a.code, b.code)
    else:
        holds = _OF_INTEGERS[form.choice(_OF_INTEGERS)](a, b)
    count = holds.lanes // LANES
    results = [holds.shuffled(range(i, holds.lanes, count)) for i in range(count)]
    other = further[0].read(BOOL) if join else constant(0, BOOL)
    return target, results, lambda x: LOGIC[join or "or"](x, other)


def _set_predicate(form: Form) -> None:
    targets, results, joined = _compared(form, form.choice(_ANY))
    for target, x in zip(targets.items(1, 2), [*results, ~results[0]], strict=False):
        target.write(joined(x))


def _set(form: Form) -> None:
    name = form.choice(_ANY)
    target, results, joined = _compared(form, form.choice(_ANY))
    true = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}.get(name.removesuffix("x2"), -1)
    type = U16 if len(results) == 2 else TYPES[name].unsigned
    low, *high = (select(joined(x), constant(true, type), 0) for x in results)
    target.write(high[0].to(U32) << 16 | low if high else low)


def _select_by_sign(form: Form) -> None:
    type, sign, ftz = form.type(_ANY), form.type(("s32", "f32")), form.flag("ftz")
    form.apply(
        lambda a, b, c: select((flushed(c) if ftz and sign == F32 else c) >= 0, a, b), type, type, sign
    )


def _move(form: Form) -> None:
    type, (target, source) = form.type(("pred", *_ANY)), form.operands(2)
    if not (target.is_group or source.is_group):
        target.write(source.read(type))
        return
    parts = (target if target.is_group else source).items(*([1, 2, 4] if type.bits >= 32 else [1, 2]))
    part = Type("u", max(type.bits // len(parts), 1))
    if target.is_group:
        whole = source.read(type).code
        for number, item in enumerate(parts):
            item.write((whole >> number * part.bits).to(part))
    else:
        pieces = (
            item.read(part).to(type.unsigned) << number * part.bits for number, item in enumerate(parts)
        )
        target.write(sum(pieces, constant(0, type.unsigned)))


TABLE = [
    Definition("setp", _set_predicate),
    Definition("set", _set),
    Definition(
        "selp", lambda form: form.apply(lambda a, b, c: select(c, a, b), *[form.type(_ANY)] * 2, BOOL)
    ),
    Definition("slct", _select_by_sign),
    Definition("mov", _move),
]
