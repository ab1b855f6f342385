"""What one warp's access costs. Each routine finds the lanes' addresses in `warp.addresses`."""

from collections.abc import Iterator

from zeroulp.simulator.layouts.banks import LINE_BYTES, WORD_BYTES
from zeroulp.simulator.ptx.jit.control import Loop, Variable, first_lane, give, span, when
from zeroulp.simulator.ptx.jit.records import Pointer, on_stack
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import (
    ALL_LANES,
    LANES,
    U32,
    Value,
    constant,
    intrinsic,
    mask_of,
    maximum,
    minimum,
    select,
)
from zeroulp.simulator.ptx.memory import tag_of
from zeroulp.simulator.ptx.state import Warp
from zeroulp.simulator.ptx.traffic.state import tally_of

SECTOR_BYTES = 32
_HOST_ALIGNMENT = 16
"""All that NumPy gives an array. A GPU's allocator gives a whole number of sectors."""


def _groups(keys: Pointer, mask: Value) -> Iterator[Value]:
    """The lanes of the mask that have one key, for each key."""
    left = Variable(mask)
    with Loop() as loop:
        loop.end_if(left.now == 0)
        lanes = left.now & mask_of(keys.lanes == keys[first_lane(left.now)])
        left.now &= ~lanes
        yield lanes


@Routine
def _one_of_each(keys: Value, mask: Value) -> None:
    """Gives the first lane that has each key."""
    firsts = Variable(0)
    for lanes in _groups(Pointer(keys, U32), mask):
        firsts.now |= lanes & -lanes
    give(firsts.now)


def _pieces(addresses: Value, size: Value) -> Pointer:
    """The number of each lane's piece of memory of this size, which is a power of two."""
    return on_stack((addresses >> intrinsic("cttz", size)).to(U32))


def _count(mask: Value) -> Value:
    return intrinsic("ctpop", mask)


def _ideal(actual: Value, mask: Value, size: Value, unit: int) -> Value:
    """As Nsight Compute has it: the units that the lanes' bytes would fill, unless fewer were needed."""
    return minimum(actual, (_count(mask) * size + unit - 1) // unit)


def _are_in_pairs(keys: Pointer, mask: Value) -> Value:
    """Whether every lane has the address of lane ^ 1, or every lane that of lane ^ 2, if that takes part."""

    def agrees(distance: int, lower_lanes: int) -> Value:
        partners = keys.lanes.shuffled([lane ^ distance for lane in range(LANES)])
        return mask_of(keys.lanes != partners) & mask & mask >> distance & lower_lanes == 0

    return agrees(1, 0x55555555) | agrees(2, 0x33333333)


@Routine
def count_shared(warp: Warp, mask: Value, size: Value, may_pair: Value, shares_words: Value) -> None:
    """The model of `bank_conflicts`, for any lanes. Those of an atomic cannot share a word."""
    width, tally = maximum(size, WORD_BYTES), tally_of(warp)
    pieces = _pieces(warp.addresses.lanes, width)
    banks = on_stack(pieces.lanes & (constant(LINE_BYTES) // width - 1).to(U32))
    is_paired = (may_pair != 0) & (width > WORD_BYTES) & _are_in_pairs(pieces, mask)
    phase_lanes = select(is_paired, 2 * LINE_BYTES, LINE_BYTES) // width
    wavefronts = Variable(0)
    for first in span(0, LANES, phase_lanes):
        with when(present := mask & ALL_LANES >> LANES - phase_lanes << first):
            ways, distinct = Variable(0), _one_of_each(pieces.address, present)
            for lanes in _groups(banks, select(shares_words != 0, distinct, present)):
                ways.now = maximum(ways.now, _count(lanes))
            wavefronts.now += ways.now
    tally.wavefronts += wavefronts.now
    tally.ideal_wavefronts += _ideal(wavefronts.now, mask, width, LINE_BYTES)


@Routine
def count_global(warp: Warp, mask: Value, size: Value) -> None:
    """The sectors that the lanes touch, and as many as their bytes would fill."""
    tag, launch, tally = tag_of(warp.addresses[first_lane(mask)]), warp.launch, tally_of(warp)
    start = launch.segments[select(tag < launch.segment_count, tag, 0)].start
    addresses = warp.addresses.lanes - (start & _HOST_ALIGNMENT)
    sectors = _count(_one_of_each(_pieces(addresses, constant(SECTOR_BYTES)).address, mask))
    tally.sectors += sectors
    tally.ideal_sectors += _ideal(sectors, mask, size, SECTOR_BYTES)
