"""Approximations by polynomials, as libdevice has them, and the true functions that take their place.

Round a polynomial, a value that depends on one earlier value alone is a candidate for each true function of
that value. A candidate is struck out as soon as one lane's actual result is further from it than such an
approximation may be. One that fits everywhere gives the result its shadow.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from zeroulp.simulator.ptx.forms import Form
from zeroulp.simulator.ptx.instruments import WATCH, Execute
from zeroulp.simulator.ptx.jit.control import Variable, each_lane, span, stack_room, when
from zeroulp.simulator.ptx.jit.records import Pointer, on_stack
from zeroulp.simulator.ptx.jit.routines import Routine, call_at
from zeroulp.simulator.ptx.jit.values import F32, F64, S64, Value, mask_of, select
from zeroulp.simulator.ptx.registers import written
from zeroulp.simulator.ptx.rounding import SMALLEST_NORMAL, is_nan
from zeroulp.simulator.ptx.shadows.constants import Constant, float_of
from zeroulp.simulator.ptx.shadows.dataflow import (
    Dataflow,
    blocks_in_order,
    common,
    computes_floats,
    deciders,
    last_type,
    only_moves,
    sources,
)
from zeroulp.simulator.ptx.shadows.functions import OF_THE_C_LIBRARY, in_place
from zeroulp.simulator.ptx.shadows.notes import read_notes, with_rounding, write_notes
from zeroulp.simulator.ptx.shadows.state import MAX_INPUTS, LaunchShadows, site_of
from zeroulp.simulator.ptx.state import Warp
from zeroulp.simulator.ptx.syntax import Immediate, Register, Statement

CANDIDATE, TERM = f"{WATCH}candidate", f"{WATCH}polynomial"
EVERY_FUNCTION = (1 << len(OF_THE_C_LIBRARY)) - 1
_TOLERANCE = 2.0**-21
"""CUDA's single-precision functions are within four units in the last place."""
_LEAST_STEPS, _MOST_RESULTS, _MOST_SEARCHED = 3, 24, 80
_ON_BITS = ("and", "or", "xor", "add", "sub", "shl", "shr", "lop3")
_BITWISE_TWINS, _SIGN = {"abs": "and.b32", "neg": "xor.b32"}, 1 << 31


def _is_constant(flow: Dataflow, operand: object, depth: int = 2) -> bool:
    """Or a choice between constants."""
    if not isinstance(operand, Register):
        return isinstance(operand, Immediate)
    makers = [flow.statements[number] for number in flow.makers[operand]]
    return bool(depth and makers) and all(
        only_moves(x) and all(_is_constant(flow, y, depth - 1) for y in x.operands[1:3]) for x in makers
    )


def polynomials(flow: Dataflow) -> Iterator[list[int]]:
    """The steps of each Horner scheme: fused multiply-adds of a constant, each taking the one before."""
    chains: dict[Register, list[int]] = {}
    for number, statement in enumerate(flow.statements):
        if (
            statement.parts[0] == "fma"
            and last_type(statement) == "f32"
            and _is_constant(flow, statement.operands[3])
        ):
            earlier = (
                chains.pop(x) for x in statement.operands[1:3] if isinstance(x, Register) and x in chains
            )
            chains[written(statement)[0]] = [*max(earlier, key=len, default=[]), number]
    return (chain for chain in chains.values() if len(chain) > 1 and _has_coefficients(flow, chain))


def _has_coefficients(flow: Dataflow, chain: Sequence[int]) -> bool:
    """A short one must have constants that were rounded, or it is just arithmetic."""
    constants = [x for number in chain for x in flow.statements[number].operands if isinstance(x, Immediate)]
    long = sum(Constant(float_of(x.code, x.float_bits, "f32"), "f32").is_long for x in constants)
    return len(chain) > _LEAST_STEPS or long >= 2


def _stays_a_float(statement: Statement) -> bool:
    targets = written(statement)
    is_float = computes_floats(statement) or only_moves(statement) or statement.parts[0] in (*_ON_BITS, "cvt")
    return (
        is_float
        and len(targets) == 1
        and targets[0].bits == 32
        and "16" not in statement.parts[-2 if statement.parts[0] == "cvt" else -1]
    )


def _ancestors(flow: Dataflow, first_step: int) -> set[Register]:
    """The nearest values that a polynomial's variable comes from."""
    found, queue = set[Register](), [first_step]
    for number in queue:
        for register in sources(flow.statements[number]):
            if register.bits == 32 and register not in found and len(queue) < _MOST_SEARCHED:
                found.add(register)
                queue += (x for x in flow.makers[register] if _stays_a_float(flow.statements[x]))
    return found


def _results(flow: Dataflow, last_step: int) -> list[int]:
    """The nearest statements that its value goes through."""
    queue = [last_step]
    for number in queue:
        users = (x for register in written(flow.statements[number]) for x in flow.users[register])
        queue += (
            x
            for x in dict.fromkeys(users)
            if x not in queue and _stays_a_float(flow.statements[x]) and len(queue) < _MOST_RESULTS
        )
    return queue


class _Beside(NamedTuple):
    """Just before a statement, or just after it."""

    number: int
    is_after: bool


