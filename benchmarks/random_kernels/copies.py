"""Asynchronous copies, mbarriers, TMA, and the two blocks of a cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import numpy as np

from benchmarks.random_kernels.values import FLOAT_FIELDS, width
from benchmarks.random_kernels.writer import Map, Writer, expand, group

_SIGNALS = "mbarrier::complete_tx::bytes"
_MAX_POLLS = 100_000
_ELEMENT_TYPES = {
    "u8": 0,
    "u16": 1,
    "u32": 2,
    "s32": 3,
    "u64": 4,
    "s64": 5,
    "f16": 6,
    "f32": 7,
    "f64": 9,
    "bf16": 10,
}
"""As `tensormap.replace` numbers them."""
_REDUCTIONS = [*expand("add.{u32,s32,u64}"), *expand("{min,max}.{u,s}32"), *expand("{inc,dec}.u32")]
_IN_GLOBAL = [*_REDUCTIONS, *expand("{min,max}.{u64,s64,f16,bf16}")]
_OF_RUNS = [*_IN_GLOBAL, *expand("{and,or,xor}.b{32,64}"), *expand("add.{f32,f64,noftz.f16,noftz.bf16}")]
_OF_BOXES = [*_IN_GLOBAL, *expand("{and,or,xor}.u{32,64}"), *expand("add.{f32,f32,f16,bf16}")]
_IN_SHARED = [*_REDUCTIONS, *expand("{and,or,xor}.b32")]


@contextmanager
def _first_thread(w: Writer, of: str = "%t") -> Iterator[None]:
    with w.only_if(w.compare("eq", of, 0)):
        yield


def _cluster_barrier(w: Writer) -> None:
    w.emit("barrier.cluster.arrive")
    w.emit("barrier.cluster.wait")


def _mbarrier(w: Writer, count: int, expected_bytes: int = 0) -> str:
    """Ready in both blocks. With bytes to expect, one arrival is made."""
    barrier = w.variable("shared", 8)
    with _first_thread(w):
        w.emit("mbarrier.init.shared.b64", f"[{barrier}]", count)
        if expected_bytes:
            w.emit("mbarrier.arrive.expect_tx.shared.b64", "_", f"[{barrier}]", expected_bytes)
        w.emit("fence.mbarrier_init.release.cluster")
        w.emit("fence.proxy.async")
    _cluster_barrier(w)
    return barrier


def _wait(w: Writer, barrier: str, phase: int | str = 0) -> None:
    """For a parity, or for the phase of a state."""
    opcode = w.pick("mbarrier.{test,try}_wait") + (".parity" if isinstance(phase, int) else "")
    polls, start = w.value("b32", "mov.b32", 0), w.label()
    done = w.value("pred", f"{opcode}.acquire.cluster.shared.b64", f"[{barrier}]", phase)
    w.emit("add.u32", polls, polls, 1)
    w.emit(f"@{w.value('pred', 'setp.lt.and.u32', polls, _MAX_POLLS, f'!{done}')} bra", start)
    w.keep(opcode, "pred", done)


def _in_other_block(w: Writer, shared: str) -> str:
    return w.value("b32", "mapa.shared::cluster.u32", shared, w.value("b32", "xor.b32", "%b", 1))


def _finish_bulk_group(w: Writer) -> None:
    w.emit("cp.async.bulk.commit_group")
    w.emit("cp.async.bulk.wait_group", 0)


def _small_copies(w: Writer) -> None:
    size, way = w.pick([4, 8, 16]), w.pick("{wait_group,wait_all,mbarrier,mbarrier.noinc}")
    total = size * w.block_size
    shared, barrier = w.shared_copy(w.draw("b32", total // 4)), _mbarrier(w, w.block_size)
    source = f"[{w.offset('%in', '%n', size)}+{w.add_input(w.draw('b32', size * w.threads // 4))}]"
    limit = w.pick([[], [w.load("pred")], [w.value("b32", "rem.u32", w.load("b32"), size + 1)]])
    opcode = f"cp.async.{w.pick('{ca,cg}') if size == 16 else 'ca'}.shared.global"
    w.emit(opcode, f"[{w.offset(shared, '%t', size)}]", source, size, *limit)
    if way == "wait_group":
        w.emit("cp.async.commit_group")
        w.emit("cp.async.commit_group")
        w.emit("cp.async.wait_group", w.rng.randrange(2))
    elif way == "wait_all":
        w.emit("cp.async.wait_all")
    else:
        w.emit(f"cp.async.{way.replace('mbarrier', 'mbarrier.arrive')}.shared.b64", f"[{barrier}]")
        if way == "mbarrier":
            w.emit("mbarrier.arrive.shared.b64", "_", f"[{barrier}]")
        _wait(w, barrier)
    w.keep_shared(f"{opcode} {size}, {way}", shared, total)


def _phases(w: Writer) -> None:
    """One thread counts bytes by hand and drops an arrival, and then all go through two phases."""
    dropped = w.rng.randint(1, 9)
    barrier = _mbarrier(w, w.block_size + dropped)
    cell = f"[{barrier}]"
    with _first_thread(w):
        state = w.value("b64", "mbarrier.arrive_drop.noComplete.shared.b64", cell, dropped)
        w.keep("mbarrier.pending_count", "b32", w.value("b32", "mbarrier.pending_count.b64", state))
        w.emit("mbarrier.expect_tx.relaxed.cta.shared.b64", cell, 48)
        w.emit("mbarrier.complete_tx.relaxed.cta.shared.b64", cell, 48)
        for parity in (0, 1):
            w.keep(
                "an early test", "pred", w.value("pred", "mbarrier.test_wait.parity.shared.b64", cell, parity)
            )
    for parity in (0, 1):
        w.emit("barrier.sync", 0)
        _wait(w, barrier, w.pick([w.value("b64", "mbarrier.arrive.shared.b64", cell), parity]))
    w.emit("barrier.sync", 0)
    with _first_thread(w):
        w.emit("mbarrier.inval.shared.b64", cell)


def _run_in(w: Writer) -> None:
    size, multicasts = 16 * w.rng.randint(1, 64), w.chance(0.5)
    shared, barrier = w.variable("shared", size), _mbarrier(w, 1, size)
    opcode = f"cp.async.bulk.shared::cluster.global.{_SIGNALS}{'.multicast::cluster' if multicasts else ''}"
    operands = f"[{shared}]", f"[%in+{w.add_input(w.draw('b32', size // 4))}]", size, f"[{barrier}]"
    with _first_thread(w, "%n" if multicasts else "%t"):
        w.emit(opcode, *operands, *([3] if multicasts else []))
    _wait(w, barrier)
    w.keep_shared(opcode, shared, size)


def _run_out(w: Writer) -> None:
    for operation in (None, *w.in_turn(_OF_RUNS, 1)):
        type, size = operation.rpartition(".")[2] if operation else "b32", 16 * w.rng.randint(32, 64)
        opcode = f"cp{'.reduce' if operation else ''}.async.bulk.global.shared::cta.bulk_group"
        opcode += f".{operation}" if operation else ""
        shared = w.shared_copy(w.draw(type, 8 * size // width(type)))
        start = w.add_row(opcode, w.draw(type, 16 * size // width(type)))
        with _first_thread(w):
            w.emit(opcode, f"[{w.offset('%out', '%b', size)}+{start}]", f"[{shared}]", size)
            _finish_bulk_group(w)


def _run_across(w: Writer) -> None:
    operation, size = w.pick([None, w.pick(_IN_SHARED)]), 16 * w.rng.randint(1, 32)
    source, target = (w.shared_copy(w.draw("b32", size // 4)) for _ in range(2))
    barrier = _mbarrier(w, 1, size)
    opcode = f"cp{'.reduce' if operation else ''}.async.bulk.shared::cluster.shared::cta.{_SIGNALS}"
    opcode += f".{operation}" if operation else ""
    with _first_thread(w):
        w.emit(
            opcode, f"[{_in_other_block(w, target)}]", f"[{source}]", size, f"[{_in_other_block(w, barrier)}]"
        )
    _wait(w, barrier)
    w.keep_shared(opcode, target, size)


def _async_stores(w: Writer) -> None:
    for name, ending in (
        ("st.async", w.pick("{b32,b64,v4.b32}")),
        ("red.async.relaxed.cluster", w.pick(_IN_SHARED)),
    ):
        type, count = ending[-3:], 4 if ending.startswith("v4") else 1
        size = count * width(type) // 8
        shared = w.shared_copy(w.draw(type, count * w.block_size))
        barrier = _mbarrier(w, 1, size * w.block_size)
        values = group([w.load(type) for _ in range(count)]) if count > 1 else w.load(type)
        cell, signal = (f"[{_in_other_block(w, x)}]" for x in (w.offset(shared, "%t", size), barrier))
        w.emit(f"{name}.shared::cluster.{_SIGNALS}.{ending}", cell, values, signal)
        _wait(w, barrier)
        w.keep_shared(f"{name}.{ending}", shared, size * w.block_size)


def _neighbours(w: Writer) -> None:
    shared, barrier = w.shared_copy(w.draw("b32", w.block_size)), _mbarrier(w, w.block_size)
    cell = _in_other_block(w, w.offset(shared, "%t", 4))
    w.keep("getctarank", "b32", w.value("b32", "getctarank.shared::cluster.u32", cell))
    w.keep("ld.shared::cluster", "b32", w.value("b32", "ld.shared::cluster.b32", f"[{cell}]"))
    w.emit("st.shared::cluster.b32", f"[{cell}]", w.load("b32"))
    opcode = w.pick("atom.shared::cluster.add.{u32,f32}")
    w.keep(opcode, "b32", w.value("b32", opcode, f"[{cell}]", w.load(opcode[-3:])))
    w.emit("mbarrier.arrive.release.cluster.shared::cluster.b64", "_", f"[{_in_other_block(w, barrier)}]")
    _wait(w, barrier)
    w.keep_shared(opcode, shared, 4 * w.block_size)


def _map_in_kernel(w: Writer, map: Map, steps: list[int]) -> str:
    """Built in shared memory and published in a block's own part of the input, as Triton does it."""
    shared = w.shared_copy(np.zeros(32, np.uint32))
    published = w.value("b64", "add.u64", w.offset("%in", "%b", 128), w.add_input(np.zeros(256, np.uint8)))
    fields = [
        ("global_address", w.value("b64", "add.u64", "%out", map.start)),
        ("rank", len(map.sizes) - 1),
        *(("box_dim", *x) for x in enumerate(map.box)),
        *(("global_dim", *x) for x in enumerate(map.sizes)),
        *(("global_stride", *x) for x in enumerate(map.strides)),
        *(("element_stride", *x) for x in enumerate(steps)),
        ("elemtype", _ELEMENT_TYPES[map.type]),
        ("interleave_layout", 0),
        ("swizzle_mode", (0, 32, 64, 128).index(map.swizzle_bytes)),
        ("fill_mode", int(map.fills_with_nan)),
    ]
    with _first_thread(w):
        for name, *operands in fields:
            type = "b64" if name in ("global_address", "global_stride") else "b32"
            w.emit(f"tensormap.replace.tile.{name}.shared::cta.b1024.{type}", f"[{shared}]", *operands)
    w.emit("barrier.sync", 0)
    with w.only_if(w.compare("lt", "%t", 32)):
        opcode = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        w.emit(opcode, f"[{published}]", f"[{shared}]", 128)
        w.emit("fence.proxy.tensormap::generic.acquire.gpu", f"[{published}]", 128)
    w.emit("barrier.sync", 0)
    return published


