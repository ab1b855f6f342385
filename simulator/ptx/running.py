"""Running a launch's clusters on all cores, in an order that repeats.

Clusters that cannot see each other's progress run as the cores come free. Others run in waves: all side by
side until each needs what only one may do at a time, and then one after the other, in a seeded order.
"""

import os
import random
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass

from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.ptx.machine import Machine
from zeroulp.simulator.ptx.scheduler import (
    PATIENCE,
    RUNS_A_THREAD,
    Outcome,
    advance,
    run_clusters,
    start_cluster,
)
from zeroulp.simulator.ptx.state import Cluster

_FIRST_RESIDENTS, _FIRST_PATIENCE = 16, 64
_PROGRESS_SECONDS = 0.1


@dataclass
class Halt:
    """Why a launch did not finish."""

    outcome: int
    clusters: list[int]
    """The one with the fault, or all that wait."""


def run(machine: Machine, threads: int, on_progress: Callable[[float], None]) -> Halt | None:
    """This thread only watches, so that it can take Ctrl-C."""
    launch, total = machine.launch, machine.geometry.clusters
    conductor = _Waves if machine.program.is_ordered else _FreeRun
    under_way = max(threads, total // RUNS_A_THREAD)  # at most
    with ThreadPoolExecutor(threads + 1) as pool:
        try:
            done = pool.submit(conductor(machine, pool, threads).run)
            while not wait([done], _PROGRESS_SECONDS).done:
                on_progress(max(min(launch.next_cluster, total) - under_way, 0) / total)
            return done.result()
        finally:
            launch.is_stopped = 1


def _first(halts: Iterable[Halt]) -> Halt | None:
    return min(halts, key=lambda halt: Cluster.on_host(halt.clusters[0]).index, default=None)


def _move_to_core(number: int) -> None:
    """Move this thread, and leave it free. Linux may keep new threads on one core for a whole launch."""
    with suppress(OSError, AttributeError):  # it is not allowed, or this is not Linux
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[(os.getpid() + number) % len(cores)]])
        os.sched_setaffinity(0, cores)


class _FreeRun:
    def __init__(self, machine: Machine, pool: ThreadPoolExecutor, threads: int) -> None:
        self._run_clusters, self._pool = in_default_mode(run_clusters.from_python()), pool
        self._clusters = [machine.new_cluster() for _ in range(min(threads, machine.geometry.clusters))]

    def _work(self, number: int) -> int:
        if len(self._clusters) > 1:
            _move_to_core(number)
        return self._run_clusters(self._clusters[number], len(self._clusters))

    def run(self) -> Halt | None:
        outcomes = zip(self._pool.map(self._work, range(len(self._clusters))), self._clusters, strict=True)
        return _first(
            Halt(outcome, [cluster]) for outcome, cluster in [*outcomes] if outcome != Outcome.FINISHED
        )


class _Waves:
    def __init__(self, machine: Machine, pool: ThreadPoolExecutor, threads: int) -> None:
        self._machine, self._pool, self._threads = machine, pool, threads
        self._start, self._advance = start_cluster.from_python(), in_default_mode(advance.from_python())
        self._residents: dict[int, int] = {}
        """With the outcome of each one's last run. One that is new counts as paused."""
        self._free: list[int] = []

    def run(self) -> Halt | None:
        machine, launch = self._machine, self._machine.launch
        order, most = random.Random(launch.seed), machine.geometry.most_resident(machine.program)
        room, patience = min(_FIRST_RESIDENTS, most), _FIRST_PATIENCE
        while self._admit(room) and not launch.is_stopped:
            before = self._events()
            if halt := self._side_by_side() or self._in_turn(order, patience):
                return halt
            finished = [
                cluster for cluster, outcome in self._residents.items() if outcome == Outcome.FINISHED
            ]
            is_waiting = not finished and Outcome.WAITING in self._residents.values()
            if is_waiting and room < most and launch.next_cluster < launch.cluster_count:
                room = min(2 * room, most)  # they may wait for one that has not started
            elif is_waiting and self._events() == before:
                if (patience := 4 * patience) * len(self._residents) > 4 * PATIENCE:
                    return Halt(Outcome.WAITING, list(self._residents))
            else:
                patience = _FIRST_PATIENCE
            for cluster in finished:
                self._free.append(cluster)
                del self._residents[cluster]
        return None

    def _admit(self, room: int) -> bool:
        """Start clusters in order, as a GPU does. Gives whether any is resident."""
        launch = self._machine.launch
        while len(self._residents) < room and launch.next_cluster < launch.cluster_count:
            cluster = self._free.pop() if self._free else self._machine.new_cluster()
            self._start(cluster, launch.next_cluster)
            self._residents[cluster] = Outcome.PAUSED
            launch.next_cluster += 1
        return bool(self._residents)

    def _events(self) -> int:
        return sum(cluster.progress + cluster.work for cluster in map(Cluster.on_host, self._residents))

    def _side_by_side(self) -> Halt | None:
        paused = [cluster for cluster, outcome in self._residents.items() if outcome == Outcome.PAUSED]
        outcomes = self._pool.map(lambda cluster: self._advance(cluster, 0, _FIRST_PATIENCE), paused)
        self._residents.update(zip(paused, outcomes, strict=True))
        return _first(filter(None, map(self._halt, paused)))

    def _in_turn(self, order: random.Random, patience: int) -> Halt | None:
        waiting = [
            x for x, outcome in self._residents.items() if outcome in (Outcome.NEEDS_TURN, Outcome.WAITING)
        ]
        order.shuffle(waiting)
        for cluster in waiting:
            self._residents[cluster] = self._advance(cluster, 1, patience)
            if halt := self._halt(cluster):
                return halt
        return None

    def _halt(self, cluster: int) -> Halt | None:
        outcome = self._residents[cluster]
        return Halt(outcome, [cluster]) if outcome < 0 or outcome == Outcome.STUCK else None