def _where_complete(flow: Dataflow, number: int) -> list[_Beside]:
    """Where a result is tried. One that several branches write is tried at its uses."""
    (target,) = written(flow.statements[number])
    if len(makers := flow.makers[target]) == 1 and not flow.statements[number].guard:
        return [_Beside(number, True)]
    return [_Beside(x, False) for x in flow.users[target] if x > number and x not in makers]


def _candidates(flow: Dataflow, chains: Sequence[list[int]]) -> Iterator[tuple[_Beside, Statement]]:
    ancestors = defaultdict[tuple[_Beside, Register], set[Register]](set)
    for chain in chains:
        before = _ancestors(flow, chain[0])
        for number in _results(flow, chain[-1]):
            for place in _where_complete(flow, number):
                ancestors[place, written(flow.statements[number])[0]] |= before
    deciding = deciders(flow.statements) if chains else {}
    for (place, target), before in ancestors.items():
        makers = [x for x in flow.makers[target] if x <= place.number and deciding[x]]
        given = [x for x in common([deciding[x] for x in makers]) if x in before and x != target][:MAX_INPUTS]
        if given:
            operands = target, *given, *[target] * (MAX_INPUTS - len(given))
            yield place, flow.statements[makers[-1]]._replace(opcode=CANDIDATE, operands=operands, guard=None)


def _with_one_register_a_value(statements: Sequence[Statement]) -> Iterator[Statement]:
    """For the search alone. To keep a NaN's bits, `abs` or `neg` may have a bitwise twin just before it."""
    twins: dict[object, Register] = {}
    for before, statement in pairwise([*statements[:1], *statements]):
        is_pair = _BITWISE_TWINS.get(statement.parts[0]) == before.opcode and sources(before) == sources(
            statement
        )
        mask = before.operands[-1] if is_pair else None
        yield statement._replace(operands=tuple(twins.get(x, x) for x in statement.operands))
        if isinstance(mask, Immediate) and mask.code % 2**32 == _SIGN - (before.parts[0] == "and"):
            twins[statement.operands[0]] = written(before)[0]


def with_candidates(statements: Sequence[Statement]) -> list[Statement]:
    """With a numbered `TERM` before each step of a polynomial, and a `CANDIDATE` for each result."""
    order = [number for block in blocks_in_order(statements) for number in block]
    flow = Dataflow([*_with_one_register_a_value([statements[x] for x in order])])
    added = defaultdict[int, list[Statement]](list)
    chains = list(polynomials(flow))
    for place, made in _candidates(flow, chains):
        added[order[place.number] + place.is_after].append(made)
    for chain in chains:
        for number in (order[x] for x in chain):
            added[number].append(statements[number]._replace(opcode=TERM, operands=(Immediate(chain[0]),)))
    return [x for number, statement in enumerate(statements) for x in (*added[number], statement)]


def term(form: Form, execute: Execute) -> None:
    with when(site_of(form.warp).ran == 0):
        site_of(form.warp).ran = 1


def _at(function: Value, x: Value) -> Value:
    call_at(function, (room := on_stack(x)).address)
    return room.lanes


def _fits(result: Value, true: Value) -> Value:
    is_near = abs(result - true) <= _TOLERANCE * abs(result) + SMALLEST_NORMAL
    is_near &= abs(result) < float("inf")
    return is_near | (result == true.to(F32).to(F64)) | is_nan(result) & is_nan(true)


def _shake(warp: Warp, result: Value) -> Value:
    """As much as a function that fits may be off, up or down by the result's last bit."""
    size = (LaunchShadows(warp.launch.extra).shakes_functions != 0).to(F64) * _TOLERANCE
    return select(result.to(F32).code & 1 == 0, 1 + size, 1 - size)


@Routine
def _try_candidates(warp: Warp, registers: Value, words: Value, mask: Value) -> None:
    site, offsets = site_of(warp), Pointer(words, S64)
    functions = Pointer(stack_room(8 * len(OF_THE_C_LIBRARY)), S64)
    for index, name in enumerate(OF_THE_C_LIBRARY):
        functions[index] = in_place(name).address
    result, applied = Pointer(registers + offsets[0], F32).lanes.to(F64), Variable(0)
    for number in span(0, MAX_INPUTS):
        offset = offsets[1 + number]
        for function in each_lane(site.functions[number].to(S64) * (offset != offsets[0])):
            x = Pointer(registers + offset, F32).lanes.to(F64)
            true = _at(functions[function], x)
            with when(misfits := mask & ~mask_of(_fits(result, true))):
                site.functions[number] &= ~(1 << function)
                site.misfits |= site.ran
            with when((misfits == 0) & (applied.now == 0)):
                shadow = _at(functions[function], read_notes(warp, (offset >> 5) + 3, mask, True, x))
                kept = with_rounding(warp, shadow * _shake(warp, result), result, true)
                rooms = on_stack(result).address, on_stack(kept).address
                write_notes(warp, (offsets[0] >> 5) + 3, mask, *rooms)
                applied.now = 1
    with when(applied.now > site.ran):
        site.ran = 1
    with when(applied.now == 0):
        site.is_struck_out = 1


def candidate(form: Form, execute: Execute) -> None:
    with when(site_of(form.warp).is_struck_out == 0):
        _try_candidates(form.warp, form.frame.registers, form.frame.words.address, form.mask)
