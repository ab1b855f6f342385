"""Which lane's value stays where several lanes of one store write to one place.

A warp is served in phases of 128 bytes. Within a phase the lowest lane wins, and a later phase overwrites.
PTX leaves it open, but Triton's sums depend on it.
"""

from collections.abc import Iterator

from zeroulp.simulator.ptx.jit.control import Loop, Variable, first_lane
from zeroulp.simulator.ptx.jit.values import LANES, Number, Value, as_value, intrinsic, maximum

_PHASE_BYTES = 128


def _last_lane(mask: Value) -> Value:
    return mask.type.bits - 1 - intrinsic("ctlz", mask)


def _phase_of(lane: Value, size: Number) -> Value:
    """The mask of the lanes that are served with it, if each stores so many bytes."""
    count = _PHASE_BYTES >> first_lane(maximum(as_value(size), _PHASE_BYTES // LANES))
    return (1 << count) - 1 << (lane & -count)


def staying_lane(mask: Value, size: Number) -> Value:
    """Of lanes that all store to one place."""
    return first_lane(mask & _phase_of(_last_lane(mask), size))


def each_storing_lane(mask: Value, size: Number) -> Iterator[Value]:
    """In an order that leaves that lane's value."""
    left = Variable(mask)
    with Loop() as loop:
        lanes = left.now
        loop.end_if(lanes == 0)
        lane = _last_lane(lanes & _phase_of(first_lane(lanes), size))
        left.now = lanes ^ 1 << lane
        yield lane
