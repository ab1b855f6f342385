import re

import numpy as np
import pytest

from zeroulp.simulator.errors import KernelError
from zeroulp.simulator.ptx import kernels
from zeroulp.simulator.ptx.arguments import Buffer, TiledMap
from zeroulp.simulator.ptx.checks.inquiry import Checks
from zeroulp.simulator.ptx.checks.unwritten import UNWRITTEN
from zeroulp.simulator.ptx.kernels import Module
from zeroulp.simulator.ptx.variables import aligned_zeros

START = """mov.u32 %r20, s; mad.lo.u32 %r21, %t, 4, %r20; xor.b32 %r22, %r21, 128; add.u32 %r23, %t, 1;
mad.lo.u32 %r24, %b, 128, %t; mad.wide.u32 %d6, %r24, 4, %a0; mad.wide.u32 %d7, %t, 4, %a1;
setp.eq.u32 %p5, %t, 0; setp.lt.u32 %p6, %t, 32; setp.eq.u32 %p7, %b, 0;
"""
"""A thread has the shared word %r21, the output %d6 and the input %d7. %r22 is a word of the next warp."""
PUT, GET, SHOW = "st.shared.u32 [%r21], %r23;", "ld.shared.u32 %r0, [%r22];", "st.global.u32 [%d6], %r0;"
OWN = "ld.shared.u32 %r0, [%r21];"
INIT = "@%p5 mbarrier.init.shared.b64 [s+2040], {}; bar.sync 0;"
WAIT = "{ L: mbarrier.try_wait.parity.shared.b64 %p0, [s+2040], 0; @!%p0 bra L; }"
COPY = "cp.async.ca.shared.global [%r21], [%d7], 4;"
SIGNALLED = "shared::cluster.global.mbarrier::complete_tx::bytes"
EXPECT = f"{INIT.format(1)} @%p5 mbarrier.arrive.expect_tx.shared.b64 _, [s+2040], 256;"
PRODUCT = """mov.u32 %r4, 0x01010101; wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%r0, %r1, %r2, %r3},
{%r4, %r4, %r4, %r4}, 0x80040, 0; wgmma.commit_group.sync.aligned;"""
PRODUCT_WAIT = "wgmma.wait_group.sync.aligned 0;"
CLUSTER_BARRIER = "barrier.cluster.arrive; barrier.cluster.wait;"
REMOTE = (
    "xor.b32 %r1, %b, 1; mapa.shared::cluster.u32 %r2, %r21, %r1; mov.u32 %r3, s; add.u32 %r3, %r3, 2040;"
)


def hand_over(post, peek, after=""):
    """Block 0 changes the input, and block 1 shows it."""
    return f"""@!%p7 bra TAKE; st.global.u32 [%d7], %t; «bar.sync 0;» {post} ret;
    TAKE: @!%p5 bra GO; L: {peek} setp.ne.u32 %p0, %r1, 1; @%p0 bra L; {after}
    GO: «bar.sync 0;» ld.global.u32 %r0, [%d7]; {SHOW}"""


