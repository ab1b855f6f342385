"""Which lanes, warps and clusters run when.

Within a warp the lanes at the lowest address run first, which brings those that diverged together again. A
warp runs until it waits, polls, or has looped for a slice; so warps get as far apart as the kernel lets them.
"""

from enum import IntEnum, auto

from zeroulp.simulator.ptx.faults import checked
from zeroulp.simulator.ptx.jit.control import Loop, Variable, give, span, when
from zeroulp.simulator.ptx.jit.records import fetch_and_add, fill_bytes, load, lower_to, store
from zeroulp.simulator.ptx.jit.routines import Routine, call_at
from zeroulp.simulator.ptx.jit.values import (
    LANES,
    S32,
    S64,
    U32,
    U64,
    Value,
    constant,
    flags_of,
    lane_numbers,
    mask_of,
    maximum,
    minimum,
    reduced,
    select,
)
from zeroulp.simulator.ptx.state import BARRIERS, TRANSFER_QUEUE, Barrier, Cluster, Step, Transfer, Warp

PATIENCE = 1 << 21
"""After so many polls in a row in which nothing changed, a wait is taken to be endless."""
RUNS_A_THREAD = 16
_SLICE_LOOPS = 1024
_TURN_INSTRUCTIONS = 20_000
"""A cluster that has not used its turn for so long gives it up, and goes on beside the others."""
_TURN_POLLS = 4096
_POISON = 0xFF
"""What shared and local memory hold at first: a NaN in every format."""
_NO_PC = S32.greatest
_MIXER = 0x9E3779B97F4A7C15


class Outcome(IntEnum):
    """Why a cluster stopped running. A negative number is a fault."""

    FINISHED = 0
    PAUSED = auto()
    NEEDS_TURN = auto()
    WAITING = auto()
    """It only polls."""
    STUCK = auto()
    """Every thread waits at a barrier, or for other lanes."""


def mixed(x: Value) -> Value:
    x = x.to(U64) * _MIXER
    return (x ^ x >> 29).to(S64)


def _lowest(pcs: Value, mask: Value) -> Value:
    return reduced("smin", select(flags_of(mask), pcs, _NO_PC))


def _runnable(warp: Warp) -> Value:
    return warp.live & ~(warp.blocked | warp.parked | warp.dozing)


@Routine
def _end_slice(warp: Warp) -> None:
    """A loop that changes nothing and comes back to the same state can only be ended by another thread."""
    cluster, launch = warp.cluster, warp.launch
    is_quiet = cluster.progress == warp.slice_progress
    warp.quiet_slices = select(is_quiet, warp.quiet_slices + 1, 0)
    with when(is_quiet & (warp.polled == 0)):
        state = Variable(mixed(reduced("add", warp.pcs.lanes * (lane_numbers() + 1))))
        for offset in span(0, launch.register_bytes + LANES * launch.local_bytes, 8):
            state.now = mixed(state.now + load(warp.registers + offset, S64))
        with when(state.now == warp.checkpoint):
            cluster.polls += PATIENCE // 16
        with when(state.now != warp.checkpoint):
            cluster.work += 1
        with when(warp.quiet_slices & warp.quiet_slices - 1 == 0):  # Brent's way to find a cycle
            warp.checkpoint = state.now
    warp.slice_progress, warp.loops, warp.polled = cluster.progress, 0, 0


@Routine
def _run_warp(warp: Warp) -> None:
    code, registers = warp.launch.code, warp.registers
    with Loop() as groups:
        groups.end_if((ready := _runnable(warp)) == 0)
        pcs, present = warp.pcs.lanes, ready | warp.parked
        first = _lowest(pcs, ready)
        warp.active = active = mask_of(pcs == first) & present
        warp.parked &= ~active
        others_at = _lowest(pcs, mask_of(pcs > first) & present)
        pc, mask, step = Variable(first.to(S64)), Variable(0), Variable(0)
        with Loop() as straight:
            instruction, warp.pc = code[pc.now], pc.now
            mask.now = active & (load(registers + instruction.guard, U32) ^ instruction.guard_flip)
            with when(mask.now):
                step.now = call_at(instruction.handler, warp, registers, instruction.operands, mask.now)
            pc.now += 1
            straight.end_if((step.now != Step.NEXT) | (pc.now == others_at))
        warp.cluster.instructions += pc.now - first
        after = select(checked(step.now) == Step.RETRY, pc.now - 1, pc.now).to(S32)
        jumping = flags_of(select(step.now == Step.JUMP, mask.now, 0))
        warp.pcs.lanes = select(jumping, warp.targets.lanes, select(flags_of(active), after, pcs))
        with when(mask_of(jumping & (warp.targets.lanes < after))):
            warp.loops += 1
            with when(warp.loops >= _SLICE_LOOPS):
                _end_slice(warp)
                warp.dozing |= active


