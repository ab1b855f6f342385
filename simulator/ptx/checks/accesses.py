"""Noting the reads and the writes of a warp. A store of the bytes that are there counts as a read."""

from zeroulp.simulator.ptx.checks.clocks import Knowledge, is_asynchronous
from zeroulp.simulator.ptx.checks.planes import (
    Cells,
    by_page,
    by_plane,
    marks_at,
    open_slot,
    page_of,
    save_page,
)
from zeroulp.simulator.ptx.checks.state import (
    AGENT_SHIFT,
    CHUNK,
    CHUNK_SHIFT,
    CONTESTED,
    EQUAL,
    FLAGS,
    PAGE,
    PLACES,
    STRONG,
    BlockChecks,
    Plane,
    Varied,
    WarpChecks,
    of_cluster,
    of_launch,
)
from zeroulp.simulator.ptx.checks.suspects import contest, examine_read, examine_write, read_unwritten, trace
from zeroulp.simulator.ptx.checks.windows import Window, suits_a_window, window_of
from zeroulp.simulator.ptx.jit.control import Variable, each_lane, first_lane, give, span, when
from zeroulp.simulator.ptx.jit.records import Pointer, copy_bytes, load, store
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import (
    ALL_LANES,
    BOOL,
    LANES,
    S64,
    U8,
    U16,
    Value,
    constant,
    flags_of,
    lane_numbers,
    mask_of,
    reduced,
    select,
)
from zeroulp.simulator.ptx.state import SHARED_START, Warp
from zeroulp.simulator.ptx.store_order import each_storing_lane, staying_lane


class _Readers:
    """A read takes the first slot if it lies after the one there, and otherwise its warp's own."""

    def __init__(self, warp: Warp, plane: Plane, known: Knowledge) -> None:
        self._plane, self._known = plane, known
        self._own_slot = 1 + (WarpChecks(warp.extra).number + warp.cluster.index & plane.slot_count - 2)

    def _place(self, cells: Cells, host: Value, stamp: Value) -> tuple[Value, Value]:
        """The slot, which it opens, and what goes there."""
        with when(cells.page.slots == 0):
            open_slot(self._plane, host, 0)
        first = cells.reader(0, host)[0]
        is_same = first ^ stamp <= FLAGS
        slot = select(is_same | self._known.covers(first), 0, self._own_slot)
        with when(cells.page.slots >> slot & 1 == 0):
            open_slot(self._plane, host, slot)
        return slot, stamp | select(is_same, first & EQUAL, 0)

    def add(self, cells: Cells, host: Value, stamp: Value) -> None:
        slot, noted = self._place(cells, host, stamp)
        cells.reader(slot, host)[0] = noted

    def add_together(self, window: Window, stamp: Value) -> Value:
        """Gives whether it could. If not, each cell is to be examined and added alone."""
        could = Variable(0)
        with when(window.are_settled(window.writers(), self._known)):
            slot, noted = self._place(window.cells, window.first_host, stamp)
            with when(window.are_alike(window.readers(0))):
                window.fill(window.readers(slot), noted)
                could.now = 1
        return could.now != 0


def _may_have_marks(plane: Plane, host: Value) -> Value:
    """Whether any byte of its page is unwritten. It looks only where the plane has the whole page."""
    start, found = host & -PAGE, Variable(plane.marks)
    with when((found.now != 0) & (start >= plane.start) & (start + PAGE <= plane.end)):
        found.now = mask_of(marks_at(plane.marks, start, constant(1))[0].lanes != 0)
    return found.now != 0


