"""What the lanes of a warp tell each other."""

from zeroulp.simulator.ptx.forms import Definition, Form
from zeroulp.simulator.ptx.jit.control import each_lane, first_lane
from zeroulp.simulator.ptx.jit.records import on_stack
from zeroulp.simulator.ptx.jit.values import (
    BOOL,
    S32,
    U32,
    Value,
    constant,
    flags_of,
    lane_numbers,
    mask_of,
    reduced,
    select,
)
from zeroulp.simulator.ptx.operands import Operand

SHUFFLES = ("up", "down", "bfly", "idx")


def _members(form: Form, operand: Operand) -> Value:
    """For each lane, those that it names and that execute, once they have all come."""
    form.choice(["sync"])
    named = operand.read(U32)
    form.converge(named)
    return named & form.mask.to(U32)


def _write_pair(targets: Operand, value: Value, flag: Value) -> None:
    for target, x in zip(targets.items(1, 2), (value, flag), strict=False):
        target.write(x)


def shuffle_sources(mode: str, b: Operand, c: Operand) -> tuple[Value, Value]:
    """The lane that each one reads, and whether that is the lane it asked for."""
    lane, step, segment = lane_numbers().view(S32), b.read(S32) & 31, c.read(S32) >> 8 & 31
    bound = lane & segment | c.read(S32) & 31 & ~segment
    source = {
        "up": lane - step,
        "down": lane + step,
        "bfly": lane ^ step,
        "idx": lane & segment | step & ~segment,
    }[mode]
    is_valid = source >= bound if mode == "up" else source <= bound
    return select(is_valid, source, lane), is_valid


def _shuffle(form: Form) -> None:
    mode, type = form.choice(SHUFFLES), form.type(["b32"])
    targets, a, b, c, members = form.operands(5)
    _members(form, members)
    sources, is_valid = shuffle_sources(mode, b, c)
    _write_pair(targets, on_stack(a.read(type))[sources], is_valid)


def _vote(form: Form) -> None:
    mode, (target, a, named) = form.choice(("all", "any", "uni", "ballot")), form.operands(3)
    form.type(["b32" if mode == "ballot" else "pred"])
    members = _members(form, named)
    ayes = members & mask_of(a.read(BOOL)).to(U32)
    results = {
        "all": ayes == members,
        "any": ayes != 0,
        "uni": (ayes == members) | (ayes == 0),
        "ballot": ayes,
    }
    target.write(results[mode])


def _match(form: Form) -> None:
    mode, (targets, a, named) = form.choice(("any", "all")), form.operands(3)
    members, x = _members(form, named), a.read(form.type(("b32", "b64")))
    equals = on_stack(constant(0, U32).spread())
    for lane in each_lane(form.mask):
        equals[lane] = mask_of(x == x[lane])
    same = equals.lanes & members
    _write_pair(targets, same if mode == "any" else select(same == members, members, 0), same == members)


def _reduce(form: Form) -> None:
    name, type = form.choice(("add", "min", "max", "and", "or", "xor")), form.type(("u32", "s32", "b32"))
    target, a, named = form.operands(3)
    members, x = _members(form, named), a.read(type)
    neutral = {"min": type.greatest, "max": type.least, "and": -1}.get(name, 0)
    results = on_stack(x)
    for lane in each_lane(form.mask):
        taken = select(flags_of(members[lane]), x, neutral)
        results[lane] = reduced(type.kind + name if name in ("min", "max") else name, taken)
    target.write(results.lanes)


def _elect(form: Form) -> None:
    targets, named = form.operands(2)
    leader = first_lane(_members(form, named))
    _write_pair(targets, leader, leader == lane_numbers())


def _active_mask(form: Form) -> None:
    form.type(["b32"])
    form.apply(lambda: form.mask.to(U32).spread())


TABLE = [
    Definition("shfl", _shuffle),
    Definition("vote", _vote),
    Definition("match", _match),
    Definition("redux", _reduce),
    Definition("elect", _elect),
    Definition("activemask", _active_mask),
]
