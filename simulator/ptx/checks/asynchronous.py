"""The rules for `cp.async`, TMA and `wgmma`.

Each is noted as it starts, in the name of an agent of its own. Only a wait puts it into the warp's clock.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from zeroulp.simulator.ptx.checks import clocks
from zeroulp.simulator.ptx.checks.accesses import note_copies, note_page_reads, note_reads, note_writes
from zeroulp.simulator.ptx.checks.barriers import stamp_on_mbarrier
from zeroulp.simulator.ptx.checks.state import (
    CHUNK,
    CHUNK_SHIFT,
    PAGE,
    STRONG,
    Access,
    Agent,
    WarpChecks,
    of_cluster,
)
from zeroulp.simulator.ptx.faults import checked
from zeroulp.simulator.ptx.forms import TYPES, Form
from zeroulp.simulator.ptx.instructions.bulk_copies import Bulk
from zeroulp.simulator.ptx.instructions.loads import vector_length
from zeroulp.simulator.ptx.instructions.tensor_maps import box_bytes, box_chunks, copy_map
from zeroulp.simulator.ptx.instructions.wgmma import (
    TRANSPOSES_A,
    TRANSPOSES_B,
    descriptor_offsets,
    operand_address,
)
from zeroulp.simulator.ptx.instruments import Execute
from zeroulp.simulator.ptx.jit.control import Variable, each_lane, give, span, when
from zeroulp.simulator.ptx.jit.records import store
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import (
    LANES,
    S32,
    S64,
    U32,
    Number,
    Value,
    by_lane,
    interleaved,
    lane_numbers,
    mask_of,
    minimum,
    reduced,
    select,
)
from zeroulp.simulator.ptx.memory import OFFSET_MASK, block_of
from zeroulp.simulator.ptx.state import COPY_QUEUE, PRODUCT_QUEUE, SHARED_START, Transfer, Warp


def _new_access(warp: Warp, lane: Number) -> Access:
    clocks.regroup(warp)
    access = of_cluster(warp).access
    access.lane, access.skips_l1 = lane, 1
    return access


def _learn(warp: Warp, kind: Agent, epoch: Value, number: Value | None = None) -> None:
    clocks.learn(WarpChecks(warp.extra).clock, clocks.agent_of(warp, kind, number), epoch)


def copy_rule(form: Form, execute: Execute) -> None:
    execute()
    warp, access = form.warp, _new_access(form.warp, -1)
    copy = warp.copies[(warp.copy_queue.tail - 1) % COPY_QUEUE]
    access.hosts.lanes, access.sources.lanes = copy.targets.lanes, copy.sources.lanes
    access.source_sizes.lanes, access.skips_l1 = copy.source_sizes.lanes, int("cg" in form.modifiers)
    stamp = clocks.stamp_of(warp, clocks.agent_of(warp, Agent.COPIES), warp.copy_queue.tail)
    note_copies(warp, form.mask, copy.length, stamp, 0)


def copy_wait(form: Form, execute: Execute) -> None:
    """A copy that some lanes have waited for counts as done."""
    warp, done = form.warp, Variable(form.warp.copy_queue.head)
    first_pending = warp.copy_groups.lanes - (form.operands()[0].constant if form.operands() else -1)
    for number in span(warp.copy_queue.head, warp.copy_queue.tail):
        copy = warp.copies[number % COPY_QUEUE]
        with when(copy.lanes & form.mask & mask_of(copy.groups.lanes < first_pending)):
            done.now = number + 1
    _learn(warp, Agent.COPIES, done.now)
    execute()


class _Batch:
    """Chunks of a bulk copy, which are noted as if a warp's lanes had one each."""

    def __init__(self, warp: Warp, stamp: Value) -> None:
        self._warp, self._stamp, self._count = warp, stamp, Variable(0)

    def add(self, target: Value, source: Value, size: Number) -> None:
        access, lane = of_cluster(self._warp).access, self._count.now
        access.hosts[lane], access.sources[lane], access.source_sizes[lane] = target, source, size
        self._count.now = lane + 1
        with when(lane == LANES - 1):
            self.flush()

    def flush(self) -> None:
        note_copies(self._warp, (1 << self._count.now) - 1, CHUNK, self._stamp, self._stamp & STRONG)
        self._count.now = 0