ORDERED = {
    "read after write": (f"{PUT} «bar.sync 0;» {GET} {SHOW}", {}),
    "write after read": (f"{PUT} bar.sync 0; {GET} «bar.sync 0;» st.shared.u32 [%r21], 0; {SHOW}", {}),
    "write after write": (f"{PUT} «bar.sync 0;» st.shared.u32 [%r22], 99; bar.sync 0; {GET} {SHOW}", {}),
    "volatile data": (
        f"st.volatile.shared.u32 [%r21], %r23; «bar.sync 0;» ld.volatile.shared.u32 %r0, [%r22]; {SHOW}",
        {},
    ),
    "volatile flag": (
        f"""st.volatile.shared.u32 [s+2040], 0; bar.sync 0; @!%p6 bra L; {PUT}
        st.volatile.shared.u32 [s+2040], 1; ret; L: «ld.volatile.shared.u32 %r1, [s+2040];
        and.b32 %r2, %r1, 1; setp.eq.u32 %p0, %r2, 0; @%p0 bra L;» {GET} {SHOW}""",
        {},
    ),
    "one byte": (f"{PUT} bar.sync 0; st.shared.u8 [%r21+3], 1; «bar.sync 0;» {GET} {SHOW}", {}),
    "reduction": (f"{PUT} «bar.red.or.pred %p0, 0, %p5;» {GET} {SHOW}", {}),
    "named": (f"@%p6 {PUT} «@%p6 bar.arrive 1, 64; @!%p6 bar.sync 1, 64;» @%p6 ret; {GET} {SHOW}", {}),
    "exit": (f"@%p6 {PUT} @%p6 ret; «bar.sync 0;» {GET} {SHOW}", {}),
    "global": (f"st.global.u32 [%d7], %r23; «bar.sync 0;» ld.global.u32 %r0, [%a1]; {SHOW}", {}),
    "histogram": (
        f"{PUT} «bar.sync 0;» atom.shared.add.u32 %r1, [%r22], 1; «bar.sync 0;» {OWN} {SHOW}",
        {},
    ),
    "lanes": (
        f"@%p5 bra ONE; «bar.warp.sync -1;» ld.shared.u32 %r0, [s]; {SHOW} ret; ONE: {PUT} bar.warp.sync -1;",
        {"block": 32},
    ),
    "matrices": (
        f"""mad.lo.u32 %r1, %t, 16, %r20; stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r1], {{%r23}};
        «bar.sync 0;» xor.b32 %r1, %r1, 512;
        ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r0}}, [%r1]; {SHOW}""",
        {},
    ),
    "cp.async": (f"{COPY} cp.async.commit_group; «cp.async.wait_group 0;» «bar.sync 0;» {GET} {SHOW}", {}),
    "cp.async, one group on": (
        f"""{COPY} cp.async.commit_group; «cp.async.commit_group;» cp.async.wait_group 1;
        ld.shared.u32 %r0, [%r21]; {SHOW} cp.async.wait_all;""",
        {},
    ),
    "cp.async on an mbarrier": (
        f"{INIT.format(64)} {COPY} cp.async.mbarrier.arrive.noinc.shared.b64 [s+2040]; «{WAIT}» {GET} {SHOW}",
        {},
    ),
    "mbarrier": (
        f"{INIT.format(64)} {PUT} mbarrier.arrive.shared.b64 _, [s+2040]; «{WAIT}» {GET} {SHOW}",
        {},
    ),
    "bulk load": (
        f"{EXPECT} @%p5 cp.async.bulk.{SIGNALLED} [s], [%a1], 256, [s+2040]; «{WAIT}» {GET} {SHOW}",
        {},
    ),
    "box": (
        f"""{EXPECT} mov.b64 %d0, map; @%p5 cp.async.bulk.tensor.2d.{SIGNALLED} [s],
        [%d0, {{0, 0}}], [s+2040]; «{WAIT}» {GET} {SHOW}""",
        {},
    ),
    "bulk store": (
        f"""{PUT} «bar.sync 0;» @%p5 cp.async.bulk.global.shared::cta.bulk_group [%a0], [s], 256;
        cp.async.bulk.commit_group; «cp.async.bulk.wait_group.read 0;»
        «bar.sync 0;» st.shared.u32 [%r21], 0;""",
        {},
    ),
    "wgmma": (
        f"""{PUT} «bar.sync 0;» {PRODUCT} «{PRODUCT_WAIT}» bar.sync 0; ld.shared.u32 %r9, [%r21];
        add.u32 %r9, %r9, 1; st.shared.u32 [%r21], %r9; {PRODUCT_WAIT} {SHOW}""",
        {"block": 128},
    ),
    "cluster": (
        f"{PUT} «{CLUSTER_BARRIER}» {REMOTE} ld.shared::cluster.u32 %r0, [%r2]; {SHOW} {CLUSTER_BARRIER}",
        {"grid": 2, "cluster": (2,)},
    ),
    "st.async": (
        f"""{EXPECT} {CLUSTER_BARRIER} {REMOTE} mapa.shared::cluster.u32 %r3, %r3, %r1;
        st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%r2], %r23, [%r3];
        «{WAIT}» {GET} {SHOW} {CLUSTER_BARRIER}""",
        {"grid": 2, "cluster": (2,)},
    ),
    "release and acquire": (
        hand_over(
            "@%p5 st.«release|relaxed».gpu.u32 [%a1+1020], 1;",
            "ld.«acquire|relaxed».gpu.u32 %r1, [%a1+1020];",
        ),
        {"grid": 2},
    ),
    "scope": (
        hand_over("@%p5 red.release.«gpu|cta».and.b32 [%a1+1020], 1;", "ld.acquire.gpu.u32 %r1, [%a1+1020];"),
        {"grid": 2},
    ),
    "fences": (
        hand_over(
            "«membar.gl;» @%p5 st.volatile.u32 [%a1+1020], 1;",
            "ld.volatile.u32 %r1, [%a1+1020];",
            "«membar.gl;»",
        ),
        {"grid": 2},
    ),
}
"""Each is right as it stands. It has a race if any «part» is left out, or «replaced|by this»."""
_PART = re.compile(r"«(.*?)(?:\|(.*?))?»", re.DOTALL)


