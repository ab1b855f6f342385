"""Accesses that are unordered or of unwritten bytes: noting them, and giving such reads other bytes."""

from zeroulp.simulator.ptx.checks.clocks import Knowledge, is_asynchronous, is_ordered
from zeroulp.simulator.ptx.checks.planes import Cells, page_of, save_page
from zeroulp.simulator.ptx.checks.state import (
    CHUNK,
    CHUNK_SHIFT,
    CONTESTED,
    EQUAL,
    FLAGS,
    STRONG,
    SUSPECTS,
    Finding,
    Hazard,
    Plane,
    Varied,
    WarpChecks,
    actor_of,
    of_cluster,
    of_launch,
)
from zeroulp.simulator.ptx.jit.control import Variable, each_lane, give, span, when
from zeroulp.simulator.ptx.jit.records import Pointer, copy_bytes
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import S64, U8, Number, Value, select
from zeroulp.simulator.ptx.scheduler import mixed
from zeroulp.simulator.ptx.state import Warp

_TRIES = 8


def _actor(warp: Warp, lane: Value) -> Value:
    only = of_cluster(warp).access.lane
    return actor_of(warp, select(only < 0, lane, only))


def _bytes_of(plane: Plane, host: Value) -> Value:
    """Those of its cell, as bits of its chunk."""
    return (1 << (1 << page_of(plane, host).shift)) - 1 << (host & CHUNK - 1)


@Routine
def _entry(warp: Warp, plane: Plane, host: Value, stamp: Value, adds: Value) -> None:
    """Gives the finding of a read in a chunk, or for the stamp 0 that of two writes to a cell. 0 if none."""
    owner = select(plane.number < 0, of_cluster(warp).identity, 0)
    place = select(stamp == 0, host, host & -CHUNK) - plane.start
    key = mixed(mixed(mixed(stamp & ~FLAGS | owner) + plane.number) + place) | 1
    for attempt in span(0, _TRIES):
        entry = of_launch(warp).suspects[(key >> CHUNK_SHIFT) + attempt & SUSPECTS - 1]
        with when((entry.key == key) | (adds != 0) & ((entry.key == 0) | (attempt == _TRIES - 1))):
            entry.key, entry.bytes = key, select(entry.key == key, entry.bytes, 0)
            give(entry.address)
        with when(entry.key == 0):
            give(0)


@Routine
def _add(
    warp: Warp, plane: Plane, host: Value, stamp: Value, hazard: Value, earlier: Value, later: Value
) -> None:
    """Gives the finding. `stamp` is the read's, if there is one."""
    launch, entry = of_launch(warp), Finding(_entry(warp, plane, host, stamp, 1))
    entry.bytes |= _bytes_of(plane, host)
    entry.hazard, entry.plane, entry.offset = hazard, plane.number, host - plane.start
    entry.earlier, entry.later = earlier & ~FLAGS, later
    with when(stamp):
        launch.has_race = 1
        launch.varies_tensors |= plane.number >= 0
    give(entry.address)


def _keep_first(kept: Finding, finding: Finding, reader: Number) -> None:
    with when(kept.hazard == 0):
        copy_bytes(kept.address, finding.address, Finding.size)
        kept.reader = reader


@Routine
def _vary(warp: Warp, plane: Plane, host: Value, bytes: Value, lane: Value) -> None:
    """Change the bytes from this one on that have a bit. Neighbouring words get different values."""
    fill = of_launch(warp).fill
    save_page(plane, host)
    for place in each_lane(bytes):
        Pointer(host, U8)[place] = select(fill == 0, 0, fill - (host + place >> 2) % 2)
    of_cluster(warp).access.varied_lanes |= 1 << lane


@Routine
def read_unwritten(warp: Warp, plane: Plane, host: Value, bytes: Value, lane: Value) -> None:
    launch = of_launch(warp)
    launch.has_unwritten = 1
    launch.varies_tensors |= plane.number >= 0
    site = launch.sites[warp.pc]
    with when((launch.varied == Varied.UNWRITTEN) & (site.is_varied != 0)):
        with when((finding := site.finding).hazard == 0):
            finding.hazard, finding.plane, finding.reader = Hazard.UNWRITTEN, plane.number, _actor(warp, lane)
            for place in each_lane(bytes & -bytes):
                finding.offset = host + place - plane.start
        _vary(warp, plane, host, bytes, lane)


