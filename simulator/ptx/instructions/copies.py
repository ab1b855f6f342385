"""`cp.async`. A copy reads and writes as late as it may: when its thread waits for it."""

from zeroulp.simulator.ptx.faults import Rule, checked, fail
from zeroulp.simulator.ptx.forms import Definition, Form
from zeroulp.simulator.ptx.jit.control import Loop, each_lane, first_lane, span, when
from zeroulp.simulator.ptx.jit.records import copy_bytes, fill_bytes, load, store
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import (
    BOOL,
    U8,
    U32,
    Value,
    flags_of,
    mask_of,
    minimum,
    select,
)
from zeroulp.simulator.ptx.memory import find_global, require_aligned
from zeroulp.simulator.ptx.state import COPY_QUEUE, Copy, Warp


@Routine
def complete_copy(warp: Warp, copy: Copy, lanes: Value) -> None:
    for lane in each_lane(copy.lanes & lanes):
        target, source, size = copy.targets[lane], copy.sources[lane], copy.source_sizes[lane]
        with when(size == 16):
            store(target, load(source, U8, 16))
        with when(size != 16):
            copy_bytes(target, source, size)
            fill_bytes(target + size, 0, copy.length - size)
    warp.cluster.progress += copy.lanes & lanes != 0
    copy.lanes &= ~lanes
    queue = warp.copy_queue
    with Loop() as loop:
        loop.end_if(queue.head == queue.tail)
        loop.end_if(warp.copies[queue.head % COPY_QUEUE].lanes)
        queue.head += 1


def _copy(form: Form) -> None:
    form.ignore("ca", "cg", "shared", "shared::cta", "global")
    hints, warp = form.ignore_cache_hints(), form.warp
    target, source, length, *limit = form.operands(3 + hints, 4 + hints)[: len(form.operands()) - hints]
    size, queue = length.constant, warp.copy_queue
    with when((size != 4) & (size != 8) & (size != 16)):
        fail(warp, Rule.ODD_SIZE, first_lane(form.mask), size, 16)
    read = size.spread()
    if limit:
        read = (
            select(limit[0].read(BOOL), 0, size) if limit[0].bits == 1 else minimum(limit[0].read(U32), size)
        )
    with when(queue.tail - queue.head == COPY_QUEUE):
        complete_copy(warp, warp.copies[queue.head % COPY_QUEUE], -1)
    copy, sources = warp.copies[queue.tail % COPY_QUEUE], source.address()
    copy.length, copy.source_sizes.lanes, copy.groups.lanes = size, read, warp.copy_groups.lanes
    copy.targets.lanes = form.locate("shared", target.address(), size, writes=True).lanes
    copy.sources.lanes = form.locate(
        "global", sources, size, writes=False, mask=form.mask & mask_of(read == size)
    ).lanes
    for lane in each_lane(form.mask & mask_of((read > 0) & (read < size))):
        require_aligned(warp, lane, copy.sources[lane], size)
        copy.sources[lane] = checked(find_global(warp, lane, copy.sources[lane], copy.source_sizes[lane], 0))
    copy.lanes = form.mask
    queue.tail += 1


def _commit(form: Form) -> None:
    form.operands(0)
    form.warp.copy_groups.lanes += flags_of(form.mask)


def _complete_groups(form: Form, pending: Value | int) -> None:
    warp = form.warp
    first_pending = warp.copy_groups.lanes - pending
    for number in span(warp.copy_queue.head, warp.copy_queue.tail):
        copy = warp.copies[number % COPY_QUEUE]
        complete_copy(warp, copy, form.mask & mask_of(copy.groups.lanes < first_pending))


def _wait_all(form: Form) -> None:
    _commit(form)
    _complete_groups(form, 0)


TABLE = [
    Definition("cp.async", _copy),
    Definition("cp.async.commit_group", _commit),
    Definition("cp.async.wait_group", lambda form: _complete_groups(form, form.operands(1)[0].constant)),
    Definition("cp.async.wait_all", _wait_all),
]
