"""The MX and NVFP4 quantiser, on a simulated H100 and, where there is one, on a real one."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.observe.simulated import cupy as simulated_cupy
from zeroulp.conformance.observe.simulated.gpu import simulated_gpu
from zeroulp.conformance.observe.simulated.session import Session, opened
from zeroulp.conformance.suites import quantize_mx as suite
from zeroulp.conformance.suites.runner import run_case
from zeroulp.device import LaunchError, quantize_mx
from zeroulp.device.arrays import upload
from zeroulp.simulator.formats import FORMATS, bits
from zeroulp.simulator.oracles import get_oracle

CASES = {case.name.removeprefix("quantize_mx/"): case for case in suite.cases()}
AS_STORED = {"nan": "spread", "out_scale_layout": "128x4", "nibble_order": "low_first"}


@pytest.fixture(params=["simulated", "gpu"])
def arrays(request):
    """The CuPy of a device, on which the launchers then run."""
    if request.param == "gpu":
        yield request.getfixturevalue("cupy")
        return
    request.getfixturevalue("simulation")
    with opened(Session()), simulated_gpu():
        yield simulated_cupy


def assert_stored(got, x, recipe, out_dtype):
    want = suite.stored_outputs(x, get_oracle(), recipe=recipe, out_dtype=out_dtype)
    for array, wanted in zip(got, want.values(), strict=True):
        np.testing.assert_array_equal(array.view(np.uint8).get(), wanted, strict=True)


@pytest.mark.parametrize("name", ["mx_rceil_e4m3_bf16", "mx_floor_e2m1_bf16", "nvfp4_subnormal_tensor_scale"])
def test_a_simulated_case_is_exact_with_no_finding(simulation, name):
    result = run_case(CASES[name], simulation.for_case(CASES[name]), get_oracle())
    assert (result.status, result.causes, result.notes) == ("exact", [], [])


@pytest.mark.parametrize("out_dtype", ["e4m3", "e5m2", "e2m1"])
def test_the_hard_case_tells_the_mx_rules_apart(out_dtype):
    x, recipes = (
        CASES["mx_floor_e4m3_bf16"].inputs(),
        [r for r, out in suite.FORMS if r != suite.NVFP4 and out == out_dtype],
    )
    outputs = [suite.stored_outputs(x, get_oracle(), recipe=r, out_dtype=out_dtype) for r in recipes]
    assert len({y["out_scale"].tobytes() for y in outputs}) == 4


def test_every_value_is_there():
    assert len(np.unique(bits(CASES["mxfp4_every_f16"].inputs()["x"]))) == 1 << 16


@pytest.mark.parametrize("form", suite.USUAL.values(), ids=suite.USUAL)
@pytest.mark.parametrize("name", ["bf16", "f16"])
def test_every_magnitude_as_the_largest_of_its_group(arrays, name, form):
    draws, tops, fmt = Draws(name), np.arange(1 << 15)[:, None], FORMATS[name]
    below = draws.integers((len(tops), 32), 0, 6 << fmt.fraction_bits) * (np.arange(32) % 16 != tops % 16)
    codes = np.maximum(tops - below, 0) | draws.integers(below.shape, 0, 1) << 15
    x = {"x": codes.astype(np.uint16).view(fmt.dtype).reshape(-1, 2048)}
    assert_stored(quantize_mx(upload(x["x"]), recipe=form[0], out_dtype=form[1]), x, *form)


@pytest.mark.parametrize("shape", [(1, 1), (3, 33), (129, 31), (0, 32), (4, 0)], ids=str)
def test_small_and_empty_shapes(arrays, shape):
    x, form = suite.ordinary("bf16", *shape), suite.USUAL["mxfp8"]
    assert_stored(quantize_mx(upload(x["x"]), recipe=form[0]), x, *form)


def test_a_transposed_input_and_a_number_as_the_tensor_scale(arrays):
    x = suite.ordinary("bf16", 96, 40)["x"]
    codes, scales = quantize_mx(upload(x).T, 0.003, recipe=suite.NVFP4)
    assert (codes.dtype, scales.dtype) == (np.uint8, ml_dtypes.float8_e4m3fn)
    assert_stored((codes, scales), {"x": x.T, "tensor_scale": np.float32(0.003)}, suite.NVFP4, "e2m1")


def test_its_results_are_checked_as_the_docs_say(arrays):
    x = suite.ordinary("bf16", 40, 96)["x"]
    for recipe, out_dtype in suite.USUAL.values():
        got = quantize_mx(upload(x), recipe=recipe, out_dtype=out_dtype)
        got = tuple(y.view(np.uint8).get().view(y.dtype) for y in got)
        zeroulp.assert_exact(got, "quantize", x=x, recipe=recipe, out_dtype=out_dtype, **AS_STORED)


def test_bad_arguments_are_refused(arrays):
    x, zeros = upload(suite.ordinary("f16", 4, 64)["x"]), partial(arrays.zeros, dtype=np.uint8)
    for words, arguments in {
        "recipe is 'vllm.group'": {"recipe": "vllm.group"},
        "out_dtype is 'e4m3'": {"recipe": suite.NVFP4, "out_dtype": "e4m3"},
        "tensor_scale is for NVFP4": {"tensor_scale": 2.0},
        "must be one value": {"recipe": suite.NVFP4, "tensor_scale": arrays.ones(2, np.float32)},
        "x is float32": {"x": arrays.ones((4, 64), np.float32)},
        "share a byte": {"x": x[:, :63], "out_dtype": "e2m1"},
        r"must have \[4, 32\]": {"out_dtype": "e2m1", "out": zeros((4, 64))},
        "must be contiguous": {"out": zeros((64, 4)).T},
        r"must have \[512\]": {"out_scale": zeros((4, 2))},
        "multiple of 16 bytes": {"out_scale": zeros(513)[1:]},
    }.items():
        with pytest.raises(LaunchError, match=words):
            quantize_mx(**{"x": x} | arguments)


def test_pytorch_tensors_and_a_repeated_launch(cupy):
    torch = pytest.importorskip("torch")
    x, scale = torch.randn(200, 384, device="cuda", dtype=torch.bfloat16), torch.ones((), device="cuda")
    zeroulp.assert_exact(quantize_mx(x), "quantize", x=x, recipe=suite.FLOOR, **AS_STORED)
    codes, scales = quantize_mx(x, scale, recipe=suite.NVFP4)
    for _ in range(3):
        scale /= 7
        got = quantize_mx(x, scale, recipe=suite.NVFP4, out=codes, out_scale=scales)
        zeroulp.assert_exact(got, "quantize", x=x, tensor_scale=scale, recipe=suite.NVFP4, **AS_STORED)