def without(body, number):
    numbers = iter(range(99))
    return _PART.sub(lambda part: (part[2] or "") if next(numbers) == number else part[1], body)


@pytest.fixture(scope="module")
def check(ptx_text):
    """Runs some lines on an output and an input. Gives the output and the remarks."""

    def run(body, *arrays, grid=1, block=64, **options):
        out, x = arrays or (np.zeros(1024, np.int32), np.arange(256, dtype=np.int32) + 1000)
        text = ptx_text(START + body, 2, shared=2048).replace("p1)", "p1, .param .align 64 .b8 map[128])")
        kernel, remarks = Module(text, None).kernel("k"), []
        buffers = [Buffer.of_array("out", out), Buffer.of_array("x", x)]
        arguments = [*buffers, TiledMap(buffers[1], "u32", (16, 16), (64,), (8, 8))]
        Checks().launch(
            "k", lambda run: kernel.launch((grid,), (block,), arguments, instrument=run, **options), remarks
        )
        return out, remarks

    return run


def error_of(check, kind, *arguments, **options):
    with pytest.raises(KernelError) as raised:
        check(*arguments, **options)
    assert raised.value.kind == kind, raised.value
    return str(raised.value)


@pytest.mark.parametrize("name", ORDERED)
def test_each_barrier_and_wait_is_missed_whatever_the_seed(check, name):
    body, options = ORDERED[name]
    for seed in range(3):
        out, remarks = check(without(body, None), seed=seed, **options)
        assert out.any()
        assert not remarks
        for number in range(body.count("«")):
            message = error_of(check, "race", without(body, number), seed=seed, **options)
            assert len(re.findall(r"\n  thread \(.*, at kernel.cu:7", message)) >= 2, message


def test_a_race_names_both_lines_and_threads_and_where_it_mattered(check):
    body = f"""\n.loc 1 10 0\nsetp.eq.u32 %p0, %t, 37; @%p0 {PUT}\n.loc 1 20 0\nsetp.eq.u32 %p0, %t, 5;
    @%p0 {GET}\n.loc 1 30 0\n@%p0 {SHOW}"""
    for seed in range(4):
        assert re.sub(r" \(\w+\..*?PTX\)", "", error_of(check, "race", body, seed=seed)).splitlines()[
            ::2
        ] in (
            [
                "k: a race on byte 148 of shared memory:",
                f"  thread ({thread}, 0, 0) of block (0, 0, 0) {deed} it, at kernel.cu:{line}",
                "What was read reaches byte 20 of out, which thread (5, 0, 0) of block (0, 0, 0) stores, "
                "at kernel.cu:30",
            ]
            for thread, deed, line in ((5, "reads", 20), (37, "writes", 10))
        )


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("@%p5 st.global.u32 [%a0+8], %b;", "byte 8 of out"),
        ("setp.eq.u32 %p0, %b, 39; @%p0 st.global.u32 [%d7], 0; ld.global.u32 %r0, [%d7];" + SHOW, "of x"),
        ("@%p7 st.global.u32 [%d7], 0; ld.global.u32 %r0, [%d7];" + SHOW, "of x"),
        ("@%p7 st.global.u32 [%d7], 0; red.global.add.u32 [%d7], 1;", "of x"),
    ],
)
def test_blocks_race_on_any_number_of_cores(check, monkeypatch, body, words, threads):
    monkeypatch.setattr(kernels, "thread_count", lambda: threads)
    arrays = np.zeros(40 * 128, np.int32), np.ones(256, np.int32)
    message = error_of(check, "race", body, *arrays, grid=40)
    assert words in message
    assert "Between blocks" in message


def test_the_lanes_of_one_store_race(check):
    assert "lanes of one store" in error_of(check, "race", "st.global.u32 [%a0], %r23;", block=32)


def test_an_arrival_does_not_order_what_follows_it(check):
    body = f"@%p6 bar.arrive 1, 64; @%p6 {PUT} @%p6 ret; bar.sync 1, 64; {GET} {SHOW}"
    for seed in range(4):
        error_of(check, "race", body, seed=seed)


