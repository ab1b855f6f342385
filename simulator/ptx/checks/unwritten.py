"""Which bytes of the host's new tensors nothing has written yet. This lasts from launch to launch.

A new tensor is filled with a pattern. Kernels clear its marks as they store. Whatever else writes to it is
noticed by the pattern's absence, four bytes at a time.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.arguments import Buffer
from zeroulp.simulator.ptx.jit.control import Variable, give, span, when
from zeroulp.simulator.ptx.jit.records import Pointer, load
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import U8, U32, Value, mask_of

_GROUP = 32
"""So many bytes have a word of marks."""
_NANS, _SMALL_NANS, _INTEGERS = 0xFFF5FFF3, 0xFF7F7FFF, 0xB5C39E6B


def host_bytes(start: int, end: int) -> Array:
    return np.ctypeslib.as_array((ctypes.c_uint8 * (end - start)).from_address(start))


def _packed(flags: Array) -> Array:
    marks = np.zeros(-(-flags.size // _GROUP) * _GROUP // 8, np.uint8)
    marks[: -(-flags.size // 8)] = np.packbits(flags, bitorder="little")
    return marks


def unpacked(marks: Array, size: int) -> Array:
    return np.unpackbits(marks, count=size, bitorder="little").view(bool)


@Routine
def _clear_changed(marks: Value, words: Value, start: Value, expected: Value, step: Value) -> None:
    """Gives whether any marks are left."""
    left, marked = Variable(0), Pointer(marks, U32)
    for word in span(0, words):
        with when(marked[word]):
            now, before = load(start + _GROUP * word, U8, _GROUP), load(expected + step * word, U8, _GROUP)
            changed = mask_of(now != before) & marked[word]
            marked[word] &= ~(((changed | changed >> 1 | changed >> 2 | changed >> 3) & 0x11111111) * 15)
            left.now |= marked[word]
    give(left.now)


@dataclass(frozen=True)
class Junk:
    """How values that depend on unwritten memory came into a tensor."""

    story: str
    marks: Array
    owner: object
    """The checks that answer for it."""


@dataclass(eq=False)
class Allocation:
    start: int
    end: int
    is_alive: Callable[[], bool]
    """Whether the memory is still its tensor's."""
    marks: Array | None = None
    """A bit for each byte that is unwritten, or junk. None if there are none."""
    expected: Array | None = None
    """What those bytes hold: a copy of all, or one group of the pattern."""
    junk: Junk | None = None

    def refresh(self) -> None:
        if self.marks is None or self.expected is None:
            return
        marks, step = self.marks, _GROUP if self.expected.size > _GROUP else 0
        clear = _clear_changed.from_python()
        if not clear(marks.ctypes.data, marks.size // 4, self.start, self.expected.ctypes.data, step):
            self.marks = self.expected = self.junk = None


class Unwritten:
    def __init__(self) -> None:
        self._allocations: dict[int, Allocation] = {}
        self._junked: WeakSet[Allocation] = WeakSet()
        self._next_purge = 0

    def follow(self, start: int, size: int, is_alive: Callable[[], bool]) -> Allocation | None:
        """Take on memory whose bytes are all written."""
        if start % _GROUP or not size:
            return None
        if len(self._allocations) >= self._next_purge:
            self._next_purge = 2 * len(self.alive()) + 16
        self._allocations[start] = allocation = Allocation(start, start + size, is_alive)
        return allocation

    def add(self, start: int, size: int, is_alive: Callable[[], bool], float_size: int) -> None:
        """Take on new memory, for floats of so many bytes or for integers. Floats become NaNs."""
        if allocation := self.follow(start, size, is_alive):
            word = {0: _INTEGERS, 1: _SMALL_NANS}.get(float_size, _NANS)
            allocation.expected = pattern = np.full(_GROUP // 4, word, np.uint32).view(np.uint8)
            contents, whole = host_bytes(start, start + size), size - size % 4
            contents[:whole].view(np.uint32).fill(word)
            contents[whole:] = pattern[: size - whole]
            marked = size - (size % 4 == 1)  # a byte by itself too often equals what is written to it
            allocation.marks = np.zeros(-(-size // _GROUP) * _GROUP // 8, np.uint8)
            allocation.marks[: marked // 8] = 0xFF
            allocation.marks[marked // 8 :][:1] = (1 << marked % 8) - 1

    def add_junk(self, allocation: Allocation, flags: Array, story: str, owner: object) -> None:
        """`flags` has one for each byte."""
        marks = _packed(flags)
        earlier = (
            allocation.junk.marks & allocation.marks
            if allocation.junk and allocation.marks is not None
            else 0
        )
        allocation.marks = marks if allocation.marks is None else marks | allocation.marks
        allocation.expected = np.pad(host_bytes(allocation.start, allocation.end), (0, -flags.size % _GROUP))
        allocation.junk = Junk(story, marks | earlier, owner)
        self._junked.add(allocation)

    def alive(self) -> list[Allocation]:
        for start, allocation in self._allocations.copy().items():
            if not allocation.is_alive() and self._allocations.get(start) is allocation:
                del self._allocations[start]
        return [*self._allocations.copy().values()]

    def with_junk(self) -> list[Allocation]:
        return [x for x in [*self._junked] if x.junk and x.is_alive()]

    def holding(self, buffer: Buffer) -> Allocation | None:
        """With its marks up to date."""
        found = next((x for x in self.alive() if x.start <= buffer.start < buffer.end <= x.end), None)
        if found:
            found.refresh()
        return found

    def elements(
        self,
        buffer: Buffer,
        item_size: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        *,
        only_junk: bool = False,
    ) -> Array:
        """For each of a tensor's, whether it has a marked byte. The strides are in bytes."""
        found = self.holding(buffer)
        if found is None or found.marks is None or (only_junk and not found.junk):
            return np.zeros(shape, bool)
        marks = found.marks & found.junk.marks if only_junk and found.junk else found.marks
        flags = unpacked(marks, found.end - found.start)[buffer.address - found.start :]
        return np.asarray(as_strided(flags, (*shape, item_size), (*strides, 1)).any(axis=-1))


UNWRITTEN = Unwritten()
"""For the whole process, since a tensor may outlive the block that made it."""
