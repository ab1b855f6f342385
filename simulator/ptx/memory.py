"""From a kernel's addresses to this process's. Every access is checked here, so that none can crash."""

from functools import cache
from typing import Literal

from zeroulp.simulator.ptx.faults import Rule, checked, fail
from zeroulp.simulator.ptx.jit.control import each_lane, first_lane, give, span, when
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import S64, U64, Number, Value, as_value, lane_numbers, mask_of, select
from zeroulp.simulator.ptx.state import (
    LOCAL_WINDOW,
    RANK_SHIFT,
    SHARED_START,
    SHARED_WINDOW,
    TAG_SHIFT,
    Block,
    Segment,
    Warp,
)

Space = Literal["generic", "global", "shared", "local"]
OFFSET_MASK = (1 << RANK_SHIFT) - 1


def tag_of(address: Value) -> Value:
    return (address.to(U64) >> TAG_SHIFT).to(S64)


def _within(offset: Value, size: Number, room: Value) -> Value:
    return (offset >= 0) & (offset <= room - size)


def require_aligned(warp: Warp, lane: Value, address: Value, alignment: Number) -> None:
    with when(excess := address & as_value(alignment) - 1):
        fail(warp, Rule.MISALIGNED, lane, excess, alignment)


@Routine
def find_global(warp: Warp, lane: Value, address: Value, size: Value, writes: Value) -> None:
    """An address with no tag is one that the host program took from a tensor, and passed in memory."""
    launch, tag = warp.launch, tag_of(address)

    def try_segment(segment: Segment, offset: Value) -> None:
        with when(_within(offset, size, segment.end - segment.start)):
            with when(writes > segment.is_writable):
                fail(warp, Rule.READ_ONLY, lane, address, size)
            give(segment.host + offset)

    with when((tag > 0) & (tag < launch.segment_count)):
        try_segment(launch.segments[tag], address - launch.segments[tag].start)
    with when(tag == 0):
        for number in span(1, launch.segment_count):
            try_segment(launch.segments[number], address - launch.segments[number].host)
    with when(writes):
        fail(warp, Rule.GLOBAL_WRITE, lane, address, size)
    fail(warp, Rule.GLOBAL_READ, lane, address, size)


def block_of(warp: Warp, lane: Value, address: Value) -> Block:
    """The one whose shared memory an address lies in."""
    rank = (address & 0xFFFFFFFF) >> RANK_SHIFT
    with when(rank > warp.launch.blocks):
        fail(warp, Rule.RANK, lane, rank - 1, warp.launch.blocks)
    block = warp.cluster.blocks[select(rank == 0, warp.block.rank, rank - 1)]
    with when((block.live_warps == 0) & (block.rank != warp.block.rank)):
        fail(warp, Rule.EXITED_BLOCK, lane, block.rank)
    return block


@Routine
def find_shared(warp: Warp, lane: Value, address: Value, size: Value) -> None:
    offset, is_far = address & OFFSET_MASK, (address & 0xFFFFFFFF) >> RANK_SHIFT > 16
    with when(is_far | ~_within(offset - SHARED_START, size, warp.launch.shared_end - SHARED_START)):
        fail(warp, Rule.SHARED, lane, select(is_far, address, offset), size)
    give(block_of(warp, lane, address).shared + offset)


def _local_start(warp: Warp, lane: Value) -> Value:
    return warp.registers + warp.launch.register_bytes + lane * warp.launch.local_bytes


def _find_local(warp: Warp, lane: Value, address: Value, size: Value) -> Value:
    with when(~_within(offset := address & 0xFFFFFFFF, size, warp.launch.local_bytes)):
        fail(warp, Rule.LOCAL, lane, offset, size)
    return _local_start(warp, lane) + offset


@cache
def finder(space: Space) -> Routine:
    """Gives the host's address for one lane's, or a fault."""

    def find(warp: Warp, lane: Value, address: Value, size: Value, writes: Value) -> None:
        if space in ("generic", "shared"):
            with when((tag_of(address) == SHARED_WINDOW >> TAG_SHIFT) | (space == "shared")):
                give(find_shared(warp, lane, address, size))
        if space in ("generic", "local"):
            with when((tag_of(address) == LOCAL_WINDOW >> TAG_SHIFT) | (space == "local")):
                give(_find_local(warp, lane, address, size))
        if space in ("generic", "global"):
            give(find_global(warp, lane, address, size, writes))

    return Routine(find)


@cache
def locator(space: Space) -> Routine:
    """Turns `warp.addresses` into the host's, for the lanes of a mask. Each must be aligned to the size."""

    def locate(warp: Warp, mask: Value, size: Value, writes: Value) -> None:
        addresses, launch = warp.addresses.lanes, warp.launch
        with when(wrong := mask_of(addresses & size - 1 != 0) & mask):
            require_aligned(warp, first_lane(wrong), warp.addresses[first_lane(wrong)], size)

        def all_within(offsets: Value, room: Value, start: Value) -> None:
            with when(mask & ~mask_of(_within(offsets, size, room)) == 0):
                warp.addresses.lanes = start + offsets
                give()

        if space == "shared":
            offsets = (addresses & 0xFFFFFFFF) - SHARED_START
            all_within(offsets, launch.shared_end - SHARED_START, warp.block.shared + SHARED_START)
        elif space == "local":
            all_within(addresses & 0xFFFFFFFF, launch.local_bytes, _local_start(warp, lane_numbers()))
        else:
            tag = tag_of(warp.addresses[first_lane(mask) & 31])
            segment = launch.segments[select(tag < launch.segment_count, tag, 0)]
            with when(writes <= segment.is_writable):
                all_within(addresses - segment.start, segment.end - segment.start, segment.host)
        for lane in each_lane(mask):
            warp.addresses[lane] = checked(finder(space)(warp, lane, warp.addresses[lane], size, writes))

    return Routine(locate)