PARTIAL_SHUFFLE = "setp.ge.u32 %p0, %t, 20; @%p0 ret; shfl.sync.down.b32 %r0, %r23, 1, 31, -1;"
LAST_BLOCK = """st.global.u32 [%d6], %r23; membar.gl; bar.sync 0; @%p5 atom.global.inc.u32 %r1, [%a1+4], -1;
@%p5 st.shared.u32 [s], %r1; bar.sync 0; ld.shared.u32 %r1, [s]; setp.ne.u32 %p0, %r1, 1004; @%p0 ret;
ld.global.u32 %r0, [%a0]; ld.global.u32 %r1, [%a0+512]; add.u32 %r0, %r0, %r1; st.u32 [%d7+512], %r0;"""


@pytest.mark.parametrize(
    ("body", "remark"),
    [
        (f"st.shared.u32 [s], 7; ld.shared.u32 %r0, [s]; {SHOW}", ""),
        (f"st.global.u32 [%a1], 7; ld.global.u32 %r0, [%a1]; {SHOW}", ""),
        (f"ld.global.u32 %r0, [%d7]; st.global.u32 [%d7], %r0; {SHOW}", ""),
        (f"@%p5 {PUT} @!%p6 ret; ld.shared.u32 %r0, [s]; {SHOW}", ""),
        (f"@!%p5 bra B; {PUT} B: @!%p6 ret; ld.shared.u32 %r0, [s]; {SHOW}", ""),
        ("mad.lo.u32 %r1, %b, 64, %t; cvt.u64.u32 %d0, %r1; add.u64 %d0, %d0, %a0; st.u8 [%d0], %r23;", ""),
        ("st.shared.u32 [s], %t; st.global.u32 [%d6], 1;", ""),
        ("red.global.add.u32 [%a0], 1; atom.global.max.u32 %r0, [%a0], 2;", ""),
        (
            """ld.global.u32 %r0, [%a0]; L: add.u32 %r1, %r0, 3; atom.global.cas.b32 %r2, [%a0], %r0, %r1;
            setp.ne.u32 %p0, %r2, %r0; mov.u32 %r0, %r2; @%p0 bra L;""",
            "",
        ),
        (
            """@!%p5 ret; L: atom.acquire.gpu.cas.b32 %r0, [%a0+4], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra L;
            ld.u32 %r0, [%a0]; add.u32 %r0, %r0, 1; st.u32 [%a0], %r0; membar.gl; st.u32 [%a0+4], 0;""",
            "",
        ),
        ("and.b32 %r0, %t, 31; shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; st.u32 [%a0], %r0;", "Lanes store"),
        (LAST_BLOCK, "no acquire"),
        (f"@!%p6 ret; {PARTIAL_SHUFFLE} selp.u32 %r0, %r0, 1, %p5; {SHOW}", "unwritten bytes, but no"),
        (
            "mad.wide.u32 %d0, %b, 4, %a0; ld.u32 %r0, [%d0]; add.u32 %r0, %r0, 1; @%p5 st.u32 [%d0], %r0;",
            "races with a write, but no result",
        ),
        (f"@%p6 {PUT} bar.sync 0; {GET} selp.u32 %r0, 1, %r0, %p6; {SHOW}", "gets unwritten bytes, but no"),
        (f"st.shared.u8 [%r21], 1; ld.shared.u32 %r0, [%r21]; and.b32 %r0, %r0, 255; {SHOW}", "unwritten"),
    ],
)
def test_what_does_no_harm_is_at_most_a_remark(check, run_lines, body, remark):
    out, remarks = check(body, grid=4)
    assert [remark in x for x in remarks] == [True] * bool(remark)
    arrays = np.zeros(1024, np.int32), np.arange(256, dtype=np.int32) + 1000
    assert out.tolist() == run_lines(START + body, *arrays, grid=4, block=64, shared=2048).tolist()


