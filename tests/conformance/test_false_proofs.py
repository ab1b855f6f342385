"""A cause is proved only where the outputs could have refuted it, and a hint counts honestly."""

from pathlib import Path

import numpy as np
import pytest

import zeroulp
from benchmarks.false_proofs import trial
from zeroulp.conformance.dumps.readers.tensor_files import open_tensors
from zeroulp.conformance.families.matmul.inputs import fp8, halves
from zeroulp.simulator import round_to
from zeroulp.simulator.formats import bits, widen

DATA = Path(__file__).parents[1] / "data" / "diagnosis"


def causes(got, model, **arguments):
    with pytest.raises(zeroulp.MismatchError) as raised:
        zeroulp.assert_exact(got, model, **arguments)
    return raised.value.result["causes"]


def proved(found):
    return [cause["text"] for cause in found if cause["proved"]]


def stored(name):
    file = open_tensors(DATA / f"{name}.safetensors")
    return {tensor: file.read(tensor) for tensor in file.entries}


def ones(dtype, *shape):
    return round_to(np.ones(shape), dtype)


@pytest.mark.parametrize("index", range(64))
def test_random_damage_proves_nothing(index):
    found = trial(0, index).causes
    assert (found[0].kind, [cause.text for cause in found if cause.proved]) == ("unknown", [])


def test_seventy_damaged_single_outputs_prove_nothing():
    draw = np.random.default_rng(0)
    for index in range(70):
        dtype, out_dtype = ("e4m3", "f16")[index % 2], ("bf16", "f32", "f16", "e4m3", "e5m2")[index % 5]
        x = {side: round_to(draw.normal(size=(1, 32)), dtype) for side in "ab"}
        got = zeroulp.predict("gemm", **x, out_dtype=out_dtype)
        bits(got)[...] ^= 1 << int(draw.integers(8 * got.itemsize) if index % 3 else 0)
        assert not proved(causes(got, "gemm", **x, b_layout="nk"))


@pytest.mark.parametrize("k", [128, 135])
def test_ones_with_seven_values_of_k_dropped_give_hints_and_advice(k):
    a, b = ones("f16", 16, k), ones("f16", 24, k)
    found = causes(zeroulp.predict("gemm", a=a[:, 7:], b=b[:, 7:]), "gemm", a=a, b=b)
    assert not proved(found)
    assert "random inputs" in found[0]["text"]
    assert found[1]["text"].startswith("would be exact if")


def test_ones_with_a_compounded_scale_prove_no_missing_store():
    scale_a = np.float32([2, 4]).repeat(128)[:, None]
    x = {"a": ones("e4m3", 256, 128), "b": ones("e4m3", 128, 128), "scale_b": np.ones((1, 1), np.float32)}
    got = zeroulp.predict(
        "gemm", **x, scale_a=np.where(scale_a == 4, 8, scale_a), scaling="block", out_dtype="bf16"
    )
    assert not proved(causes(got, "gemm", **x, scale_a=scale_a, scaling="block", b_layout="nk"))


def test_faults_that_fit_many_values_equally_are_hints_until_the_inputs_part_them():
    x = halves.ordinary("f16", 16, 24, 128)
    alike = {side: np.tile(x[side][:, :32], 4) for side in "ab"}

    def without_a_step(inputs):
        return zeroulp.predict("gemm", **{side: inputs[side][:, :96] for side in "ab"}, out_dtype="bf16")

    found = causes(without_a_step(alike), "gemm", **alike)
    assert (proved(found), "unrelated faults fit" in found[0]["text"]) == ([], True)
    assert "k_tail" in [cause["kind"] for cause in found]
    assert proved(causes(without_a_step(x), "gemm", **x)) == ["exact if K from 96 to 127 is dropped"]


def test_an_output_scale_is_a_gain_and_no_other_format():
    x = stored("output_scale_ignored")
    inputs = {name: x[name] for name in ("a", "b", "scale_a", "scale_b")}
    found = causes(x["right"], "torch.scaled_mm", **inputs, b_layout="nk")
    assert proved(found) == ["exact if the result is multiplied by 0.5"]


def test_a_fault_that_explains_an_odd_gain_is_proved():
    x = fp8.ordinary(20, 24, 128) | {"scale_a": np.float32([0.3719]), "scale_b": np.float32([0.0123])}
    got = zeroulp.predict("torch.scaled_mm", **x | {"scale_a": np.float32([1])})
    assert proved(causes(got, "torch.scaled_mm", **x)) == ["exact if A's scales are ignored"]


def test_a_correct_quantiser_is_not_accused():
    x = stored("quant_triton")
    (recipe,) = causes((x["out"], x["out_scale"]), "lmdeploy.quantize_fp8", x=x["x"])
    assert (recipe["legal"], recipe["proved"]) == (True, True)
    blocks = x["x"].astype(np.float64).reshape(32, 8, 128)
    in_float64 = round_to(blocks * 448 / abs(blocks).max(axis=2, keepdims=True), "e4m3").reshape(32, -1)
    unknown, *hints = causes((in_float64, x["out_scale"]), "lmdeploy.quantize_fp8", x=x["x"])
    assert (unknown["kind"], [hint["legal"] for hint in hints]) == ("unknown", [True])
    assert "only 34 of the 32,768" in hints[0]["text"]


@pytest.mark.parametrize("out_dtype", ["e4m3", "bf16"])
def test_a_few_outputs_one_step_low_are_no_truncation(out_dtype):
    x = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32)
    got = zeroulp.predict("convert", x=x, out_dtype=out_dtype)
    bits(got).reshape(-1)[np.flatnonzero(np.abs(widen(got)) > np.abs(x))[::200]] -= 1
    assert [cause["legal"] for cause in causes(got, "convert", x=x)] == [False, True]


@pytest.mark.parametrize(
    ("dropped", "words"),
    [(7, "k = 7 is"), (slice(16, 32), "K from 16 to 31 is"), (slice(96, None), "the last 4 of K are")],
)
def test_a_cause_counts_k_as_the_user_does_though_the_kernel_reorders_it(dropped, words):
    x = {side: fp8.ordinary(16, 24, 100)[side] for side in "ab"} | {"block_m": 16}
    short = x["a"].copy()
    short[:, dropped] = 0
    got = zeroulp.predict("triton.dot", **x | {"a": short})
    assert proved(causes(got, "triton.dot", **x)) == [f"exact if {words} dropped"]
