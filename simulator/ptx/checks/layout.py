"""The host's memory for the checks of one run. Most of it is address space that is never touched."""

import ctypes
import mmap
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from zeroulp.simulator.errors import ToolUnavailable
from zeroulp.simulator.ptx.checks.clocks import AGENTS_AT_ONCE
from zeroulp.simulator.ptx.checks.planes import ARRAY_GAP, CELL_ROOM
from zeroulp.simulator.ptx.checks.state import (
    CHANNELS,
    CLUSTER_MASK,
    CLUSTER_SHIFT,
    MBARRIERS,
    PAGE,
    PAGE_SHIFT,
    BlockChecks,
    Clock,
    ClusterChecks,
    LaunchChecks,
    Page,
    Plane,
    WarpChecks,
    of_cluster,
)
from zeroulp.simulator.ptx.checks.unwritten import UNWRITTEN, Allocation
from zeroulp.simulator.ptx.jit.control import span
from zeroulp.simulator.ptx.jit.records import fill_bytes
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import LANES, maximum
from zeroulp.simulator.ptx.machine import Machine
from zeroulp.simulator.ptx.state import BARRIERS, Block, Cluster
from zeroulp.simulator.ptx.variables import PARAMETERS

LOCAL, ABSENT_LANE = -32, -33
"""The number of a local plane. Those of shared memory count down from -1, by rank."""
TENSOR_SLOTS, _SHARED_SLOTS = 1 + 4, 1 + 16
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_ROOM_STEP, _DENSE = 1 << 24, 1 << 22


class Room:
    """Zeros that last as long as this does. NumPy would ask for huge pages."""

    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []
        self._next = self._end = 0

    def take(self, size: int) -> int:
        size += -size % 64
        if self._next + size > self._end:
            length = max(size, _ROOM_STEP)
            try:
                self._mappings.append(mmap.mmap(-1, length, mmap.MAP_PRIVATE | _NO_RESERVE))
            except OSError as error:
                raise ToolUnavailable(
                    f"the checks for races need {length:,} bytes of address space ({error.strerror}); "
                    "raise the limit, or turn them off with simulate(checks=False)"
                ) from None
            self._next = ctypes.addressof(ctypes.c_char.from_buffer(self._mappings[-1]))
            self._end = self._next + length
        self._next += size
        return self._next - size

    def expect_dense(self, start: int, size: int) -> None:
        """Of what was taken last. Huge pages save the time of many faults."""
        if size >= _DENSE and hasattr(mmap, "MADV_HUGEPAGE"):
            mapping = self._mappings[-1]
            offset = start - (self._end - len(mapping))
            with suppress(OSError):  # the system may have none
                mapping.madvise(mmap.MADV_HUGEPAGE, offset & -mmap.PAGESIZE, size)


@dataclass
class Extent:
    """Regions that overlap, or that lie in one allocation. It gets one plane."""

    start: int
    end: int
    segments: list[int]
    """The least is its number."""
    allocation: Allocation | None


def extents_of(machine: Machine) -> list[Extent]:
    """In the order of their addresses."""
    allocations, parts = UNWRITTEN.alive(), []
    for number, region in enumerate(machine.memory.regions):
        start, end = region.host, region.host + region.size
        within = next((x for x in allocations if x.start <= start < end <= x.end), None)
        if region.size:
            parts.append(Extent(*((within.start, within.end) if within else (start, end)), [number], within))
    merged: list[Extent] = []
    for part in sorted(parts, key=lambda x: x.start):
        if merged and part.start < (last := merged[-1]).end:
            last.end, last.segments = max(last.end, part.end), sorted(last.segments + part.segments)
            last.allocation = last.allocation if last.allocation is part.allocation else None
        else:
            merged.append(part)
    return merged


def is_tensor(machine: Machine, segment: int) -> bool:
    return segment > PARAMETERS + len(machine.program.places.memory.regions)


