"""The split-K semaphore as a state machine, and the ways to break it.

One float32 stands for a whole tile. A block's store to the buffer is pending, and seen by nobody else, until
a step of its own makes it visible, the block releases its lock, or the launch ends. An acquire keeps the
block's load from happening before it.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from zeroulp.simulator.arithmetic import float32
from zeroulp.simulator.errors import InputError

MAX_SPLITS, MAX_TILES, MAX_LAUNCHES = 64, 16, 4
POISON = 0x7FFFFFFF
"""Values are float32 bits. This one is NaN, which survives every addition."""

Order = Literal["grid", "tile", "any"]
"""How blocks may start: with the split as the slowest axis, split s before s+1 of each tile, or anyhow."""
Action = Literal[
    "start", "acquire", "add", "store", "visible", "release", "post", "output", "reset", "atomic", "relaunch"
]
_T = TypeVar("_T")


class Fault(NamedTuple):
    summary: str
    splits: int
    """With `tiles`, the smallest problem on which the fault changes bits or hangs."""
    tiles: int


FAULTS = {
    "missing-release": Fault("The lock is passed on by a plain store, which may overtake the sum.", 2, 1),
    "dirty-lock": Fault("The first lock starts at 1, as an aborted launch may leave it.", 2, 1),
    "too-few-locks": Fault("There is one lock too few, so the last tile shares the first one's.", 2, 2),
    "never-reset": Fault("The last split does not store 0, and the workspace is used again.", 2, 1),
    "atomic-sum": Fault("The locks go unused: splits add to a zeroed buffer as they arrive.", 3, 1),
    "launch-order": Fault("Blocks start in any order, and not all of them fit at once.", 2, 1),
}


def as_float(bits: int) -> float:
    return float(np.uint32(bits).view(np.float32))


@lru_cache(1 << 16)
def _add(a: int, b: int) -> int:
    return int(float32.add(as_float(a), as_float(b), ftz=True).view(np.uint32))


@cache
def partial_sums(splits: int, tile: int, launch: int) -> tuple[int, ...]:
    """Values whose sum has the oracle's bits in split order only, but for the first two, which commute.

    Each cancels most of the sum before it and leaves an odd multiple of a quantum 8 times finer. Any earlier
    value, added last, would leave a multiple of a coarser one. So the last must come last, and so on back.
    """
    draw = random.Random(launch * MAX_TILES + tile)
    totals = [(draw.randrange(5 << 18, 7 << 18) | 1) * 8.0 ** (splits // 2 - s - 7) for s in range(splits)]
    values = np.diff(totals, prepend=0.0).astype(np.float32)  # exact: each difference has 24 bits at most
    return tuple(values.view(np.uint32).tolist())


@cache
def ordered_sum(partials: tuple[int, ...]) -> int:
    """The oracle's value: each partial sum added in turn to +0, or a single one untouched."""
    if len(partials) == 1:
        return partials[0]
    total = 0
    for partial in partials:
        total = _add(partial, total)
    return total


class Block(NamedTuple):
    tile: int
    split: int
    done: int
    """How many steps of its program it has taken."""
    x: int


class Step(NamedTuple):
    action: Action
    block: Block | None
    """As it was before the step. None between launches."""


class State(NamedTuple):
    launch: int
    unstarted: tuple[tuple[int, ...], ...]
    """The splits of each tile."""
    resident: tuple[Block, ...]
    pending: tuple[Block, ...]
    """Blocks as they were at a store that is not yet visible. The store may outlive its block."""
    locks: tuple[int, ...]
    buffers: tuple[int, ...]
    outputs: tuple[int | None, ...]
    log: tuple[tuple[int, ...], ...]
    """For each tile, the splits in the order in which they joined the sum."""


class Failure(NamedTuple):
    kind: Literal["wrong bits", "deadlock", "lock left dirty"]
    text: str


