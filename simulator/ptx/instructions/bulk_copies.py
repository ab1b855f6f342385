"""TMA: copies of a run of bytes or of a tensor's box, and stores to another block that signal its barrier."""

from collections.abc import Iterator
from functools import cache

from zeroulp.simulator.ptx.faults import Rule, checked, fail
from zeroulp.simulator.ptx.forms import BITS, FLOATS, INTEGERS, Definition, Form, each
from zeroulp.simulator.ptx.instructions.atomics import Update
from zeroulp.simulator.ptx.instructions.loads import vector_length
from zeroulp.simulator.ptx.instructions.mbarriers import new_transfer, signal
from zeroulp.simulator.ptx.instructions.tensor_maps import ELEMENT_TYPES, box_bytes, box_chunks, copy_map
from zeroulp.simulator.ptx.jit.control import each_lane, first_lane, span, when
from zeroulp.simulator.ptx.jit.records import Pointer, copy_bytes, load, store
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import BOOL, F64, S32, S64, U16, U32, Value, constant, flags_of
from zeroulp.simulator.ptx.memory import OFFSET_MASK, block_of
from zeroulp.simulator.ptx.operands import FormError, Operand
from zeroulp.simulator.ptx.scheduler import complete_transfer
from zeroulp.simulator.ptx.state import RANK_SHIFT, TRANSFER_QUEUE, Transfer

_SIGNALS = "mbarrier::complete_tx::bytes"
_OUT_OF_BOUNDS_NAN = 0x7FF7
"""In every 16 bits."""


def _update(form: Form) -> Update:
    if (update := Update.of_form(form)).operand_count > 1:
        raise FormError("it has no such operation")
    return update


def _reduce(update: Update, is_global: bool, target: Value, source: Value, size: Value) -> None:
    for offset in span(0, size, update.type.size):
        old, x = (load(start + offset, update.type) for start in (target, source))
        store(target + offset, update.of(constant(is_global, BOOL), old, x))


def _signal_bytes(transfer: Transfer) -> None:
    with when(transfer.barrier):
        signal(transfer.warp, transfer.barrier, 0, -transfer.length, 0)


@Routine
def _copy_run(transfer: Transfer) -> None:
    copy_bytes(transfer.target, transfer.source, transfer.length)
    _signal_bytes(transfer)


@Routine
def _load_box(transfer: Transfer) -> None:
    for shared, whole, size in box_chunks(transfer, writes=False):
        with when(size == 16):
            store(shared, load(whole, U32, 4))
        with when(size != 16):
            store(shared, (transfer.map.fills_with_nan * _OUT_OF_BOUNDS_NAN).to(U16).spread(8))
            copy_bytes(shared, whole, size)
    _signal_bytes(transfer)


@Routine
def _store_box(transfer: Transfer) -> None:
    for shared, whole, size in box_chunks(transfer, writes=True):
        copy_bytes(whole, shared, size)


@cache
def _reduce_box(operation: str) -> Routine:
    def reduce_box(transfer: Transfer) -> None:
        for shared, whole, size in box_chunks(transfer, writes=True):
            for number, name in ELEMENT_TYPES.items():
                if name not in FLOATS or operation in ("add", "min", "max"):
                    with when(transfer.map.element_type == number):
                        _reduce(Update(name, operation), name == "f32" and number != 7, whole, shared, size)

    return Routine(reduce_box)


class Bulk:
    """The operands that follow a bulk copy's own, and the transfers that it starts."""

    def __init__(self, form: Form, own: int) -> None:
        self.form, (self.target_space, self.source_space) = form, (form.space(), form.space())
        signals, multicasts = form.flag(_SIGNALS), form.flag("multicast::cluster")
        if {self.target_space, self.source_space} - {"global", "shared"} or signals == form.flag(
            "bulk_group"
        ):
            raise FormError("it needs two spaces, and either an mbarrier or a bulk group")
        operands = form.operands(own + signals + multicasts + form.ignore_cache_hints())
        self.own: list[Operand] = operands[:own]
        self._barrier = operands[own] if signals else None
        self._receivers = operands[own + signals] if multicasts else None

    def targets(self, lane: Value, shared: Value) -> Iterator[tuple[Value, Value]]:
        """For each block that gets the data, its shared address there, and its barrier's host address."""
        barrier = self._barrier.address()[lane] if self._barrier else None
        if self._receivers is None:
            yield shared, self._barrier_at(lane, barrier)
            return
        for rank in each_lane(self._receivers.read_lane(U16, lane).to(S64)):
            there = rank + 1 << RANK_SHIFT
            yield (
                shared & OFFSET_MASK | there,
                self._barrier_at(lane, None if barrier is None else barrier & OFFSET_MASK | there),
            )

    def _barrier_at(self, lane: Value, address: Value | None) -> Value:
        return (
            constant(0) if address is None else self.form.locate_one("shared", lane, address, 8, writes=True)
        )

    def start(self, complete: Routine, lane: Value, barrier: Value) -> Transfer:
        return Transfer(checked(new_transfer(self.form.warp, complete.address, 1 << lane, barrier)))


