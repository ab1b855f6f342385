"""The rule of each instruction for shadows, and the statements that they add to a kernel."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

from zeroulp.simulator.arithmetic.float32 import SMALLEST_NORMAL
from zeroulp.simulator.ptx.forms import FLOATS, INTEGERS, TYPES, Form
from zeroulp.simulator.ptx.instructions.table import definition_of
from zeroulp.simulator.ptx.instruments import WATCH, Execute, Rule, Rules
from zeroulp.simulator.ptx.registers import written
from zeroulp.simulator.ptx.shadows import arithmetic, atomics, matrices, memory, moves, polynomials
from zeroulp.simulator.ptx.shadows.constants import Constant, float_of
from zeroulp.simulator.ptx.shadows.dataflow import Dataflow, last_type, only_moves, sources
from zeroulp.simulator.ptx.shadows.notes import clear, note_loss, noted_lanes
from zeroulp.simulator.ptx.syntax import LABEL, Group, Immediate, Operand, Register, Statement

_GUARD, _LOSS, _THRESHOLD = f"{WATCH}guard", f"{WATCH}loss", f"{WATCH}threshold"
_LOST_CONSTANT = f"{WATCH}constant"
_NARROW_FRACTION_BITS = 7, 10
_WHOLE = ("u8", "s8", *INTEGERS)
_SUMS = ("add", "fma", "mad")
_SPAN_OF_EXPF = 252
"""`expf` multiplies by it to choose a power of two. Its result is the same, whichever it chooses."""


def _as_it_comes(form: Form, execute: Execute) -> None:
    execute()
    clear(form, form.operands()[0])


_BY_NAME: dict[str, Rule] = {
    **dict.fromkeys(("div.factors.approx", "div.factors.full"), arithmetic.factors),
    "mul.scaled": partial(arithmetic.of_floats, "mul.scaled"),
    "shl": partial(moves.shift, "shl"),
    "shr": partial(moves.shift, "shr"),
    "bfe": moves.extraction,
    "bfi": moves.insertion,
    "shfl": moves.shuffle,
    **dict.fromkeys(("ld", "ldu"), memory.load_rule),
    **dict.fromkeys(("st", "st.async"), memory.store_rule),
    "ldmatrix": partial(memory.fragment_rule, True),
    "stmatrix": partial(memory.fragment_rule, False),
    "cp.async": memory.copy_rule,
    "cp.async.bulk": partial(memory.bulk_rule, False),
    "cp.async.bulk.tensor": partial(memory.bulk_rule, True),
    **dict.fromkeys(
        ("cp.reduce.async.bulk", "cp.reduce.async.bulk.tensor", "red.async"), memory.unfollowed_rule
    ),
    "atom": partial(atomics.atomic_rule, True),
    "red": partial(atomics.atomic_rule, False),
    "mma": matrices.mma_rule,
    "wgmma.mma_async": matrices.wgmma_rule,
}
_ADDED: dict[str, Rule] = {
    _GUARD: arithmetic.guard,
    _THRESHOLD: arithmetic.threshold,
    _LOSS: lambda form, execute: note_loss(form.warp, noted_lanes(form, form.operands())),
    _LOST_CONSTANT: lambda form, execute: note_loss(form.warp, form.mask),
    polynomials.CANDIDATE: polynomials.candidate,
    polynomials.TERM: polynomials.term,
}


@cache
def _rule(opcode: str, has_constant: bool, writes_first: bool) -> Rule:
    name, type = definition_of(opcode).name, last_type(Statement(opcode, ()))
    stem = name.partition(".")[0]
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name == "cvt":
        types = [part for part in opcode.split(".") if part in TYPES]
        return moves.resizing if {*types} <= {*_WHOLE} else arithmetic.conversion
    if type == "pred" and name in ("and", "or", "xor", "not", "mov"):
        return partial(arithmetic.of_predicates, name)
    if type in FLOATS and stem in arithmetic.FUNCTIONS:
        return partial(arithmetic.of_floats, stem)
    if type in FLOATS and name in ("setp", "set"):
        return arithmetic.comparison if name == "setp" else arithmetic.comparison_as_number
    if name == "selp":
        return arithmetic.float_selection if type in ("f32", "f64", "f16", "bf16") else moves.selection
    if name == "mov":
        return arithmetic.float_constant if type in FLOATS and has_constant else moves.move
    if opcode == "prmt.b32":
        return moves.permutation
    if name in ("and", "or", "xor", "lop3", "add", "sub"):
        return partial(moves.bytewise, name)
    return partial(moves.opaque, writes_first)


_by_addition = cache(lambda name: partial(arithmetic.rounding_by_addition, name))


def _rule_for(statement: Statement) -> Rule | None:
    if statement.opcode.startswith(WATCH):
        return _ADDED[statement.opcode]
    if not statement._replace(guard=None).registers:
        return memory.store_rule if statement.parts[0] == "st" else None
    if statement.parts[0] in _SUMS and last_type(statement) == "f32":
        *others, addend = (
            float_of(x.code, x.float_bits, "f32") if isinstance(x, Immediate) else 0
            for x in statement.operands
        )
        if 2**23 <= addend < 2**24:
            return _as_it_comes if _SPAN_OF_EXPF in others else _by_addition(statement.parts[0])
    return _rule(statement.opcode, isinstance(statement.operands[-1], Immediate), bool(written(statement)))


def _typed(flow: Dataflow, statement: Statement) -> Statement:
    """A move or a selection of plain bits gets the float type in which its result is used."""
    if (
        not only_moves(statement)
        or not last_type(statement).startswith(("b", "u"))
        or last_type(statement) == "bf16"
    ):
        return statement
    target, *rest = statement.operands
    is_plain = statement.parts[0] == "selp" or isinstance(rest[0], Immediate)
    if not is_plain or not isinstance(target, Register) or (type := flow.float_type_of(target)) is None:
        return statement
    if (bits := TYPES[type].bits) != TYPES[last_type(statement)].bits:
        return statement
    floats = [
        Immediate(x.code % 2**bits, bits) if isinstance(x, Immediate) and type in FLOATS[:2] else x
        for x in rest[:2]
    ]
    return statement._replace(opcode=f"{statement.parts[0]}.{type}", operands=(target, *floats, *rest[2:]))


def _with_constants_in_place(flow: Dataflow, statement: Statement) -> Statement:
    """So that a sum with a constant is known for one."""

    def constant(operand: Operand) -> Operand:
        makers = [flow.statements[x] for x in flow.makers[operand]] if isinstance(operand, Register) else []
        is_move = len(makers) == 1 and makers[0].opcode == "mov.f32" and not makers[0].guard
        return makers[0].operands[1] if is_move and isinstance(makers[0].operands[1], Immediate) else operand

    if statement.parts[0] not in _SUMS or last_type(statement) != "f32":
        return statement
    return statement._replace(operands=(statement.operands[0], *map(constant, statement.operands[1:])))


def _splits_a_double(flow: Dataflow, statement: Statement) -> bool:
    """A note's check has too few bits to tell what is then done to the halves."""
    if statement.opcode != "mov.b64" or not isinstance(statement.operands[0], Group):
        return False
    makers = (flow.statements[number] for source in sources(statement) for number in flow.makers[source])
    return any("f64" in maker.parts for maker in makers)


