"""The split-K GEMM, the int8 GEMM and the quantisers on a real Hopper GPU. Skipped elsewhere."""

import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.suites import gemm_fp8 as fp8_suite
from zeroulp.conformance.suites import gemm_int8 as int8_suite
from zeroulp.conformance.suites import quantize_fp8 as quantize_suite
from zeroulp.conformance.suites import split_k as suite
from zeroulp.device import (
    LaunchError,
    SplitKWorkspace,
    Tiling,
    gemm_fp8,
    gemm_int8,
    gemm_split_k,
    quantize_fp8,
)
from zeroulp.device.kernels.gemm_int8 import LARGE, SMALL
from zeroulp.device.kernels.split_k import choose_tiling
from zeroulp.device.machine import find_gpu
from zeroulp.simulator.semaphore.interleavings import lock_order

pytestmark = pytest.mark.usefixtures("cupy")


@pytest.mark.parametrize("seed", range(300))
def test_random_split_k(seed, live):
    draw = random.Random(seed)
    fmt, (tile_k, k_groups) = (
        draw.choice(["f16", "bf16"]),
        draw.choice([(16, 1), (32, 1), (64, 1), (64, 4), (128, 2)]),
    )
    out, gated, beta = draw.choice([fmt, "f32"]), draw.random() < 0.3, draw.choice([0.0, draw.uniform(-2, 2)])
    grouped = draw.random() < 0.4
    rows = (
        (*(draw.choice([0, 1, draw.randint(1, 150)]) for _ in range(draw.randint(0, 4))), 1)
        if grouped
        else draw.randint(1, 300)
    )
    n, k, splits = draw.randint(1, 200) * (1 + gated), draw.randint(1, 1500), draw.randint(1, 9)
    case = suite.gemm_case(
        "random",
        "",
        partial(
            suite.ordinary, fmt, rows, n, k, out if beta else "", draw.random() < 0.3, draw.random() < 0.3
        ),
        fmt,
        choose_tiling(draw.choice([16, 64, 65]), tile_k, k_groups, suite.HOPPER_SHARED_BYTES),
        draw.choice(list(suite.STORAGE)),
        listed=grouped and draw.random() < 0.5,
        watched=not grouped and splits > 1 and k > tile_k,
        out_dtype=out,
        tile_k=tile_k,
        k_groups=k_groups,
        splits=splits,
        alpha=draw.choice([1.0, draw.uniform(-2, 2)]),
        beta=beta,
        gated_silu=gated,
    )
    assert (result := live(case)).status == "exact", result


@pytest.mark.parametrize("seed", range(100))
def test_random_int8(seed, live):
    draw = random.Random(seed)
    out, variant = draw.choice(["f16", "bf16", "f32"]), draw.choice(["visitor", "sm90"])
    batched = draw.sample(int8_suite.TENSORS, draw.choice([0, 0, 2, 3, 5]))
    sizes = draw.randint(1, 400), draw.randint(1, 600), draw.randint(1, 1200)
    inputs = partial(int8_suite.ordinary, *sizes, draw.choice(["", out]), batched)
    case = int8_suite.case(
        "random",
        "",
        inputs,
        out,
        variant,
        draw.choice([SMALL, LARGE, "wgmma"]),
        draw.choice(list(suite.STORAGE.values())),
    )
    assert (result := live(case)).status == "exact", result


@pytest.mark.parametrize("seed", range(40))
def test_random_quantisers(seed, live):
    draw = random.Random(seed)
    fmt, storage = draw.choice(["f16", "bf16"]), draw.choice(list(suite.STORAGE.values()))
    inputs = partial(quantize_suite.hard, fmt, draw.randint(1, 400), draw.randint(1, 700))
    case = quantize_suite.case("random", "", inputs, fmt, draw.choice([1, 128]), storage, draw.random() < 0.5)
    assert (result := live(case)).status == "exact", result


def test_a_thousand_relaunches_on_one_workspace(cupy, upload):
    """Two problems take turns, so that a sum left over from the last launch would show."""
    problems, splits = [suite.ordinary("f16", 250, 4096, k) for k in (2048, 2000)], 32
    params = {"splits": splits, "out_dtype": "f32"}
    wanted = [cupy.asarray(zeroulp.predict("lmdeploy.gemm", **x, **params)).view("u4") for x in problems]
    arrays, workspace, differing = [upload(x) for x in problems], SplitKWorkspace(log=True), 0
    order = cupy.asarray([splits, *lock_order(splits)])
    for launch in range(1000):
        out = gemm_split_k(**arrays[launch % 2], **params, tiling=Tiling(), workspace=workspace)
        differing += (out.view("u4") != wanted[launch % 2]).sum() + (workspace.lock_log != order).sum()
    assert (
        len(workspace.lock_log) * splits > 32 * find_gpu().multiprocessors
    )  # more blocks than can be resident
    assert differing == 0
    assert not workspace.locks.any()