def _run(opcode: str, form: Form) -> None:
    """A reduction is done at once, since in global memory it needs its cluster's turn."""
    bulk = Bulk(form, 3)
    (target, source, length), update = bulk.own, _update(form) if "reduce" in opcode else None
    if update and bulk.target_space == "global":
        form.take_turn()
    for lane in each_lane(form.mask):
        size = length.read_lane(U32, lane).to(S64)
        with when(size % 16):
            fail(form.warp, Rule.ODD_SIZE, lane, size, 16)
        start = form.locate_one(
            bulk.source_space, lane, source.address()[lane], size, writes=False, alignment=16
        )
        for address, barrier in bulk.targets(lane, target.address()[lane]):
            end = form.locate_one(bulk.target_space, lane, address, size, writes=True, alignment=16)
            if update:
                _reduce(update, update.type == F64, end, start, size)  # float32 is not flushed here
                with when(barrier):
                    signal(form.warp, barrier, 0, -size, 0)
            else:
                transfer = bulk.start(_copy_run, lane, barrier)
                transfer.target, transfer.source, transfer.length = end, start, size


def _box(opcode: str, form: Form) -> None:
    bulk, axes = Bulk(form, 2), int(form.choice([f"{axes}d" for axes in range(1, 6)])[0])
    form.ignore("tile")
    loads, reduces = bulk.target_space == "shared", "reduce" in opcode
    shared, tensor = bulk.own if loads else reversed(bulk.own)
    if len(tensor.coordinates) != axes or (loads and reduces):
        raise FormError(f"it needs a tensor map with {axes} coordinates")
    complete = _load_box if loads else _store_box
    if reduces:
        complete = _reduce_box(form.choice(("add", "min", "max", "inc", "dec", "and", "or", "xor")))
        form.take_turn()
    for lane in each_lane(form.mask):
        described = form.locate_one("generic", lane, tensor.address()[lane], 128, writes=False, alignment=64)
        size = checked(box_bytes(form.warp, lane, described, axes))
        for address, barrier in bulk.targets(lane, shared.address()[lane]):
            form.locate_one("shared", lane, address, size, writes=loads, alignment=128)
            block = block_of(form.warp, lane, address)
            transfer = bulk.start(complete, lane, barrier)
            transfer.block, transfer.target, transfer.length = block, address & OFFSET_MASK, size
            copy_map(transfer.map, described)
            for axis in range(5):
                transfer.coordinates[axis] = (
                    tensor.coordinates[axis].read_lane(S32, lane) if axis < axes else 0
                )
            if reduces:
                checked(complete_transfer(transfer))


def _commit(form: Form) -> None:
    form.operands(0)
    form.warp.bulk_groups.lanes += flags_of(form.mask)


def _wait(form: Form) -> None:
    form.ignore("read")
    warp, pending = form.warp, form.operands(1)[0].constant
    for number in span(warp.cluster.transfer_queue.head, warp.cluster.transfer_queue.tail):
        transfer = warp.cluster.transfers[number % TRANSFER_QUEUE]
        is_own = (
            (transfer.warp.address == warp.address)
            & (transfer.lanes & form.mask != 0)
            & (transfer.barrier == 0)
        )
        with when(is_own & (transfer.group < warp.bulk_groups[first_lane(transfer.lanes)] - pending)):
            checked(complete_transfer(transfer))


def _to_other_block(opcode: str, form: Form) -> None:
    form.choice([_SIGNALS])
    form.ignore("weak", "relaxed", "cluster")
    space, count, (address, sources, barrier) = form.space(), vector_length(form), form.operands(3)
    update = _update(form) if opcode == "red.async" else None
    type = update.type if update else form.type((*BITS, *INTEGERS, *FLOATS))
    for lane in each_lane(form.mask):
        target = Pointer(
            form.locate_one(space, lane, address.address()[lane], count * type.size, writes=True),
            type,
        )
        for number, source in enumerate(sources.items(count)):
            x = source.read_lane(type, lane)
            target[number] = update.of(constant(0, BOOL), target[number], x) if update else x
        signal(
            form.warp,
            form.locate_one(space, lane, barrier.address()[lane], 8, writes=True),
            0,
            -count * type.size,
            0,
        )


TABLE = [
    *each(("cp.async.bulk", "cp.reduce.async.bulk"), _run),
    *each(("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor"), _box),
    Definition("cp.async.bulk.commit_group", _commit),
    Definition("cp.async.bulk.wait_group", _wait),
    *each(("st.async", "red.async"), _to_other_block),
]
