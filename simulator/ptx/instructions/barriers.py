"""The barriers of a warp, a block and a cluster, and the exit that may release them."""

from zeroulp.simulator.ptx.faults import Rule, fail
from zeroulp.simulator.ptx.forms import Definition, Form, each
from zeroulp.simulator.ptx.jit.control import Variable, first_lane, give, span, when
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import (
    BOOL,
    LANES,
    S64,
    U32,
    Value,
    flags_of,
    intrinsic,
    mask_of,
    reduced,
    select,
)
from zeroulp.simulator.ptx.state import BARRIERS, Step, Warp


@Routine
def _settle(warp: Warp, number: Value) -> None:
    """Count the warp in if all its lanes have come, and release the barrier if it is full.

    It also is full when only warps that have exited are missing.
    """
    block, warps = warp.block, warp.launch.warps
    barrier = block.barriers[number]
    with when((warp.arriving[number] != 0) & (warp.live & ~warp.arriving[number] == 0)):
        barrier.arrived += LANES
        warp.held[number] = warp.held[number] | warp.arriving[number] & warp.blocked
        barrier.holding += warp.held[number] != 0
        warp.arriving[number] = 0
    with_exited = (
        barrier.arrived + select(barrier.holding == block.live_warps, warps - block.live_warps, 0) * LANES
    )
    with when((barrier.arrived != 0) & (with_exited >= barrier.expected)):
        for index in span(0, warps):
            other = block.warps[index]
            with when(held := other.held[number]):
                other.blocked &= ~held
                other.held[number], other.votes, other.ayes = 0, barrier.votes, barrier.ayes
        barrier.arrived = barrier.holding = barrier.votes = barrier.ayes = 0


def _block_barrier(opcode: str, form: Form) -> None:
    form.ignore("cta", "aligned")
    warp, lane, mode = form.warp, first_lane(form.mask), form.choice(("sync", "arrive", "red"))
    operands = form.operands(3, 4)[1:-1] if mode == "red" else form.operands(1, 2)
    number, *count = (x.read_lane(U32, lane).to(S64) for x in operands)
    with when(number >= BARRIERS):
        fail(warp, Rule.BARRIER_NUMBER, lane, number, BARRIERS)
    barrier = warp.block.barriers[number]
    if mode == "red":
        _take_result(form)
        barrier.votes += intrinsic("ctpop", form.mask)
        barrier.ayes += intrinsic("ctpop", form.mask & mask_of(form.operands()[-1].read(BOOL)))
    barrier.expected = count[0] if count else warp.launch.warps * LANES
    warp.arriving[number] |= form.mask
    if mode != "arrive":
        warp.blocked |= form.mask
    _settle(warp, number)
    give(Step.RETRY if mode == "red" else Step.REGROUP)


def _take_result(form: Form) -> None:
    """A reduction is executed twice: to arrive, and once it is released, to take the result."""
    warp, name = form.warp, form.choice(("popc", "and", "or"))
    form.type(["u32" if name == "popc" else "pred"])
    with when(warp.voted & form.mask):
        warp.voted &= ~form.mask
        result = {"popc": warp.ayes.to(U32), "and": warp.ayes == warp.votes, "or": warp.ayes != 0}[name]
        form.operands()[0].write(result.spread())
        give()
    warp.voted |= form.mask


def _release_lanes(warp: Warp, members: Value) -> None:
    with when(members & warp.live & ~warp.at_warp_barrier == 0):
        warp.blocked &= ~(warp.at_warp_barrier & members)
        warp.at_warp_barrier &= ~members


def _warp_barrier(form: Form) -> None:
    """Its lanes may come to different instructions."""
    warp, named = form.warp, form.operands(1)[0].read(U32)
    members = reduced("or", select(flags_of(form.mask), named, 0)).to(S64) | form.mask
    with when(members & warp.live & ~form.mask):
        warp.at_warp_barrier |= form.mask
        warp.blocked |= form.mask
        warp.awaited_lanes |= members
        _release_lanes(warp, members)
        give(Step.REGROUP)


@Routine
def _settle_cluster(warp: Warp) -> None:
    warps, count = warp.cluster.warps, warp.launch.blocks * warp.launch.warps
    missing = Variable(0)
    for index in span(0, count):
        missing.now |= warps[index].live & ~warps[index].in_cluster_barrier
    for index in span(0, select(missing.now == 0, count, 0)):
        other = warps[index]
        other.blocked &= ~other.held_by_cluster
        other.in_cluster_barrier = other.held_by_cluster = 0
    warp.cluster.in_barrier = missing.now


def _cluster_barrier(form: Form) -> None:
    form.ignore("aligned", "release", "acquire", "relaxed")
    form.operands(0)
    warp = form.warp
    if form.choice(("arrive", "wait")) == "arrive":
        warp.in_cluster_barrier |= form.mask
        _settle_cluster(warp)
    else:
        warp.held_by_cluster |= (waiting := warp.in_cluster_barrier & form.mask)
        warp.blocked |= waiting
        give(Step.REGROUP)


def _exit(form: Form) -> None:
    form.operands(0)
    warp = form.warp
    warp.live &= ~form.mask
    warp.parked = 0
    warp.block.live_warps -= warp.live == 0
    warp.cluster.progress += 1
    with when(warp.at_warp_barrier):
        _release_lanes(warp, warp.awaited_lanes)
    for number in span(0, BARRIERS):
        with when(warp.block.barriers[number].arrived | warp.arriving[number]):
            _settle(warp, number)
    with when(warp.cluster.in_barrier):
        _settle_cluster(warp)
    give(Step.REGROUP)


TABLE = [
    *each(("bar", "barrier"), _block_barrier),
    Definition("bar.warp.sync", _warp_barrier),
    Definition("barrier.cluster", _cluster_barrier),
    Definition("exit", _exit),
]