@Routine
def complete_transfer(transfer: Transfer) -> None:
    """If it is not done yet. A fault is blamed on the instruction that started it."""
    with when(work := transfer.complete):
        transfer.complete, warp = 0, transfer.warp
        pc, warp.pc = warp.pc, transfer.pc
        checked(call_at(work, transfer))
        warp.pc, queue = pc, warp.cluster.transfer_queue
        warp.cluster.progress += 1
        with Loop() as loop:
            loop.end_if(queue.head == queue.tail)
            loop.end_if(warp.cluster.transfers[queue.head % TRANSFER_QUEUE].complete)
            queue.head += 1


@Routine
def start_cluster(cluster: Cluster, index: Value) -> None:
    launch = cluster.launch
    cluster.index, cluster.random = index, mixed(mixed(launch.seed) + index + 1)
    cluster.instructions = cluster.in_barrier = cluster.transfer_queue.head = cluster.transfer_queue.tail = 0
    for rank in span(0, launch.blocks):
        block, of_cluster, within = cluster.blocks[rank], index, rank
        for axis in range(3):
            count, size = launch.grid[axis] // launch.cluster[axis], launch.cluster[axis]
            block.id[axis] = of_cluster % count * size + within % size
            of_cluster, within = of_cluster // count, within // size
        block.live_warps = launch.warps
        fill_bytes(block.barriers.address, 0, BARRIERS * Barrier.size)
        fill_bytes(block.shared, _POISON, launch.shared_end)
    for number in span(0, launch.blocks * launch.warps):
        warp = cluster.warps[number]
        fill_bytes(warp.address_of("live"), 0, warp.address_of("copies") - warp.address_of("live"))
        fill_bytes(warp.registers, 0, launch.register_bytes)
        fill_bytes(warp.registers + launch.register_bytes, _POISON, LANES * launch.local_bytes)
        store(warp.registers, constant(-1, U32))  # the guard of instructions that have none
        warp.pcs.lanes, warp.live = 0, mask_of(warp.index * LANES + lane_numbers() < launch.threads)
    with when(launch.start_hook):
        call_at(launch.start_hook, cluster)


@Routine
def advance(cluster: Cluster, has_turn: Value, patience: Value) -> None:
    """Run the warps in rounds, each from a random one on, and give the `Outcome`."""
    launch = cluster.launch
    count, first_polls = launch.blocks * launch.warps, cluster.polls
    cluster.has_turn, cluster.last_ordered = has_turn, cluster.instructions
    events, polls = Variable(cluster.progress + cluster.work), Variable(cluster.polls)
    with Loop():
        with when((launch.is_stopped != 0) | (cluster.index >= launch.cluster_count)):
            give(Outcome.PAUSED)
        cluster.wants_turn, cluster.random = 0, mixed(cluster.random + 1)
        first, way = (
            (cluster.random >> 1 & S32.greatest) % count,
            select(cluster.random & 1 == 0, 1, count - 1),
        )
        live, ran = Variable(0), Variable(0)
        for i in span(0, count):
            warp = cluster.warps[(first + i * way) % count]
            warp.dozing = 0
            with when(_runnable(warp)):
                ran.now += 1
                checked(_run_warp(warp))
            live.now |= warp.live
        with when(live.now == 0):
            for number in span(cluster.transfer_queue.head, cluster.transfer_queue.tail):
                checked(complete_transfer(cluster.transfers[number % TRANSFER_QUEUE]))
            give(Outcome.FINISHED)
        with when(ran.now == 0):
            give(Outcome.STUCK)
        with when(cluster.wants_turn >= ran.now):
            give(Outcome.NEEDS_TURN)
        with when(cluster.progress + cluster.work != events.now):
            events.now, polls.now = cluster.progress + cluster.work, cluster.polls
        with when(cluster.polls - polls.now > patience):
            give(Outcome.WAITING)
        is_idle = cluster.instructions - cluster.last_ordered > _TURN_INSTRUCTIONS
        with when((has_turn != 0) & (is_idle | (cluster.polls - first_polls > _TURN_POLLS + patience))):
            give(Outcome.PAUSED)


@Routine
def run_clusters(cluster: Cluster, threads: Value) -> None:
    """Take the launch's next clusters and run them, until none is left. For those that never wait on another.

    Neighbours touch the same pages and cache lines of the checks, so a thread takes many at once, and fewer
    toward the end. A fault pauses only the clusters after its own, so that the first is always found.
    """
    launch = cluster.launch
    counter, longest = launch.address_of("next_cluster"), launch.cluster_count // (RUNS_A_THREAD * threads)
    with Loop() as loop:
        count = maximum(minimum((launch.cluster_count - launch.next_cluster) // (2 * threads), longest), 1)
        loop.end_if((first := fetch_and_add(counter, count)) >= launch.cluster_count)
        for index in span(first, minimum(first + count, launch.cluster_count)):
            start_cluster(cluster, index)
            with when(outcome := advance(cluster, 0, PATIENCE)):
                lower_to(launch.address_of("cluster_count"), index)
                give(outcome)
