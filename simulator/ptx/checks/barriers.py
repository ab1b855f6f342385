"""The rules for barriers of every kind, and for what parts and joins a warp's lanes."""

from zeroulp.simulator.ptx.checks import clocks
from zeroulp.simulator.ptx.checks.state import (
    MBARRIERS,
    Agent,
    BlockChecks,
    Clock,
    Gate,
    WarpChecks,
    actor_of,
    of_cluster,
    of_launch,
)
from zeroulp.simulator.ptx.checks.suspects import add_to_digest
from zeroulp.simulator.ptx.forms import Form
from zeroulp.simulator.ptx.instructions.mbarriers import Mbarrier, by_barrier, located
from zeroulp.simulator.ptx.instruments import Execute
from zeroulp.simulator.ptx.jit.control import Variable, first_lane, give, span, when
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import BOOL, S64, U32, U64, Value, mask_of, select
from zeroulp.simulator.ptx.state import BARRIERS, Warp

_CLUSTER = BARRIERS
"""The number of a cluster's barrier."""


def _gate(warp: Warp, number: Value) -> Gate:
    of_block = BlockChecks(warp.block.extra).gates[number].address
    return Gate(select(number == _CLUSTER, of_cluster(warp).gate.address, of_block))


@Routine
def _settle(warp: Warp, number: Value) -> None:
    """If the barrier has been released since the last arrival, all arrivals are complete."""
    gate, is_cluster = _gate(warp, number), number == _CLUSTER
    waits = select(is_cluster, warp.cluster.in_barrier, warp.block.barriers[number % BARRIERS].arrived)
    with when((gate.is_pending != 0) & (waits == 0)):
        gate.is_pending, complete = 0, clocks.clock_at(warp, gate.clocks, 1)
        clocks.join(warp, complete, Clock(gate.clocks))
        for rank in span(0, warp.launch.blocks * gate.counts_exits):
            with when(is_cluster | (rank == warp.block.rank)):
                clocks.join(warp, complete, BlockChecks(warp.cluster.blocks[rank].extra).exited)


@Routine
def _arrive(warp: Warp, number: Value, counts_exits: Value) -> None:
    _settle(warp, number)
    gate = _gate(warp, number)
    gate.is_pending, gate.counts_exits = 1, counts_exits
    clocks.release(warp, Clock(gate.clocks))


@Routine
def _pass(warp: Warp, number: Value) -> None:
    _settle(warp, number)
    clocks.acquire(warp, clocks.clock_at(warp, _gate(warp, number).clocks, 1))


def _number(form: Form, place: int) -> Value:
    """One that is too large is the instruction's own to refuse."""
    return form.operands()[place].read_lane(U32, first_lane(form.mask)).to(S64) % BARRIERS


def block_barrier(form: Form, execute: Execute) -> None:
    _arrive(form.warp, number := _number(form, 0), int(len(form.operands()) == 1))
    execute()
    _settle(form.warp, number)


def block_barrier_passed(form: Form, execute: Execute) -> None:
    _pass(form.warp, _number(form, 0))


def block_reduction(form: Form, execute: Execute) -> None:
    """It is executed to arrive, and once more when it is released."""
    number = _number(form, 1)
    with when(form.warp.voted & form.mask == 0):
        _arrive(form.warp, number, int(len(form.operands()) == 3))
    execute()
    _pass(form.warp, number)


def cluster_arrival(form: Form, execute: Execute) -> None:
    _arrive(form.warp, _CLUSTER, 1)
    execute()
    _settle(form.warp, _CLUSTER)


def cluster_barrier_passed(form: Form, execute: Execute) -> None:
    _pass(form.warp, _CLUSTER)


def warp_barrier(form: Form, execute: Execute) -> None:
    clocks.release(form.warp, WarpChecks(form.warp.extra).clock)
    execute()


def exit_rule(form: Form, execute: Execute) -> None:
    """A barrier does not wait for a warp that has ended, and so lies after all that it did."""
    warp = form.warp
    clocks.regroup(warp)
    with when(form.mask == warp.live):
        clocks.release(warp, BlockChecks(warp.block.extra).exited)
    execute()


def branch_rule(form: Form, execute: Execute) -> None:
    warp, cluster, launch = form.warp, of_cluster(form.warp), of_launch(form.warp)
    clocks.regroup(warp)
    cluster.branches += 1
    with when(launch.is_probing):
        add_to_digest(warp, form.mask)
        with when((cluster.branches > launch.branch_limit) & (launch.endless == 0)):
            launch.endless, warp.launch.is_stopped = actor_of(warp, first_lane(form.mask)), 1
    execute()


@Routine
def _mbarrier_number(warp: Warp, barrier: Mbarrier) -> None:
    """Those of a cluster's blocks take turns, so that few share a number."""
    blocks, number = warp.launch.blocks, Variable(0)
    for rank in span(0, blocks):
        offset = barrier.address - warp.cluster.blocks[rank].shared
        with when((offset >= 0) & (offset < warp.launch.shared_end)):
            number.now = (offset >> 3) * blocks + rank
    give(number.now % MBARRIERS)


def _phase(warp: Warp, barrier: Mbarrier, parity: Value) -> Clock:
    return clocks.clock_at(warp, of_cluster(warp).phases, 2 * _mbarrier_number(warp, barrier) + parity)


@Routine
def _signal(warp: Warp, barrier: Mbarrier) -> None:
    """Gives the clock of its present phase, which lies after the phase before."""
    phase = _phase(warp, barrier, barrier.parity)
    clocks.join(warp, phase, _phase(warp, barrier, barrier.parity ^ 1))
    clocks.release(warp, phase)
    give(phase.address)


@Routine
def stamp_on_mbarrier(warp: Warp, barrier: Mbarrier) -> None:
    """Gives the stamp of a new transfer that is done when the barrier's phase is."""
    number, transfers = _mbarrier_number(warp, barrier), of_cluster(warp).transfers
    transfers[number] += 1
    agent = clocks.agent_of(warp, Agent.MBARRIER, number)
    clocks.learn(Clock(_signal(warp, barrier)), agent, transfers[number])
    give(clocks.stamp_of(warp, agent, transfers[number]))


def mbarrier_arrival(place: int, form: Form, execute: Execute) -> None:
    for barrier, _ in by_barrier(form, located(form, form.operands()[place])):
        _signal(form.warp, barrier)
    execute()


def arrival_after_copies(form: Form, execute: Execute) -> None:
    warp = form.warp
    for barrier, _ in by_barrier(form, located(form, form.operands()[0])):
        clocks.learn(Clock(_signal(warp, barrier)), clocks.agent_of(warp, Agent.COPIES), warp.copy_queue.tail)
    execute()


def mbarrier_wait(form: Form, execute: Execute) -> None:
    target, address, phase, *_ = form.operands()
    parities = (phase.read(U32) & 1).to(U64) if form.flag("parity") else phase.read(U64) >> 63
    hosts = located(form, address)
    execute()
    for barrier, lanes in by_barrier(form, hosts, parities):
        with when(lanes & mask_of(target.read(BOOL))):
            clocks.acquire(form.warp, _phase(form.warp, barrier, parities[first_lane(lanes)].to(S64)))
