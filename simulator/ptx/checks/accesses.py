"""Noting the reads and the writes of a warp. A store of the bytes that are there counts as a read."""

from zeroulp.simulator.ptx.checks.clocks import Knowledge
from zeroulp.simulator.ptx.checks.planes import Cells, by_page, by_plane, marks_at, open_slot, save_page
from zeroulp.simulator.ptx.checks.state import (
    CHUNK,
    CONTESTED,
    EQUAL,
    FLAGS,
    STRONG,
    Plane,
    Varied,
    WarpChecks,
    of_cluster,
    of_launch,
)
from zeroulp.simulator.ptx.checks.suspects import contest, examine_read, examine_write, read_unwritten, trace
from zeroulp.simulator.ptx.jit.control import Variable, each_lane, span, when
from zeroulp.simulator.ptx.jit.records import Pointer, copy_bytes, load, store
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import S64, U8, U16, Value, select
from zeroulp.simulator.ptx.state import Warp


class _Readers:
    """A read takes the first slot if it lies after the one there, and otherwise its warp's own."""

    def __init__(self, warp: Warp, plane: Plane, known: Knowledge) -> None:
        self._plane, self._known = plane, known
        self._own_slot = 1 + (WarpChecks(warp.extra).number + warp.cluster.index & plane.slot_count - 2)

    def add(self, cells: Cells, host: Value, stamp: Value) -> None:
        with when(cells.page.slots == 0):
            open_slot(self._plane, host, 0)
        first = cells.reader(0, host)[0]
        is_same = first ^ stamp <= FLAGS
        slot = select(is_same | self._known.covers(first), 0, self._own_slot)
        with when(cells.page.slots >> slot & 1 == 0):
            open_slot(self._plane, host, slot)
        cells.reader(slot, host)[0] = stamp | select(is_same, first & EQUAL, 0)


@Routine
def note_reads(warp: Warp, addresses: Value, mask: Value, size: Value, stamp: Value) -> None:
    """`addresses` has the host's for each lane. The size is a power of two, to which they are aligned."""
    launch, hosts, known = of_launch(warp), Pointer(addresses, S64), Knowledge(warp)
    varies = launch.varied == Varied.RACING
    for plane, in_plane in by_plane(warp, hosts, mask):
        with when(launch.is_probing):
            trace(warp, plane, addresses, in_plane, size, stamp, 0)
        for lane in each_lane(select((marks := plane.marks) == 0, 0, in_plane)):
            word, bits = marks_at(marks, hosts[lane], size)
            with when(unwritten := bits & word[0]):
                read_unwritten(warp, plane, hosts[lane] & -32, unwritten, lane)
        with when(((is_tracked := plane.is_tracked) | plane.was_skipped) == 0):
            plane.was_skipped = 1
        readers = _Readers(warp, plane, known)
        for cells, lanes in by_page(plane, hosts, in_plane * is_tracked, size):
            for lane in each_lane(lanes):
                for host in span(first := hosts[lane], first + size, 1 << cells.shift):
                    written = cells.writer(host)[0]
                    with when(~known.covers(written) | (written & CONTESTED != 0) | varies):
                        examine_read(warp, plane, host, lane, stamp, written)
                    readers.add(cells, host, stamp)


def _differs(host: Value, value: Value, size: Value) -> Value:
    """Whole chunks are loaded, which cannot reach into another page of the host's."""
    skipped = host & CHUNK - 1
    differences = load(host - skipped, U8, CHUNK) != load(value - skipped, U8, CHUNK)
    return differences.view(U16).to(S64) >> skipped & (1 << size) - 1 != 0


def _copy(target: Value, source: Value, size: Value) -> None:
    with when(size == CHUNK):
        store(target, load(source, U8, CHUNK))
    with when(size != CHUNK):
        copy_bytes(target, source, size)


def _clear_marks(marks: Value, host: Value, size: Value) -> Value:
    """Gives whether it had any."""
    had = Variable(0)
    with when(marks):
        word, bits = marks_at(marks, host, size)
        had.now, word[0] = bits & word[0], ~bits & word[0]
    return had.now != 0


def _overwrite(
    warp: Warp, plane: Plane, cells: Cells, known: Knowledge, host: Value, lane: Value, stamp: Value
) -> Value:
    """Hold a write against all earlier accesses to a cell, and forget those. Gives its flags."""
    written, flags = cells.writer(host)[0], Variable(0)
    with when(~known.covers(written)):
        flags.now = examine_write(warp, plane, host, lane, stamp, written, 1)
    for slot in each_lane(cells.page.slots):
        other, cells.reader(slot, host)[0] = cells.reader(slot, host)[0], 0
        with when(~known.covers(other)):
            flags.now |= examine_write(warp, plane, host, lane, stamp, other, other & EQUAL)
    return flags.now


