"""One run of a launch under the checks: the instrument, what it found, and the means to undo it."""

import ctypes
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.checks import layout
from zeroulp.simulator.ptx.checks.planes import last_writer
from zeroulp.simulator.ptx.checks.rules import RULES
from zeroulp.simulator.ptx.checks.state import (
    CLUSTER_MASK,
    CONTESTED,
    FLAGS,
    MBARRIERS,
    PAGE,
    SUSPECTS,
    Agent,
    Finding,
    Hazard,
    LaunchChecks,
    Page,
    Plane,
    Site,
    Varied,
)
from zeroulp.simulator.ptx.checks.unwritten import Allocation, host_bytes
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.machine import Machine

_SILENCE = Routine(lambda: None)


class Restart(Exception):
    """The kernel writes to tensors that it had read as if they were inputs. These are their names."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names


class Sought(NamedTuple):
    """An access whose thread and line are wanted."""

    stamp: int
    plane: int
    offset: int
    writes: bool
    excluded: int = 0


@dataclass(frozen=True)
class Probe:
    """A further run, and the bytes that it gives to suspect reads."""

    branch_limit: int
    is_serial: bool
    """Bytes that are varied in a tensor would be seen by the host's other threads."""
    varied: Varied = Varied.NONE
    fill: int = 0
    sites: tuple[int, ...] | None = None
    """The instructions that get them, if not all."""
    sought: Sought | None = None


@dataclass
class Tensor:
    """One plane of global memory."""

    name: str
    plane: Any
    allocation: Allocation | None
    marks: Array | None
    after: Array | None = None
    """What the run left, once that is undone. None if it changed nothing."""

    @property
    def contents(self) -> Array:
        return host_bytes(self.plane.start, self.plane.end)

    @property
    def result(self) -> Array:
        return self.contents if self.after is None else self.after


def _records(kind: Any, address: int, count: int) -> Array:
    return np.frombuffer(host_bytes(address, address + count * kind.size), np.dtype(kind.host_type))


