"""The notes on the host's memory, which last from launch to launch. Pages without a note take no room."""

import bisect
import mmap
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zeroulp.simulator.formats import Array, find_format
from zeroulp.simulator.ptx.jit.control import Variable, give, span, when
from zeroulp.simulator.ptx.jit.records import Pointer, load
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import BOOL, F64, LANES, U32, Value, constant, mask_of, select
from zeroulp.simulator.ptx.shadows.notes import Element, check_of, elements_of, followed
from zeroulp.simulator.ptx.shadows.state import CHECK_KEY

_DENSE = range(1 << 20, 1 << 25)
"""The bytes of a tensor whose notes get huge pages. A larger one is often a cache, and little written."""


def _untouched(count: int, dtype: type) -> Array:
    """Huge pages save the time of many faults, but in them one note takes two megabytes."""
    room = mmap.mmap(-1, max(count, 1) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE)
    if count in _DENSE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # the kernel has none
            room.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(room, dtype)


@dataclass(eq=False)
class HostPlane:
    start: int
    end: int
    is_used: bool = False

    def __post_init__(self) -> None:
        # An access may reach a little past one plane into the next, and its notes then fall into this margin.
        count = self.end - self.start + 4096
        self.shadows, self.checks = _untouched(count, np.float64), _untouched(count, np.uint32)


@Routine
def _follow(values: Value, shadows: Value, checks: Value, count: Value, is_float: Value) -> None:
    """Turns the values into their shadows. Gives 1 if a note was lost."""
    room, is_lost = Pointer(values, F64), Variable(0)
    for i in span(0, count):
        check = Pointer(checks, U32)[i]
        shadow, applies = followed(room[i], Pointer(shadows, F64)[i], check, is_float != 0)
        room[i] = select(check == 0, room[i], shadow)
        is_lost.now |= (check != 0) & ~applies
    give(is_lost.now)


@cache
def _row_follower(element: Element) -> Routine:
    size = element.type.size

    def follow(codes: Value, shadows: Value, checks: Value, count: Value, results: Value) -> None:
        """As `_follow`, for whole vectors of floats in a row. The notes start at their first byte."""
        lost, noted = Variable(0), range(size - 1, size * LANES, size)
        for i in span(0, count, LANES):
            values = element.decoded(load(codes + size * i, element.type.unsigned, LANES))
            all_checks = load(checks + 4 * size * i, U32, size * LANES)
            for byte in range(size - 1):  # it was written as another type
                lost.now |= mask_of(all_checks.shuffled(range(byte, size * LANES, size)) != 0)
            check, room = all_checks.shuffled(noted), Pointer(results + 8 * i, F64)
            shadow = load(shadows + 8 * size * i, F64, size * LANES).shuffled(noted)
            room.lanes = select(check == 0, values, shadow)
            with when(mask_of((check != 0) & (check != check_of(values)))):
                moved, applies = followed(values, shadow, check, constant(1, BOOL))
                room.lanes = select(check == 0, values, moved)
                lost.now |= mask_of((check != 0) & ~applies)
        give(lost.now != 0)

    return Routine(follow)


def element_of(x: Array) -> Element | None:
    """If it has one of the usual float types, for which compiled code has quicker ways."""
    fmt = find_format(x.dtype)
    return elements_of(fmt.name)[0] if fmt and fmt.name in ("f16", "bf16", "f32") else None


def is_float(x: Array) -> bool:
    return x.dtype.kind not in "iub"


class Planes:
    """By address. Whoever frees memory that has notes calls `forget`."""

    def __init__(self) -> None:
        self._planes: list[HostPlane] = []

    def _overlapping(self, start: int, end: int) -> list[HostPlane]:
        first = bisect.bisect_right(self._planes, start, key=lambda plane: plane.end)
        return self._planes[first : bisect.bisect_left(self._planes, end, key=lambda plane: plane.start)]

    def covering(self, start: int, end: int) -> HostPlane:
        """One plane for the whole range, which takes in any that overlap it."""
        parts = self._overlapping(start, max(end, start + 1))
        if len(parts) == 1 and parts[0].start <= start and end <= parts[0].end:
            return parts[0]
        plane = HostPlane(
            min([start, *(x.start for x in parts)]), max([end, start + 1, *(x.end for x in parts)])
        )
        for part in parts:
            self._planes.remove(part)
            if part.is_used:
                plane.is_used, size = True, part.end - part.start
                plane.shadows[part.start - plane.start :][:size] = part.shadows[:size]
                plane.checks[part.start - plane.start :][:size] = part.checks[:size]
        bisect.insort(self._planes, plane, key=lambda x: x.start)
        return plane

    def forget(self, start: int, end: int) -> None:
        for plane in self._overlapping(start, end):
            self._planes.remove(plane)

    def starts(self) -> set[int]:
        return {plane.start for plane in self._planes}

    def has_notes(self, x: Array) -> bool:
        """Whether it may have any."""
        return bool(x.size) and any(
            plane.is_used for plane in self._overlapping(*np.lib.array_utils.byte_bounds(x))
        )

    def _views(self, x: Array, byte: int) -> tuple[HostPlane, Array, Array]:
        """Of the shadows and the checks of one byte of each element."""
        plane = self.covering(*np.lib.array_utils.byte_bounds(x))
        first = x.ctypes.data - plane.start + byte
        shadows, checks = (
            as_strided(y[first:], x.shape, [stride * y.itemsize for stride in x.strides])
            for y in (plane.shadows, plane.checks)
        )
        return plane, shadows, checks

    def shadows_of(self, x: Array) -> tuple[Array, bool]:
        """As float64, and whether the note of any element no longer applied."""
        if (element := element_of(x)) and x.flags.c_contiguous and x.size % LANES == 0 and self.has_notes(x):
            values, (_, *notes) = np.empty(x.shape), self._views(x, 0)
            addresses = (y.ctypes.data for y in (x, *notes))
            return values, bool(_row_follower(element).from_python()(*addresses, x.size, values.ctypes.data))
        with np.errstate(invalid="ignore"):
            values = np.array(x, np.float64, order="C")
        if not self.has_notes(x):
            return values, False
        _, *notes = self._views(x, x.itemsize - 1 if is_float(x) else 0)
        follow, is_lost = _follow.from_python(), False
        for byte in range(x.itemsize - 1) if is_float(x) else range(1, x.itemsize):
            is_lost |= bool(self._views(x, byte)[2].any())  # it was written as another type
        modes: Any = [["readwrite", "contig"], *[["readonly", "contig"]] * 2]
        chunks = np.nditer([values, *notes], ["external_loop", "buffered"], modes, buffersize=1 << 14)
        with chunks:
            for parts in chunks:
                is_lost |= bool(follow(*(part.ctypes.data for part in parts), len(parts[0]), is_float(x)))
        return values, is_lost

    def set_shadows(self, x: Array, shadows: Array | None) -> None:
        """None leaves it with no notes."""
        for byte in range(x.itemsize if self.has_notes(x) else 0):
            self._views(x, byte)[2][...] = 0
        if shadows is None or not x.size:
            return
        with np.errstate(all="ignore"):
            values = x.astype(np.float64)
            differs = (values != shadows) & ~(np.isnan(values) & np.isnan(shadows))
            if differs.any():
                plane, own, checks = self._views(x, x.itemsize - 1 if is_float(x) else 0)
                plane.is_used, own[...] = True, shadows
                checks[...] = (values.astype(np.float32).view(np.uint32) ^ np.uint32(CHECK_KEY)) * differs