@pytest.mark.parametrize("value", [1, 7])
def test_a_dirty_lock_is_an_error_and_not_a_hang(value):
    script = f"""
import cupy
from zeroulp.device import SplitKWorkspace, gemm_split_k
a, workspace = cupy.ones((8, 4096), "f2"), SplitKWorkspace()
print(gemm_split_k(a, a, splits=2, workspace=workspace).get()[0, 0].item(), flush=True)
workspace.locks[0] = {value}
gemm_split_k(a, a, splits=2, workspace=workspace).get()
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        timeout=120,
        cwd=Path(__file__).parents[2],
    )
    assert (done.returncode, done.stdout.split()[0]) == (1, "4096.0")
    assert "lock is dirty" in done.stderr


def test_bad_input_is_refused_before_any_launch(cupy, upload):
    arrays, out = upload(suite.ordinary("f16", (3, 4), 9, 64, indexed=True)), cupy.zeros((7, 9), "f2")
    for change, message in (
        ({"gated_silu": True}, "must be even"),
        ({"offsets": cupy.asarray([0, 8, 7])}, "never fall"),
        ({"indices": cupy.full(7, 4, "i4")}, "indices holds 4"),
        ({"indices": [0, 0, 0, 0, 0, 0, -1]}, "indices holds -1"),
        ({"splits": 0}, "splits is 0"),
        ({"beta": 1.0}, "there is no c"),
        ({"tile_k": 16, "k_groups": 2}, "with tile_k 16, k_groups is 2"),
        ({"tiling": Tiling(stages=16)}, "fewer warps or stages"),
    ):
        with pytest.raises(LaunchError, match=message):
            gemm_split_k(**arrays | change, out=out)
    assert not out.any()


def test_defaults_with_pytorch_tensors():
    torch = pytest.importorskip("torch")
    x, w = (torch.randn(rows, 384, device="cuda", dtype=torch.bfloat16) for rows in (37, 200))
    picks = torch.tensor([5, 0, 36], device="cuda")
    got = gemm_split_k(x, w, indices=picks, splits=3, gated_silu=True)
    zeroulp.assert_exact(got, "lmdeploy.gemm", a=x, b=w, indices=picks, splits=3, gated_silu=True)
    (a, scale_a), (b, scale_b) = quantize_fp8(x), quantize_fp8(w, block=(128, 128))
    zeroulp.assert_exact((a, scale_a), "lmdeploy.quantize_fp8", x=x)
    zeroulp.assert_exact(
        gemm_fp8(a, b, scale_a, scale_b), "lmdeploy.gemm_fp8", a=a, b=b, scale_a=scale_a, scale_b=scale_b
    )
    int8 = {
        name: torch.from_numpy(array).cuda()
        for name, array in int8_suite.ordinary(9, 70, 48, "f16", ["a"]).items()
    }
    int8 |= {"b": int8["b"].expand(3, -1, -1), "scale_b": int8["scale_b"][:, 0]}
    zeroulp.assert_exact(gemm_int8(**int8), "sglang.gemm_int8", **int8)


def test_the_quantiser_makes_its_outputs_for_cupy_arrays(cupy):
    x = suite.ordinary("f16", 37, 8, 384)["a"]
    zeroulp.assert_exact(quantize_fp8(cupy.asarray(x)), "lmdeploy.quantize_fp8", x=x)


def test_grouped_launches_can_be_captured_in_a_graph(cupy, upload):
    x, stream = suite.ordinary("bf16", (3, 0, 40), 24, 256, indexed=True), cupy.cuda.Stream(non_blocking=True)
    arrays = upload(x)
    out = gemm_split_k(**arrays, splits=2)
    cupy.cuda.runtime.deviceSynchronize()
    with stream:
        gemm_split_k(**arrays, splits=2, out=out)
        out.view("u2").fill(0)
        stream.begin_capture()
        gemm_split_k(**arrays, splits=2, out=out)
        for change in (
            {"workspace": SplitKWorkspace()},
            {"offsets": [0, 3, 3, 43]},
            {"a": arrays["a"][::-1]},
        ):
            with pytest.raises(LaunchError, match="graph is being captured"):
                gemm_split_k(**arrays | change, splits=2, out=out)
        stream.end_capture().launch(stream)
    stream.synchronize()
    zeroulp.assert_exact(out, "lmdeploy.gemm", **x, splits=2)


def test_wild_offsets_and_indices_that_are_not_checked_write_nothing_outside(cupy, upload):
    wild = {"offsets": np.int32([-500, 50, 10, 10**9])}
    halves = suite.ordinary("f16", (20, 20, 20), 100, 128) | wild | {"indices": np.int32([-7, 10**9] * 30)}
    for kernel, x in (
        (gemm_fp8, fp8_suite.ordinary((20, 20, 20), 100, 128) | wild),
        (partial(gemm_split_k, splits=2), halves),
    ):
        frame = cupy.full((400, 200), 7, "f4")
        kernel(**upload(x), out=frame[170:230, 50:150], check_indices=False)
        frame[170:230, 50:150] = 7
        assert (frame == 7).all()


def test_the_shipped_tables_are_this_gpus(cli):
    done = cli("sfu-tables", "-o", "measured.npz", "--json")
    assert (done.code, done.json["mismatches"]) == (0, {"ex2": 0, "rcp": 0})