class Run:
    rules = RULES

    def __init__(
        self, in_place: Collection[str], first: "Run | None" = None, probe: Probe | None = None
    ) -> None:
        """`in_place` names the tensors whose reads are noted from the start."""
        self._in_place, self._first, self.probe, self._room = in_place, first, probe, layout.Room()
        self.checks = LaunchChecks.on_host(self._room.take(LaunchChecks.size))
        self.checks.suspects = first.checks.suspects if first else self._room.take(Finding.size * SUSPECTS)
        self.tensors: dict[int, Tensor] = {}
        self.error: Exception | None = None
        self._clusters: list[Any] = []

    @property
    def has_started(self) -> bool:
        return bool(self._clusters)

    @contextmanager
    def watching(self, machine: Machine) -> Iterator[None]:
        self.machine, launch, checks, statements = (
            machine,
            machine.launch,
            self.checks,
            machine.program.statements,
        )
        opcodes = {x.opcode for x in statements}
        has_mbarriers = any("mbarrier" in opcode for opcode in opcodes)
        checks.takes_tickets = any(x.startswith("atom") and {*x.split(".")} & {"add", "inc"} for x in opcodes)
        checks.has_butterflies = any(x.startswith("shfl") and "bfly" in x for x in opcodes)
        checks.warps = launch.blocks * launch.warps
        layout.size_clocks(checks, Agent.MBARRIER * checks.warps + MBARRIERS * has_mbarriers)
        clusters = min(launch.cluster_count, CLUSTER_MASK + 1) * machine.program.is_ordered
        checks.released = self._room.take(8 * checks.agents * clusters)
        checks.sites = self._room.take(Site.size * len(statements))
        self.sites = _records(Site, checks.sites, len(statements))
        self._lay_out_tensors()
        if self.probe:
            self._prepare(self.probe)
        launch.extra, launch.start_hook = ctypes.addressof(checks), layout.start_checks.compiled()
        machine.on_new_cluster = lambda cluster: self._clusters.append(
            layout.equip(machine, self._room, has_mbarriers, cluster)
        )
        try:
            yield
        finally:
            del machine.on_new_cluster  # a cycle would keep all this memory until the next collection
        if late := [x.name for x in self.tensors.values() if x.plane.was_skipped and x.plane.is_tracked]:
            raise Restart(late)

    def _lay_out_tensors(self) -> None:
        machine, checks, room = self.machine, self.checks, self._room
        extents, regions = layout.extents_of(machine), machine.memory.regions
        checks.planes, checks.plane_count = room.take(Plane.size * (len(extents) + 1)), len(extents)
        checks.by_segment = room.take(8 * len(regions))
        by_segment = host_bytes(checks.by_segment, checks.by_segment + 8 * len(regions)).view(np.int64)
        by_segment[:] = checks.planes + Plane.size * len(extents)
        for index, extent in enumerate(extents):
            by_segment[extent.segments] = address = checks.planes + Plane.size * index
            plane, number, allocation = Plane.on_host(address), extent.segments[0], extent.allocation
            plane.start, plane.end, plane.number = extent.start, extent.end, number
            plane.is_tensor = layout.is_tensor(machine, number)
            if allocation and not self._first:
                allocation.refresh()
            marks = allocation.marks.copy() if allocation and allocation.marks is not None else None
            if marks is not None:
                layout.give_marks(plane, marks.ctypes.data)
            if any(regions[x].is_writable for x in extent.segments):
                layout.give_cells(plane, room, layout.TENSOR_SLOTS)
                plane.horizons, plane.saved = room.take(2 * plane.room), room.take(plane.room)
                room.expect_dense(plane.saved, plane.room)
                plane.is_tracked = regions[number].name in self._in_place
            self.tensors[number] = Tensor(regions[number].name, plane, allocation, marks)

    def _prepare(self, probe: Probe) -> None:
        checks, self.machine.is_serial = self.checks, probe.is_serial
        checks.is_probing, checks.varied, checks.fill = 1, probe.varied, probe.fill
        checks.branch_limit, self.machine.launch.print_hook = probe.branch_limit, _SILENCE.compiled()
        self.sites["is_varied"][slice(None) if probe.sites is None else [*probe.sites]] = 1
        if probe.sought:
            watch = checks.watch
            watch.stamp, watch.plane, watch.offset, watch.writes, watch.excluded = probe.sought

    @property
    def most_branches(self) -> int:
        return int(max(max(x.most_branches, x.branches) for x in self._clusters))

    @property
    def digests(self) -> Array:
        """Two for each instruction."""
        parts = [
            host_bytes(x.digests, x.digests + 16 * len(self.sites)).view(np.uint64) for x in self._clusters
        ]
        return np.asarray(np.sum(parts, axis=0).reshape(-1, 2))

    def finding_at(self, pc: int) -> Any:
        return Site.on_host(self.checks.sites + Site.size * pc).finding

    def _last_write(self, number: int, offset: int) -> int:
        plane = self.tensors[number].plane
        return last_writer.from_python()(ctypes.addressof(plane), plane.start + offset) if plane.cells else 0

    def writer_of(self, number: int, offset: int) -> Sought | None:
        stamp = self._last_write(number, offset)
        return Sought(stamp & ~FLAGS, number, offset, True) if stamp else None

    def contest(self) -> Any:
        """The finding of two racing writes to a tensor that nothing overwrote, if there is one."""
        table = _records(Finding, self.checks.suspects, SUSPECTS * self.checks.has_contest)
        (found,) = np.nonzero((table["hazard"] == Hazard.TWO_WRITES) & (table["plane"] >= 0))
        for index in found[np.lexsort((table["offset"][found], table["plane"][found]))].tolist():
            finding = Finding.on_host(self.checks.suspects + Finding.size * index)
            if self._last_write(finding.plane, finding.offset) & CONTESTED:
                return type(finding).from_buffer_copy(finding)
        return None

    def any_race(self) -> Any:
        table = _records(Finding, self.checks.suspects, SUSPECTS)
        return Finding.on_host(self.checks.suspects + Finding.size * int(table["hazard"].nonzero()[0][0]))

    def undo(self) -> None:
        for tensor in self.tensors.values():
            plane = tensor.plane
            if (
                plane.saved
                and (saved := _records(Page, plane.pages, plane.room // PAGE)["is_saved"] != 0).any()
            ):
                first, size = plane.start - plane.base, plane.end - plane.start
                tensor.after, before = (
                    tensor.contents.copy(),
                    host_bytes(plane.saved, plane.saved + plane.room),
                )
                np.copyto(tensor.contents, before[first:][:size], where=saved.repeat(PAGE)[first:][:size])

    def redo(self) -> None:
        for tensor in self.tensors.values():
            if tensor.after is not None:
                tensor.contents[:], tensor.after = tensor.after, None

    def keep_marks(self) -> None:
        for tensor in self.tensors.values():
            if tensor.allocation and tensor.marks is not None:
                tensor.allocation.marks = tensor.marks
