"""What orders two accesses.

Within a cluster, each agent has a vector clock. Lanes of a warp are ordered while they run together. Between
clusters only a `Horizon` is passed on. Wherever this is not exact, it takes accesses for ordered.
"""

from zeroulp.simulator.ptx.checks.state import (
    AGENT_MASK,
    AGENT_SHIFT,
    CLUSTER_SHIFT,
    EPOCH_SHIFT,
    HISTORY,
    LAST_EPOCH,
    STRONG,
    Agent,
    Clock,
    Horizon,
    WarpChecks,
    of_cluster,
    of_launch,
)
from zeroulp.simulator.ptx.jit.control import Variable, give, span, when
from zeroulp.simulator.ptx.jit.records import Pointer, load, store
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import S64, U32, Number, Value, maximum, minimum, select
from zeroulp.simulator.ptx.state import Warp

AGENTS_AT_ONCE = 8


def agent_of(warp: Warp, kind: Agent, number: Value | None = None) -> Value:
    return kind * of_launch(warp).warps + (WarpChecks(warp.extra).number if number is None else number)


def stamp_of(warp: Warp, agent: Value, epoch: Value) -> Value:
    return of_cluster(warp).identity | agent << AGENT_SHIFT | minimum(epoch, LAST_EPOCH) << EPOCH_SHIFT


def present(warp: Warp) -> Value:
    """The stamp of an access that the warp's threads make now."""
    own = WarpChecks(warp.extra)
    return stamp_of(warp, own.number, own.epoch)


def is_asynchronous(warp: Warp, stamp: Value) -> Value:
    return stamp >> AGENT_SHIFT & AGENT_MASK >= of_launch(warp).warps


def clock_at(warp: Warp, first: Value, number: Number) -> Clock:
    return Clock(first + of_launch(warp).clock_bytes * number)


def learn(clock: Clock, agent: Value, epoch: Value) -> None:
    clock.epochs[agent] = maximum(clock.epochs[agent], minimum(epoch.to(S64), LAST_EPOCH))


def widen(horizon: Horizon, other: Horizon) -> None:
    horizon.epoch, horizon.clusters = maximum(horizon.epoch, other.epoch), horizon.clusters | other.clusters


@Routine
def join(warp: Warp, clock: Clock, other: Clock) -> None:
    widen(clock.seen, other.seen)
    widen(clock.acquired, other.acquired)
    for offset in span(0, 4 * of_launch(warp).agents, 4 * AGENTS_AT_ONCE):
        own, theirs = (load(x.epochs.address + offset, U32, AGENTS_AT_ONCE) for x in (clock, other))
        store(clock.epochs.address + offset, maximum(own, theirs))


@Routine
def tick(warp: Warp) -> None:
    """Start an epoch of the lanes that are here."""
    own = WarpChecks(warp.extra)
    own.epoch, own.group = minimum(own.epoch + 1, LAST_EPOCH), warp.active
    own.groups[own.epoch % HISTORY] = own.group
    with when((own.group == own.lanes) | (own.epoch == LAST_EPOCH)):
        own.clock.epochs[own.number] = own.epoch


def regroup(warp: Warp) -> None:
    with when(warp.active != WarpChecks(warp.extra).group):
        tick(warp)


@Routine
def release(warp: Warp, clock: Clock) -> None:
    own = WarpChecks(warp.extra)
    join(warp, clock, own.clock)
    learn(clock, own.number, own.epoch)
    tick(warp)


def acquire(warp: Warp, clock: Clock) -> None:
    join(warp, WarpChecks(warp.extra).clock, clock)


def released_by(warp: Warp, stamp: Value) -> Pointer:
    launch, agent = of_launch(warp), stamp >> AGENT_SHIFT & AGENT_MASK
    return Pointer(launch.released + 8 * ((stamp >> CLUSTER_SHIFT) * launch.agents + agent), U32)


class Knowledge:
    """A warp's clock, for a quick test within a loop."""

    def __init__(self, warp: Warp) -> None:
        self._identity, self._epochs = of_cluster(warp).identity, WarpChecks(warp.extra).clock.epochs

    def covers(self, stamp: Value) -> Value:
        """If not, `is_ordered` may still hold. It covers the empty stamp."""
        agent = (stamp ^ self._identity) >> AGENT_SHIFT
        return select(agent <= AGENT_MASK, self._epochs[select(agent <= AGENT_MASK, agent, 0)], 0) >= (
            stamp >> EPOCH_SHIFT & LAST_EPOCH
        )


@Routine
def is_ordered(warp: Warp, stamp: Value, wrote: Value, reads: Value) -> None:
    """Whether an access that the warp's clock does not cover lies before the present one all the same."""
    own, launch, epoch = WarpChecks(warp.extra), of_launch(warp), stamp >> EPOCH_SHIFT & LAST_EPOCH
    with when(stamp >> AGENT_SHIFT == present(warp) >> AGENT_SHIFT):
        with when(own.epoch - epoch >= HISTORY):
            give(1)
        informed = Variable(own.groups[epoch % HISTORY].to(S64))
        for later in span(epoch + 1, own.epoch):
            group = own.groups[later % HISTORY]
            informed.now |= select(informed.now & group != 0, group, 0)
        give(informed.now & own.group != 0)

    def reaches(horizon: Horizon) -> Value:
        return (horizon.epoch >= epoch) & (horizon.clusters >> (stamp >> CLUSTER_SHIFT & 31) & 1 != 0)

    with when(~reaches(own.clock.seen)):
        give(0)
    needs_fence = (wrote != 0) & (stamp & STRONG == 0)
    with when(released_by(warp, stamp)[needs_fence] < epoch):
        give(0)
    with when(~needs_fence | (reads == 0) | reaches(own.clock.acquired)):
        give(1)
    # Without an acquire the risk is an old line in L1. The block with the last ticket seldom has one.
    is_safe = own.cluster.access.skips_l1 | launch.takes_tickets
    launch.sites[warp.pc].lacks_acquire = is_safe
    give(is_safe)
