"""The host's memory for a launch and for each resident cluster."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.ptx.arguments import Memory
from zeroulp.simulator.ptx.jit.values import LANES
from zeroulp.simulator.ptx.program import Program
from zeroulp.simulator.ptx.special_registers import MULTIPROCESSORS
from zeroulp.simulator.ptx.state import SHARED_START, Block, Cluster, Launch, Operands, Segment, Warp
from zeroulp.simulator.ptx.variables import aligned_zeros

Sizes = tuple[int, int, int]
MAX_SHARED_BYTES = 232_448
_MAX_THREADS, _MAX_BLOCK, _MAX_GRID, _MAX_CLUSTER = 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535), 16
_RESIDENT_WARPS, _RESIDENT_BLOCKS = 64, 32
_QUARTERS, _LANE_REGISTERS, _REGISTER_STEP = 4, 512, 8
"""Each quarter of a multiprocessor has so many registers for a lane, and gives them out in such steps."""


def resident_warps(registers: int) -> int:
    """The most that a multiprocessor holds, if a thread has so many registers."""
    each = max(registers + -registers % _REGISTER_STEP, _REGISTER_STEP)
    return min(_QUARTERS * (_LANE_REGISTERS // each), _RESIDENT_WARPS)


@dataclass(frozen=True)
class Geometry:
    grid: Sizes
    """In blocks."""
    block: Sizes
    cluster: Sizes
    shared_bytes: int
    """The dynamic part."""
    registers: int
    """Of a thread, or 0 if that is unknown."""

    @property
    def clusters(self) -> int:
        return prod(self.grid) // prod(self.cluster)

    def check(self, program: Program) -> None:
        """Refuse what an H100 would."""
        entry, threads = program.linked.entry, prod(self.block)
        for name, sizes, limits in (("grid", self.grid, _MAX_GRID), ("block", self.block, _MAX_BLOCK)):
            if not all(0 < size <= limit for size, limit in zip(sizes, limits, strict=True)):
                raise InputError(f"the {name} is {sizes}, but its sizes must be from 1 to {limits}")
        most = min(prod(entry.attributes.get("maxntid", [_MAX_THREADS])), _MAX_THREADS)
        if threads > most:
            raise InputError(f"a block has {threads} threads, but {entry.name:.80} takes at most {most}")
        if threads > (most := LANES * resident_warps(self.registers)):
            raise InputError(
                f"a block has {threads} threads, but {entry.name:.80} needs {self.registers} registers "
                f"for each, so an H100 holds only {most}; "
                f"use fewer threads, or __launch_bounds__({threads})"
            )
        if (needed := entry.attributes.get("reqntid")) and (*needed, 1, 1)[:3] != self.block:
            raise InputError(f"the block is {self.block}, but {entry.name:.80} needs {needed}")
        if not 0 < prod(self.cluster) <= _MAX_CLUSTER or any(
            c < 1 or g % c for g, c in zip(self.grid, self.cluster, strict=True)
        ):
            raise InputError(
                f"the cluster is {self.cluster}, but must divide the grid {self.grid}, "
                f"with at most {_MAX_CLUSTER} blocks"
            )
        if self.shared_bytes < 0:
            raise InputError(
                f"the dynamic shared memory is {self.shared_bytes:,} bytes, but must be 0 or more"
            )
        if self.shared_bytes > MAX_SHARED_BYTES - (static := program.places.static_shared_bytes):
            raise InputError(
                f"a block has {static:,} static and {self.shared_bytes:,} dynamic bytes of shared memory, "
                f"but an H100 gives it at most {MAX_SHARED_BYTES:,}"
            )

    def most_resident(self, program: Program) -> int:
        """At least as many clusters as an H100 holds at once."""
        shared = SHARED_START + program.places.static_shared_bytes + self.shared_bytes
        each = min(
            resident_warps(self.registers) // -(-prod(self.block) // LANES),
            (MAX_SHARED_BYTES + SHARED_START) // shared,
            _RESIDENT_BLOCKS,
        )
        return MULTIPROCESSORS * each // prod(self.cluster)


class Machine:
    """`launch` is the record that its compiled code reads."""

    def __init__(self, program: Program, geometry: Geometry, memory: Memory, seed: int) -> None:
        self.program, self.geometry, self.memory, self._owned = program, geometry, memory, list[Any]()
        self.on_new_cluster: Callable[[int], None] = lambda cluster: None
        self.is_serial = False
        """Whether one of the host's threads must run all its clusters."""
        self.launch = launch = Launch.on_host(self.allocate(Launch.size))
        launch.code, launch.segment_count = program.code.ctypes.data, len(memory.regions)
        launch.segments = self.allocate(Segment.size * len(memory.regions))
        for number, region in enumerate(memory.regions):
            segment = Segment.on_host(launch.segments + number * Segment.size)
            segment.start, segment.end = region.start, region.start + region.size
            segment.host, segment.is_writable = region.host, region.is_writable
        launch.grid[:], launch.block[:], launch.cluster[:] = geometry.grid, geometry.block, geometry.cluster
        launch.grid_barrier = memory.grid_barrier
        launch.threads, launch.blocks = prod(geometry.block), prod(geometry.cluster)
        launch.warps, launch.cluster_count = -(-launch.threads // LANES), geometry.clusters
        places, launch.dynamic_shared_bytes = program.places, geometry.shared_bytes
        static_end = SHARED_START + places.static_shared_bytes
        launch.shared_end = (
            places.dynamic_shared_start + geometry.shared_bytes if geometry.shared_bytes else static_end
        )
        launch.register_bytes, launch.local_bytes, launch.seed = (
            program.register_bytes,
            places.local_bytes,
            seed % 2**63,
        )

    def allocate(self, size: int) -> int:
        """The address of zeros that last as long as the launch."""
        self._owned.append(room := aligned_zeros(size))
        return int(room.ctypes.data)

    def new_cluster(self) -> int:
        """The address of room for one, which one cluster after another may use."""
        launch = self.launch
        cluster = Cluster.on_host(address := self.allocate(Cluster.size))
        cluster.launch, cluster.blocks = ctypes.addressof(launch), self.allocate(Block.size * launch.blocks)
        cluster.warps = self.allocate(Warp.size * launch.warps * launch.blocks)
        cluster.matrices = self.allocate(Operands.size) if self.program.multiplies_matrices else 0
        for rank in range(launch.blocks):
            block = Block.on_host(cluster.blocks + rank * Block.size)
            block.cluster, block.rank, block.warps = (
                address,
                rank,
                cluster.warps + rank * launch.warps * Warp.size,
            )
            # A swizzle stays within its row of 128 bytes.
            block.shared = self.allocate(launch.shared_end + 128)
            for index in range(launch.warps):
                warp = Warp.on_host(block.warps + index * Warp.size)
                warp.launch, warp.cluster, warp.block, warp.index = (
                    cluster.launch,
                    address,
                    ctypes.addressof(block),
                    index,
                )
                warp.registers = self.allocate(launch.register_bytes + LANES * launch.local_bytes)
        self.on_new_cluster(address)
        return address

    def warps(self, cluster: int) -> list[Any]:
        first = Cluster.on_host(cluster).warps
        return [Warp.on_host(first + i * Warp.size) for i in range(self.launch.blocks * self.launch.warps)]