@dataclass(frozen=True)
class Protocol:
    """A grid of blocks, launched `launches` times with new data on one workspace."""

    splits: int
    tiles: int
    resident: int
    """How many blocks fit at once. A block keeps its place until it ends."""
    order: Order = "tile"
    fault: str | None = None
    launches: int = 1

    def __post_init__(self) -> None:
        for name, most in ("splits", MAX_SPLITS), ("tiles", MAX_TILES), ("launches", MAX_LAUNCHES):
            if not 1 <= getattr(self, name) <= most:
                raise InputError(f"{name} is {getattr(self, name)}, which is out of range; give 1 to {most}")
        if self.resident < 1:
            raise InputError(f"resident is {self.resident}, so no block could start; give 1 or more")
        if self.order not in ("grid", "tile", "any"):
            raise InputError(f"there is no launch order {self.order!r:.60}; choose grid, tile or any")
        if self.fault is not None and self.fault not in FAULTS:
            raise InputError(f"there is no fault {self.fault!r:.60}; choose one of {', '.join(FAULTS)}")

    @cached_property
    def programs(self) -> list[tuple[Action, ...]]:
        """What a block of each split does, in order."""
        if self.splits == 1:
            return [("start", "output")]
        if self.fault == "atomic-sum":
            return [("start", "atomic")] * self.splits
        hand_on: Action = "post" if self.fault == "missing-release" else "release"
        middle: tuple[Action, ...] = ("start", "acquire", "add", "store", hand_on)
        last: tuple[Action, ...] = ("start", "acquire", "add", "output", "reset")
        return [
            ("start", "add", "store", hand_on),
            *[middle] * (self.splits - 2),
            last[:-1] if self.fault == "never-reset" else last,
        ]

    @cached_property
    def lock_count(self) -> int:
        return max(self.tiles - 1, 1) if self.fault == "too-few-locks" else self.tiles

    def lock_of(self, tile: int) -> int:
        return tile % self.lock_count

    def initial(self) -> State:
        locks = (int(self.fault == "dirty-lock"),) + (0,) * (self.lock_count - 1)
        return self._launch(0, locks, (POISON,) * self.tiles)

    def _launch(self, launch: int, locks: tuple[int, ...], buffers: tuple[int, ...]) -> State:
        if self.fault == "atomic-sum":
            buffers = (0,) * self.tiles
        unstarted = (tuple(range(self.splits)),) * self.tiles
        return State(launch, unstarted, (), (), locks, buffers, (None,) * self.tiles, ((),) * self.tiles)

    def steps(self, state: State) -> list[Step]:
        """All that may happen next. A poll that fails changes nothing, so it is not a step."""
        steps = []
        for block in state.resident:
            action = self.programs[block.split][block.done]
            if action != "acquire" or state.locks[self.lock_of(block.tile)] == block.split:
                steps.append(Step(action, block))
        if len(state.resident) < self.resident:
            for split, tile in self._may_start(state):
                x = partial_sums(self.splits, tile, state.launch)[split]
                steps.append(Step("start", Block(tile, split, 0, x)))
        steps += [Step("visible", block) for block in state.pending]
        if not (steps or state.resident) and state.launch + 1 < self.launches:
            steps.append(Step("relaunch", None))
        return steps

    def _may_start(self, state: State) -> Iterator[tuple[int, int]]:
        reach = None if self.order == "any" else 1
        heads = [(split, tile) for tile, splits in enumerate(state.unstarted) for split in splits[:reach]]
        yield from sorted(heads)[:1] if self.order == "grid" else heads

    def take(self, state: State, step: Step) -> State:
        """The state after one of `steps(state)`."""
        launch, unstarted, resident, pending, locks, buffers, outputs, log = state
        action, block = step
        if block is None:
            return self._launch(launch + 1, locks, buffers)
        tile, split, done, x = block
        if action == "start":
            unstarted = _put(unstarted, tile, tuple(s for s in unstarted[tile] if s != split))
        if action in ("add", "atomic"):
            x = _add(x, buffers[tile] if split or action == "atomic" else 0)
            log = _put(log, tile, (*log[tile], split))
        if action == "store":
            pending = tuple(sorted((*pending, block)))
        if action in ("visible", "release"):
            for store in pending:
                if (store.tile, store.split) == (tile, split):
                    buffers = _put(buffers, tile, store.x)
                    pending = tuple(other for other in pending if other != store)
        if action in ("release", "post", "reset"):
            locks = _put(locks, self.lock_of(tile), 0 if action == "reset" else split + 1)
        if action == "atomic":
            buffers = _put(buffers, tile, x)
        if action == "output" or (action == "atomic" and len(log[tile]) == self.splits):
            outputs = _put(outputs, tile, x)
        if action != "visible":
            stays = [Block(tile, split, done + 1, x)] if done + 1 < len(self.programs[split]) else []
            resident = tuple(sorted([other for other in resident if other != block] + stays))
        return State(launch, unstarted, resident, pending, locks, buffers, outputs, log)

    def failure(self, state: State, *, stuck: bool) -> Failure | None:
        """What is wrong with a state; `stuck` says that it has no steps. Locks are judged at the very end."""
        for tile, got in enumerate(state.outputs):
            if got is not None and got != (
                want := ordered_sum(partial_sums(self.splits, tile, state.launch))
            ):
                ours, oracles = (f"{as_float(bits):.9g} (0x{bits:08x})" for bits in (got, want))
                return Failure(
                    "wrong bits", f"tile {tile} gives {ours}, and the oracle {oracles}".replace("nan", "NaN")
                )
        if stuck and state.resident:
            tile, split = state.resident[0][:2]
            lock = self.lock_of(tile)
            wait = (
                f"tile {tile} split {split} waits for {split} in lock {lock}, which holds {state.locks[lock]}"
            )
            rest = "no other block fits" if any(state.unstarted) else "all other blocks wait or have ended"
            return Failure("deadlock", f"{wait}, and {rest}")
        if stuck and any(state.locks):
            return Failure(
                "lock left dirty", f"all blocks have ended, and the locks hold {list(state.locks)}"
            )
        return None


def with_fault(fault: str, splits: int, tiles: int, resident: int | None = None) -> Protocol:
    """A fault in the setting that shows it. Unless the order is the fault, blocks start as on a GPU."""
    if fault == "launch-order":
        can_wait = max((splits - 1) * tiles, 1)
        return Protocol(splits, tiles, min(can_wait, 2) if resident is None else resident, "any", fault)
    launches = 2 if fault == "never-reset" else 1
    return Protocol(splits, tiles, splits * tiles if resident is None else resident, "grid", fault, launches)


def _put(values: tuple[_T, ...], index: int, value: _T) -> tuple[_T, ...]:
    return (*values[:index], value, *values[index + 1 :])
