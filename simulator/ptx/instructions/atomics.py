"""Atomic operations. The lanes of a warp go in order, and in global memory the clusters take turns."""

from collections.abc import Callable

from zeroulp.simulator.ptx.forms import BITS, FLOATS, INTEGERS, SCOPES, TYPES, Form, each
from zeroulp.simulator.ptx.instructions.bitwise import LOGIC
from zeroulp.simulator.ptx.instructions.floats import extreme
from zeroulp.simulator.ptx.instructions.loads import store_noting_change, vector_length
from zeroulp.simulator.ptx.jit.control import Variable, each_lane
from zeroulp.simulator.ptx.jit.records import load, on_stack
from zeroulp.simulator.ptx.jit.values import F32, S32, Type, Value, maximum, minimum, select
from zeroulp.simulator.ptx.memory import tag_of
from zeroulp.simulator.ptx.rounding import FloatType, flushed, is_nan
from zeroulp.simulator.ptx.state import SHARED_WINDOW, TAG_SHIFT

ORDERS = ("relaxed", "acquire", "release", "acq_rel")
_ON_INTEGERS: dict[str, Callable[..., Value]] = LOGIC | {
    "add": lambda old, x: old + x,
    "min": minimum,
    "max": maximum,
    "inc": lambda old, limit: select(old >= limit, 0, old + 1),
    "dec": lambda old, limit: select((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, x: x,
    "cas": lambda old, expected, x: select(old == expected, x, old),
}


class Update:
    """What an operation does to a value in memory."""

    def __init__(self, held: str, operation: str) -> None:
        self._held, self._operation = held, operation
        self.type: Type = TYPES[held]
        self.operand_count = 2 if operation == "cas" else 1

    @classmethod
    def of_form(cls, form: Form) -> "Update":
        held = form.choice((*BITS, *INTEGERS, *FLOATS))
        form.ignore("noftz", *ORDERS, *SCOPES)
        return cls(held, form.choice(("add", "min", "max") if held in FLOATS else _ON_INTEGERS))

    def of(self, is_global: Value, old: Value, *operands: Value) -> Value:
        """A float32 sum is flushed in global memory, and there a float64 NaN passes unchanged."""
        if self._held not in FLOATS:
            return _ON_INTEGERS[self._operation](old, *operands)
        type = FloatType.named(self._held)
        a, b = type.values(old), type.values(operands[0])
        if self._operation != "add":
            return type.holding(extreme(self._operation, a, b), a, b)
        if type.held == F32:
            return type.holding(select(is_global, flushed(flushed(a) + flushed(b)), a + b))
        total = type.holding(a + b, a, b)
        return (
            total
            if type.half
            else select(is_global & (is_nan(a) | is_nan(b)), select(is_nan(b), b, a), total)
        )


def _atomic(name: str, form: Form) -> None:
    space, count, update = form.space(), vector_length(form), Update.of_form(form)
    gives_old, size = name == "atom", update.type.size
    operands = form.operands(gives_old + 1 + update.operand_count + form.ignore_cache_hints())
    address, *sources = operands[gives_old:][: 1 + update.operand_count]
    if space != "shared":
        form.take_turn()
    addresses = address.address()
    in_global = on_stack(((tag_of(addresses) < SHARED_WINDOW >> TAG_SHIFT) & (space != "shared")).to(S32))
    hosts, changes = form.locate(space, addresses, count * size, writes=True), Variable(0)
    for lane in each_lane(form.mask):
        olds = [load(hosts[lane] + number * size, update.type) for number in range(count)]
        for number, old in enumerate(olds):
            given = (source.items(count)[number].read_lane(update.type, lane) for source in sources)
            store_noting_change(
                hosts[lane] + number * size, update.of(in_global[lane] != 0, old, *given), changes
            )
        for target, old in zip(operands[0].items(count) if gives_old else (), olds, strict=False):
            target.write_lane(lane, old)
    form.warp.cluster.progress += changes.now != 0
    if gives_old:
        form.poll()


TABLE = each(("atom", "red"), _atomic)
