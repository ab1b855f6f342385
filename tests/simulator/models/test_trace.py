"""Traces, held to `predict` for every model."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.dumps.capture import interpret
from zeroulp.conformance.dumps.capture_files import load_capture
from zeroulp.conformance.dumps.readers.tensor_files import serialise
from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.simulator.formats import E4M3, E5M2, bits, round_to, widen
from zeroulp.simulator.matrices import narrow
from zeroulp.simulator.models.model import outline_of
from zeroulp.simulator.models.quantise.lmdeploy_quantize_kv import lmdeploy_quantize_kv
from zeroulp.simulator.models.registry import MODELS
from zeroulp.simulator.oracles import get_oracle

CAPTURED = sorted((Path(zeroulp.conformance.__file__).parent / "data").glob("*_*/*.safetensors"))


def made_up():
    draws = Draws("trace")

    def bell(fmt, *shape):
        return round_to(draws.fine_bell(shape), fmt)

    def int8(*shape):
        return draws.integers(shape, -128, 127).astype(np.int8)

    fp8 = {"a": bell("e4m3", 3, 300), "b": bell("e4m3", 130, 300)}
    rows = {"scale_a": bell("f32", 3, 1), "scale_b": bell("f32", 130, 1)}
    blocks = {"scale_a": bell("f32", 3, 3), "scale_b": bell("f32", 2, 3)}
    wild = {name: draws.sprinkle(bell("e5m2", 4, 96), special_values(E5M2), 60) for name in "ab"}
    half = {"a": bell("f16", 5, 200), "b": bell("f16", 2, 6, 200), "c": bell("f16", 4, 6)}
    half |= {"offsets": np.array([0, 1, 4]), "indices": np.array([4, 0, 0, 2])}
    batch = {"a": int8(3, 4, 40), "b": int8(5, 40), "bias": bell("bf16", 3, 5)}
    batch |= {"scale_a": bell("f32", 3, 4, 1), "scale_b": bell("f32", 5, 1)}
    heads = {"q": bell("f16", 3, 4, 64), "lengths": np.array([70, 0, 330])}
    plain, cache = {name: bell("f16", 400, 2, 64) for name in "kv"}, {}
    for name, x in plain.items():
        names = name, f"{name}_scale", f"{name}_zero"
        cache |= zip(names, lmdeploy_quantize_kv(x, kv_format="u4"), strict=True)
    flash = {"q": bell("f16", 1, 4, 3, 96), "k": bell("f16", 1, 2, 300, 96), "v": bell("f16", 1, 2, 300, 96)}
    linear = {"a": bell("bf16", 2, 1, 3, 150), "b": bell("bf16", 2, 4, 150), "bias": bell("bf16", 4)}
    nvfp4 = {name: bell("e2m1", 3, 150) for name in "ab"}
    nvfp4 |= {f"scale_{name}": bell("e4m3", 3, 10) for name in "ab"}
    return {
        "convert": ("convert", {"x": bell("f32", 2, 3, 4)}, {"out_dtype": "e2m1"}),
        "scalar": ("convert", {"x": np.array(0.1)}, {"out_dtype": "f32"}),
        "sfu": ("sfu", {"x": bell("f32", 3, 3)}, {"op": "ex2.approx.ftz"}),
        "splits": ("gemm", fp8 | blocks, {"split_length": 128, "promote_every": 64, "fused": False}),
        "specials": ("gemm", wild, {"out_dtype": "e4m3"}),
        "dots": ("mma", {"a": fp8["a"], "b": fp8["b"][:3], "c": bell("f16", 3)}, {}),
        "tf32": ("gemm", {name: bell("f32", 3, 20) for name in "ab"}, {"arch": "ampere"}),
        "nvfp4": ("mx_gemm", nvfp4, {"alpha": 0.3, "a_dtype": "e2m1", "b_dtype": "e2m1"}),
        "no_k": ("gemm", {name: x[:, :0] for name, x in fp8.items()}, {}),
        "rows": ("torch.scaled_mm", fp8 | rows, {}),
        "bias": ("torch.scaled_mm", fp8 | rows | {"bias": bell("bf16", 130)}, {}),
        "matmul": ("torch.matmul", {"a": half["a"], "b": half["b"][0]}, {"split_length": 128}),
        "int_mm": ("torch.int_mm", {"a": batch["a"][0], "b": batch["b"]}, {}),
        "dot": ("triton.dot", fp8, {"block_m": 16}),
        "blocks": ("lmdeploy.gemm_fp8", fp8 | blocks, {}),
        "unflushed": ("deepgemm.gemm_fp8", fp8 | blocks, {}),
        "gated": ("lmdeploy.gemm", half, {"k_groups": 2, "splits": 2, "beta": 0.3, "gated_silu": True}),
        "untouched": ("lmdeploy.epilogue", {"partials": bell("f32", 1, 2, 2)}, {}),
        "batch": ("sglang.gemm_int8", batch, {}),
        "window": ("lmdeploy.decode_attention", heads | plain, {"window": 100}),
        "merge": ("lmdeploy.decode_attention", heads | cache, {"kv_format": "u4", "splits": 3}),
        "passes": ("lmdeploy.decode_attention", heads | plain, {"splits": 40, "out_dtype": "f32"}),
        "flash": ("torch.flash_attention", flash, {"causal": True}),
        "flash_whole": ("torch.flash_attention", flash, {"splits": 1}),
        "cudnn": ("torch.cudnn_attention", flash, {"causal": True}),
        "cudnn_split": (
            "torch.cudnn_attention",
            flash | {"q": flash["q"][:, :, :1]},
            {"block_keys": 128, "splits": 2},
        ),
        "attention": ("attention", flash, {"block_keys": 32, "exponent": "fused", "splits": 3}),
        "head_first": (
            "torch.matmul",
            linear,
            {"kernel": "s1688", "split_length": 72, "reduction": "in_place"},
        ),
        "fma_lanes": ("torch.matmul", linear, {"kernel": "gemvx", "lanes": 4, "tile_k": 3}),
        "kv": ("lmdeploy.quantize_kv", {"x": bell("bf16", 3, 2, 96)}, {"kv_format": "e2m1"}),
        "nvfp4_codes": ("quantize", {"x": bell("bf16", 2, 3, 40)}, {"recipe": "torchao.nvfp4"}),
        "weights": ("lmdeploy.quantize_fp8", {"x": bell("bf16", 129, 257)}, {"block": [128, 128]}),
    }


MADE_UP = made_up()


def problem_of(name):
    model, tensors, params = MADE_UP[name]
    return interpret(MODELS[model], tensors, params).problem


def write(name, **more):
    model, tensors, params = MADE_UP[name]
    Path("c.safetensors").write_bytes(
        serialise(tensors | more, {"model": model, "params": json.dumps(params)})
    )
    return "c.safetensors"


def test_every_model_is_tried():
    assert {model for model, _, _ in MADE_UP.values()} == set(MODELS)


@pytest.mark.parametrize("source", [*MADE_UP, *CAPTURED], ids=lambda x: getattr(x, "stem", x))
def test_a_trace_ends_in_what_predict_gives(source):
    problem = problem_of(source) if source in MADE_UP else load_capture(source).problem
    want = problem.predict(get_oracle())
    for flat in {0, want["out"].size * 4 // 7, want["out"].size - 1}:
        index = tuple(map(int, np.unravel_index(flat, want["out"].shape)))
        steps, outputs = problem.trace(index)
        assert [output.tensor for output in outputs] == list(problem.model.outputs)
        for tensor, at, value in outputs:
            assert value.tobytes() == want[tensor][at].tobytes()
        np.testing.assert_equal(steps[-1]["value"], widen(want["out"][index]))
        rounds = problem.model.name not in ("lmdeploy.quantize_kv", "torch.int_mm")
        if steps[-1]["op"] == "store" and len(steps) > 1 and rounds:
            stored = narrow(np.array(steps[-2]["value"], np.float32), steps[-1]["format"])
            np.testing.assert_equal(steps[-1]["value"], widen(stored))


@pytest.mark.parametrize("name", MADE_UP)
def test_an_outline_computes_nothing_and_is_that_of_the_outputs(name):
    problem = problem_of(name)
    if problem.model.on_request:
        problem = problem.with_params(partials=True)
    if problem.model.plan:
        assert problem.outline(None) == outline_of(problem.predict(get_oracle()))
    else:
        assert problem.model.name == "mma"


def test_a_step_tells_what_it_cut():
    a, b = np.zeros((2, 1, 64), E4M3.dtype)
    a[0, :3], b[0, :3] = [256, 1.125, 8], [256, 1, 1]  # the grid is 2^(16 - 13), so 1.125 goes and 8 stays
    a[0, 32], b[0, 32] = 256, 256  # the carry then pushes 8 off the sum
    first, second = MODELS["gemm"].bind({"a": a, "b": b}, {}).trace((0, 0)).steps
    keys = "k", "exponent", "terms_cut", "term_bits_lost", "sum_bits_lost", "lost", "value"
    assert [first[key] for key in keys] == [[0, 31], 16, 1, 6, 0, 1.125, 65544]
    assert [second[key] for key in keys] == [[32, 63], 16, 0, 0, 1, 8, 131072]


def test_steps_name_the_k_that_they_take():
    problem = problem_of("gated")
    a, b = widen(problem.inputs["a"][2]), widen(problem.inputs["b"][1])
    steps = [step for step in problem.trace((3, 1)).steps if step["op"] == "mma"]
    assert sum(step["k"][1] + 1 - step["k"][0] for step in steps) == 2 * 200
    for before, step in zip([None, *steps], steps, strict=False):
        ks, start = slice(step["k"][0], step["k"][1] + 1), 0 if step["starts_chain"] else before["value"]
        products = a[ks] * b[{"gate": 2, "value": 3}[step["lane"]], ks]
        assert step["value"] + step["lost"] == start + products.sum()


def test_scales_are_named_and_belong_to_the_batch():
    problem = problem_of("batch")
    total, scales, *_ = problem.trace((2, 1, 4)).steps
    assert total["value"] == widen(problem.inputs["a"][2, 1]) @ widen(problem.inputs["b"][4])
    assert dict(zip(scales["names"], scales["operands"], strict=True)) == {
        "scale_a": problem.inputs["scale_a"][2, 1, 0],
        "scale_b": problem.inputs["scale_b"][4, 0],
    }


def test_attention_gives_tiles_then_the_splits_that_predict_gives():
    problem = problem_of("merge")
    want = replace(problem, params={**problem.params, "partials": True}).predict(get_oracle())
    steps = problem.trace((2, 3, 5)).steps
    assert [step["op"] for step in steps] == ["tile", "tile", "split"] * 3 + ["merge", "store"]
    assert [step["tokens"] for step in steps[6:9]] == [[320, 329], [256, 319], [256, 329]]
    for slot in range(3):
        first, last, split = steps[3 * slot : 3 * slot + 3]
        assert split["value"] == want["partial_o"][2, 3, slot, 5]
        assert split["sum"] == last["sum"] == want["partial_l"][2, 3, slot]
        assert split["maximum"] == max(first["top_score"], last["top_score"]) == want["partial_m"][2, 3, slot]


@pytest.mark.parametrize("name", MADE_UP)
def test_text_fits_100_columns_and_json_is_strict(cli, name):
    at = f"[{', '.join(['-1'] * problem_of(name).predict(get_oracle())['out'].ndim)}]"
    text, document = (
        cli("trace", write(name), "--at", at),
        cli("trace", write(name), "--at", at, "--json").json,
    )
    assert (text.code, text.err) == (0, "")
    assert max(map(len, text.out.splitlines())) <= 100
    assert f"oracle    {document['outputs'][0]['want']} " in text.out
    assert "captured" not in text.out


def test_the_captured_value_and_its_distance(cli):
    out = problem_of("blocks").predict(get_oracle())["out"]
    bits(out)[1, 129] += 3
    bits(out)[2, 0] = 0x7FFF
    file = write("blocks", out=out)
    for at, ulps, words in (
        ("0,0", 0, "the same bits"),
        ("1,129", 3, "3 ULPs apart"),
        ("2,0", None, "other bits"),
    ):
        done = cli("trace", file, "--at", at)
        assert done.code == 0
        assert done.out.endswith(f": {words}\n")
        assert cli("trace", file, "--at", at, "--json").json["outputs"][0]["ulps"] == ulps


@pytest.mark.parametrize("at", ["", "1", "3,0", "0,-131", "0,0,0", "a,b", "1.5,2", "0,", "9" * 5000 + ",0"])
def test_a_bad_index_is_told_the_range(cli, at):
    done = cli("trace", write("blocks"), "--at", at)
    assert (done.code, done.out) == (2, "")
    assert done.err.endswith("which is [3, 130]; give one from 0,0 to 2,129\n")


def test_bad_inputs_are_refused_before_they_are_narrowed(cli):
    done = cli("trace", write("window", lengths=np.array([70, 0, 300])), "--at", "0,0,0")
    assert done.code == 2
    assert "lengths add up to 370" in done.err
