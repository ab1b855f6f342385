"""Who stored each byte of the host's memory, from launch to launch. Pages with no mark take no room."""

import bisect
import mmap
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.checks.unwritten import host_bytes
from zeroulp.simulator.ptx.places import Place
from zeroulp.simulator.ptx.traffic.state import BLOCK_SHIFT, SITE_SHIFT

NOBODY, HOST = 0, 1
"""The first two sites. The second is for bytes that were changed in a way that was not seen."""


@dataclass(frozen=True)
class Site:
    """An instruction of one launch, or else an operation of the host's."""

    place: Place
    launch: int | None = None
    adds: bool = False
    is_bulk: bool = False


def sites_in(marks: Array) -> Array:
    return marks >> SITE_SHIFT


def blocks_in(marks: Array) -> Array:
    """Their numbers in the grid, with x as the fast axis."""
    return (marks & (1 << SITE_SHIFT) - 1) >> BLOCK_SHIFT


def threads_in(marks: Array) -> Array:
    return marks & (1 << BLOCK_SHIFT) - 1


def _untouched(count: int, dtype: type) -> Array:
    return np.frombuffer(mmap.mmap(-1, max(count, 1) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE), dtype)


@dataclass(eq=False)
class HostPlane:
    start: int
    end: int
    default: int = 0
    """The mark of the bytes that have none of their own."""
    is_used: bool = False

    def __post_init__(self) -> None:
        self.marks = _untouched(self.end - self.start, np.int64)
        self.left = _untouched(self.end - self.start, np.uint8)
        """What a byte held when it got its own mark."""

    def part(self, start: int, end: int) -> slice:
        return slice(start - self.start, end - self.start)

    def remember(self, start: int, end: int) -> None:
        if self.is_used:
            self.left[self.part(start, end)] = host_bytes(start, end)

    def note_changes(self, start: int, end: int) -> None:
        """The host may have written to this memory, or have freed it and used it again."""
        if self.is_used:
            marks = self.marks[self.part(start, end)]
            marks[(self.left[self.part(start, end)] != host_bytes(start, end)) & (marks != 0)] = (
                HOST << SITE_SHIFT
            )

    def marks_of(self, x: Array, byte: int) -> Array:
        """A view of those of one byte of each element."""
        first = self.marks[x.ctypes.data - self.start + byte :]
        return as_strided(first, x.shape, [stride * first.itemsize for stride in x.strides])


class Ledger:
    def __init__(self) -> None:
        self.sites = [Site(Place("nothing")), Site(Place("the host"))]
        self._of_host: dict[Place, int] = {}
        self._planes: list[HostPlane] = []

    def _overlapping(self, start: int, end: int) -> slice:
        first = bisect.bisect_right(self._planes, start, key=lambda plane: plane.end)
        return slice(first, bisect.bisect_left(self._planes, end, key=lambda plane: plane.start))

    def covering(self, start: int, end: int) -> HostPlane:
        """One plane for a range that is not empty. It takes in any that overlap it."""
        parts = self._planes[where := self._overlapping(start, end)]
        if len(parts) == 1 and parts[0].start <= start and end <= parts[0].end:
            return parts[0]
        plane = HostPlane(min([start, *(x.start for x in parts)]), max([end, *(x.end for x in parts)]))
        for old in (x for x in parts if x.is_used):
            plane.is_used, within = True, plane.part(old.start, old.end)
            plane.marks[within], plane.left[within] = old.marks, old.left
        self._planes[where] = [plane]
        return plane

    def forget(self) -> None:
        """Give back the room of all marks."""
        self._planes.clear()

    def _mark_for(self, place: Place | None) -> int:
        if place and place not in self._of_host:
            self._of_host[place] = len(self.sites)
            self.sites.append(Site(place))
        return (self._of_host[place] if place else NOBODY) << SITE_SHIFT

    def note_new(self, start: int, end: int, place: Place | None) -> None:
        """Memory that has just been allocated, with the host's line that filled it, if any did."""
        if end > start:
            self._planes[self._overlapping(start, end)] = [HostPlane(start, end, self._mark_for(place))]

    def note_written(self, x: Array, place: Place) -> None:
        """By that line of the host's."""
        if x.size:
            plane, mark = self.covering(*byte_bounds(x)), self._mark_for(place)
            plane.note_changes(*byte_bounds(x))
            plane.is_used = True
            for byte in range(x.itemsize):
                plane.marks_of(x, byte)[...] = mark
            plane.remember(*byte_bounds(x))

    def marks_of(self, x: Array) -> Array:
        """For each element the mark of its top byte, unless the host has changed another since."""
        if not x.size:
            return np.zeros(x.shape, np.int64)
        plane = self.covering(*byte_bounds(x))
        plane.note_changes(*byte_bounds(x))
        marks = plane.marks_of(x, x.itemsize - 1).copy()
        for byte in range(x.itemsize - 1):
            marks[plane.marks_of(x, byte) == HOST << SITE_SHIFT] = HOST << SITE_SHIFT
        marks[marks == 0] = plane.default
        return marks