def _takes_a_constant_as_bits(flow: Dataflow, statement: Statement) -> bool:
    """As `hypotf(x, 0.3f)` does. A rounded float that enters as an integer gets no shadow."""
    if statement.parts[0] not in ("min", "max", "or", "xor") or last_type(statement) not in (
        "s32",
        "u32",
        "b32",
    ):
        return False
    target, *rest = statement.operands
    constants = (
        Constant(float_of(x.code % 2**32, 32, "f32"), "f32") for x in rest if isinstance(x, Immediate)
    )
    is_rounded = any(x.is_long and abs(x.value) >= SMALLEST_NORMAL for x in constants)
    return is_rounded and isinstance(target, Register) and flow.float_type_of(target) == "f32"


def _moved_thresholds(statement: Statement) -> Iterator[Statement]:
    """LLVM drops a rounding to 16 bits before a comparison, and moves the constant by half a place."""
    if statement.parts[0] != "setp" or last_type(statement) != "f32":
        return
    x, constant = statement.operands[1:3]
    for fraction_bits in _NARROW_FRACTION_BITS if isinstance(constant, Immediate) else ():
        half = 1 << 22 - fraction_bits
        if abs(constant.code % (2 * half) - half) <= 1:  # type: ignore[union-attr]
            ends = (Immediate(constant.code + step, 32) for step in (-half, half))  # type: ignore[union-attr]
            yield statement._replace(opcode=_THRESHOLD, operands=(x, *ends))


def _rewritten(statements: Sequence[Statement]) -> list[Statement]:
    for change in (_typed, _with_constants_in_place):
        statements = list(map(partial(change, Dataflow(statements)), statements))
    result, checked, flow = [], None, Dataflow(statements)
    for statement in polynomials.with_candidates(statements):
        if statement.guard and statement.guard != checked:
            checked = statement.guard
            result.append(statement._replace(opcode=_GUARD, operands=(checked,), guard=None))
        result += _moved_thresholds(statement)
        if _splits_a_double(flow, statement):
            result.append(statement._replace(opcode=_LOSS, operands=statement.operands[1:]))
        if _takes_a_constant_as_bits(flow, statement):
            result.append(statement._replace(opcode=_LOST_CONSTANT, operands=statement.operands[1:]))
        if statement.opcode == LABEL or checked in written(statement):
            checked = None
        result.append(statement)
    return result


RULES = Rules(_rewritten, _rule_for)
