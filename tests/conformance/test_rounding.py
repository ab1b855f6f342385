"""`within_rounding`: no correct order may get false, and no error far beyond rounding may get true."""

import json
from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.compare import compare
from zeroulp.conformance.diagnosis.engine import with_rounding
from zeroulp.conformance.families.matmul.inputs import fp8, halves, int8
from zeroulp.conformance.families.registry import family_of
from zeroulp.conformance.results import Result
from zeroulp.conformance.results_file import read_results
from zeroulp.conformance.suites import attention
from zeroulp.reports.text import describe
from zeroulp.simulator import round_to
from zeroulp.simulator.formats import widen
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import get_oracle

DATA = Path(__file__).parents[1] / "data"
FLASH, DECODE = "torch.flash_attention", "lmdeploy.decode_attention"


def weighed(out, model, **arguments):
    """Every output is held to the bound, even where it is the model's."""
    model, got = get_model(model), {"out": out}
    tensors = {name: arguments.pop(name) for name in model.inputs if name in arguments}
    want = {"out": np.where(widen(out) == 1, 2, 1).astype(out.dtype)}
    result = compare(Result("", model.name, "error", "capture"), got, want)
    return with_rounding(result, got, want, model.bind(tensors, arguments), family_of(model), get_oracle())


def normal(dtype, *shape, mean=0.0, spread=1.0):
    return round_to(np.random.default_rng(shape).normal(mean, spread, shape), dtype)


def operands(dtype, k, mean=0.0):
    return {"a": normal(dtype, 12, k, mean=mean), "b": normal(dtype, 20, k, mean=mean)}


def products(x):
    return widen(x["a"])[:, None] * widen(x["b"])


def running_sum(terms, dtype):
    total = round_to(terms[..., 0], dtype)
    for term in np.moveaxis(terms, -1, 0)[1:]:
        total = round_to(widen(total) + term, dtype)
    return total


@pytest.mark.parametrize("mean", [0, 3])
@pytest.mark.parametrize(("dtype", "out_dtype"), [("f16", "f32"), ("bf16", "bf16"), ("f16", "e5m2")])
def test_any_order_of_float32_additions_is_within(dtype, out_dtype, mean):
    x = operands(dtype, 200, mean)
    terms = products(x)
    for ordered in (terms[..., ::-1], np.sort(terms), -np.sort(-terms)):
        out = round_to(running_sum(ordered, "f32"), out_dtype)
        assert weighed(out, "gemm", **x, out_dtype=out_dtype).within_rounding is True


@pytest.mark.parametrize("arch", ["volta", "turing", "ampere", "hopper"])
def test_a_tensor_core_that_cuts_every_small_product_away_is_within(arch):
    a, b = np.ones((2, 1, 1024), np.float16)
    a[:, 1:], b[:, 1:] = 2.0**-12, 2.0**-11 * (1 - 2.0**-11)
    out = zeroulp.predict("gemm", a=a, b=b, arch=arch)
    assert weighed(out, "gemm", a=a, b=b).within_rounding is True


@pytest.mark.parametrize("mean", [0, 2])
@pytest.mark.parametrize("ran", [{}, {"instruction": "mma"}, {"arch": "ada"}, {"split_length": 256}])
@pytest.mark.parametrize("assumed", [{}, {"promote_every": 128}, {"instruction": "mma"}])
def test_narrow_accumulators_are_within(assumed, ran, mean):
    x = operands("e4m3", 1024, mean)
    assert weighed(zeroulp.predict("gemm", **x, **ran), "gemm", **x, **assumed).within_rounding is True


def test_a_narrow_accumulator_that_takes_the_positive_terms_first_is_not_accused():
    x = {"a": normal("e4m3", 1, 4096), "b": normal("e4m3", 1, 4096)}
    order = np.argsort(-products(x)[0, 0])
    out = zeroulp.predict("gemm", **{side: x[side][:, order] for side in "ab"})
    assert weighed(out, "gemm", **x).within_rounding is not False


@pytest.mark.parametrize("mean", [0, 3])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_splits_and_a_bias_kept_in_the_outputs_format_are_within(dtype, mean):
    x, bias = operands(dtype, 1024, mean), normal(dtype, 20, spread=30)
    splits = widen(round_to(products(x).reshape(12, 20, 8, 128).sum(axis=-1), dtype))
    out = round_to(widen(running_sum(splits, dtype)) + widen(bias), dtype)
    assert weighed(out, "gemm", **x, bias=bias, out_dtype=dtype).within_rounding is True
    assert weighed(out.astype(np.float32), "gemm", **x, bias=bias).within_rounding is False


def test_float32_operands_may_be_cut_or_kept_but_not_narrowed_to_bf16():
    x = operands("f32", 8, mean=3)
    for out in (zeroulp.predict("gemm", **x), products(x).sum(axis=-1).astype(np.float32)):
        assert weighed(out, "gemm", **x).within_rounding is True
    narrowed = zeroulp.predict("gemm", **{side: round_to(x[side], "bf16") for side in "ab"})
    assert weighed(narrowed, "gemm", **x).within_rounding is False


def heads(dtype, spread=1.0):
    shapes = {"q": (1, 2, 40, 96), "k": (1, 1, 70, 96), "v": (1, 1, 70, 96)}
    draw = np.random.default_rng(0)
    return {name: round_to(draw.normal(0, spread, shape), dtype) for name, shape in shapes.items()}


