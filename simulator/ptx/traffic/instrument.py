"""The instrument that counts the traffic of the launches of one run."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.instructions.table import definition_of
from zeroulp.simulator.ptx.machine import Geometry, Machine
from zeroulp.simulator.ptx.places import Place, places_of
from zeroulp.simulator.ptx.program import Program
from zeroulp.simulator.ptx.state import Block, Cluster
from zeroulp.simulator.ptx.traffic.ledger import HostPlane, Ledger, Site
from zeroulp.simulator.ptx.traffic.rules import ADDING, RULES, rule_for
from zeroulp.simulator.ptx.traffic.state import BlockTraffic, LaunchTraffic, Plane, Tally
from zeroulp.simulator.ptx.variables import PARAMETERS

COUNTS = np.dtype(Tally.host_type).names or ()


@dataclass(eq=False)
class Accesses:
    """A program's instructions that access memory, and their counts over all its launches."""

    program: Program
    launches: int = 0

    def __post_init__(self) -> None:
        self.pcs = [pc for pc, x in enumerate(self.program.statements) if rule_for(x)]
        self.counts = np.zeros((len(self.pcs), len(COUNTS)), np.int64)
        self.numbers = np.zeros(len(self.program.statements), np.int64)
        self.numbers[self.pcs] = range(len(self.pcs))

    @property
    def kernel(self) -> str:
        return self.program.linked.entry.name

    @cached_property
    def places(self) -> list[Place]:
        """Of all its instructions."""
        return places_of(self.program.linked.module, self.program.statements, self.kernel)

    def by_line(self) -> dict[Place, Array]:
        """With every line that has an instruction."""
        totals = {place: np.zeros(len(COUNTS), np.int64) for place in self.places}
        for pc, counts in zip(self.pcs, self.counts, strict=True):
            totals[self.places[pc]] += counts
        return totals

    def sites(self, launch: int) -> Iterator[Site]:
        for pc in self.pcs:
            name = definition_of(self.program.statements[pc].opcode).name
            yield Site(self.places[pc], launch, name in ADDING, "bulk" in name.split("."))


class Traffic:
    rules = RULES

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.programs: dict[int, Accesses] = {}
        self.launches: list[tuple[str, Geometry]] = []
        """Each with its kernel's name."""

    @contextmanager
    def watching(self, machine: Machine) -> Iterator[None]:
        if id(program := machine.program) not in self.programs:
            self.programs[id(program)] = Accesses(program)
        accesses, tallies = self.programs[id(program)], list[Array]()
        own = LaunchTraffic.on_host(machine.allocate(LaunchTraffic.size))
        own.numbers, own.first_site = accesses.numbers.ctypes.data, len(self.ledger.sites)
        self.ledger.sites += accesses.sites(len(self.launches))
        self.launches.append((accesses.kernel, machine.geometry))
        accesses.launches += 1

        def equip(cluster: int) -> None:
            tallies.append(np.zeros_like(accesses.counts))
            shared = BlockTraffic.on_host(address := machine.allocate(BlockTraffic.size))
            shared.tallies, shared.last_plane = tallies[-1].ctypes.data, own.planes
            for rank in range(machine.launch.blocks):
                Block.on_host(Cluster.on_host(cluster).blocks + rank * Block.size).extra = address

        machine.launch.extra, machine.on_new_cluster = ctypes.addressof(own), equip
        try:
            with self._planes(machine):
                yield
        finally:
            for tally in tallies:
                accesses.counts += tally

    @contextmanager
    def _planes(self, machine: Machine) -> Iterator[None]:
        tensors = machine.memory.regions[PARAMETERS + 1 + len(machine.program.places.memory.regions) :]
        ranges = [(x.host, x.host + x.size) for x in tensors if x.size and x.is_writable]
        for start, end in ranges:  # first all, since a later one may join the planes of earlier ones
            self.ledger.covering(start, end).note_changes(start, end)
        planes: list[HostPlane] = [self.ledger.covering(*x) for x in ranges]
        own = LaunchTraffic.on_host(machine.launch.extra)
        own.planes, own.plane_count = machine.allocate(Plane.size * (len(planes) + 1)), len(planes)
        records = [Plane.on_host(own.planes + Plane.size * i) for i in range(len(planes))]
        for record, plane, (start, end) in zip(records, planes, ranges, strict=True):
            record.start, record.end = start, end
            record.marks = plane.marks[plane.part(start, end)].ctypes.data
        try:
            yield
        finally:
            for record, plane in zip(records, planes, strict=True):
                if record.is_used:
                    plane.is_used = True
                    plane.remember(record.start, record.end)