def _random_map(w: Writer, label: str, type: str) -> Map:
    """Of a tensor whose rows are ragged and padded."""
    item_size, axes, swizzle = width(type) // 8, w.pick([1, 2, 2, 2, 3, 4, 5]), w.pick([0, 32, 64, 128])
    row = (swizzle or 16 * w.rng.randint(1, 6)) // item_size
    box = [row, *(w.rng.randint(1, 12 if axis == 1 else 2) for axis in range(1, axes))]
    sizes = [w.rng.randint(size // 2 + 1, size + size // 2 + 1) for size in box]
    strides = [(sizes[0] * item_size + 15) // 16 * 16 + w.pick([0, 16])]
    for size in sizes[1:]:
        strides.append(strides[-1] * size)
    start = w.add_row(label, w.draw(type, strides.pop() // item_size))
    return Map(start, type, sizes, strides, box, swizzle, type in FLOAT_FIELDS and w.chance(0.5))


def _box(w: Writer) -> None:
    """A load, a store or a reduction of a box that may lie partly outside its tensor."""
    kind, reduction = w.in_turn(["load", "store", "reduce", "multicast", "reduce"], 1)[0], w.pick(_OF_BOXES)
    operation, type = reduction.split(".") if kind == "reduce" else ("", w.pick([*_ELEMENT_TYPES]))
    label = f"a box's {kind} {operation} {type}"
    map, loads = _random_map(w, label, type), kind in ("load", "multicast")
    steps = [1] * len(map.box)
    if w.chance(0.5):
        steps[1:] = [w.pick([1, 1, 1, 2]) for _ in map.box[1:]]
        described = _map_in_kernel(w, map, steps)
    else:
        w.map, described = map, w.value("b64", "cvta.param.u64", w.value("b64", "mov.b64", "map"))
    corner = [w.rng.randint(-2 if loads else 0, size // 2) for size in map.sizes]
    corner[0] -= corner[0] % (128 // width(type))
    tensor, axes = f"[{described}, {group([*(str(x) for x in corner)])}]", len(corner)
    size = prod(-(-length // step) for length, step in zip(map.box, steps, strict=True)) * width(type) // 8
    room = -(-size // 1024) * 1024
    shared = w.shared_copy(w.draw(type, 8 * room // width(type)), 1024)
    if loads:
        barrier, multicasts = _mbarrier(w, 1, size), kind == "multicast"
        opcode = f"cp.async.bulk.tensor.{axes}d.shared::cluster.global.{_SIGNALS}"
        opcode += ".multicast::cluster" if multicasts else ""
        with _first_thread(w, "%n" if multicasts else "%t"):
            w.emit(opcode, f"[{shared}]", tensor, f"[{barrier}]", *([3] if multicasts else []))
        _wait(w, barrier)
        w.keep_shared(f"{label}, shared", shared, room, width(type) // 8)
    else:
        name, ending = ("cp.reduce", f".{operation}") if operation else ("cp", "")
        with _first_thread(w, "%n"):
            w.emit(
                f"{name}.async.bulk.tensor.{axes}d.global.shared::cta{ending}.bulk_group",
                tensor,
                f"[{shared}]",
            )
            _finish_bulk_group(w)


def copies(name: str, seed: int) -> Writer:
    w = Writer(name, seed, 2, 128)
    w.attributes.append(".reqnctapercluster 2")
    _box(w)
    _run_out(w)
    for write in w.in_turn(
        [_small_copies, _phases, _run_in, _run_across, _async_stores, _neighbours, _small_copies], 2
    ):
        write(w)
    _cluster_barrier(w)  # no block may exit while the other can reach its shared memory
    return w
