"""The rule of each instruction that accesses shared or global memory."""

from functools import partial

from zeroulp.simulator.ptx.faults import checked
from zeroulp.simulator.ptx.forms import TYPES, Form
from zeroulp.simulator.ptx.instructions.bulk_copies import Bulk
from zeroulp.simulator.ptx.instructions.loads import vector_length
from zeroulp.simulator.ptx.instructions.table import definition_of
from zeroulp.simulator.ptx.instruments import Execute, Rule, Rules
from zeroulp.simulator.ptx.jit.control import each_lane, span, when
from zeroulp.simulator.ptx.jit.values import S64, U32, Value, mask_of
from zeroulp.simulator.ptx.memory import tag_of
from zeroulp.simulator.ptx.state import COPY_QUEUE, SHARED_WINDOW, TAG_SHIFT, TRANSFER_QUEUE
from zeroulp.simulator.ptx.syntax import Statement
from zeroulp.simulator.ptx.traffic.counts import count_global, count_shared
from zeroulp.simulator.ptx.traffic.marking import mark_box, mark_lanes, mark_run
from zeroulp.simulator.ptx.variables import PARAMETERS

_ROW_BYTES = 16
"""Of a matrix of `ldmatrix` or `stmatrix`."""
_UNCOUNTED_SPACES = ("param", "const", "local")
ADDING = ("atom", "red", "cp.reduce.async.bulk", "cp.reduce.async.bulk.tensor")
"""They change a value, which other threads may have changed before."""


def _run_at(form: Form, execute: Execute, addresses: Value) -> None:
    """The addresses are read first, since the instruction may overwrite their register."""
    execute()
    form.warp.addresses.lanes = addresses


def _access(name: str, form: Form, execute: Execute) -> None:
    space, size = form.space(), form.type(TYPES).size * vector_length(form)
    addresses, warp = form.operands()[name in ("ld", "ldu", "atom")].address(), form.warp
    _run_at(form, execute, addresses)
    tags, loads = tag_of(addresses), name in ("ld", "ldu")
    if space != "global":
        in_shared = mask_of((tags == SHARED_WINDOW >> TAG_SHIFT) | (space == "shared"))
        count_shared(warp, form.mask & in_shared, size, int(loads), int(name not in ADDING))
    if space != "shared":
        with when(lanes := form.mask & mask_of((tags != PARAMETERS) & (tags < SHARED_WINDOW >> TAG_SHIFT))):
            count_global(warp, lanes, size)
            if not loads:
                mark_lanes(warp, lanes, size)


def _fragments(name: str, form: Form, execute: Execute) -> None:
    rows = 8 * int(form.choice(("x1", "x2", "x4"))[1])
    _run_at(form, execute, form.operands()[name == "ldmatrix"].address())
    count_shared(form.warp, (1 << rows) - 1, _ROW_BYTES, 0, 1)


def _copy(form: Form, execute: Execute) -> None:
    warp, (target, source, *_) = form.warp, form.operands()
    _run_at(form, execute, target.address())
    copy = warp.copies[(warp.copy_queue.tail - 1) % COPY_QUEUE]
    count_shared(warp, form.mask, copy.length, 0, 1)
    warp.addresses.lanes = source.address()
    with when(lanes := form.mask & mask_of(copy.source_sizes.lanes > 0)):
        count_global(warp, lanes, copy.length)


def _run(form: Form, execute: Execute) -> None:
    target, _, length = Bulk(form, 3).own
    execute()
    for lane in each_lane(form.mask):
        mark_run(form.warp, lane, target.address()[lane], length.read_lane(U32, lane).to(S64))


def _box(form: Form, execute: Execute) -> None:
    """Each lane has put one transfer into the queue."""
    cluster = form.warp.cluster
    first = cluster.transfer_queue.tail
    execute()
    for number in span(first, cluster.transfer_queue.tail):
        transfer = cluster.transfers[number % TRANSFER_QUEUE]
        for lane in each_lane(transfer.lanes):
            checked(mark_box(transfer, lane))


_BY_NAME: dict[str, Rule] = {
    **{name: partial(_access, name) for name in ("ld", "ldu", "st", "atom", "red")},
    **{name: partial(_fragments, name) for name in ("ldmatrix", "stmatrix")},
    "cp.async": _copy,
}
_OF_BULK_STORES: dict[str, Rule] = {
    **dict.fromkeys(("cp.async.bulk", "cp.reduce.async.bulk"), _run),
    **dict.fromkeys(("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor"), _box),
}


def rule_for(statement: Statement) -> Rule | None:
    name = definition_of(statement.opcode).name
    spaces = [x for x in statement.parts if x.startswith(("global", "shared", *_UNCOUNTED_SPACES))]
    if name in _OF_BULK_STORES:
        return _OF_BULK_STORES[name] if spaces[0] == "global" else None
    return None if spaces and spaces[0].startswith(_UNCOUNTED_SPACES) else _BY_NAME.get(name)


RULES = Rules(list, rule_for)
