"""The instrument that counts wavefronts and sectors, and marks who stores each byte."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks import nsight_probes as probes
from zeroulp.simulator.ptx.arguments import Buffer, TiledMap
from zeroulp.simulator.ptx.kernels import Module
from zeroulp.simulator.ptx.places import Place
from zeroulp.simulator.ptx.traffic.instrument import Traffic
from zeroulp.simulator.ptx.traffic.ledger import HOST, NOBODY, blocks_in, sites_in, threads_in
from zeroulp.simulator.ptx.variables import aligned_zeros

LANE = np.arange(32)
FOUR = "{%r4, %r5, %r6, %r7}"
LOADS = {
    "ld4": "ld.shared.b32 %r4",
    "ld8": "ld.shared.v2.b32 {%r4, %r5}",
    "ld16": f"ld.shared.v4.b32 {FOUR}",
    "ldmatrix.x1": "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r4}",
    "ldmatrix.x2": "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r4, %r5}",
    "ldmatrix.x4": f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {FOUR}",
}


@pytest.fixture(scope="module")
def counter(ptx_text):
    """Counts one access. Each lane has an offset, or -1 to sit out: shared at %r1, and global at %d1."""

    def compiled(access):
        body = f"""mad.wide.u32 %d0, %t, 4, %a0; ld.global.s32 %r0, [%d0]; setp.lt.s32 %p0, %r0, 0; @%p0 exit;
        mov.u32 %r1, s; add.u32 %r1, %r1, %r0; cvt.u64.u32 %d1, %r0; add.u64 %d1, %d1, %a1;
        .loc 1 9 0
        {access};"""
        kernel = Module(ptx_text(body, 2, shared=1 << 16), None).kernel("k")

        def count(offsets, start=0):
            arrays, traffic = (np.array(offsets, np.int32), aligned_zeros(1 << 16)[start:]), Traffic()
            kernel.launch((1,), (32,), [Buffer.of_array("x", x) for x in arrays], instrument=traffic)
            (accesses,) = traffic.programs.values()
            return accesses.by_line()[Place("kernel.cu", 9)].tolist()

        return count

    return compiled


@pytest.mark.parametrize("access", LOADS)
def test_wavefronts_are_the_cycles_that_an_h100_took(counter, access):
    with np.load(Path(__file__).parents[2] / "data" / "bank_cycles.npz") as file:
        rows = file[access]
    count = counter(f"{LOADS[access]}, [%r1]")
    assert [count(row[:32])[0] for row in rows] == rows[:, 32].tolist()


@pytest.mark.parametrize(
    ("access", "offsets", "counts"),
    [
        ("ld.shared.b32 %r1, [%r1]", 128 * LANE, [32, 1, 0, 0]),
        ("ld.shared.u8 %r4, [%r1]", LANE, [1, 1, 0, 0]),
        ("st.shared.b32 [%r1], %t", np.where(LANE < 5, 128 * LANE, -1), [5, 1, 0, 0]),
        (f"st.shared.v4.b32 [%r1], {FOUR}", 32 * LANE, [8, 4, 0, 0]),
        (f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r1], {FOUR}", 128 * LANE, [32, 4, 0, 0]),
        ("atom.shared.add.u32 %r4, [%r1], 1", 0 * LANE, [32, 1, 0, 0]),
        ("cvt.u64.u32 %d2, %r1; cvta.shared.u64 %d2, %d2; ld.b32 %r4, [%d2]", 8 * LANE, [2, 1, 0, 0]),
        ("ld.b64 %d1, [%d1]", 24 * LANE, [0, 0, 24, 8]),
        ("red.global.add.u32 [%d1], 1", 0 * LANE, [0, 0, 1, 1]),
        ("cp.async.cg.shared.global [%r1], [%d1], 16", 32 * LANE, [8, 4, 32, 16]),
        ("cp.async.cg.shared.global [%r1], [%d1], 16, 0", 16 * LANE, [4, 4, 0, 0]),
        ("ld.param.u64 %d2, [p0]", LANE, [0, 0, 0, 0]),
    ],
)
def test_each_kind_of_access(counter, access, offsets, counts):
    assert counter(access)(offsets) == counts


@pytest.mark.parametrize(("size", "load"), [(2, "u16 %h0"), (4, "b32 %r4"), (16, f"v4.b32 {FOUR}")])
def test_sectors_are_those_that_the_bytes_lie_in_wherever_the_host_put_the_tensor(counter, size, load):
    count, random = counter(f"ld.global.{load}, [%d1]"), np.random.default_rng(size)
    for number in range(40):
        offsets = size * random.integers(-1, 4 << number % 8, 32)
        touched = {offset + byte for offset in offsets[offsets >= 0].tolist() for byte in range(size)}
        sectors = len({x // 32 for x in touched})
        want = [0, 0, sectors, min(sectors, -(-np.count_nonzero(offsets >= 0) * size // 32))]
        assert count(offsets) == count(offsets, start=16) == want


@pytest.mark.parametrize(
    "opcode", ["st.shared.v4.b32", "atom.shared.exch.b64", "ld.global.u16", "red.global.add.u64"]
)
def test_counts_are_nsight_computes_on_an_h100(opcode):
    kernel, traffic = Module(probes.ptx(opcode), None).kernel("probe"), Traffic()
    arrays = probes.table(opcode), aligned_zeros(probes.ROOM_BYTES)
    kernel.launch((1,), (32,), [Buffer.of_array("x", x) for x in arrays], instrument=traffic)
    (lines,) = (accesses.by_line() for accesses in traffic.programs.values())
    with np.load(Path(__file__).parents[2] / "data" / "nsight_probes.npz") as file:
        for number, counts in enumerate(file[f"probe {opcode}"]):
            assert lines[Place("probe", probes.FIRST_LINE + number)].tolist() == counts.tolist()


STORE = "mad.lo.u32 %r0, %b, 64, %t; xor.b32 %r0, %r0, 5; mad.wide.u32 %d0, %r0, 4, %a0;"


def test_marks_last_from_launch_to_launch_until_the_host_writes(run_lines):
    traffic, x = Traffic(), np.zeros(200, np.int32)
    run_lines(f"{STORE} st.global.u32 [%d0], 7;", x, grid=3, block=64, instrument=traffic)
    run_lines("red.global.add.u32 [%a0+4], 1;", x[8:], block=1, instrument=traffic)
    x[20] = 8
    marks, kept = traffic.ledger.marks_of(x), np.setdiff1d(range(192), [9, 20])
    assert (64 * blocks_in(marks) + threads_in(marks) == np.arange(200) ^ 5)[kept].all()
    first, second = (traffic.ledger.sites[sites_in(marks[i])] for i in (0, 9))
    assert (first.launch, first.adds, second.launch, second.adds) == (0, False, 1, True)
    assert sites_in(marks[[20, 192]]).tolist() == [HOST, NOBODY]
    assert traffic.programs.popitem()[1].counts.sum(axis=0).tolist() == [0, 0, 1, 1]
    assert traffic.programs.popitem()[1].counts.sum(axis=0).tolist() == [0, 0, 24, 24]


def test_tma_marks_what_lies_inside_the_tensor(ptx_text):
    body = """setp.ne.u32 %p0, %t, 33; @%p0 exit; mov.b64 %d0, map;
    cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%d0, {8, 3}], [s];
    cp.async.bulk.global.shared::cta.bulk_group [%a0+16], [s], 32;"""
    text = ptx_text(body).replace("p0)", "p0, .param .align 64 .b8 map[128])")
    run, box, traffic = aligned_zeros(64), aligned_zeros(320).view(np.uint32).reshape(5, 16), Traffic()
    arguments = (
        Buffer.of_array("run", run),
        TiledMap(Buffer.of_array("box", box), "u32", (16, 5), (64,), (12, 4)),
    )
    Module(text, None).kernel("k").launch((1,), (64,), arguments, instrument=traffic)
    want = np.zeros(box.shape, int)
    want[3:, 8:] = 33
    assert (threads_in(traffic.ledger.marks_of(box)) == want).all()
    assert threads_in(traffic.ledger.marks_of(run)).tolist() == [0] * 16 + [33] * 32 + [0] * 16
