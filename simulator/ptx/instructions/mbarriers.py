"""Barriers in shared memory, and the queue of the transfers that complete on them.

A transfer completes as late as it may: when a thread asks for a phase that cannot end without it.
"""

from collections.abc import Iterator

from zeroulp.simulator.ptx.faults import checked
from zeroulp.simulator.ptx.forms import SCOPES, Definition, Form, each
from zeroulp.simulator.ptx.instructions.atomics import ORDERS
from zeroulp.simulator.ptx.instructions.copies import complete_copy
from zeroulp.simulator.ptx.jit.control import Loop, Variable, each_lane, first_lane, give, span, when
from zeroulp.simulator.ptx.jit.records import Field, Pointer, Record, on_stack
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import (
    S64,
    U32,
    U64,
    Value,
    constant,
    flags_of,
    intrinsic,
    mask_of,
    select,
)
from zeroulp.simulator.ptx.operands import Operand
from zeroulp.simulator.ptx.scheduler import complete_transfer
from zeroulp.simulator.ptx.state import COPY_QUEUE, TRANSFER_QUEUE, Transfer, Warp

_COUNT_BITS = 21
_COUNT_MASK = (1 << _COUNT_BITS) - 1


class Mbarrier(Record):
    """From the top: the phase's parity, then the counts of expected arrivals, pending ones, and bytes."""

    word = Field()

    @property
    def parity(self) -> Value:
        return (self.word < 0).to(S64)

    def count(self, number: int) -> Value:
        return self.word >> (2 - number) * _COUNT_BITS & _COUNT_MASK

    def set(self, parity: Value, *counts: Value) -> None:
        expected, pending, size = (count & _COUNT_MASK for count in counts)
        self.word = ((parity << _COUNT_BITS | expected) << _COUNT_BITS | pending) << _COUNT_BITS | size


@Routine
def signal(warp: Warp, barrier: Mbarrier, arrivals: Value, size: Value, dropped: Value) -> None:
    """Arrive, and expect so many more bytes, or fewer. The phase ends when nothing is pending."""
    expected, pending, owed = barrier.count(0) - dropped, barrier.count(1) - arrivals, barrier.count(2) + size
    ends = (pending | owed) & _COUNT_MASK == 0
    barrier.set(barrier.parity ^ ends, expected, select(ends, expected, pending), owed)
    warp.cluster.progress += 1


@Routine
def new_transfer(warp: Warp, complete: Value, lanes: Value, barrier: Value) -> None:
    """Gives the address of a transfer at the queue's end, whose other fields are still to fill."""
    queue, transfers = warp.cluster.transfer_queue, warp.cluster.transfers
    with when(queue.tail - queue.head == TRANSFER_QUEUE):
        checked(complete_transfer(transfers[queue.head % TRANSFER_QUEUE]))
    transfer = transfers[queue.tail % TRANSFER_QUEUE]
    transfer.complete, transfer.warp, transfer.lanes, transfer.pc = complete, warp, lanes, warp.pc
    transfer.barrier, transfer.group = barrier, warp.bulk_groups[first_lane(lanes)]
    queue.tail += 1
    give(transfer.address)


def located(form: Form, operand: Operand) -> Pointer:
    """The host's address of each lane's barrier."""
    form.ignore(*ORDERS, *SCOPES, "b64")
    return on_stack(form.locate(form.space(), operand.address(), 8, writes=True).lanes)


def by_barrier(form: Form, hosts: Pointer, keys: Value | None = None) -> Iterator[tuple[Mbarrier, Value]]:
    """Each barrier once for each key, with the lanes that name the two."""
    left = Variable(form.mask)
    with Loop() as loop:
        loop.end_if(left.now == 0)
        lane = first_lane(left.now)
        lanes = left.now & mask_of(hosts.lanes == hosts[lane])
        lanes = lanes if keys is None else lanes & mask_of(keys == keys[lane])
        left.now &= ~lanes
        yield Mbarrier(hosts[lane]), lanes