def give_cells(plane: Any, room: Room, slots: int) -> None:
    plane.base, plane.slot_count = plane.start & -PAGE, slots
    plane.room = plane.end - plane.base + PAGE - 1 & -PAGE
    plane.pages = room.take(Page.size * plane.room // PAGE)
    plane.cells = room.take((stride := CELL_ROOM * plane.room + ARRAY_GAP) * (1 + slots))
    for array in (0, 1):  # their largest cells
        room.expect_dense(plane.cells + array * stride + plane.room // 2, plane.room // 2)


def give_marks(plane: Any, address: int) -> None:
    plane.marks = address - plane.start // 8


def equip(machine: Machine, room: Room, has_mbarriers: bool, address: int) -> Any:
    """Gives the record of the checks for a new cluster's room."""
    launch, checks = machine.launch, LaunchChecks.on_host(machine.launch.extra)
    own = ClusterChecks.on_host(room.take(ClusterChecks.size))
    phases = 2 * MBARRIERS * has_mbarriers
    own.clock_count = 3 + CHANNELS + phases + launch.blocks * (1 + 2 * BARRIERS) + checks.warps
    own.clocks = unused = room.take(own.clock_count * checks.clock_bytes)

    def clocks(count: int) -> int:
        nonlocal unused
        unused += count * checks.clock_bytes
        return int(unused - count * checks.clock_bytes)

    def describe(plane: Any, number: int, start: int, size: int) -> None:
        plane.number, plane.start, plane.end = number, start, start + size
        give_marks(plane, room.take(size // 8 + 8))

    own.flushed, own.channels, own.phases, own.gate.clocks = map(clocks, (1, CHANNELS, phases, 2))
    own.digests = room.take(16 * len(machine.program.statements) * checks.is_probing)
    for rank in range(launch.blocks):
        block = Block.on_host(Cluster.on_host(address).blocks + rank * Block.size)
        block.extra = room.take(BlockChecks.size)
        of_block = BlockChecks.on_host(block.extra)
        of_block.exited, of_block.shared.is_tracked = clocks(1), 1
        describe(of_block.shared, -1 - rank, block.shared, launch.shared_end + 128)
        give_cells(of_block.shared, room, _SHARED_SLOTS)
        for gate in of_block.gates:
            gate.clocks = clocks(2)
    for number, warp in enumerate(machine.warps(address)):
        warp.extra = room.take(WarpChecks.size)
        of_warp = WarpChecks.on_host(warp.extra)
        of_warp.cluster, of_warp.clock, of_warp.number = ctypes.addressof(own), clocks(1), number
        describe(of_warp.local, LOCAL, warp.registers + launch.register_bytes, LANES * launch.local_bytes)
    return own


def size_clocks(checks: Any, agents: int) -> None:
    checks.agents = agents + -agents % AGENTS_AT_ONCE
    checks.clock_bytes = Clock.size + 4 * checks.agents


def _mark_all(plane: Plane) -> None:
    fill_bytes(plane.marks + (plane.start >> 3), 0xFF, plane.end - plane.start + 7 >> 3)


@Routine
def start_checks(cluster: Cluster) -> None:
    launch, own = cluster.launch, of_cluster(cluster.warps)
    checks = LaunchChecks(launch.extra)
    own.identity = (cluster.index & CLUSTER_MASK) << CLUSTER_SHIFT
    own.most_branches, own.branches, own.gate.is_pending = maximum(own.most_branches, own.branches), 0, 0
    fill_bytes(own.clocks, 0, own.clock_count * checks.clock_bytes)
    fill_bytes(own.transfers.address, 0, 8 * MBARRIERS)
    for rank in span(0, launch.blocks):
        block = BlockChecks(cluster.blocks[rank].extra)
        fill_bytes(block.shared.pages.address, 0, Page.size * (block.shared.room >> PAGE_SHIFT))
        _mark_all(block.shared)
        for number in span(0, BARRIERS):
            block.gates[number].is_pending = 0
    for number in span(0, checks.warps):
        warp = cluster.warps[number]
        of_warp = WarpChecks(warp.extra)
        of_warp.lanes = of_warp.group = of_warp.groups[1] = warp.live
        of_warp.epoch = of_warp.clock.epochs[number] = 1
        _mark_all(of_warp.local)
