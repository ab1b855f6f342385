"""The cells of many lanes at once, for the usual access that is ordered after all earlier ones."""

from zeroulp.simulator.ptx.checks.clocks import Knowledge
from zeroulp.simulator.ptx.checks.planes import Cells
from zeroulp.simulator.ptx.checks.state import CONTESTED
from zeroulp.simulator.ptx.jit.control import Loop, Variable, first_lane
from zeroulp.simulator.ptx.jit.records import Pointer, load, store
from zeroulp.simulator.ptx.jit.values import (
    BOOL,
    S64,
    U32,
    Number,
    Value,
    flags_of,
    intrinsic,
    mask_of,
    reduced,
    select,
)

_CELLS = 64
"""A page has at least so many."""
_LEAST_LANES = 8


def suits_a_window(cells: Cells, lanes: Value, size: Value) -> Value:
    """Whether each lane has one cell, and they are enough to gain from it."""
    return (size == 1 << cells.shift) & (intrinsic("ctpop", lanes) >= _LEAST_LANES)


def window_of(cells: Cells, hosts: Pointer, lanes: Value) -> tuple["Window", Value]:
    """That round the first of some lanes in one page, and those of them that lie in it."""
    start = hosts[first_lane(lanes)] & -_CELLS << cells.shift
    numbers = (hosts.lanes - start).to(U32) >> cells.shift.to(U32)
    inside = lanes & mask_of(numbers < _CELLS)
    used = reduced("or", select(flags_of(inside), 1 << (numbers & _CELLS - 1).to(S64), 0))
    return Window(cells, start, used), inside


class Window:
    """Some of the 64 cells from an address on. `used` has a bit for each, and at least one."""

    def __init__(self, cells: Cells, start: Value, used: Value) -> None:
        self.cells, self._start, self._used = cells, start, used

    @property
    def first_host(self) -> Value:
        return self._start + (first_lane(self._used) << self.cells.shift)

    def writers(self) -> Pointer:
        return self.cells.writer(self._start)

    def readers(self, slot: Number) -> Pointer:
        return self.cells.reader(slot, self._start)

    def _others(self, stamps: Pointer, stamp: Value) -> Value:
        return (load(stamps.address, S64, _CELLS) != stamp).view(S64)

    def are_alike(self, stamps: Pointer) -> Value:
        return self._used & self._others(stamps, stamps[first_lane(self._used)]) == 0

    def are_settled(self, stamps: Pointer, known: Knowledge) -> Value:
        """Whether the clock covers them all, and none is contested. Few are distinct."""
        left = Variable(self._used)
        with Loop() as loop:
            stamp = stamps[first_lane(left.now)]
            loop.end_if(~known.covers(stamp) | (stamp & CONTESTED != 0))
            left.now &= self._others(stamps, stamp)
            loop.end_if(left.now == 0)
        return left.now == 0

    def fill(self, stamps: Pointer, stamp: Number) -> None:
        store(stamps.address, select(self._used.view(BOOL), stamp, load(stamps.address, S64, _CELLS)))