@Routine
def note_page_reads(warp: Warp, offset: Value, chunks: Value, stamp: Value) -> None:
    """Of a mask of chunks in a page of the block's shared memory. Gives 0 if that takes `note_reads`."""
    with when(
        (offset < SHARED_START) | (offset + PAGE > warp.launch.shared_end) | (of_launch(warp).is_probing != 0)
    ):
        give(0)
    plane, host = BlockChecks(warp.block.extra).shared, warp.block.shared + offset
    page = page_of(plane, host)
    with when((page.is_used == 0) | (page.shift != CHUNK_SHIFT) | _may_have_marks(plane, host)):
        give(0)
    give(_Readers(warp, plane, Knowledge(warp)).add_together(Window(Cells(plane, page), host, chunks), stamp))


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
            left = Variable(lanes)
            with when(suits_a_window(cells, lanes, size) & ~varies):
                window, inside = window_of(cells, hosts, lanes)
                left.now = select(readers.add_together(window, stamp), lanes & ~inside, lanes)
            for lane in each_lane(left.now):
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
def _winners(warp: Warp, mask: Value, size: Value) -> None:
    """Gives the staying lane of each place, and above them those of which a loser has other bytes."""
    access, shift = of_cluster(warp).access, first_lane(size)
    hosts, values, left, disputed = access.hosts, access.values.address, Variable(mask), Variable(0)
    places, clashes = select(flags_of(mask), hosts.lanes >> shift, lane_numbers()).to(U16), constant(0, BOOL)
    for step in range(1, LANES // 2 + 1):
        clashes |= places == places.shuffled([(lane + step) % LANES for lane in range(LANES)])
    with when(mask_of(clashes) == 0):
        give(mask)
    for lane in each_storing_lane(mask, size):
        access.staying_lanes[hosts[lane] >> shift & PLACES - 1] = lane
    for lane in each_lane(mask):
        with when(access.staying_lanes[hosts[lane] >> shift & PLACES - 1] != lane):
            winner = staying_lane(mask & mask_of(hosts.lanes == hosts[lane]), size)
            left.now &= ~((winner != lane).to(S64) << lane)
            own, winning = (load(values + x * size, U8, LANES) for x in (lane, winner))
            disputed.now |= (mask_of(own != winning) & (1 << size) - 1 != 0).to(S64) << winner
    give(disputed.now << LANES | left.now)


@Routine
def _write_row(warp: Warp, plane: Plane, size: Value, stamp: Value) -> None:
    """Quickly, if each lane has one cell of a row that no other warp has used. Gives whether it was so."""
    access, own = of_cluster(warp).access, WarpChecks(warp.extra)
    first, values = access.hosts[0], access.values.address
    cells = Cells(plane, page := page_of(plane, first))
    writers, readers = cells.writer(first), cells.reader(0, first)

    def has_others(stamps: Pointer) -> Value:
        differences = select(stamps.lanes == 0, 0, stamps.lanes ^ stamp)
        return reduced("or", differences) & (-1 << AGENT_SHIFT | CONTESTED) != 0

    is_plain = (own.group == own.lanes) & ~is_asynchronous(warp, stamp) & (first & LANES - 1 == 0)
    with when(~is_plain | (page.slots > 1) | (size != 1 << cells.shift) | has_others(writers)):
        give(0)
    with when(page.slots), when(has_others(readers)):
        give(0)
    changes = Variable(0)
    for lane in span(0, LANES):
        host = first + lane * size
        was_unwritten = _clear_marks(plane.marks, host, size)
        changes.now |= (was_unwritten | _differs(host, values + lane * size, size)).to(S64) << lane
    with when(changes.now):
        save_page(plane, first)
        copy_bytes(first, values, LANES * size)
        writers.lanes = select(flags_of(changes.now), stamp, writers.lanes)
        warp.cluster.progress += 1
    with when((changes.now != ALL_LANES) & (page.slots == 0)):
        open_slot(plane, first, 0)
    with when(page.slots):
        readers.lanes = select(flags_of(changes.now), 0, stamp | EQUAL)
    give(1)


@Routine
def _write_together(warp: Warp, plane: Plane, lanes: Value, size: Value, stamp: Value) -> None:
    """Of lanes with a cell each in one page, those that change bytes in good order. Gives those it did."""
    access, known, changing = of_cluster(warp).access, Knowledge(warp), Variable(0)
    hosts, values = access.hosts, access.values.address
    for lane in each_lane(select(size == CHUNK, lanes, 0)):
        differences = load(hosts[lane], U8, CHUNK) != load(values + lane * CHUNK, U8, CHUNK)
        changing.now |= (differences.view(U16) != 0).to(S64) << lane
    for lane in each_lane(select(size == CHUNK, 0, lanes)):
        changing.now |= _differs(hosts[lane], values + lane * size, size).to(S64) << lane
    with when(changing.now == 0):
        give(0)
    first = hosts[first_lane(changing.now)]
    window, inside = window_of(cells := Cells(plane, page_of(plane, first)), hosts, changing.now)
    with when(~window.are_settled(window.writers(), known)):
        give(0)
    for slot in each_lane(cells.page.slots):
        with when(~window.are_settled(window.readers(slot), known)):
            give(0)
    save_page(plane, first)
    window.fill(window.writers(), stamp)
    for slot in each_lane(cells.page.slots):
        window.fill(window.readers(slot), 0)
    for lane in each_lane(select(_may_have_marks(plane, first), inside, 0)):
        _clear_marks(plane.marks, hosts[lane], size)
    for lane in each_lane(inside):
        _copy(hosts[lane], values + lane * size, size)
    give(inside)


@Routine
def note_writes(warp: Warp, mask: Value, size: Value, stamp: Value, is_update: Value) -> None:
    """Of the access's `values` to its `hosts`. An update's values are unknown.

    The bytes are stored here and now, so that the next write can be compared with them.
    """
    launch, access, known = of_launch(warp), of_cluster(warp).access, Knowledge(warp)
    hosts, values, has_changed = access.hosts, access.values.address, Variable(0)
    is_row, winners = mask_of(hosts.lanes != hosts[0] + lane_numbers() * size) & mask == 0, Variable(mask)
    with when(~is_row):
        winners.now = _winners(warp, mask, size)
    disputed = Variable(select(stamp & STRONG == 0, winners.now >> LANES, 0))
    with when((disputed.now != 0) & (launch.has_butterflies != 0)):
        launch.sites[warp.pc].lanes_differ, disputed.now = 1, 0
    for plane, in_plane in by_plane(warp, hosts, mask):
        marks, has_cells = plane.marks, plane.cells != 0
        with when(launch.is_probing):
            trace(warp, plane, hosts.address, in_plane, size, stamp, 1)
        for lane in each_lane(select(has_cells, 0, in_plane)):
            _clear_marks(marks, hosts[lane], size)
        with when(has_cells & (plane.is_tracked == 0)):
            plane.is_tracked = 1
            with when(plane.was_skipped):
                warp.launch.is_stopped = 1
        readers = _Readers(warp, plane, known)
        for cells, lanes in by_page(plane, hosts, (in_plane & winners.now) * has_cells, size):
            step, left = 1 << cells.shift, Variable(lanes)
            with when(is_row & (lanes == ALL_LANES) & (is_update == 0) & (plane.number >= 0)):
                left.now = select(_write_row(warp, plane, size, stamp) == 0, lanes, 0)
            with when(suits_a_window(cells, left.now, size) & (is_update | disputed.now == 0)):
                done = _write_together(warp, plane, left.now, size, stamp)
                left.now &= ~done
                has_changed.now |= done != 0
            for lane in each_lane(left.now):
                first, is_disputed = hosts[lane], disputed.now >> lane & 1
                is_forced = _clear_marks(marks, first, size) | (is_update | is_disputed != 0)
                for host in span(first, first + size, step):
                    value, written = values + lane * size + host - first, cells.writer(host)[0]
                    differs = _differs(host, value, step)
                    with when(changes := is_forced | (written & CONTESTED != 0) | differs):
                        with when(cells.page.is_saved == 0):
                            save_page(plane, host)
                        flags = Variable(_overwrite(warp, plane, cells, known, host, lane, stamp))
                        with when(is_disputed):
                            flags.now = contest(warp, plane, host, lane, stamp)
                        cells.writer(host)[0] = stamp | flags.now | written & CONTESTED * is_update
                        with when(differs & (is_update == 0)):
                            has_changed.now = 1
                            _copy(host, value, step)
                    with when(~changes):
                        cells.writer(host)[0] = written | select(known.covers(written), 0, EQUAL)
                        readers.add(cells, host, stamp | EQUAL)
    warp.cluster.progress += has_changed.now


@Routine
def note_copies(warp: Warp, mask: Value, size: Value, stamp: Value, is_update: Value) -> None:
    """From the access's `sources` to its `hosts`. What a source lacks of the size is zeros."""
    access = of_cluster(warp).access
    whole = mask & mask_of(access.source_sizes.lanes == size)
    note_reads(warp, access.sources.address, whole, size, stamp & ~STRONG)
    for lane in each_lane(mask & ~whole):
        for place in span(0, access.source_sizes[lane]):
            access.parts[lane] = access.sources[lane] + place
            note_reads(warp, access.parts.address, 1 << lane, 1, stamp & ~STRONG)
    for lane in each_lane(chunks := select(size == CHUNK, whole, 0)):
        store(access.values.address + lane * CHUNK, load(access.sources[lane], U8, CHUNK))
    for lane in each_lane(mask & ~chunks):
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
