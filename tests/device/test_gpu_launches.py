"""Repeated launches, which skip their checks, and kernels that start early. On a real Hopper GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.families.matmul.inputs import fp8, halves, int8
from zeroulp.conformance.suites import attention
from zeroulp.device import LaunchError, PagedCache, decode_attention, epilogue, gemm_split_k
from zeroulp.simulator import round_to

pytestmark = pytest.mark.usefixtures("cupy")


def test_a_repeated_launch_reads_what_is_there_now(cupy, upload):
    x = fp8.ordinary(64, 136, 256)
    arrays = upload(x) | {"scale_a": cupy.asarray(x["scale_a"].T.copy()).T}
    kept = [zeroulp.device.gemm_fp8(**arrays) for _ in range(4)]
    for gain in (2, 4, 8):
        arrays["scale_b"] *= 2
        for out in (kept[0], None):
            got = zeroulp.device.gemm_fp8(**arrays, out=out)
            zeroulp.assert_exact(got, "lmdeploy.gemm_fp8", **x | {"scale_b": x["scale_b"] * gain})
    zeroulp.assert_exact(kept[3], "lmdeploy.gemm_fp8", **x)


def test_an_operand_that_must_be_copied_is_copied_every_time(cupy, upload):
    x = int8.ordinary(9, 24, 77)
    arrays, out = upload(x), cupy.zeros((9, 24), np.float32)
    for step in range(3):
        arrays["a"].fill(step)
        got = zeroulp.device.gemm_int8(**arrays, out=out)
        zeroulp.assert_exact(got, "sglang.gemm_int8", **x | {"a": np.full_like(x["a"], step)})


def test_indices_are_checked_every_time(cupy, upload):
    x = halves.ordinary("f16", 8, 16, 64, indexed=True)
    arrays, out = upload(x), cupy.zeros((8, 16), np.float16)
    for _ in range(3):
        gemm_split_k(**arrays, out=out)
    arrays["indices"][0] = 99
    with pytest.raises(LaunchError, match="indices holds 99"):
        gemm_split_k(**arrays, out=out)


def test_zeros_of_two_signs_are_two_launches(cupy):
    sums, out = cupy.ones((1, 4, 8), np.float32), cupy.zeros((4, 8), np.float32)
    signs = [bool(np.signbit(epilogue(sums, alpha=alpha, out=out).get()).all()) for alpha in (0.0, -0.0) * 2]
    assert signs == [False, True] * 2


def test_a_repeat_in_a_new_thread_and_in_a_graph(cupy, upload):
    x = attention.ordinary("f16", "u8", 128, (300, 70), (8, 2))
    cache = PagedCache(**upload(attention.paged(x, "u8", (300, 70), 64)), kv_format="u8")
    q, lengths, out = cupy.asarray(x["q"]), cupy.asarray(x["lengths"]), cupy.zeros(x["q"].shape, np.float16)
    stream = cupy.cuda.Stream(non_blocking=True)

    def launch():
        decode_attention(q, cache, lengths, out=out, check_indices=False, stream=stream)

    def check(work):
        out.fill(0)
        cupy.cuda.runtime.deviceSynchronize()
        work()
        stream.synchronize()
        zeroulp.assert_exact(out, "lmdeploy.decode_attention", **x, kv_format="u8")

    check(launch)
    with ThreadPoolExecutor(1) as pool:
        check(lambda: pool.submit(launch).result())
    stream.begin_capture()
    launch()
    graph = stream.end_capture()
    check(lambda: graph.launch(stream))


def test_each_launch_of_a_chain_waits_for_the_one_before(cupy, same_bits):
    x = halves.ordinary("f16", 16, 2048, 2048)
    weights, want = round_to(x["b"].astype(np.float32) / 6, "f16"), x["a"]
    b, pair, stream = cupy.asarray(weights), cupy.asarray(np.stack([want, want])), cupy.cuda.Stream()
    options = {"splits": 4, "workspace": zeroulp.device.SplitKWorkspace(), "stream": stream}
    gemm_split_k(pair[0], b, out=pair[1], **options)
    stream.synchronize()
    stream.begin_capture()
    for step in range(20):
        gemm_split_k(pair[step % 2], b, out=pair[1 - step % 2], **options)
        want = zeroulp.predict("lmdeploy.gemm", a=want, b=weights, splits=4, oracle="cpu")
    stream.end_capture().launch(stream)
    stream.synchronize()
    assert np.isfinite(want).all()
    same_bits(pair[0].get(), want)


def test_a_repeated_launch_uses_the_buffers_that_the_workspace_has_now(cupy, upload):
    x, workspace = halves.ordinary("f16", 16, 128, 512), zeroulp.device.SplitKWorkspace()
    arrays, out = upload(x), cupy.zeros((16, 128), np.float16)
    for _ in range(3):
        gemm_split_k(**arrays, splits=4, out=out, workspace=workspace)
    old, workspace.partials = workspace.partials, cupy.zeros_like(workspace.partials)
    old.fill(0)
    gemm_split_k(**arrays, splits=4, out=out, workspace=workspace)
    assert (bool(old.any()), bool(workspace.partials.any())) == (False, True)
    zeroulp.assert_exact(out, "lmdeploy.gemm", **x, splits=4)
    workspace.partials = workspace.partials.astype(np.float16)
    with pytest.raises(LaunchError, match="partials is float16"):
        gemm_split_k(**arrays, splits=4, out=out, workspace=workspace)


def test_each_threads_default_stream_has_its_own_workspace(cupy, upload, monkeypatch):
    x, locks, real = halves.ordinary("f16", 16, 128, 4096), set(), zeroulp.device.SplitKWorkspace.addresses

    def addresses(*arguments):
        locks.add((found := real(*arguments))[1])
        return found

    def launch():
        for _ in range(50):
            gemm_split_k(**arrays, splits=8, out=out, stream=cupy.cuda.Stream.ptds)
        cupy.cuda.Stream.ptds.synchronize()

    monkeypatch.setattr(zeroulp.device.SplitKWorkspace, "addresses", addresses)
    arrays, out = upload(x), cupy.zeros((16, 128), np.float16)
    cupy.cuda.runtime.deviceSynchronize()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(launch).result()
        for job in [one.submit(launch), other.submit(launch)]:
            job.result()
    assert len(locks) == 2
    zeroulp.assert_exact(out, "lmdeploy.gemm", **x, splits=8)
