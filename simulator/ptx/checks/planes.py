"""From the host's addresses to the cells that hold their stamps."""

from collections.abc import Iterator

from zeroulp.simulator.ptx.checks.state import (
    CHUNK_SHIFT,
    PAGE,
    PAGE_SHIFT,
    BlockChecks,
    Page,
    Plane,
    WarpChecks,
    of_launch,
)
from zeroulp.simulator.ptx.jit.control import Loop, Variable, each_lane, first_lane, give, span, when
from zeroulp.simulator.ptx.jit.records import Pointer, copy_bytes, exchange, fill_bytes, unlock
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import S64, U32, Number, Value, mask_of, maximum, minimum, select
from zeroulp.simulator.ptx.state import Warp

CELL_ROOM = 16
"""An array has cells of every size, the largest first. So it takes this much address space for each byte."""
ARRAY_GAP = 320
"""It keeps the arrays out of each other's sets in the cache."""


@Routine
def _plane_of(warp: Warp, host: Value) -> None:
    """Gives its address. Every byte that a kernel can reach has one."""

    def try_plane(plane: Plane) -> None:
        with when((host >= plane.start) & (host < plane.end)):
            give(plane.address)

    for rank in span(0, warp.launch.blocks):
        try_plane(BlockChecks(warp.cluster.blocks[rank].extra).shared)
    try_plane(WarpChecks(warp.extra).local)
    planes, low, high = of_launch(warp).planes, Variable(0), Variable(of_launch(warp).plane_count)
    with Loop() as loop:
        loop.end_if(high.now - low.now == 1)
        middle = low.now + high.now >> 1
        is_below = host < planes[middle].start
        low.now, high.now = select(is_below, low.now, middle), select(is_below, middle, high.now)
    give(planes[low.now].address)


@Routine
def _lanes_within(addresses: Value, start: Value, end: Value) -> None:
    hosts = Pointer(addresses, S64).lanes
    give(mask_of((hosts >= start) & (hosts < end)))


def by_plane(warp: Warp, hosts: Pointer, mask: Value) -> Iterator[tuple[Plane, Value]]:
    left = Variable(mask)
    with Loop() as loop:
        loop.end_if(left.now == 0)
        lane = first_lane(left.now)
        plane = Plane(_plane_of(warp, hosts[lane]))
        lanes = left.now & (_lanes_within(hosts.address, plane.start, plane.end) | 1 << lane)
        left.now &= ~lanes
        yield plane, lanes


def page_of(plane: Plane, host: Value) -> Page:
    return plane.pages[host - plane.base >> PAGE_SHIFT]


class Cells:
    """Those of a page."""

    def __init__(self, plane: Plane, page: Page, shift: Value | None = None) -> None:
        self.page, self.shift = page, page.shift if shift is None else shift
        self._first, self._bias = plane.cells, plane.room - plane.base
        self._stride = CELL_ROOM * plane.room + ARRAY_GAP

    def at(self, array: Number, host: Value) -> Pointer:
        return Pointer(self._first + self._stride * array + 8 * (host + self._bias >> self.shift), S64)

    def writer(self, host: Value) -> Pointer:
        return self.at(0, host)

    def reader(self, slot: Number, host: Value) -> Pointer:
        return self.at(slot + 1, host)


@Routine
def _refine(plane: Plane, host: Value, shift: Value) -> None:
    """Give a page cells of this size, which are smaller than any it has."""
    page, start = page_of(plane, host), host & -PAGE
    old, new = Cells(plane, page), Cells(plane, page, shift)
    with when(page.is_used == 0):
        fill_bytes(new.writer(start).address, 0, 8 * PAGE >> shift)
    for array in each_lane(select(page.is_used == 0, 0, page.slots << 1 | 1)):
        coarse, fine = old.at(array, start), new.at(array, start)
        for index in span(0, PAGE >> shift):
            fine[index] = coarse[index >> old.shift - shift]
    page.is_used, page.shift = 1, shift


@Routine
def open_slot(plane: Plane, host: Value, slot: Value) -> None:
    page = page_of(plane, host)
    fill_bytes(Cells(plane, page).reader(slot, host & -PAGE).address, 0, 8 * PAGE >> page.shift)
    page.slots |= 1 << slot


def by_page(plane: Plane, hosts: Pointer, mask: Value, size: Value) -> Iterator[tuple[Cells, Value]]:
    """Meanwhile a tensor's page is locked against the host's other threads."""
    left, shift = Variable(mask), minimum(first_lane(size), CHUNK_SHIFT)
    with Loop() as pages:
        pages.end_if(left.now == 0)
        host = hosts[first_lane(left.now)]
        page, lanes = (
            page_of(plane, host),
            left.now & _lanes_within(hosts.address, host & -PAGE, (host | PAGE - 1) + 1),
        )
        left.now &= ~lanes
        with when(plane.number >= 0), Loop() as waiting:
            waiting.end_if(exchange(page.address_of("lock"), 1) == 0)
        with when((page.is_used == 0) | (page.shift > shift)):
            _refine(plane, host, shift)
        yield Cells(plane, page), lanes
        with when(plane.number >= 0):
            unlock(page.address_of("lock"))


@Routine
def save_page(plane: Plane, host: Value) -> None:
    """So that the launch can be undone."""
    with when(plane.saved), when((page := page_of(plane, host)).is_saved == 0):
        start, end = maximum(host & -PAGE, plane.start), minimum((host | PAGE - 1) + 1, plane.end)
        copy_bytes(plane.saved + start - plane.base, start, end - start)
        page.is_saved = 1


def marks_at(marks: Value, host: Value, size: Value) -> tuple[Pointer, Value]:
    """The word with the marks of an access, and their bits in it."""
    return Pointer(marks + 4 * (host >> 5), U32), (1 << size) - 1 << (host & 31)


@Routine
def last_writer(plane: Plane, host: Value) -> None:
    """Gives its stamp, or 0."""
    with when((page := page_of(plane, host)).is_used):
        give(Cells(plane, page).writer(host)[0])