PROBLEMS = {
    "blocks": ("lmdeploy.gemm_fp8", lambda: fp8.ordinary((5, 0, 9), 136, 400), {}),
    "int8": ("sglang.gemm_int8", lambda: int8.ordinary(9, 24, 300, "bf16", int8.TENSORS, 2), {}),
    "silu": (
        "lmdeploy.gemm",
        lambda: halves.ordinary("f16", (9, 3), 24, 300, "f16", indexed=True, scale_bias=True),
        {"splits": 3, "alpha": 0.7, "beta": 2.0, "gated_silu": True},
    ),
    "partials": ("lmdeploy.epilogue", lambda: {"partials": normal("f32", 5, 9, 24)}, {}),
    "flash": (FLASH, lambda: heads("bf16"), {"causal": True}),
    "cache": (DECODE, lambda: attention.ordinary("f16", "f16", 64, (9, 150), (4, 2)), {"splits": 2}),
    "u4": (DECODE, lambda: attention.ordinary("f16", "u4", 64, (130, 3), (4, 2)), {"kv_format": "u4"}),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_model_and_float64_are_within_and_one_wrong_output_is_found(name):
    model, inputs, params = PROBLEMS[name]
    x = inputs() | params
    out = zeroulp.predict(model, **x)
    for right in (out, round_to(get_model(model).float64(**x), out.dtype)):
        assert weighed(right, model, **x).within_rounding is True
    index = np.unravel_index(np.abs(widen(out)).argmax(), out.shape)
    for wrong in (widen(out[index]) * 0.8, np.nan, np.inf):
        out[index] = wrong
        result = weighed(out, model, **x)
        assert (result.within_rounding, result.unexplained.count) == (False, 1)
        assert result.unexplained.index == list(index)


@pytest.mark.parametrize("spread", [1, 3])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_attention_that_rounds_its_queries_scores_or_probabilities_is_not_accused(dtype, spread):
    x, scale = heads(dtype, spread), 96**-0.5
    q, k, v = (widen(x[name]) for name in "qkv")

    def kept(values):
        return widen(round_to(values, dtype))

    for scores in (q @ k.mT * scale, kept(q * scale) @ k.mT, kept(kept(q @ k.mT) * scale)):
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        out = round_to(kept(weights / weights.sum(axis=-1, keepdims=True)) @ v, dtype)
        assert weighed(out, FLASH, **x).within_rounding in ((True,) if spread == 1 else (True, None))


def test_attention_without_one_key_or_with_another_scale_is_beyond():
    x = heads("bf16")
    short = zeroulp.predict(FLASH, q=x["q"], k=x["k"][:, :, 1:], v=x["v"][:, :, 1:])
    for out in (short, zeroulp.predict(FLASH, **x, scale=1.05 * 96**-0.5)):
        assert weighed(out, FLASH, **x).within_rounding is False


def test_whole_numbers_have_no_rounding():
    x = {side: int8.ordinary(9, 24, 300)[side] for side in "ab"}
    out = zeroulp.predict("torch.int_mm", **x)
    out[3, 4] += 1
    assert weighed(out, "torch.int_mm", **x).unexplained.index == [3, 4]


def test_no_bound_is_known_for_infinite_inputs_an_f16_accumulator_or_a_conversion():
    x = operands("f16", 64)
    out = zeroulp.predict("gemm", **x)
    assert weighed(out, "gemm", **x, accumulator="f16").within_rounding is None
    assert weighed(out, "convert", x=out, out_dtype="f32").within_rounding is None
    x["a"][0, 0] = np.inf
    assert weighed(out, "gemm", **x).within_rounding is None
    out[1, 0] += 1
    assert weighed(out, "gemm", **x).within_rounding is False


def test_a_bound_as_wide_as_the_outputs_vouches_for_no_large_error():
    x = operands("e4m3", 8192)
    out = zeroulp.predict("gemm", **x)
    assert weighed(out, "gemm", **x).within_rounding is True
    assert weighed(out[::-1], "gemm", **x).within_rounding is None


def test_a_large_failure_stops_counting():
    x = {"a": normal("f16", 300, 16), "b": normal("f16", 1100, 16)}
    result = weighed(zeroulp.predict("gemm", **x) + 1, "gemm", **x)
    assert f"no rounding explains {result.unexplained.count:,} or more of the outputs" in describe(result)[1]


def test_a_correct_kernel_without_a_model_is_no_pass_and_is_pointed_to_verify(cli, tmp_path):
    dump = DATA / "diagnosis" / "flash_triton.safetensors"
    done = cli("check", dump, "--model", FLASH, "--set", "causal=true", "--out", tmp_path)
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert (done.code, result["status"], result["within_rounding"]) == (1, "differs", True)
    first = done.out.splitlines()[2].strip()
    assert first.startswith("rounding: ")
    for shown in (first, (tmp_path / "index.html").read_text()):
        assert "probably a kernel that we do not model" in shown
        assert "zeroulp.verify" in shown


def test_an_error_among_roundings_is_named_and_gets_no_legal_hint():
    x = operands("f16", 256)
    out = products(x).sum(axis=-1).astype(np.float32)
    out[5, 7] += 0.01
    with pytest.raises(
        zeroulp.MismatchError, match=r"no rounding explains 1 of the outputs: out\[5, 7\]"
    ) as raised:
        zeroulp.assert_exact(out, "gemm", **x)
    assert raised.value.result["within_rounding"] is False
    assert not [cause for cause in raised.value.result["causes"] if "another order" in cause["text"]]


def test_results_stored_without_the_field_say_nothing_of_rounding():
    _, document = read_results(DATA / "results_1.json")
    for result in document.results:
        assert result.within_rounding is None
        assert not [line for line in describe(result) if line.startswith("rounding")]
