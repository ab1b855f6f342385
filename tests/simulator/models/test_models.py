import tracemalloc

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.bench.inputs import fp8_problem
from zeroulp.conformance.dumps.capture_files import load_capture
from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.suites import gemm_fp8 as suite
from zeroulp.conformance.verdict import check_capture
from zeroulp.simulator import InputError, add, chain, fma, gemm, lmdeploy_gemm_fp8, mul, torch_scaled_mm
from zeroulp.simulator.formats import bits, widen
from zeroulp.simulator.oracles import get_oracle


@pytest.mark.parametrize("oracle", ["numpy", "cpu"])
def test_captures_of_real_kernels_are_exact(captures, oracle):
    paths = [*captures.glob("*/*"), *suite.DATA.glob("*/*.safetensors")]
    assert len(paths) >= 42
    for path in paths:
        assert check_capture("", load_capture(path), get_oracle(oracle)).status == "exact", path


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("gemm/cublas_f16_k4096", {"split_length": 4096}),
        ("gemm/triton_e4m3_e4m3_promote64_k512", {"promote_every": 128}),
        ("torch_scaled_mm/tensor_fast_f32_k512", {"fast_accum": False}),
        ("convert/f32_to_e4m3", {"saturate": False}),
    ],
)
def test_a_wrong_parameter_shows(captures, name, wrong):
    capture = load_capture(captures / f"{name}.safetensors", overrides=wrong)
    assert check_capture("", capture, get_oracle()).status == "differs"


def test_each_split_restarts_promotion(fp8, same_bits):
    a, b = fp8["a"], fp8["b"]
    parts = [chain(a[:, i:j], b[:, i:j]) for i, j in ((0, 64), (64, 128), (128, 160), (160, 224), (224, 272))]
    want = add(add(add(parts[0], parts[1]), parts[2]), add(parts[3], parts[4]))
    same_bits(gemm(a, b, promote_every=64, split_length=160), want)


def test_scale_orders_and_fusion(fp8, same_bits):
    a, b = fp8["a"], fp8["b"]
    u, v, total = Draws(1).floats((5, 1), -2, 2), Draws(2).floats((136, 1), -2, 2), chain(a, b)
    same_bits(gemm(a, b, u, v), mul(total, mul(u, v.T)))
    same_bits(gemm(a, b, u, v, scale_order="a_first"), mul(mul(total, u), v.T))
    same_bits(gemm(a, b, u, v, scale_order="b_first"), mul(mul(total, v.T), u))
    fused = unfused = np.float32(0)
    for j in range(3):
        part = chain(a[:, 128 * j : 128 * j + 128], b[:, 128 * j : 128 * j + 128])
        u, v = fp8["scale_a"][:, j, None], fp8["scale_b"][np.arange(136) // 128, j]
        fused, unfused = fma(mul(part, u), v, fused), add(mul(mul(u, v), part), unfused)
    same_bits(gemm(**fp8, scale_order="a_first"), fused)
    same_bits(gemm(**fp8, fused=False), unfused)


@pytest.mark.parametrize("rows", [300, (0, 140, 0, 160)], ids=["dense", "grouped"])
def test_chosen_rows_and_columns(rows, same_bits):
    x = suite.ordinary(rows, 300, 200)
    whole = lmdeploy_gemm_fp8(**x)
    same_bits(
        lmdeploy_gemm_fp8(**x, rows=[299, 3, 3, -160], cols=slice(120, None, 7)),
        whole[[299, 3, 3, 140], 120::7],
    )
    same_bits(zeroulp.predict("lmdeploy.gemm_fp8", **x, rows=0, cols=[200]), whole[:1, 200:201])
    with pytest.raises(InputError, match="rows 0 to 299"):
        lmdeploy_gemm_fp8(**x, rows=[300])


def test_scales_that_could_mean_two_things():
    x = suite.ordinary(3, 1, 64)
    with pytest.raises(InputError, match="row or block"):
        torch_scaled_mm(**x)
    assert torch_scaled_mm(**x, scaling="row").shape == (3, 1)
    one_block = suite.ordinary(1, 64, 128)  # scales of [1, 1], which a tensor's are not
    assert torch_scaled_mm(**one_block).tobytes() == torch_scaled_mm(**one_block, scaling="block").tobytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"promote_every": 48}, "multiple of the step's 32"),
        ({"promote_every": 0}, "positive multiple"),
        ({"promote_every": 256}, "span two blocks"),
        ({"promote_every": True}, "whole number"),
        ({"fused": "maybe"}, "true or false"),
        ({"out_dtype": "u8"}, "f32 | f16"),
        ({"arch": "ampere"}, "not modelled"),
        ({"scale_b": None}, "both scale_a and scale_b"),
        ({"scale_a": np.full((5, 3), 0.1)}, "f32 cannot"),
        ({"scale_a": np.ones((3, 5), np.float32)}, r"\[5, 3\] and \[2, 3\]"),
        ({"a": np.ones((5, 272), np.float16)}, "a is f16 and b is e4m3"),
    ],
)
def test_bad_arguments(fp8, change, message):
    with pytest.raises(InputError, match=message):
        gemm(**fp8 | change)


@pytest.mark.parametrize("offsets", [[0, 4, 3, 6], [1, 2, 3, 6], [0, 2, 3, 5], [0, 6], [0.0, 1, 2, 6], None])
def test_bad_offsets(offsets):
    with pytest.raises(InputError, match="offsets"):
        lmdeploy_gemm_fp8(**suite.ordinary((1, 2, 3), 8, 32) | {"offsets": offsets})


def test_memory_stays_within_four_times_the_float32_size(monkeypatch):
    monkeypatch.setenv("ZEROULP_THREADS", "2")
    x = fp8_problem(1024, 1024, 1024)
    lmdeploy_gemm_fp8(**x, rows=0)
    tracemalloc.start()
    lmdeploy_gemm_fp8(**x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * (3 * 1024**2 * 4)


def test_the_hard_cases_are_hard():
    def changed(x, **wrong):
        right = gemm(**x, ftz=True)
        return np.mean(bits(gemm(**x, **{"ftz": True} | wrong)) != bits(right))

    assert changed(suite.cancellation(), fused=False) > 0.9
    assert changed(suite.subnormals(), ftz=False) > 0.3
    assert changed(suite.outliers(), promote_every=32) > 0.5
    assert np.mean(bits(gemm(**suite.ties())) & 0xFFFF == 0x8000) > 0.1
    special = widen(lmdeploy_gemm_fp8(**suite.specials()))
    assert min(kind.sum() for kind in (np.isnan(special), np.isinf(special), np.isfinite(special))) > 100