@Routine
def note_writes(warp: Warp, mask: Value, size: Value, stamp: Value, is_update: Value) -> None:
    """Of the access's `values` to its `hosts`. An update's values are unknown.

    The bytes are stored here and now, so that the next write can be compared with them.
    """
    launch, access, known = of_launch(warp), of_cluster(warp).access, Knowledge(warp)
    hosts, values, has_changed, overlaps = access.hosts, access.values.address, Variable(0), Variable(0)
    for plane, in_plane in by_plane(warp, hosts, mask):
        marks, has_cells = plane.marks, plane.cells != 0
        with when(launch.is_probing):
            trace(warp, plane, hosts.address, in_plane, size, stamp, 1)
        for lane in each_lane(select(has_cells, 0, in_plane)):
            _clear_marks(marks, hosts[lane], size)
        with when(has_cells & (plane.is_tracked == 0)):
            plane.is_tracked = 1
            with when(plane.was_skipped):
                launch.must_restart = warp.launch.is_stopped = 1
        readers = _Readers(warp, plane, known)
        for cells, lanes in by_page(plane, hosts, in_plane * has_cells, size):
            step = 1 << cells.shift
            for lane in each_lane(lanes):
                first = hosts[lane]
                is_forced = _clear_marks(marks, first, size) | (is_update != 0)
                for host in span(first, first + size, step):
                    value, written = values + lane * size + host - first, cells.writer(host)[0]
                    changes = is_forced | (written & CONTESTED != 0) | _differs(host, value, step)
                    with when(changes):
                        with when(cells.page.is_saved == 0):
                            save_page(plane, host)
                        flags = _overwrite(warp, plane, cells, known, host, lane, stamp)
                        cells.writer(host)[0] = stamp | flags | written & CONTESTED * is_update
                        overlaps.now |= written ^ stamp <= FLAGS
                        with when(is_update == 0):
                            has_changed.now |= _differs(host, value, step)
                            _copy(host, value, step)
                    with when(~changes):
                        cells.writer(host)[0] = written | select(known.covers(written), 0, EQUAL)
                        readers.add(cells, host, stamp | EQUAL)
                        overlaps.now |= 2
    warp.cluster.progress += has_changed.now
    with when((overlaps.now & 1 | (overlaps.now >> 1 & has_changed.now) != 0) & (stamp & STRONG == 0)):
        _compare_lanes(warp, mask, size, stamp)


@Routine
def _compare_lanes(warp: Warp, mask: Value, size: Value, stamp: Value) -> None:
    """Lanes that store different bytes to one place, in one instruction, race too."""
    access = of_cluster(warp).access
    for plane, in_plane in by_plane(warp, access.hosts, mask):
        for cells, lanes in by_page(plane, access.hosts, in_plane * plane.is_tracked, size):
            for lane in each_lane(lanes):
                for host in span(first := access.hosts[lane], first + size, step := 1 << cells.shift):
                    value, cell = access.values.address + lane * size + host - first, cells.writer(host)
                    with when((cell[0] ^ stamp <= FLAGS) & _differs(host, value, step)):
                        cell[0] = cell[0] | contest(warp, plane, host, lane, stamp)


@Routine
def note_copies(warp: Warp, mask: Value, size: Value, stamp: Value, is_update: Value) -> None:
    """From the access's `sources` to its `hosts`. What a source lacks of the size is zeros."""
    access, whole = of_cluster(warp).access, Variable(0)
    for lane in each_lane(mask):
        whole.now |= (access.source_sizes[lane] == size).to(S64) << lane
    note_reads(warp, access.sources.address, whole.now, size, stamp & ~STRONG)
    for lane in each_lane(mask & ~whole.now):
        for place in span(0, access.source_sizes[lane]):
            access.parts[lane] = access.sources[lane] + place
            note_reads(warp, access.parts.address, 1 << lane, 1, stamp & ~STRONG)
    for lane in each_lane(mask):
        value = access.values.address + lane * size
        store(value, load(access.margin.address, U8, CHUNK))
        _copy(value, access.sources[lane], access.source_sizes[lane])
    note_writes(warp, mask, size, stamp, is_update)


@Routine
def keep_bytes(warp: Warp, mask: Value, size: Value, restores: Value) -> None:
    """Round a load that may be given other bytes: copy those at the access's `hosts` out, or back."""
    access = of_cluster(warp).access
    for lane in each_lane(mask):
        host, value = access.hosts[lane], access.values.address + lane * size
        copy_bytes(select(restores != 0, host, value), select(restores != 0, value, host), size)
    access.varied_lanes = 0