def _initialise(form: Form) -> None:
    address, count = form.operands(2)
    hosts = located(form, address)
    for lane in each_lane(form.mask):
        expected = count.read_lane(U32, lane).to(S64)
        Mbarrier(hosts[lane]).set(constant(0), expected, expected, constant(0))
    form.warp.cluster.progress += 1


def _invalidate(form: Form) -> None:
    hosts = located(form, form.operands(1)[0])
    for lane in each_lane(form.mask):
        Mbarrier(hosts[lane]).word = -1


def _arrive(opcode: str, form: Form) -> None:
    """The state that it gives is the barrier's word before."""
    expects = form.flag("expect_tx")
    form.ignore("noComplete")
    state, address, *number = form.operands(*([3] if expects else [2, 3]))
    hosts = located(form, address)
    for lane in each_lane(form.mask):
        barrier, given = Mbarrier(hosts[lane]), number[0].read_lane(U32, lane) if number else 1
        before, count = barrier.word, 1 if expects else given
        signal(form.warp, barrier, count, given if expects else 0, count if opcode.endswith("drop") else 0)
        state.write_lane(lane, before)


def _count_bytes(opcode: str, form: Form) -> None:
    address, count = form.operands(2)
    hosts = located(form, address)
    for lane in each_lane(form.mask):
        size = count.read_lane(U32, lane).to(S64)
        signal(form.warp, hosts[lane], 0, size if opcode.endswith("expect_tx") else -size, 0)


@Routine
def _await_phase(warp: Warp, barrier: Mbarrier, parity: Value) -> None:
    """Gives 1 if the phase of this parity has ended."""
    queue = warp.cluster.transfer_queue
    for number in span(queue.head, queue.tail):
        with when(barrier.parity != parity):
            give(1)
        transfer = warp.cluster.transfers[number % TRANSFER_QUEUE]
        with when(transfer.barrier == barrier.address):
            checked(complete_transfer(transfer))
    give((barrier.parity != parity) & (barrier.word != -1))


def _wait(opcode: str, form: Form) -> None:
    by_parity = form.flag("parity")
    target, address, phase, *_ = form.operands(3, 4)
    parities = (phase.read(U32) & 1).to(U64) if by_parity else phase.read(U64) >> 63
    ended = Variable(0)
    for barrier, lanes in by_barrier(form, located(form, address), parities):
        ended.now |= lanes * checked(_await_phase(form.warp, barrier, parities[first_lane(lanes)]))
    target.write(flags_of(ended.now))
    with when(ended.now != form.mask):
        form.poll()


def _pending_count(form: Form) -> None:
    form.apply(lambda state: (state >> _COUNT_BITS & _COUNT_MASK).to(U32), form.type(["b64"]))


@Routine
def _arrive_after_copies(transfer: Transfer) -> None:
    warp = transfer.warp
    for number in span(warp.copy_queue.head, transfer.length):
        complete_copy(warp, warp.copies[number % COPY_QUEUE], transfer.lanes)
    signal(warp, transfer.barrier, intrinsic("ctpop", transfer.lanes), 0, 0)


def _arrive_later(form: Form) -> None:
    """When the copies that each thread has started so far are done."""
    adds_arrivals, warp = not form.flag("noinc"), form.warp
    for barrier, lanes in by_barrier(form, located(form, form.operands(1)[0])):
        if adds_arrivals:
            signal(warp, barrier, -intrinsic("ctpop", lanes), 0, 0)
        transfer = Transfer(checked(new_transfer(warp, _arrive_after_copies.address, lanes, barrier)))
        transfer.length = warp.copy_queue.tail


TABLE = [
    Definition("mbarrier.init", _initialise),
    Definition("mbarrier.inval", _invalidate),
    *each(("mbarrier.arrive", "mbarrier.arrive_drop"), _arrive),
    *each(("mbarrier.expect_tx", "mbarrier.complete_tx"), _count_bytes),
    *each(("mbarrier.test_wait", "mbarrier.try_wait"), _wait),
    Definition("mbarrier.pending_count", _pending_count),
    Definition("cp.async.mbarrier.arrive", _arrive_later),
]
