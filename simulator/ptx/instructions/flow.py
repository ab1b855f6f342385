"""Branches, sleeps, traps, and the two calls that a driver would serve."""

from zeroulp.simulator.ptx.faults import Rule, checked, fail
from zeroulp.simulator.ptx.forms import Definition, Form, each
from zeroulp.simulator.ptx.jit.control import each_lane, first_lane, give, when
from zeroulp.simulator.ptx.jit.records import Pointer, load, store
from zeroulp.simulator.ptx.jit.routines import call_at
from zeroulp.simulator.ptx.jit.values import S32, S64, U32, Value, constant, flags_of, mask_of, select
from zeroulp.simulator.ptx.memory import finder
from zeroulp.simulator.ptx.operands import Operand
from zeroulp.simulator.ptx.state import Step


def _branch(form: Form) -> None:
    form.ignore("uni")
    form.warp.targets.lanes = form.operands(1)[0].constant
    give(Step.JUMP)


def _branch_by_index(form: Form) -> None:
    form.ignore("uni")
    index, table = form.operands(2)
    entries, chosen = table.items(), select(flags_of(form.mask), index.read(U32), 0)
    with when(wrong := mask_of(chosen >= len(entries)) & form.mask):
        fail(form.warp, Rule.JUMP_INDEX, first_lane(wrong), chosen[first_lane(wrong)], len(entries))
    if entries:
        form.warp.targets.lanes = Pointer(form.frame.words.address + 8 * entries[0].number, S64)[chosen]
    give(Step.JUMP)


def _sleep(form: Form) -> None:
    form.type(["u32"])
    form.warp.cluster.instructions += form.operands(1)[0].read_lane(U32, first_lane(form.mask)) & 0xFFFFF
    form.poll()


def _trap(name: str, form: Form) -> None:
    fail(form.warp, Rule.TRAP, first_lane(form.mask))


def _parameter(form: Form, operand: Operand, lane: Value, size: int) -> Value:
    return checked(finder("generic")(form.warp, lane, operand.address()[lane], size, 1))


def _fail_assertion(form: Form) -> None:
    lane = first_lane(form.mask)
    fail(form.warp, Rule.ASSERTION, lane, load(_parameter(form, form.operands(5)[0], lane, 8), S64))


def _print(form: Form) -> None:
    result, *arguments = form.operands(3)
    for lane in each_lane(form.mask):
        text, values = (load(_parameter(form, x, lane, 8), S64) for x in arguments)
        checked(call_at(form.warp.launch.print_hook, form.warp, lane, text, values))
        store(_parameter(form, result, lane, 4), constant(0, S32))


TABLE = [
    Definition("bra", _branch),
    Definition("brx.idx", _branch_by_index),
    Definition("nanosleep", _sleep),
    *each(("trap", "brkpt"), _trap),
    Definition("call.__assertfail", _fail_assertion),
    Definition("call.vprintf", _print),
]