@contextmanager
def _batch(warp: Warp, stamp: Value) -> Iterator[_Batch]:
    yield (batch := _Batch(warp, stamp))
    batch.flush()


@Routine
def _note_run(warp: Warp, target: Value, source: Value, size: Value, stamp: Value) -> None:
    with _batch(warp, stamp) as batch:
        for offset in span(0, size & -CHUNK, CHUNK):
            batch.add(target + offset, source + offset, CHUNK)


@Routine
def _note_box_load(transfer: Transfer, stamp: Value) -> None:
    with _batch(transfer.warp, stamp) as batch:
        for shared, whole, size in box_chunks(transfer, writes=False):
            batch.add(shared, whole, size)


@Routine
def _note_box_store(transfer: Transfer, stamp: Value) -> None:
    with _batch(transfer.warp, stamp) as batch:
        for shared, whole, size in box_chunks(transfer, writes=True):
            with when(size):
                batch.add(whole, shared, CHUNK)


def _bulk_stamp(form: Form, lane: Value, barrier: Value, reduces: bool) -> Value:
    warp = form.warp
    agent, group = clocks.agent_of(warp, Agent.BULK_GROUPS), warp.bulk_groups[lane].to(S64)
    stamp = Variable(clocks.stamp_of(warp, agent, group + 1))
    with when(barrier):
        stamp.now = stamp_on_mbarrier(warp, barrier)
    _new_access(warp, lane)
    return stamp.now | STRONG * reduces


def run_rule(reduces: bool, form: Form, execute: Execute) -> None:
    bulk = Bulk(form, 3)
    target, source, length = bulk.own
    if reduces and bulk.target_space == "global":
        form.take_turn()
    for lane in each_lane(form.mask):
        size = length.read_lane(U32, lane).to(S64)
        start = form.locate_one(
            bulk.source_space, lane, source.address()[lane], size, writes=False, alignment=CHUNK
        )
        for address, barrier in bulk.targets(lane, target.address()[lane]):
            end = form.locate_one(bulk.target_space, lane, address, size, writes=True, alignment=CHUNK)
            _note_run(form.warp, end, start, size, _bulk_stamp(form, lane, barrier, reduces))
    execute()


def box_rule(reduces: bool, form: Form, execute: Execute) -> None:
    bulk, warp = Bulk(form, 2), form.warp
    loads, transfer = bulk.target_space == "shared", of_cluster(warp).access.transfer
    shared, tensor = bulk.own if loads else reversed(bulk.own)
    if reduces:
        form.take_turn()
    for lane in each_lane(form.mask):
        described = form.locate_one("generic", lane, tensor.address()[lane], 128, writes=False, alignment=64)
        transfer.warp, transfer.lanes = warp, 1 << lane
        transfer.length = checked(box_bytes(warp, lane, described, len(tensor.coordinates)))
        copy_map(transfer.map, described)
        for axis in range(5):
            given = tensor.coordinates[axis:]
            transfer.coordinates[axis] = given[0].read_lane(S32, lane) if given else 0
        for address, barrier in bulk.targets(lane, shared.address()[lane]):
            form.locate_one("shared", lane, address, transfer.length, writes=loads, alignment=128)
            transfer.block, transfer.target = block_of(warp, lane, address), address & OFFSET_MASK
            note = _note_box_load if loads else _note_box_store
            checked(note(transfer, _bulk_stamp(form, lane, barrier, reduces)))
    execute()


def bulk_wait(form: Form, execute: Execute) -> None:
    """With `.read` too, its stores count as done."""
    for lane in each_lane(form.mask):
        _learn(form.warp, Agent.BULK_GROUPS, form.warp.bulk_groups[lane] - form.operands()[0].constant)
    execute()


