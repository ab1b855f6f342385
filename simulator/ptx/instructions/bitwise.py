"""Logic, shifts, and fields of bits."""

from collections.abc import Callable

from zeroulp.simulator.ptx.forms import BITS, INTEGERS, Definition, Form, each
from zeroulp.simulator.ptx.jit.values import BOOL, U32, U64, Value, constant, intrinsic, minimum, select

LOGIC: dict[str, Callable[[Value, Value], Value]] = {
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
}
_WIDE = ("u32", "u64", "s32", "s64")
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _logic(name: str, form: Form) -> None:
    form.apply(LOGIC[name], *[form.type(("pred", *BITS))] * 2)


def _shifted_left(a: Value, count: Value) -> Value:
    return select(count < a.type.bits, a << minimum(count, a.type.bits - 1).to(a.type), 0)


def _shifted_right(a: Value, count: Value) -> Value:
    most = a >> minimum(count, a.type.bits - 1).to(a.type)
    return most if a.type.kind == "s" else select(count < a.type.bits, most, 0)


def _ones(count: Value, like: Value) -> Value:
    return ~_shifted_left(constant(-1, like.type), count)


def _count(form: Form) -> Callable[[Value], Value]:
    """How an instruction with `.clamp` or `.wrap` takes a count of bits."""
    return (lambda n: minimum(n, 32)) if form.choice(("clamp", "wrap")) == "clamp" else (lambda n: n & 31)


def _funnel_shift(form: Form) -> None:
    goes_left, count = form.choice(("l", "r")) == "l", _count(form)

    def result(a: Value, b: Value, c: Value) -> Value:
        both = b.to(U64) << 32 | a
        return (both << count(c) >> 32 if goes_left else both >> count(c)).to(U32)

    form.apply(result, *[form.type(["b32"])] * 3)


def _lop3(form: Form) -> None:
    form.type(["b32"])
    join = form.option(("and", "or"), None)
    targets, *sources = form.operands(6 if join else 5)
    (a, b, c), table = (x.read(U32) for x in sources[:3]), sources[3].constant
    rows = [-(table >> row & 1).to(U32) for row in range(8)]
    for x in (c, b, a):
        rows = [high & x | low & ~x for low, high in zip(rows[::2], rows[1::2], strict=True)]
    target, *flag = targets.items(2 if join else 1)
    if join:
        flag[0].write(LOGIC[join](rows[0] != 0, sources[4].read(BOOL)))
    target.write(rows[0])


def _permute(form: Form) -> None:
    mode = form.option(_PERMUTATIONS, None)

    def result(a: Value, b: Value, c: Value) -> Value:
        if mode:
            c = (sum(x << 16 * i for i, x in enumerate(_PERMUTATIONS[mode])) >> (c.to(U64) & 3) * 16).to(U32)
        total = constant(0, U32)
        for place in range(4):
            nibble = c >> 4 * place
            byte = select(nibble & 4 == 0, a, b) >> (nibble & 3) * 8 & 0xFF
            total |= select(nibble & 8 == 0, byte, (byte >> 7) * 0xFF) << 8 * place
        return total

    form.apply(result, *[form.type(["b32"])] * 3)


def _extract_field(a: Value, start: Value, length: Value) -> Value:
    start, length = start & 0xFF, length & 0xFF
    field, kept = _shifted_right(a, start), _ones(length, a)
    if a.type.kind == "u":
        return field & kept
    is_negative = (length != 0) & (_shifted_right(field, length - 1) & 1 != 0)
    return select(is_negative, field | ~kept, field & kept)


def _insert_field(a: Value, b: Value, start: Value, length: Value) -> Value:
    field = _shifted_left(_ones(length & 0xFF, a), start & 0xFF)
    return b & ~field | _shifted_left(a, start & 0xFF) & field


def _find_top_bit(form: Form) -> None:
    type, as_shift = form.type(_WIDE), form.flag("shiftamt")

    def result(a: Value) -> Value:
        zeros = intrinsic("ctlz", select(a < 0, ~a, a)).to(U32)
        return select(zeros == type.bits, -1, zeros if as_shift else type.bits - 1 - zeros)

    form.apply(result, type)


def _extend(form: Form) -> None:
    count = _count(form)
    form.apply(lambda a, n: _extract_field(a, constant(0, U32), count(n)), form.type(("u32", "s32")), U32)


def _bit_mask(form: Form) -> None:
    count = _count(form)
    form.apply(lambda start, n: _shifted_left(_ones(count(n), n), count(start)), *[form.type(["b32"])] * 2)


TABLE = [
    *each(LOGIC, _logic),
    Definition("not", lambda form: form.apply(lambda a: ~a, form.type(("pred", *BITS)))),
    Definition("cnot", lambda form: form.apply(lambda a: (a == 0).to(a.type), form.type(BITS))),
    Definition("shl", lambda form: form.apply(_shifted_left, form.type(BITS), U32)),
    Definition("shr", lambda form: form.apply(_shifted_right, form.type((*BITS, *INTEGERS)), U32)),
    Definition("shf", _funnel_shift),
    Definition("lop3", _lop3),
    Definition("prmt", _permute),
    Definition("popc", lambda form: form.apply(lambda a: intrinsic("ctpop", a).to(U32), form.type(BITS[1:]))),
    Definition("clz", lambda form: form.apply(lambda a: intrinsic("ctlz", a).to(U32), form.type(BITS[1:]))),
    Definition("brev", lambda form: form.apply(lambda a: intrinsic("bitreverse", a), form.type(BITS[1:]))),
    Definition("bfind", _find_top_bit),
    Definition("bfe", lambda form: form.apply(_extract_field, form.type(_WIDE), U32, U32)),
    Definition("bfi", lambda form: form.apply(_insert_field, *[form.type(BITS[1:])] * 2, U32, U32)),
    Definition("szext", _extend),
    Definition("bmsk", _bit_mask),
]