@pytest.mark.parametrize(
    ("store", "value"), [("st.shared.u32 [s], %r1;", 7), ("st.shared.v4.u32 [s], {%r1, %r1, %r1, %r1};", 8)]
)
def test_the_half_of_a_warp_that_wins_a_store_to_one_place_is_hoppers(check, run_lines, store, value):
    body = f"""@!%p6 ret; shr.u32 %r1, %t, 4; add.u32 %r1, %r1, 7; shfl.sync.bfly.b32 %r1, %r1, 1, 31, -1;
    {store} bar.warp.sync -1; ld.shared.u32 %r0, [s]; {SHOW}"""
    arrays = np.zeros(1024, np.int32), np.zeros(256, np.int32)
    unchecked = run_lines(START + body, *arrays, grid=1, block=64, shared=2048)
    assert check(body, grid=1)[0][:32].tolist() == unchecked[:32].tolist() == [value] * 32


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            f"{GET} {SHOW}",
            r"of shared memory, which nothing has written.*\n.*reaches byte 0 of out.*st.global",
        ),
        (
            f".local .b32 own[2]; st.local.u32 [own], 1; ld.local.u32 %r0, [own+4]; {SHOW}",
            "byte 4 of its local",
        ),
        (f"{PARTIAL_SHUFFLE} {SHOW}", r"thread \(19, .* from lane 20, which takes no part.*\n.*byte 76 of"),
        (f"{GET} mul.f32 %r0, %r0, 0f00000000; {SHOW}", "reaches byte"),
        (f"{GET} setp.gt.s32 %p0, %r0, 5; @%p0 bra E; st.u32 [%d6], 1; E:", r"reaches a branch, at .*\(bra"),
        (f"{GET} and.b32 %r0, %r0, 12; mad.wide.u32 %d0, %r0, 4, %a1; ld.u32 %r0, [%d0];", "an address"),
        (f"{GET} mad.wide.u32 %d0, %r0, 4, %a1; ld.u32 %r0, [%d0];", "decides whether this happens: .* of x"),
        (
            f"{GET} L: sub.u32 %r0, %r0, 1; setp.le.s32 %p0, %r0, 0; @%p0 ret; bra L;",
            "decides when a loop ends",
        ),
        (f"{PRODUCT} {PRODUCT_WAIT} {SHOW}", r"nothing has written, at .*wgmma"),
        (f"ld.shared.u32 %r1, [s];\n.loc 1 9 0\n{GET}\n.loc 1 11 0\n{SHOW}", r"written, at kernel.cu:9 "),
    ],
)
def test_unwritten_memory_that_matters_is_an_error(check, body, words):
    assert re.search(words, error_of(check, "uninitialised", body, block=128))


def test_another_error_is_not_blamed_on_unwritten_memory(check):
    error_of(check, "out_of_bounds", f"{GET} st.global.u32 [%a0+4096], 1;")


def test_a_launch_that_is_repeated_prints_and_adds_once(ptx_text, capsys):
    outside = """.extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);
    .global .b8 text[3] = {104, 105, 0};"""
    body = """ld.shared.u32 %r0, [s]; ld.u32 %r0, [%a0]; add.u32 %r0, %r0, 1; st.u32 [%a0], %r0;
    { .param .b64 a; .param .b64 b; .param .b32 r; mov.u64 %d0, text; st.param.b64 [a], %d0;
    st.param.b64 [b], 0; call.uni (r), vprintf, (a, b); }"""
    kernel, x = Module(ptx_text(body, outside=outside), None).kernel("k"), np.zeros(1, np.int32)
    Checks().launch("k", lambda run: kernel.launch((1,), (1,), [Buffer.of_array("x", x)], instrument=run), [])
    assert (x[0], capsys.readouterr().out) == (1, "hi")


@pytest.fixture
def new():
    """Gives an array as `torch.empty` would, and tells which elements of one are unwritten."""
    kept = []

    def make(size):
        kept.append(x := aligned_zeros(4 * size).view(np.int32))
        UNWRITTEN.add(x.ctypes.data, x.nbytes, lambda: bool(kept), 0)
        return x

    yield make
    kept.clear()


def unwritten(x):
    return np.flatnonzero(UNWRITTEN.elements(Buffer.of_array("", x), x.itemsize, x.shape, x.strides)).tolist()


def test_new_memory_is_followed_through_launches_and_the_hosts_writes(check, new):
    x, scratch, copy = new(256), new(256), f"ld.global.u32 %r0, [%d7]; add.u32 %r0, %r0, 1; {SHOW}"
    check("@%p6 st.global.u32 [%d7], 1;", np.zeros(1, np.int32), x)
    x[40:250] = 2
    assert unwritten(x) == [*range(32, 40), *range(250, 256)]
    assert "reach out" in check(copy, scratch, x)[1][0]
    assert unwritten(scratch) == [*range(32, 40), *range(64, 256)]
    assert check(copy, np.zeros(64, np.int32), scratch, block=32)[0][:32].tolist() == [3] * 32
    message = error_of(check, "uninitialised", copy, np.zeros(64, np.int32), scratch)
    assert "byte 128 of x, which holds junk" in message
    assert "byte 128 of x, which nothing has written" in message
