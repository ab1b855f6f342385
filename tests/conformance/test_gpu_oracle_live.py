"""The oracle on a real GPU. Skipped elsewhere."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance import gpu_oracle
from zeroulp.conformance.families.matmul.inputs import fp8
from zeroulp.conformance.gpu_oracle import choose_oracle, predict_with
from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.suites import all_cases
from zeroulp.conformance.suites import gpu_oracle as suite
from zeroulp.device import DeviceUnavailable
from zeroulp.simulator.formats import BF16, E4M3, E5M2
from zeroulp.simulator.models.registry import get_model

pytestmark = pytest.mark.usefixtures("cupy")
MODEL = "lmdeploy.gemm_fp8"
PRODUCTS = {MODEL, "lmdeploy.gemm", "sglang.gemm_int8", "torch.scaled_mm", "torch.matmul", "torch.int_mm"}
CASES = [case for case in all_cases() if case.model in PRODUCTS and "multicast" not in case.name]


@pytest.fixture
def agree(same_bits):
    def check(problem, name="gpu", **chosen):
        predict = partial(problem.predict, **chosen)
        got, ran = predict_with(choose_oracle(name), predict)
        same_bits(got["out"], predict(choose_oracle("cpu"))["out"])
        return ran

    return check


@pytest.mark.parametrize("name", suite.distinct_cores())
def test_more_hard_steps(name, live):
    core = suite.distinct_cores()[name]
    for seed in range(1, 5):
        case = replace(suite.chain_case(name, core), inputs=partial(suite.chain_inputs, core, 64, seed))
        assert (result := live(case)).status == "exact", (result.message, result.first[:2])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_models_give_the_bits_of_the_cpu_form(case, agree):
    assert agree(case.problem(case.inputs())) == "gpu"


@pytest.mark.parametrize("out_dtype", ["f16", "bf16", "e4m3", "e5m2"])
def test_strides_and_chosen_rows(out_dtype, agree):
    draws = Draws(out_dtype)
    x = {"a": draws.floats((70, 400), -9, 3, E4M3)[::-1, ::2], "b": draws.floats((200, 90), -9, 3, E5M2).T}
    x |= {"scale_a": draws.floats((70, 1), -9, 9), "scale_b": draws.floats((90, 1), -9, 9)}
    params = {"out_dtype": out_dtype, "split_length": 128, "promote_every": 64, "b_layout": "nk"}
    problem = get_model("gemm").bind(x | {"bias": draws.floats((90,), -3, 3, BF16)}, params)
    for chosen in ({}, {"rows": [5, 0, 69, 5], "cols": slice(3, 80)}, {"rows": 7, "cols": [-1]}):
        assert agree(problem, **chosen) == "gpu"


def test_it_works_in_bands_when_memory_is_short(cupy, agree, monkeypatch):
    def limit_to(size, unlimited=cupy.cuda.MemoryPool):
        def limited():
            (pool := unlimited()).set_limit(size)
            return pool

        monkeypatch.setattr(cupy.cuda, "MemoryPool", limited)

    problem = get_model(MODEL).bind(fp8.ordinary(301, 270, 300), {})
    monkeypatch.setattr(gpu_oracle, "LARGE_PRODUCT", 1)
    limit_to(301 * 270 * 4)  # room for one of the several matrices of sums
    assert agree(problem, "auto") == "gpu"
    limit_to(512)
    assert agree(problem, "auto") == "cpu"
    with pytest.raises(DeviceUnavailable, match="memory is full"):
        agree(problem)


def test_the_callers_stream_device_and_memory_are_left_alone(cupy, fp8):
    pool = cupy.get_default_memory_pool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        before = cupy.cuda.runtime.getDevice(), pool.total_bytes(), cupy.cuda.get_allocator()
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)  # work on it would not run
        out = zeroulp.predict(MODEL, **fp8, oracle="gpu")
        stream.end_capture()
        assert cupy.cuda.get_current_stream().ptr == stream.ptr
        assert (cupy.cuda.runtime.getDevice(), pool.total_bytes(), cupy.cuda.get_allocator()) == before
    assert type(out) is np.ndarray
    zeroulp.assert_exact(out, MODEL, **fp8, oracle="numpy")
