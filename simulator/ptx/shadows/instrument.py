"""The instrument that carries shadows through the launches of one run."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from zeroulp.simulator.ptx.arguments import Rounded
from zeroulp.simulator.ptx.jit.control import span, when
from zeroulp.simulator.ptx.jit.records import fill_bytes
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import LANES
from zeroulp.simulator.ptx.machine import Machine
from zeroulp.simulator.ptx.places import Place
from zeroulp.simulator.ptx.shadows.code import Code
from zeroulp.simulator.ptx.shadows.constants import Constant, is_cut_short, meant_by
from zeroulp.simulator.ptx.shadows.findings import Findings, Setting
from zeroulp.simulator.ptx.shadows.planes import HostPlane, Planes
from zeroulp.simulator.ptx.shadows.rules import RULES
from zeroulp.simulator.ptx.shadows.state import SPARE_BYTES, LaunchShadows, Notes, Plane, WarpShadows
from zeroulp.simulator.ptx.state import Block, Cluster
from zeroulp.simulator.ptx.variables import PARAMETERS


@Routine
def _start(cluster: Cluster) -> None:
    def clear(plane: Plane) -> None:
        with when(plane.is_used):
            fill_bytes(plane.checks, 0, 4 * (plane.end - plane.start))
        plane.is_used = 0

    for rank in span(0, cluster.launch.blocks):
        clear(Plane(cluster.blocks[rank].extra))
    for number in span(0, cluster.launch.blocks * cluster.launch.warps):
        own = WarpShadows(cluster.warps[number].extra)
        fill_bytes(own.masks, 0, 4 * own.spare)
        clear(own.local)


def _describe(address: int, plane: HostPlane) -> Any:
    record = Plane.on_host(address)
    record.start, record.end, record.is_used = plane.start, plane.end, plane.is_used
    record.shadows, record.checks = plane.shadows.ctypes.data, plane.checks.ctypes.data
    return record


class Shadows:
    """One run's. `learnt` carries over to the next what is known of each program, by its `id`."""

    rules = RULES

    def __init__(self, setting: Setting, learnt: dict[int, Code]) -> None:
        self.setting, self._learnt = setting, learnt
        self.planes, self.findings = Planes(), Findings()

    @contextmanager
    def watching(self, machine: Machine) -> Iterator[None]:
        if id(program := machine.program) not in self._learnt:
            self._learnt[id(program)] = Code(program)
        code = self._learnt[id(program)]
        code.prepare(self.setting)
        ranges = [(x.host, x.host + x.size) for x in machine.memory.regions[PARAMETERS:]]
        self._note_parameters(machine)
        for start, end in ranges:  # first all, since a later one may join the planes of earlier ones
            self.planes.covering(start, end)
        planes = list(dict.fromkeys(self.planes.covering(*x) for x in ranges))
        own = LaunchShadows.on_host(machine.allocate(LaunchShadows.size))
        own.sites, own.plane_count = code.sites.ctypes.data, len(planes)
        own.keeps_fractions, own.shakes_functions = (
            self.setting.keeps_fractions,
            self.setting.shakes_functions,
        )
        own.tie_shift, own.keeps_overflows = self.setting.tie_shift, self.setting.keeps_overflows
        own.planes = machine.allocate(Plane.size * len(planes))
        records = [_describe(own.planes + Plane.size * i, plane) for i, plane in enumerate(planes)]
        machine.launch.extra, machine.launch.start_hook = ctypes.addressof(own), _start.compiled()
        machine.on_new_cluster = partial(_equip, machine, [])
        try:
            yield
        finally:
            for plane, record in zip(planes, records, strict=True):
                plane.is_used = bool(record.is_used)
            self.planes.forget(*ranges[0])
            code.gather(self.findings)

    def of_number(self, given: float, place: Place) -> float:
        """The shadow of a number of Python's that is used as a float32."""
        constant = Constant(ctypes.c_float(given).value, "f32")
        if not constant.is_long or not is_cut_short(given, constant):
            return given
        self.findings.constants.setdefault(constant, place)
        return self.setting.value_of(constant, meant_by(constant) if given == constant.value else given)

    def _note_parameters(self, machine: Machine) -> None:
        places, start = machine.program.places, machine.memory.regions[PARAMETERS].host
        for parameter, argument in zip(places.parameters, machine.memory.arguments, strict=True):
            if parameter.size != 4 or not (parameter.type == "f32" or isinstance(argument, Rounded)):
                continue
            room = (ctypes.c_float * 1).from_address(start + places.parameter_offsets[parameter.name])
            given = argument.value if isinstance(argument, Rounded) else room[0]
            meant = self.of_number(given, Place(f"an argument of {machine.program.linked.entry.name:.60}"))
            self.planes.set_shadows(np.ctypeslib.as_array(room), np.array([meant]))


def _equip(machine: Machine, owned: list[HostPlane], cluster: int) -> None:
    """Give a cluster's shared memory, local memory and registers room for notes."""
    launch = machine.launch

    def new_plane(start: int, size: int) -> int:
        owned.append(plane := HostPlane(start, start + size))
        _describe(address := machine.allocate(Plane.size), plane)
        return address

    for rank in range(launch.blocks):
        block = Block.on_host(Cluster.on_host(cluster).blocks + rank * Block.size)
        block.extra = new_plane(block.shared, launch.shared_end + 128)
    for warp in machine.warps(cluster):
        warp.extra = machine.allocate(WarpShadows.size)
        own, count = WarpShadows.on_host(warp.extra), launch.register_bytes // LANES + SPARE_BYTES
        own.masks, own.notes, own.spare = (
            machine.allocate(4 * count),
            machine.allocate(Notes.size * count),
            count - SPARE_BYTES,
        )
        own.local = new_plane(warp.registers + launch.register_bytes, LANES * launch.local_bytes)
