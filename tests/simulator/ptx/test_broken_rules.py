import pickle

import numpy as np
import pytest

from zeroulp.simulator.errors import InputError, KernelError
from zeroulp.simulator.ptx.arguments import Buffer
from zeroulp.simulator.ptx.kernels import Module

OWN = "mad.wide.u32 %d0, %t, 4, %a0;"


def text_of(name, text):
    return f".global .b8 {name}[{len(text) + 1}] = {{{', '.join(map(str, text.encode()))}}};"


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (
            f"{OWN} ld.u32 %r0, [%d0+132];",
            "out_of_bounds",
            r"thread \(31, 0, 0\) .* at byte 256 of x0, which has 256",
        ),
        ("st.global.u8 [%a0-1], 0;", "out_of_bounds", "writes 1 bytes at byte -1 of x0"),
        ("atom.add.u32 %r0, [%d0], 1;", "out_of_bounds", "null pointer"),
        ("ld.u64 %d0, [%a0]; sub.u64 %d0, %d0, 8; ld.u32 %r0, [%d0];", "out_of_bounds", "in no tensor"),
        ("st.param.u32 [p0], 1;", "out_of_bounds", "read-only"),
        ("ld.shared.u32 %r0, [s+1024];", "out_of_bounds", "byte 1,024 of shared memory, which has 1,024"),
        ("cvta.shared.u64 %d0, s; st.u32 [%d0-4], 0;", "out_of_bounds", "byte -4 of shared memory"),
        ("{ .local .b32 l[4]; st.local.u32 [l+16], 0; }", "out_of_bounds", "local memory"),
        ("cp.async.cg.shared.global [s], [%a0+256], 16;", "out_of_bounds", "reads 16 bytes at byte 256"),
        (
            "mov.u32 %r0, s; mapa.shared::cluster.u32 %r0, %r0, 1; st.shared::cluster.u32 [%r0], 0;",
            "out_of_bounds",
            "cluster has 1",
        ),
        ("bar.sync 16;", "out_of_bounds", "barrier 16"),
        ("ld.v2.u32 {%r0, %r1}, [%a0+4];", "misaligned", "4 past a multiple of the 8 bytes"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [s+8];", "misaligned", "16 bytes"),
        ("cp.async.bulk.global.shared::cta.bulk_group [%a0], [s], 24;", "misaligned", "copies 24 bytes"),
        ("setp.eq.u32 %p0, %t, 3; @%p0 trap;", "assertion", r"thread \(3, 0, 0\) of block \(0, 0, 0\) traps"),
    ],
)
def test_a_broken_rule_names_the_thread_and_the_line(run_lines, body, kind, words):
    with pytest.raises(KernelError, match=f"{words}.*, at kernel.cu:7 .*line 12 of the PTX") as raised:
        run_lines(body, grid=5)
    assert pickle.loads(pickle.dumps(raised.value)).kind == kind


def test_an_overrun_is_caught_where_the_next_tensor_lies(run_lines):
    both = np.zeros(64, np.int32)
    with pytest.raises(KernelError, match="at byte 128 of x0"):
        run_lines("st.u32 [%a0+128], 1;", both[:32], both[32:])
    assert not both.any()


def test_an_array_that_is_read_only_stays_so(run_lines):
    with pytest.raises(KernelError, match="read-only"):
        run_lines("st.u8 [%a0], 1;", np.frombuffer(bytes(4), np.uint8))


def test_a_pointer_in_memory_reaches_only_what_is_reachable(run_lines):
    far = np.zeros(1, np.int32)
    table, body = np.array([far.ctypes.data]), "ld.u64 %d0, [%a0]; st.u32 [%d0], 5;"
    with pytest.raises(KernelError, match="in no tensor"):
        run_lines(body, table)
    run_lines(body, table, reachable=[Buffer.of_array("far", far)])
    assert far[0] == 5


def test_a_failed_assertion_gives_its_text(run_lines):
    body = """{ .param .b64 m; .param .b64 x; mov.u64 %d0, why; st.param.b64 [m], %d0;
    call.uni __assertfail, (m, x, x, x, x); }"""
    with pytest.raises(KernelError, match="fails an assertion: n > 0"):
        run_lines(body, outside=text_of("why", "n > 0"))


