import numpy as np
import pytest

from zeroulp.simulator.ptx.arguments import Buffer, TiledMap
from zeroulp.simulator.ptx.kernels import Module

WAIT = "{ L: mbarrier.try_wait.parity.shared.b64 %p0, [s+1016], 0; @!%p0 bra L; }"
SHOW = "ld.shared.v2.u32 {%r0, %r1}, [s]; st.v2.u32 [%a0], {%r0, %r1};"
TWO_GROUPS = """cp.async.ca.shared.global [s], [%a1], 4; cp.async.commit_group;
cp.async.ca.shared.global [s+4], [%a1+4], 4; cp.async.commit_group;"""
BULK = """mbarrier.init.shared.b64 [s+1016], 1; mbarrier.arrive.expect_tx.shared.b64 _, [s+1016], {};
cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [s], [%a1], 16, [s+1016];"""
ARRIVE = "mbarrier.init.shared.b64 [s+1016], 1; cp.async.mbarrier.arrive.noinc.shared.b64 [s+1016];"


@pytest.mark.parametrize(
    ("body", "seen"),
    [
        (TWO_GROUPS, [-1, -1]),
        (f"{TWO_GROUPS} cp.async.wait_group 1;", [7, -1]),
        (f"{TWO_GROUPS} cp.async.wait_group 0;", [7, 8]),
        ("cp.async.ca.shared.global [s], [%a1], 8; cp.async.wait_group 0;", [-1, -1]),
        ("cp.async.ca.shared.global [s], [%a1], 8, 4; cp.async.wait_all;", [7, 0]),
        (f"{TWO_GROUPS} {ARRIVE} {WAIT}", [7, 8]),
        (BULK.format(16), [-1, -1]),
        (BULK.format(16) + WAIT, [7, 8]),
        (BULK.format(0) + WAIT, [-1, -1]),
    ],
)
def test_a_copy_lands_only_when_it_is_waited_for(run_lines, body, seen):
    out = run_lines(body + SHOW, np.zeros(2, np.int32), np.arange(7, 11, dtype=np.int32), block=1)
    assert out.tolist() == seen


@pytest.mark.parametrize(("wait", "stored"), [("cp.async.bulk.wait_group.read 0;", 1), ("", 2)])
def test_a_bulk_store_reads_only_when_it_is_waited_for(run_lines, wait, stored):
    body = f"""st.shared.u32 [s], 1; cp.async.bulk.global.shared::cta.bulk_group [%a0], [s], 16;
    cp.async.bulk.commit_group; {wait} st.shared.u32 [s], 2;"""
    assert run_lines(body, block=1)[0] == stored


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_a_box_is_swizzled_and_filled_past_the_tensors_edges(ptx_text, swizzle):
    x, width = np.arange(1, 1 + 9 * 40, dtype=np.uint16).reshape(9, 40), (swizzle or 48) // 2
    body = f"""mbarrier.init.shared.b64 [s+2040], 1;
    mbarrier.arrive.expect_tx.shared.b64 _, [s+2040], {16 * width};
    mov.b64 %d0, map; cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
    [s], [%d0, {{24, 3}}], [s+2040]; {WAIT.replace("1016", "2040")}
    cp.async.bulk.global.shared::cta.bulk_group [%a0], [s], {16 * width};"""
    text = ptx_text(body, shared=2048).replace("p0)", "p0, .param .align 64 .b8 map[128])")
    out, described = (
        np.zeros(8 * width, np.uint16),
        TiledMap(Buffer.of_array("x", x), "u16", (37, 9), (80,), (width, 8), swizzle),
    )
    Module(text, None).kernel("k").launch((1,), (1,), [Buffer.of_array("out", out), described])
    byte = 2 * np.arange(out.size)
    unswizzled = out[(byte ^ (byte >> 7) % max(swizzle // 16, 1) << 4) // 2].reshape(8, width)
    assert (unswizzled == np.pad(x[3:, 24:37], ((0, 2), (0, width - 13)))).all()


@pytest.mark.parametrize(
    ("between", "total"),
    [
        ("wgmma.wait_group.sync.aligned 0;", 32),
        ("add.s32 %r9, %r0, 0;", 32),
        ("wgmma.wait_group.sync.aligned 1;", 64),
    ],
)
def test_a_product_reads_shared_memory_only_when_it_is_waited_for(run_lines, between, total):
    def fill(byte):
        return f"bar.sync 0; st.shared.u64 [%r8], {byte * 0x0101010101010101}; bar.sync 0;"

    body = f"""mov.u32 %r8, s; mad.lo.u32 %r8, %t, 8, %r8; {fill(1)} mov.u32 %r4, 0x01010101;
    wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {{%r0, %r1, %r2, %r3}},
    {{%r4, %r4, %r4, %r4}}, 0x80040, 0;
    wgmma.commit_group.sync.aligned; {between} {fill(2)} wgmma.wait_group.sync.aligned 0;
    mad.wide.u32 %d0, %t, 4, %a0; st.u32 [%d0], %r3;"""
    assert set(run_lines(body, np.zeros(128, np.int32), block=128)) == {total}
