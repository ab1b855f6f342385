"""Running the split-K semaphore: every interleaving of a small grid, or seeded random ones."""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from zeroulp.simulator.semaphore.protocol import Failure, Protocol, State, Step

EXHAUSTIVE_SPLITS, EXHAUSTIVE_TILES = 4, 2
_LOCK_ORDER_EXHAUSTIVE_SPLITS, _LOCK_ORDER_RUNS = 8, 4
_SPEED_OCTAVES = 10


class Counterexample(NamedTuple):
    protocol: Protocol
    steps: list[Step]
    failure: Failure


class Search(NamedTuple):
    """It stops at its first counterexample."""

    states: int | None
    """Distinct states reached, if the search was exhaustive."""
    runs: int | None
    """Schedules run, if it was random."""
    ends: set[State]
    """The states in which the protocol ended well."""
    counterexample: Counterexample | None


def explore(protocol: Protocol) -> Search:
    """Every interleaving, breadth first, so that a counterexample is a shortest one.

    Each step moves a block or a store forward, so there are no cycles: what never deadlocks always ends.
    """
    came_from: dict[State, tuple[State, Step] | None] = {protocol.initial(): None}
    queue, ends = deque(came_from), set[State]()
    while queue:
        state = queue.popleft()
        steps = protocol.steps(state)
        if failure := protocol.failure(state, stuck=not steps):
            path = []
            while link := came_from[state]:
                state, step = link
                path.append(step)
            return Search(len(came_from), None, ends, Counterexample(protocol, path[::-1], failure))
        if not steps:
            ends.add(state)
        for step in steps:
            if (after := protocol.take(state, step)) not in came_from:
                came_from[after] = state, step
                queue.append(after)
    return Search(len(came_from), None, ends, None)


def sample(
    protocols: Sequence[Protocol], runs: int, seed: int, on_progress: Callable[[float], None] | None = None
) -> Search:
    """Random schedules. The protocols take turns, in a random order.

    In each run every block has its own speed, and so do starts and stores. With equal speeds a block would
    hardly ever be overtaken by one that starts much later.
    """
    draw, ends = random.Random(seed), set[State]()
    turns = draw.sample(protocols, len(protocols))
    for run in range(runs):
        if on_progress:
            on_progress(run / runs)
        protocol = turns[run % len(turns)]
        state, path = protocol.initial(), list[Step]()
        speeds = defaultdict[object, float](lambda: 2 ** draw.uniform(0, _SPEED_OCTAVES))
        while True:
            steps = protocol.steps(state)
            if failure := protocol.failure(state, stuck=not steps):
                return Search(None, run + 1, ends, Counterexample(protocol, path, failure))
            if not steps:
                break
            path += draw.choices(steps, [speeds[_actor(step)] for step in steps])
            state = protocol.take(state, path[-1])
        ends.add(state)
    return Search(None, runs, ends, None)


def _actor(step: Step) -> object:
    return step.action if step.block is None or step.action in ("start", "visible") else step.block[:2]


def is_small(splits: int, tiles: int) -> bool:
    return splits <= EXHAUSTIVE_SPLITS and tiles <= EXHAUSTIVE_TILES


def lock_order(splits: int) -> list[int]:
    """The order in which a tile's splits take its lock. Split 0 holds it from the start, even when alone."""
    return list(_lock_order(splits))


@cache
def _lock_order(splits: int) -> tuple[int, ...]:
    # All blocks fit and start in any order, so that nothing but the lock can order them.
    protocol = Protocol(splits, 1, splits, "any")
    small = splits <= _LOCK_ORDER_EXHAUSTIVE_SPLITS
    found = explore(protocol) if small else sample([protocol], _LOCK_ORDER_RUNS, seed=0)
    orders = {end.log[0] for end in found.ends}
    assert found.counterexample is None, f"the protocol fails: {found.counterexample.failure.text}"
    assert len(orders) == 1, f"the protocol allows {len(orders)} orders"
    return orders.pop() or (0,)  # a lone split has no sum to join


def to_timeline(counterexample: Counterexample) -> dict[str, Any]:
    """A counterexample as plain data, with the memory that all blocks see after each step."""
    protocol, path, failure = counterexample
    state = protocol.initial()
    initial, steps = _memory(state), []
    for step in path:
        state = protocol.take(state, step)
        entry: dict[str, Any] = {"action": step.action, "tile": None, "split": None, "value": None}
        if block := step.block:
            value = block.x
            if step.action == "add":
                value = next(after.x for after in state.resident if after[:2] == block[:2])
            entry |= {"tile": block.tile, "split": block.split, "value": f"0x{value:08x}"}
        steps.append(entry | _memory(state))
    stuck = state.resident if failure.kind == "deadlock" else ()
    return {
        "failure": failure._asdict(),
        "resident": protocol.resident,
        "lock_of_tile": [protocol.lock_of(tile) for tile in range(protocol.tiles)],
        "initial": initial,
        "steps": steps,
        "waiting": [{"tile": block.tile, "split": block.split} for block in stuck],
    }


def _memory(state: State) -> dict[str, Any]:
    return {"locks": list(state.locks), "buffers": [f"0x{bits:08x}" for bits in state.buffers]}
