"""Marking the bytes that a thread stores."""

from zeroulp.simulator.ptx.instructions.tensor_maps import box_chunks
from zeroulp.simulator.ptx.jit.control import give, span, when
from zeroulp.simulator.ptx.jit.records import Pointer
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import LANES, S64, Value, minimum
from zeroulp.simulator.ptx.state import TAG_SHIFT, Transfer, Warp
from zeroulp.simulator.ptx.store_order import each_storing_lane
from zeroulp.simulator.ptx.traffic.state import (
    BLOCK_SHIFT,
    SITE_SHIFT,
    BlockTraffic,
    LaunchTraffic,
    Plane,
    access_number,
)


@Routine
def mark_run(warp: Warp, lane: Value, address: Value, size: Value) -> None:
    """A tensor's address is the host's below its tag. That of a module's variable is in no plane."""
    launch, block, host = warp.launch, warp.block, address & (1 << TAG_SHIFT) - 1
    own, cached = LaunchTraffic(launch.extra), BlockTraffic(block.extra)
    number = block.id[0] + launch.grid[0] * (block.id[1] + launch.grid[1] * block.id[2])
    mark = own.first_site + access_number(warp) << SITE_SHIFT | number << BLOCK_SHIFT
    mark |= warp.index * LANES + lane

    def try_plane(plane: Plane) -> None:
        with when((plane.start <= host) & (host < plane.end)):
            marks = Pointer(plane.marks, S64)
            for offset in span(host - plane.start, minimum(host + size, plane.end) - plane.start):
                marks[offset] = mark
            with when(plane.is_used == 0):  # other threads of the host read its cache line
                plane.is_used = 1
            cached.last_plane = plane
            give()

    try_plane(cached.last_plane)
    for index in span(0, own.plane_count):
        try_plane(own.planes[index])


@Routine
def mark_lanes(warp: Warp, mask: Value, size: Value) -> None:
    """At `warp.addresses`."""
    for lane in each_storing_lane(mask, size):
        mark_run(warp, lane, warp.addresses[lane], size)


@Routine
def mark_box(transfer: Transfer, lane: Value) -> None:
    for _, host, size in box_chunks(transfer, writes=True):
        with when(size):
            mark_run(transfer.warp, lane, host, size)
