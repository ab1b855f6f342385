import _thread
import signal
import threading
import tracemalloc

import numpy as np
import pytest

from zeroulp.simulator.errors import KernelError
from zeroulp.simulator.ptx import kernels, machine, running, scheduler
from zeroulp.simulator.ptx.jit.records import fetch_and_add
from zeroulp.simulator.ptx.jit.routines import Routine

OWN = "mad.wide.u32 %d0, %t, 4, %a0;"
TICKETS = "atom.global.add.u32 %r0, [%a0], 1; mad.wide.u32 %d0, %r0, 4, %a0; st.u32 [%d0+4], %b;"


def test_lanes_that_loop_apart_meet_again(run_lines):
    body = f"""mov.u32 %r0, 0; mov.u32 %r1, 0;
    L: add.u32 %r0, %r0, %r1; add.u32 %r1, %r1, 1; setp.le.u32 %p0, %r1, %t; @%p0 bra L;
    shfl.sync.bfly.b32 %r2, %r0, 1, 31, -1; {OWN} st.u32 [%d0], %r2;"""
    assert run_lines(body)[:32].tolist() == [(t ^ 1) * ((t ^ 1) + 1) // 2 for t in range(32)]


def test_a_shuffle_waits_for_lanes_whose_code_lies_after_it(run_lines):
    body = f"""mov.u32 %r0, %t; setp.lt.u32 %p0, %t, 5; @%p0 bra COLD;
    BACK: redux.sync.add.u32 %r1, %r0, -1; {OWN} st.u32 [%d0], %r1; ret;
    COLD: add.u32 %r0, %r0, 100; bra BACK;"""
    assert set(run_lines(body)[:32]) == {sum(range(32)) + 500}


def test_the_lanes_of_one_warp_can_share_a_lock(run_lines):
    body = """L: atom.global.cas.b32 %r0, [%a0], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra L;
    ld.volatile.u32 %r1, [%a0+4]; add.u32 %r1, %r1, 1; st.u32 [%a0+4], %r1;
    atom.global.exch.b32 %r0, [%a0], 0;"""
    assert run_lines(body, grid=3, block=40)[:2].tolist() == [0, 120]


def test_a_barrier_does_not_wait_for_threads_that_have_left(run_lines):
    body = f"""setp.ge.u32 %p0, %t, 40; @%p0 ret; setp.lt.u32 %p1, %t, 7;
    bar.red.popc.u32 %r0, 0, %p1; {OWN} st.u32 [%d0], %r0;"""
    assert run_lines(body, block=128).tolist() == [7] * 40 + [0] * 24


def test_warps_get_far_apart_without_a_barrier(run_lines):
    def exchange(barrier, seed):
        body = f"""mov.u32 %r0, s; mad.lo.u32 %r1, %t, 4, %r0; st.shared.u32 [%r1], %t; {barrier}
        xor.b32 %r1, %r1, 128; ld.shared.u32 %r2, [%r1]; {OWN} st.u32 [%d0], %r2;"""
        return run_lines(body, block=64, seed=seed).tolist()

    assert exchange("bar.sync 0;", 0) == [t ^ 32 for t in range(64)]
    assert {exchange("", seed).index(-1) for seed in range(8)} == {0, 32}


def test_a_seed_gives_one_order_of_blocks_on_any_number_of_cores(run_lines, monkeypatch):
    def order(seed, threads):
        monkeypatch.setattr(kernels, "thread_count", lambda: threads)
        return run_lines(TICKETS, grid=60, block=1, seed=seed)[1:61].tolist()

    assert order(1, 1) == order(1, 4) != order(2, 4)
    assert sorted(order(1, 2)) == list(range(60))


WAIT_FOR_NEXT = """mad.wide.u32 %d0, %b, 4, %a0; mov.u32 %r1, %nctaid.x; sub.u32 %r1, %r1, 1;
setp.eq.u32 %p0, %b, %r1; mov.u32 %r0, 0; @%p0 bra DONE;
L: ld.acquire.gpu.u32 %r0, [%d0+4]; setp.eq.u32 %p0, %r0, 0; @%p0 bra L;
DONE: add.u32 %r0, %r0, 1; st.release.gpu.u32 [%d0], %r0;"""


def test_a_block_may_wait_for_one_that_a_gpu_would_hold_beside_it(run_lines):
    assert run_lines(WAIT_FOR_NEXT, grid=60, block=1)[:60].tolist() == list(range(60, 0, -1))


def test_but_not_for_one_that_would_have_no_room(run_lines, monkeypatch):
    monkeypatch.setattr(machine, "MULTIPROCESSORS", 1)
    with pytest.raises(
        KernelError, match=r"block \(0, 0, 0\) and 31 more, at kernel.cu:7 \(ld.acquire"
    ) as raised:
        run_lines(WAIT_FOR_NEXT, grid=60, block=1)
    assert raised.value.kind == "deadlock"


@pytest.mark.parametrize(
    ("body", "place"),
    [
        ("setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 0; @!%p0 bar.sync 1;", "bar.sync"),
        ("setp.eq.u32 %p0, %t, 0; @%p0 bra B; vote.sync.any.pred %p1, %p0, -1; B: bar.sync 0;", "vote.sync"),
        ("L: ld.volatile.u32 %r0, [%a0]; setp.eq.u32 %p0, %r0, 0; @%p0 bra L;", "ld.volatile"),
        ("L: ld.volatile.shared.u32 %r0, [s]; add.u32 %r1, %r1, 1; st.u32 [%a0], %r0; bra L;", "ld.volatile"),
        ("L: bra L;", "bra"),
        ("L: bar.sync 0; xor.b32 %r0, %r0, 1; bra L;", "bar.sync"),
        (
            "mbarrier.init.shared.b64 [s], 1;"
            "L: mbarrier.try_wait.parity.shared.b64 %p0, [s], 0; @!%p0 bra L;",
            "try_wait",
        ),
    ],
)
def test_a_wait_that_cannot_end_is_an_error(run_lines, body, place):
    with pytest.raises(KernelError, match=place) as raised:
        run_lines(body, block=64)
    assert raised.value.kind == "deadlock"


def test_a_long_loop_is_no_deadlock_even_while_another_warp_waits_for_it(run_lines):
    body = """setp.lt.u32 %p0, %t, 32; st.shared.u32 [s], 0; bar.sync 0; @%p0 bra WAIT;
    L: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 3000000; @%p0 bra L; st.volatile.shared.u32 [s], %r0; ret;
    WAIT: ld.volatile.shared.u32 %r0, [s]; setp.eq.u32 %p0, %r0, 0; @%p0 bra WAIT; st.u32 [%a0], %r0;"""
    assert run_lines(body, block=64)[0] == 3_000_000


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_block_runs_once_however_many_threads_share_them(run_lines, monkeypatch, threads):
    monkeypatch.setattr(kernels, "thread_count", lambda: threads)
    body = "mad.wide.u32 %d0, %b, 4, %a0; ld.u32 %r0, [%d0]; add.u32 %r0, %r0, 1; st.u32 [%d0], %r0;"
    assert run_lines(body, np.zeros(3001, np.int32), grid=3001, block=1).tolist() == [1] * 3001


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_first_faulty_block_is_named_though_later_ones_fail_sooner(run_lines, monkeypatch, threads):
    monkeypatch.setattr(kernels, "thread_count", lambda: threads)
    body = """setp.ge.u32 %p0, %b, 20; @%p0 trap;
    L: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 50000; @%p0 bra L;"""
    with pytest.raises(KernelError, match=r"block \(20, 0, 0\)"):
        run_lines(body, grid=4000)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_fault_ends_the_later_blocks_that_are_under_way(run_lines, monkeypatch, threads):
    """From block 21 on they would loop for ever. The progress callback bounds the wait."""
    monkeypatch.setattr(kernels, "thread_count", lambda: threads)
    body = """setp.gt.u32 %p1, %b, 20;
    L: add.u64 %d1, %d1, 1; setp.lt.or.u64 %p0, %d1, 50000, %p1; @%p0 bra L;
    setp.eq.u32 %p0, %b, 20; @%p0 trap;"""
    ticks = iter(range(600))
    with pytest.raises(KernelError, match=r"block \(20, 0, 0\)"):
        run_lines(body, grid=4000, on_progress=lambda fraction: next(ticks))


def test_a_thread_that_takes_its_blocks_late_stays_inside_the_grid(run_lines, monkeypatch):
    """Others take all but the last ten after it has chosen how many to take."""

    def overtaken(counter, count):
        fetch_and_add(counter, 3990)
        return fetch_and_add(counter, count)

    monkeypatch.setattr(kernels, "thread_count", lambda: 1)
    monkeypatch.setattr(scheduler, "fetch_and_add", overtaken)
    monkeypatch.setattr(running, "run_clusters", Routine(scheduler.run_clusters._body))
    ran = run_lines("mad.wide.u32 %d0, %b, 4, %a0; st.u32 [%d0], 1;", np.zeros(4000, np.int32), grid=4000)
    assert ran.nonzero()[0].tolist() == [*range(3990, 4000)]


def test_ctrl_c_stops_a_long_run_that_shows_its_progress(run_lines, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    shown, before = [], threading.active_count()

    def interrupt(fraction):
        shown.append(fraction)
        _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt):
        run_lines("L: add.u64 %d0, %d0, 1; bra L;", grid=9, on_progress=interrupt)
    assert (shown, threading.active_count()) == ([0], before)


@pytest.mark.parametrize("body", ["", "red.global.add.u32 [%a0], 1;"])
def test_memory_does_not_grow_with_the_grid(run_lines, body):
    def peak(grid):
        tracemalloc.start()
        run_lines(body, grid=grid)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(64) * 1.2 > peak(2048)


def test_blocks_of_a_cluster_read_each_others_shared_memory(run_lines):
    body = """st.shared.u32 [s], %b; barrier.cluster.arrive; barrier.cluster.wait;
    mov.u32 %r0, %cluster_ctarank; xor.b32 %r0, %r0, 3;
    mov.u32 %r1, s; mapa.shared::cluster.u32 %r1, %r1, %r0;
    ld.shared::cluster.u32 %r2, [%r1]; mad.wide.u32 %d0, %b, 4, %a0; st.u32 [%d0], %r2;
    barrier.cluster.arrive; barrier.cluster.wait;"""
    assert run_lines(body, grid=8, block=64, cluster=(4,))[:8].tolist() == [b ^ 3 for b in range(8)]


def test_calls_pass_values_in_parameters_and_in_registers(run_lines):
    functions = """.func (.reg .b32 %y) twice(.reg .b32 %x) { add.u32 %y, %x, %x; ret; }
    .func (.param .b32 out) odd_twice(.param .b32 in) {
      .reg .b32 %r<2>; .reg .pred %p; ld.param.b32 %r0, [in]; and.b32 %r1, %r0, 1; setp.ne.u32 %p, %r1, 0;
      @%p call (%r0), twice, (%r0); st.param.b32 [out], %r0; ret; }"""
    call = """{ .param .b32 x; .param .b32 y; st.param.b32 [x], %r0;
    call.uni (y), odd_twice, (x); ld.param.b32 %r0, [y]; }"""
    body = f"mov.u32 %r0, %t; {call} add.u32 %r0, %r0, 1; {call} {OWN} st.u32 [%d0], %r0;"
    assert run_lines(body, outside=functions)[:4].tolist() == [2, 6, 6, 14]