def _has_equal_writer(warp: Warp, plane: Plane, host: Value) -> Value:
    """Whether one that stored the same bytes lies before this read. A tensor keeps too few to deny it."""
    cells, known, found = Cells(plane, page_of(plane, host)), Knowledge(warp), Variable(plane.number >= 0)
    for slot in each_lane(cells.page.slots):
        with when(other := cells.reader(slot, host)[0]):
            found.now |= known.covers(other) | (is_ordered(warp, other, 0, 0) != 0)
    return found.now


@Routine
def examine_read(warp: Warp, plane: Plane, host: Value, lane: Value, stamp: Value, written: Value) -> None:
    """Of a cell whose last write may race with it, or of any cell in a run that varies racing reads."""
    launch, found = of_launch(warp), Variable(0)
    with when(written & CONTESTED), when((two := Finding(_entry(warp, plane, host, 0, 0))).address):
        found.now = _add(warp, plane, host, stamp, Hazard.TWO_WRITES, two.earlier, two.later)
    is_open = ~Knowledge(warp).covers(written) & (written & stamp & STRONG == 0)
    with when(is_open & (found.now == 0)), when(is_ordered(warp, written, 1, 1) == 0):
        is_harmless = Variable(0)
        with when(written & EQUAL):
            is_harmless.now = _has_equal_writer(warp, plane, host)
        with when(is_harmless.now == 0):
            found.now = _add(warp, plane, host, stamp, Hazard.WRITE_THEN_READ, written, 0)
    with when((found.now != 0) & is_asynchronous(warp, stamp)):
        _keep_first(launch.certain, Finding(found.now), _actor(warp, lane))
    site = launch.sites[warp.pc]
    with when((launch.varied == Varied.RACING) & (site.is_varied != 0)):
        entry = Finding(_entry(warp, plane, host, stamp, 0))
        with when(entry.address), when(bytes := entry.bytes & _bytes_of(plane, host)):
            _keep_first(site.finding, entry, _actor(warp, lane))
            _vary(warp, plane, host & -CHUNK, bytes, lane)


@Routine
def contest(warp: Warp, plane: Plane, host: Value, lane: Value, earlier: Value) -> None:
    """Note that two unordered writes gave a cell different bytes. Gives the flag for it."""
    with when(Cells(plane, page_of(plane, host)).writer(host)[0] & CONTESTED == 0):
        _add(warp, plane, host, 0, Hazard.TWO_WRITES, earlier, _actor(warp, lane))
        of_launch(warp).has_contest |= plane.number >= 0
    give(CONTESTED)


@Routine
def examine_write(
    warp: Warp, plane: Plane, host: Value, lane: Value, stamp: Value, earlier: Value, wrote: Value
) -> None:
    """Of one that changes a cell, against an access that its clock does not cover. Gives its flags."""
    with when(earlier & stamp & STRONG):
        give(0)
    with when(is_ordered(warp, earlier, wrote, 0)):
        give(0)
    with when(wrote):
        give(contest(warp, plane, host, lane, earlier))
    found = _add(warp, plane, host, earlier, Hazard.READ_THEN_WRITE, earlier, _actor(warp, lane))
    with when(is_asynchronous(warp, earlier)):
        _keep_first(of_launch(warp).certain, Finding(found), 0)


def add_to_digest(warp: Warp, x: Value, is_in_tensor: Number = 0) -> None:
    """A sum, so that the order of warps and clusters does not show."""
    digests = Pointer(of_cluster(warp).digests + 16 * warp.pc, S64)
    term = mixed(mixed(warp.cluster.index << 16 | WarpChecks(warp.extra).number) + x)
    digests[0], digests[1] = digests[0] + term, digests[1] + term * is_in_tensor


@Routine
def trace(
    warp: Warp, plane: Plane, addresses: Value, lanes: Value, size: Value, stamp: Value, writes: Value
) -> None:
    """What a further run notes of every access."""
    watch = of_launch(warp).watch
    for lane in each_lane(lanes):
        offset = Pointer(addresses, S64)[lane] - plane.start
        add_to_digest(warp, (offset << 16) + plane.number << 5 | lane, plane.is_tensor)
        is_there = (watch.plane == plane.number) & (watch.offset >= offset) & (watch.offset < offset + size)
        with when((watch.stamp == stamp & ~FLAGS) & (watch.writes == writes) & is_there):
            watch.actor = select(_actor(warp, lane) == watch.excluded, watch.actor, _actor(warp, lane))