def test_a_parameters_address_may_pass_through_32_bits(run_lines):
    body = """mov.b32 %r0, p0; cvt.u64.u32 %d0, %r0; cvta.param.u64 %d0, %d0; ld.u64 %d1, [%d0];
    ld.param.u64 %d2, [%r0]; st.global.u32 [%d1], 5; st.global.u32 [%d2+4], 6;"""
    assert run_lines(body)[:3].tolist() == [5, 6, 0]


def test_printed_text_comes_by_block(run_lines, capsys):
    body = """{ .local .align 8 .b8 l[16]; .param .b64 f; .param .b64 v; .param .b32 r;
    st.local.u32 [l], %b; st.local.f64 [l+8], 0.25; mov.u64 %d0, text; cvta.local.u64 %d1, l;
    st.param.b64 [f], %d0; st.param.b64 [v], %d1; call.uni (r), vprintf, (f, v); }"""
    run_lines(body, grid=3, block=1, outside=text_of("text", "%2d: %.3f%%\n"))
    assert capsys.readouterr().out == " 0: 0.250%\n 1: 0.250%\n 2: 0.250%\n"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            "tex.1d.v4.f32.s32 {%r0, %r1, %r2, %r3}, [%d0, {%r4}];",
            r"not modelled, at .*\(tex.1d.v4.f32.s32, line 13",
        ),
        ("add.rs.f32 %r0, %r0, %r0;", r"modifier \.rs"),
        ("add.f32 %r0, %r0;", "2 operands, not 3"),
        ("add.f64 %r0, %r0, %r0;", "32 bits where it needs 64"),
        ("mov.u32 %r0, %r999;", "%r999 is not declared"),
        ("bra NOWHERE;", "no label"),
        ("ld.u32 %r0, [nothing];", "nothing is no variable"),
        ("call (%r0), malloc, (%r1);", "calls malloc"),
        ("call again;", "recursion"),
        ("call (%r0), %d0, (%r1), prototype;", "through a pointer"),
    ],
)
def test_what_is_not_modelled_is_refused_before_anything_runs(run_lines, body, words):
    x = np.zeros(4, np.int32)
    with pytest.raises(InputError, match=words):
        run_lines(f"st.u32 [%a0], 1;\n{body}", x, outside=".func again() { call again; ret; }")
    assert not x.any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"grid": 0}, "the grid is"),
        ({"block": 1025}, "the block is"),
        ({"shared_bytes": 232_449}, "at most 232,448"),
        ({"shared_bytes": -4}, "must be 0 or more"),
        ({"grid": 3, "cluster": (2,)}, "must divide the grid"),
        ({"target": "sm_100a"}, "sm_80 to sm_90a"),
    ],
)
def test_a_launch_that_an_h100_refuses(run_lines, options, words):
    with pytest.raises(InputError, match=words):
        run_lines("", **options)


@pytest.mark.parametrize(("target", "doubts"), [("sm_80", 1), ("sm_89", 1), ("sm_90", 0)])
def test_bits_of_other_gpus_are_labelled_as_unmeasured(ptx_text, target, doubts):
    found = Module(ptx_text("", target=target), None).kernel("k").doubts
    assert sum("unmeasured" in doubt for doubt in found) == doubts


def test_a_block_that_has_exited_has_no_shared_memory(run_lines):
    body = """barrier.cluster.arrive; barrier.cluster.wait; xor.b32 %r1, %b, 1; mov.u32 %r2, s;
    mapa.shared::cluster.u32 %r2, %r2, %r1; st.shared::cluster.u32 [%r2], 1;"""
    run_lines(f"{body} barrier.cluster.arrive; barrier.cluster.wait;", grid=2, cluster=(2,))
    with pytest.raises(KernelError, match="which has exited"):
        run_lines(body, grid=2, cluster=(2,))


def test_shuffles_that_meet_across_branches_are_refused_and_not_called_a_deadlock(run_lines):
    shuffle, branch = "shfl.sync.bfly.b32 %r0, %t, 16, 31, -1;", "setp.lt.u32 %p0, %t, 16; @%p0 bra B;"
    with pytest.raises(InputError, match="meet in two branches"):
        run_lines(f"{branch} {shuffle} ret; B: {shuffle}")
    with pytest.raises(KernelError, match="no thread can go on"):
        run_lines(f"{branch} {shuffle} ret; B: vote.sync.all.pred %p1, %p0, -1;")
