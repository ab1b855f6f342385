"""The tensor core's instructions, and those that move its fragments."""

import re

import numpy as np

from benchmarks.random_kernels.values import ORDINARY, SPECIAL, WILD, below, codes, width
from benchmarks.random_kernels.writer import Writer, expand, group

MMAS = [
    *expand("m16n8k{8,16}.row.col.{f32.f16.f16.f32,f16.f16.f16.f16,f32.bf16.bf16.f32}"),
    *expand("m16n8k{4,8}.row.col.f32.tf32.tf32.f32"),
    *expand("m16n8k{16,32}.row.col.f32.{e4m3,e5m2}.{e4m3,e5m2}.f32"),
    *expand("m16n8k{16,32}.row.col.f16.{e4m3,e5m2}.{e4m3,e5m2}.f16"),
    *expand("{m8n8k16,m16n8k16,m16n8k32}.row.col{,.satfinite}.s32.{s8,u8}.{s8,u8}.s32"),
    *expand("{m8n8k4,m16n8k4,m16n8k8,m16n8k16}.row.col{,.rn,.rz,.rm,.rp}.f64.f64.f64.f64"),
]
WGMMAS = [
    *4 * expand("{f32.f16.f16,f16.f16.f16,f32.bf16.bf16}"),
    *2 * ["f32.tf32.tf32"],
    *expand("{f32,f16}.{e4m3,e5m2}.{e4m3,e5m2}"),
    *expand("{,satfinite.}s32.{s8,u8}.{s8,u8}"),
]
_FRAGMENTS = [
    *expand("{ld,st}matrix.sync.aligned.m8n8.x{1,2,4}{,.trans}.shared.b16"),
    "movmatrix.sync.aligned.m8n8.trans.b16",
]
_SHARED_BYTES = 36 << 10


def _elements(w: Writer, type: str, count: int, unusual: float) -> np.ndarray:
    """A sum has many terms, so special values must be rare for some sums to stay finite."""
    draws = below(w.rng, 10_000, count) / 10_000
    return codes(w.rng, type, np.select([draws < unusual / 8, draws < unusual], [SPECIAL, WILD], ORDINARY))


def _fragment(w: Writer, type: str, count: int, unusual: float) -> list[str]:
    """The registers of so many elements for each thread."""
    held = type if type in ("f32", "f64") else "b32"
    words = _elements(w, type, count * w.threads, unusual).view(f"u{width(held) // 8}")
    return [w.load(held, row) for row in words.reshape(-1, w.threads)]


def _keep_sums(w: Writer, label: str, type: str, registers: list[str]) -> None:
    for x in registers:
        w.keep(label, "f16x2" if type == "f16" else type, x)


def _mma(w: Writer, form: str) -> None:
    (m, n, k), (sum, a, b, _) = map(int, re.findall(r"\d+", form)[:3]), form.split(".")[-4:]
    unusual, sizes = w.pick([0, 0.05, 0.3, 1]), ((a, m * k), (b, k * n), (sum, m * n))
    fragments = [_fragment(w, type, size // 32, unusual) for type, size in sizes]
    sums = [w.register(sum if sum in ("f32", "f64") else "b32") for _ in fragments[2]]
    w.emit(f"mma.sync.aligned.{form}", group(sums), *map(group, fragments))
    _keep_sums(w, f"mma.{form}", sum, sums)


def _move_fragments(w: Writer, opcode: str) -> None:
    if opcode.startswith("mov"):
        w.keep(opcode, "b32", w.value("b32", opcode, w.load("b32")))
        return
    count, size = int(re.findall(r"x(\d)", opcode)[0]), 16 * w.block_size
    shared, rows = w.shared_copy(w.draw("b32", size // 4)), w.rng.sample(range(w.block_size), w.block_size)
    row = f"[{w.offset(shared, w.load('b32', np.array(rows, np.uint32)), 16)}]"
    if opcode.startswith("st"):
        w.emit(opcode, row, group([w.load("b32") for _ in range(count)]))
        w.keep_shared(opcode, shared, size)
    else:
        w.emit(opcode, group(registers := [w.register() for _ in range(count)]), row)
        _keep_sums(w, opcode, "b32", registers)


def _descriptor(w: Writer, shared: str, swizzle: int, is_transposed: bool) -> str:
    """Of a matrix anywhere in the buffer. Its parts may overlap, as they are only read."""
    row_bytes = 256 >> swizzle if swizzle else 16
    leading, stride = (w.rng.randint(1, 128 // row_bytes) * 8 * row_bytes for _ in range(2))
    start, base_offset = 1024 * w.rng.randrange(2), 0
    if swizzle and not is_transposed:
        start += 32 * w.rng.randrange(row_bytes // 32)
    if w.chance(0.2):
        start += 128 * (rows := w.rng.randrange(8))
        base_offset = w.pick([0, rows]) if swizzle else 0
    fields = swizzle << 62 | base_offset << 49 | stride >> 4 << 32 | leading >> 4 << 16
    address = w.value("b32", "bfe.u32", w.value("b32", "add.u32", shared, start), 4, 14)
    return w.value("b64", "or.b64", w.value("b64", "cvt.u64.u32", address), fields)


def mma(name: str, seed: int) -> Writer:
    w = Writer(name, seed, 1, 128)
    for form in w.in_turn(MMAS, 3):
        _mma(w, form)
    for opcode in w.in_turn(_FRAGMENTS, 2):
        _move_fragments(w, opcode)
    return w


def wgmma(name: str, seed: int) -> Writer:
    """One or two products into the same accumulators."""
    w = Writer(name, seed, 1, 128)
    (types,), unusual = w.in_turn(WGMMAS, 1), w.pick([0, 0, 0.02, 0.2])
    sum, a, b = types.split(".")[-3:]
    n, k = w.pick([8, 16, 24, 32, 48, 64, 128, 256] if w.chance(0.2) else [8, 16, 24, 32]), 256 // width(a)
    if w.chance(0.3):
        w.attributes += [".maxntid 128", ".maxnreg 224"]
        w.emit("setmaxnreg.dec.sync.aligned.u32", 216)
    shared = w.shared_copy(_elements(w, b, 8 * _SHARED_BYTES // width(b), unusual), 1024)
    sums, steps, labels = _fragment(w, sum, n // 2, unusual), [], []
    for _ in range(w.rng.randint(1, 2)):
        in_registers, swizzles = w.chance(0.4), [w.rng.randrange(4) for _ in "ab"]
        transposes = [width(a) == 16 and w.chance(0.5) for _ in "ab"]
        first, second = (_descriptor(w, shared, *x) for x in zip(swizzles, transposes, strict=True))
        options = [] if sum == "s32" else [w.pick([1, 1, -1]) for _ in "ab"]
        options += [int(x) for x in transposes[in_registers:]] if width(a) == 16 else []
        adds = w.compare(w.pick("{lt,lt,lt,gt}"), "%b", 1)
        steps.append(
            (group(_fragment(w, a, k // 2, unusual)) if in_registers else first, second, adds, *options)
        )
        labels.append(f"swizzles {swizzles[in_registers:]}, options {options}")
    w.emit("wgmma.fence.sync.aligned")
    for operands in steps:
        w.emit(f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.{types}", group(sums), *operands)
    w.emit("wgmma.commit_group.sync.aligned")
    w.emit("wgmma.wait_group.sync.aligned", 0)
    _keep_sums(w, f"wgmma.{types}: {'; '.join(labels)}", sum, sums)
    return w
