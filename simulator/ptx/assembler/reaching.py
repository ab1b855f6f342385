"""Which writes of a register can reach an instruction, in PTX or in machine code."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple


class Effect(NamedTuple):
    """What one instruction does to registers and to the order of execution."""

    writes: Iterable[str]
    is_guarded: bool
    jumps_to: Sequence[int] = ()
    goes_on: bool = True


class Reaching:
    def __init__(self, effects: Sequence[Effect]) -> None:
        self._effects = effects
        self.writes: dict[str, list[int]] = defaultdict(list)
        starts = {0, len(effects)}
        for index, effect in enumerate(effects):
            for name in effect.writes:
                self.writes[name].append(index)
            if effect.jumps_to or not effect.goes_on:
                starts.update(effect.jumps_to, [index + 1])
        self._starts = sorted(starts)
        self._before: dict[int, list[int]] = defaultdict(list)
        for block, stop in enumerate(self._starts[1:]):
            last = effects[stop - 1]
            for target in (*last.jumps_to, *[stop] * (last.goes_on or last.is_guarded)):
                self._before[self.block_of(target)].append(block)
        self._on_entry: dict[tuple[int, str], Collection[int]] = {}

    def block_of(self, index: int) -> int:
        """The number of its straight run of instructions."""
        return bisect_right(self._starts, index) - 1

    def is_written(self, name: str, start: int, stop: int) -> bool:
        writes = self.writes.get(name, ())
        return bisect_left(writes, start) != bisect_left(writes, stop)

    def writers(self, name: str, index: int) -> Sequence[int]:
        if len(writes := self.writes.get(name, ())) < 2:
            return writes
        block, found = self.block_of(index), set[int]()
        if not self._search(name, block, index, found):
            found.update(self._entering(block, name))
        return sorted(found)

    def _search(self, name: str, block: int, stop: int, found: set[int]) -> bool:
        """Add a block's writes, from the last one back. Gives whether one hides all earlier ones."""
        writes = self.writes[name]
        for at in reversed(range(bisect_left(writes, self._starts[block]), bisect_left(writes, stop))):
            found.add(writes[at])
            if not self._effects[writes[at]].is_guarded:
                return True
        return False

    def _entering(self, first: int, name: str) -> Collection[int]:
        if (first, name) not in self._on_entry:
            found, seen, pending = set[int](), set[int](), [*self._before[first]]
            while pending:
                if (block := pending.pop()) in seen:
                    continue
                seen.add(block)
                if self._search(name, block, self._starts[block + 1], found):
                    continue
                if (block, name) in self._on_entry:
                    found.update(self._on_entry[block, name])
                else:
                    pending += self._before[block]
            self._on_entry[first, name] = found
        return self._on_entry[first, name]
