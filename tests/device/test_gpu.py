"""The launchers and the harness on a real Hopper GPU. Skipped elsewhere."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.bench.fp8_gemms import fp8_on_gpu
from zeroulp.conformance.bench.inputs import fp8_problem
from zeroulp.conformance.bench.timing import predicted
from zeroulp.conformance.observe.devices import LiveGpu
from zeroulp.conformance.observe.host import to_numpy
from zeroulp.conformance.suites import all_cases, instructions
from zeroulp.conformance.suites import gemm_fp8 as suite
from zeroulp.device import GemmFp8Config, LaunchError, gemm_fp8
from zeroulp.device.machine import find_gpu

MODEL = "lmdeploy.gemm_fp8"
pytestmark = pytest.mark.usefixtures("cupy")


def test_the_driver_describes_the_gpu_as_cupy_does(cupy):
    gpu = find_gpu()
    found = cupy.cuda.runtime.getDeviceProperties(gpu.index)
    assert (gpu.name, gpu.capability) == (found["name"].decode(), (found["major"], found["minor"]))
    assert gpu.multiprocessors == found["multiProcessorCount"]
    assert gpu.shared_bytes == found["sharedMemPerBlockOptin"]


def test_an_upload_keeps_the_bits_and_a_matrix_its_order(fp8, upload, same_bits):
    a = fp8["a"]
    arrays = {"rows": a, "columns": a.T, "strided": a[::2, ::-3], "one": np.array(2, "f4")}
    for name, x in upload(arrays).items():
        same_bits(to_numpy(name, x), arrays[name])
        assert x.flags.f_contiguous if name == "columns" else x.flags.c_contiguous


@pytest.mark.parametrize("seed", range(150))
def test_random_problems(seed, live):
    draw = random.Random(seed)
    configs = sorted({case.launch.keywords["config"] for case in suite.cases()}, key=repr)
    config = replace(
        draw.choice(configs), swizzle=draw.randint(0, 5), max_blocks=draw.choice([None, 1, 4, 12])
    )
    rows = tuple(draw.choice([0, 1, draw.randint(1, 300)]) for _ in range(draw.randint(1, 5)))
    rows = (*rows, 1) if draw.random() < 0.4 else draw.randint(1, 900)
    inputs = partial(
        suite.ordinary,
        rows,
        draw.randint(1, 700),
        draw.choice([draw.randint(1, 900), 128 * draw.randint(1, 7)]),
    )
    storage = draw.choice(["dense", "padded", "awkward"])
    result = live(suite.case("random", "", inputs, draw.choice(["bf16", "f32"]), config, storage))
    assert result.status == "exact", result


@pytest.mark.parametrize("multicast_a", [1, 2])
def test_scales_outlast_a_flood_of_stores(cupy, multicast_a):
    """A build that spilt, and had no fence before U's copy, gave wrong rows in up to half of these."""
    x, config = fp8_problem(7934, 1242, 640), GemmFp8Config(multicast_a=multicast_a, raster="row")
    arrays, want = fp8_on_gpu(x), cupy.asarray(predicted("lmdeploy.gemm_fp8", x, out_dtype="f32").view("u4"))
    for _ in range(500):
        assert (gemm_fp8(**arrays, out_dtype="f32", config=config).view("u4") == want).all()


def test_a_held_launch_sees_the_output_before_it(cupy):
    """The second product's `a` is the bytes of the first one's output."""
    x = fp8_problem(128, 4096, 7168)
    arrays, out = fp8_on_gpu(x), cupy.zeros((128, 4096), "u2")
    chained = arrays | {"a": out.view("u1")[:, :7168]}
    gemm_fp8(**arrays, out=out)
    cupy.cuda.runtime.deviceSynchronize()
    want = gemm_fp8(**chained, out=cupy.zeros_like(out))
    for _ in range(50):
        out.fill(0)
        gemm_fp8(**arrays, out=out)
        assert (gemm_fp8(**chained, out=cupy.empty_like(out)) == want).all()


@pytest.mark.parametrize(("a", "b"), instructions.STEP_OPERANDS, ids=lambda fmt: fmt.name)
def test_more_steps(a, b, live):
    case = next(case for case in all_cases() if case.name.endswith(f"wgmma_{a.name}_{b.name}"))
    for seed in range(1, 30):
        assert live(replace(case, inputs=partial(instructions.step_inputs, a, b, seed))).status == "exact"


def test_cupy_arrays_and_streams(cupy, upload):
    x = suite.ordinary((70, 0, 100), 200, 300)
    arrays, stream = upload(x), cupy.cuda.Stream(non_blocking=True)
    backwards = {name: array[::-1].copy()[::-1] for name, array in arrays.items() if name.startswith("scale")}
    cupy.cuda.runtime.deviceSynchronize()
    for options in (
        {},
        {"stream": stream},
        {"stream": stream.ptr, "out_dtype": "f32"},
        {"offsets": [0, 70, 70, 170]},
        backwards,
    ):
        out = gemm_fp8(**arrays | options)
        stream.synchronize()
        zeroulp.assert_exact(out, MODEL, **arrays)


def test_a_launch_is_ordered_on_the_current_pytorch_stream(fp8):
    torch = pytest.importorskip("torch")
    tensors = {
        name: torch.from_numpy(x.view(np.uint8) if x.itemsize == 1 else x).cuda() for name, x in fp8.items()
    }
    gemm_fp8(**tensors)
    late, stream = torch.zeros_like(tensors["a"]), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        late.copy_(tensors["a"])
        current = gemm_fp8(**tensors | {"a": late.view(torch.float8_e4m3fn)})
    given = gemm_fp8(**tensors | {"a": late}, stream=stream, out_dtype="f32")
    torch.cuda.synchronize()
    assert (current.dtype, given.dtype) == (torch.bfloat16, torch.float32)
    for out in (current, given):
        zeroulp.assert_exact(out, MODEL, **fp8)


def test_bad_arguments(cupy, fp8, upload):
    arrays = upload(fp8)
    grouped = {"b": arrays["b"][None], "scale_b": arrays["scale_b"][None]}
    for change, message in (
        ({"a": fp8["a"]}, "not on the GPU"),
        ({"b": arrays["b"].T}, r"must have \[any, 272\]"),
        ({"scale_a": arrays["scale_a"].astype("f8")}, "must be float32"),
        ({"out": cupy.zeros((136, 5), "f4").T}, "contiguous rows"),
        ({"stream": "fast"}, "stream is"),
        (grouped | {"offsets": [0, 4]}, "from 0 to M = 5"),
    ):
        with pytest.raises(LaunchError, match=message):
            gemm_fp8(**arrays | change)
    assert gemm_fp8(**arrays | {"a": arrays["a"][:0], "scale_a": arrays["scale_a"][:0]}).shape == (0, 136)


@pytest.mark.parametrize(("rows", "kind"), [(4, "unrepeatable"), (6, "guard")])
def test_the_harness_notices_too_few_and_too_many_rows(cupy, rows, kind):
    def launch(gpu, _):
        out = gpu.output("out", (5, 8), np.float32)
        cupy.ndarray((rows, 8), np.float32, out.data).fill(1)

    seen = LiveGpu().observe(replace(all_cases()[0], launch=launch))
    assert [defect.kind for defect in seen.defects] == [kind]