def remote_store(reduces: bool, form: Form, execute: Execute) -> None:
    space, type, count, warp = form.space(), form.type(TYPES), vector_length(form), form.warp
    (address, sources, barrier), size, access = form.operands(), count * type.size, _new_access(warp, -1)
    store(access.values.address, interleaved([x.read(type) for x in sources.items()]))
    for lane in each_lane(form.mask):
        access.hosts[lane] = form.locate_one(space, lane, address.address()[lane], size, writes=True)
        stamp = stamp_on_mbarrier(warp, form.locate_one(space, lane, barrier.address()[lane], 8, writes=True))
        note_writes(warp, 1 << lane, size, stamp | STRONG * reduces, int(reduces))
    execute()


@Routine
def _note_pages(
    warp: Warp, descriptor: Value, is_transposed: Value, first: Value, count: Value, stamp: Value
) -> None:
    """The usual matrix, in which each 8 rows of 128 swizzled bytes are a page. Gives whether all is noted."""
    start, leading, stride = (x.to(S64) for x in descriptor_offsets(descriptor))
    with when((descriptor >> 62 & 3 != 1) | (descriptor >> 49 & 7 != 0) | (stride & PAGE - 1 != 0)):
        give(0)

    def note(offset: Value, chunks: Number) -> None:
        with when(note_page_reads(warp, offset, chunks, stamp) == 0):
            give(0)

    with when(is_transposed):
        with when((start | leading) & PAGE - 1 | (first | count) & 63):
            give(0)
        for number in span(first >> 5, first + count >> 5):
            note(start + (number >> 1) * leading + (number & 1) * stride, -1)
        give(1)
    with when((column := start >> CHUNK_SHIFT & 63) > 6):
        give(0)
    row, second = by_lane([*range(8)] * 2, S64), by_lane([0] * 8 + [1] * 8, S64)
    chunks = reduced("or", 1 << 8 * row + (column + second ^ row))
    for number in span(first >> 3, first + count >> 3):
        note((start & -PAGE) + number * stride, chunks)
    give(1)


@Routine
def _note_matrix(warp: Warp, descriptor: Value, is_transposed: Value, first: Value, count: Value) -> None:
    """So many rows, each with two chunks of K. A transposed matrix has 8 rows of one k in each chunk."""
    access = _new_access(warp, 0)
    stamp = clocks.stamp_of(warp, clocks.agent_of(warp, Agent.PRODUCTS), warp.product_queue.tail)
    with when(_note_pages(warp, descriptor, is_transposed, first, count, stamp)):
        give()
    for row in span(first, first + count, LANES // 2):
        lane, start = lane_numbers(), row.to(U32)
        offsets = select(
            is_transposed != 0,
            operand_address(descriptor, True, start + 8 * (lane >> 4), lane & 15),
            operand_address(descriptor, False, start + (lane >> 1), CHUNK * (lane & 1)),
        ).to(S64)
        is_inside = mask_of((offsets >= SHARED_START) & (offsets < warp.launch.shared_end & -CHUNK))
        lanes = is_inside & (1 << minimum(2 * (first + count - row), LANES)) - 1
        access.hosts.lanes = warp.block.shared + offsets
        note_reads(warp, access.hosts.address, lanes, CHUNK, stamp)


def product_rule(form: Form, execute: Execute) -> None:
    execute()
    warp = form.warp
    product = warp.products[(warp.product_queue.tail - 1) % PRODUCT_QUEUE]
    if not form.operands()[1].is_group:
        _note_matrix(warp, product.a_descriptor, product.flags & TRANSPOSES_A, 16 * (warp.index & 3), 16)
    _note_matrix(warp, product.b_descriptor, product.flags & TRANSPOSES_B, 0, product.columns)


def product_touch(form: Form, execute: Execute) -> None:
    execute()
    _learn(form.warp, Agent.PRODUCTS, form.warp.product_queue.head)


def product_wait(form: Form, execute: Execute) -> None:
    """It waits for the products of the whole warpgroup."""
    execute()
    warp = form.warp
    for index in span(first := warp.index & -4, minimum(first + 4, warp.launch.warps)):
        other = warp.block.warps[index]
        _learn(warp, Agent.PRODUCTS, other.product_queue.head, WarpChecks(other.extra).number)
