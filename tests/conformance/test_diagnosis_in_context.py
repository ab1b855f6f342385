"""Faults that depend on a legal variant, on storage, on launch order, or on a user's own model."""

import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.dumps.readers.tensor_files import open_tensors
from zeroulp.conformance.families.matmul.inputs import fp8, halves
from zeroulp.conformance.suites import attention
from zeroulp.simulator import Model, add, chain, fma, mul, round_to
from zeroulp.simulator.formats import bits

DATA = Path(__file__).parents[1] / "data" / "diagnosis"
DECODE, ALL = "lmdeploy.decode_attention", slice(None)


def failure(got, model, **arguments):
    with pytest.raises(zeroulp.MismatchError) as raised:
        zeroulp.assert_exact(got, model, **arguments)
    return raised.value.result


def proof(got, model, **arguments):
    causes = failure(got, model, **arguments)["causes"]
    assert causes[0]["proved"], causes
    return causes[0]["kind"], causes[0]["text"]


def stored(name):
    file = open_tensors(DATA / f"{name}.safetensors")
    return {tensor: file.read(tensor) for tensor in file.entries}


@pytest.mark.parametrize(
    ("name", "kind", "words", "is_proved"),
    [
        ("causal_row_divided", "length_or_head", "that of query i / 2", True),
        ("merge_log_base", "merge_weights", "log2 taken for the natural logarithm", False),
        ("tensor_scale_read_per_row", "scale_index", "each row and each column has its own gain", False),
    ],
)
def test_public_bugs_are_named(cli, name, kind, words, is_proved):
    (result,) = cli("check", DATA / f"{name}.safetensors", "--json").json["results"]
    cause = next(cause for cause in result["causes"] if cause["kind"] != "unknown")
    assert (result["within_rounding"], cause["kind"]) == (False, kind)
    assert words in cause["text"]
    assert cause["proved"] or not is_proved


@pytest.mark.parametrize("model", ["gemm", "torch.scaled_mm"])
def test_another_instruction_is_a_legal_difference(cli, model):
    (result,) = cli("check", DATA / "blockfp8_m16.safetensors", "--model", model, "--json").json["results"]
    cause = result["causes"][0]
    assert (cause["proved"], cause["legal"], result["within_rounding"]) == (True, True, True)
    assert "instruction=mma" in cause["text"]


def test_tritons_low_tiles_are_a_legal_difference():
    x = {side: fp8.ordinary(16, 24, 256)[side] for side in "ab"}
    kind, text = proof(zeroulp.predict("triton.dot", **x, block_m=16), "triton.dot", **x)
    assert (kind, "block_m=16" in text) == ("reduction_order", True)


def test_a_local_fault_is_found_beside_a_legal_variant():
    x, ran = fp8.ordinary(32, 40, 384), {"instruction": "mma", "out_dtype": "bf16"}
    got, stale = zeroulp.predict("gemm", **x, **ran), x["scale_a"][:, [0, 1, 1]]
    got[8:16] = zeroulp.predict("gemm", **x | {"scale_a": stale}, **ran)[8:16]
    kind, text = proof(got, "gemm", **x)
    assert (kind, "instruction=mma" in text, "rows 8 to 15" in text) == ("stale_scale", True, True)


@pytest.mark.parametrize("out_dtype", ["f32", "bf16"])
def test_moved_outputs_are_found_beside_a_legal_variant(out_dtype):
    x = fp8.ordinary(24, 40, 64) | {"scaling": "block"}
    got = zeroulp.predict("gemm", **x, instruction="mma", out_dtype=out_dtype)[:, np.arange(40) ^ 1]
    kind, text = proof(got, "gemm", **x)
    assert (kind, "column i xor 1" in text, "instruction=mma" in text) == ("permutation", True, True)


@pytest.mark.parametrize("instruction", ["wgmma", "mma"])
def test_zeros_at_an_edge_are_not_blamed_on_the_scales(instruction):
    x = fp8.ordinary(16, 136, 256)
    got = zeroulp.predict("gemm", **x, instruction=instruction)
    got[:, -8:] = 0
    causes = failure(got, "gemm", **x)["causes"]
    assert "ragged_edge" in [cause["kind"] for cause in causes]
    assert {cause["kind"] for cause in causes if cause["proved"]} <= {"ragged_edge"}


@pytest.mark.parametrize("count", [1, 9, 40])
def test_stray_outputs_beside_a_legal_variant_prove_nothing(count):
    x, draw = {side: fp8.ordinary(24, 40, 64)[side] for side in "ab"}, np.random.default_rng(0)
    got = zeroulp.predict("gemm", **x, instruction="mma", out_dtype="bf16")
    bits(got).reshape(-1)[draw.choice(got.size, count)] ^= 1 << draw.integers(0, 8, count, np.uint16)
    assert not [cause for cause in failure(got, "gemm", **x)["causes"] if cause["proved"]]


def test_a_wrong_merge_is_found_where_the_splits_were_not_given():
    x = stored("merge_log_base")
    causes = failure(x["out"], DECODE, **{name: x[name] for name in ("q", "k", "v", "lengths")})["causes"]
    cause = next(cause for cause in causes if cause["kind"] != "unknown")
    assert (cause["kind"], "splits=2" in cause["text"]) == ("merge_weights", True)


def read(memory, *offsets):
    """As a kernel reads, at the sum of a column and a row of offsets, with zeros after the end."""
    return np.pad(memory.ravel(), (0, 1 << 14))[offsets[0][:, None] + offsets[1]]


def test_overruns_of_a_b_that_is_stored_as_k_by_n():
    (m, n, k), x = (64, 40, 100), halves.ordinary("f16", 64, 40, 100)
    a, b = x["a"], np.ascontiguousarray(x["b"].T)
    long_a = read(a, np.arange(m) * k, np.arange(128))

    def product(a, b):
        return zeroulp.predict("gemm", a=a, b=b, b_layout="kn", out_dtype="f16")

    kind, text = proof(product(long_a, np.vstack([b, b])[:128]), "gemm", a=a, b=b)
    assert (kind, "[K, N]" in text) == ("padding_leak", True)

    unknown = round_to(np.random.default_rng(0).normal(size=(28, n)), "f16")
    causes = failure(product(long_a, np.vstack([b, unknown])), "gemm", a=a, b=b)["causes"]
    assert [(x["kind"], x["proved"]) for x in causes] == [("unknown", False), ("padding_leak", False)]

    wide = product(a, read(b, np.arange(k) * n, np.arange(48)))
    got = wide[:, :n].copy()
    got[1:, :8] = wide[:-1, n:]
    kind, text = proof(got, "gemm", a=a, b=b)
    assert (kind, "[K, N]" in text) == ("ragged_edge", True)

    kind, text = proof(product(a, read(b, np.arange(k) * 48, np.arange(n))), "gemm", a=a, b=b)
    assert (kind, "48 apart" in text) == ("permutation", True)


@pytest.mark.parametrize("scaling", ["row", "row_block"])
def test_scales_taken_by_launch_order(scaling):
    draw, (down, across, band) = np.random.default_rng(0), (3, 4, 2)
    x = fp8.ordinary(32 * down, 64 * across, 160)
    for side in "ab":
        x[f"scale_{side}"] = draw.uniform(1, 2, (len(x[side]), 1 if scaling == "row" else 2)).astype(
            np.float32
        )
    got = zeroulp.predict("gemm", **x, out_dtype="bf16")
    for block in range(down * across):
        first, within = block // (band * across) * band, block % (band * across)
        j, i = divmod(within, min(down - first, band))
        rows, cols = np.arange(32) + 32 * (first + i), np.arange(64) + 64 * j
        u = x["scale_a"][np.arange(32) + 32 * (block // across)]
        v = x["scale_b"][np.arange(64) + 64 * (block % across)]
        tile = {"a": x["a"][rows], "b": x["b"][cols], "scale_a": u, "scale_b": v}
        got[np.ix_(rows, cols)] = zeroulp.predict("gemm", **tile, out_dtype="bf16")
    kind, text = proof(got, "gemm", **x)
    assert (kind, "launch order" in text, "32×64 run in bands of 2 rows" in text) == (
        "scale_index",
        True,
        True,
    )


def test_groups_that_take_scales_by_launch_order():
    x = fp8.ordinary((5, 0, 9, 0, 4), 136, 256)
    got = zeroulp.predict("lmdeploy.gemm_fp8", **x | {"scale_b": x["scale_b"][[0, 0, 1, 1, 2]]})
    assert "launch order" in proof(got, "lmdeploy.gemm_fp8", **x)[1]


@pytest.mark.parametrize(("kv_format", "size", "page", "count"), [("f16", 16, 3, 16), ("u8", 64, 1, 36)])
def test_a_page_of_another_sequence(kv_format, size, page, count):
    x = attention.ordinary("f16", kv_format, 64, (70, 100, 150), (4, 2))
    wrong = {name: tensor.copy() for name, tensor in x.items()}
    for name in x.keys() - {"q", "lengths"}:
        wrong[name][70 + page * size :][:count] = x[name][170 + size :][:count]
    kind, text = proof(
        zeroulp.predict(DECODE, **wrong, kv_format=kv_format), DECODE, **x, kv_format=kv_format
    )
    assert kind == "page_address"
    assert f"pages of {size} tokens, page {page} of sequence 1 is page 1 of sequence 2" in text


def rms_norm(x, weight, *, eps: float = 1e-5, oracle):
    sums = oracle.mul(x, x)
    while half := sums.shape[1] // 2:
        sums = oracle.add(sums[:, :half], sums[:, half:])
    factor = oracle.sfu("rsqrt.approx.ftz", oracle.add(oracle.mul(sums, 1 / x.shape[1]), eps))
    normalised = round_to(oracle.mul(x, factor), "bf16")
    return round_to(oracle.mul(normalised, weight), "bf16")


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return f"{Path(__file__).name}:{first + next(i for i, line in enumerate(lines) if words in line)}"


def test_a_rounding_that_a_kernel_skips_is_named_by_the_models_line():
    x, model = stored("rms_norm_cast"), Model("test.rms_norm", rms_norm)
    inputs = {name: x[name] for name in ("x", "weight")}
    zeroulp.assert_exact(x["right"], model, **inputs)
    text = f"exact if the rounding to bf16 at {line_of(rms_norm, 'normalised =')} is skipped"
    assert proof(x["out"], model, **inputs) == ("rounding", text)
    got = x["right"].copy()
    bits(got).reshape(-1)[np.random.default_rng(0).choice(got.size, 400)] ^= 1
    result = failure(got, model, **inputs)
    assert (result["causes"][0]["kind"], result["within_rounding"]) == ("unknown", None)


def affine(a, b, *, rows=ALL, cols=ALL):
    sums = chain(a[rows], b[cols])
    scaled = mul(sums, 0.3)
    shifted = add(scaled, 0.7)
    return fma(shifted, shifted, -1.1)


def test_a_rounding_added_and_an_operation_fused_or_not():
    x, model = halves.ordinary("f16", 24, 40, 64), Model("test.affine", affine)
    sums = chain(x["a"], x["b"])
    usual, fused = add(mul(sums, 0.3), 0.7), fma(sums, 0.3, 0.7)
    narrowed = add(mul(round_to(sums, "f16"), 0.3), 0.7)
    at = {op: f"the {op} at {line_of(affine, op + '(')}" for op in ("chain", "mul", "add", "fma")}
    for got, kind, text in (
        (fma(narrowed, narrowed, -1.1), "double_rounding", f"the result of {at['chain']} is rounded to f16"),
        (fma(fused, fused, -1.1), "reduction_order", f"{at['mul']} is fused with {at['add']}"),
        (add(mul(usual, usual), -1.1), "reduction_order", f"{at['fma']} is not fused"),
    ):
        assert proof(got, model, **x) == (kind, f"exact if {text}")


def test_a_model_with_other_outputs_that_refuses_an_edit_is_still_diagnosed():
    def halved(x):
        codes = bits(round_to(x, "f16")).astype(np.uint16, casting="safe")
        return codes.view(np.float16), round_to(mul(round_to(x[:, :1], "bf16"), 0.3), "f16")

    x = np.random.default_rng(0).normal(size=(200, 8)).astype(np.float32)
    got = round_to(x, "f16"), round_to(mul(x[:, :1], 0.3), "f16")
    assert "is skipped" in proof(got, Model("test.halved", halved, outputs=("out", "first")), x=x)[1]


def test_the_instructions_still_go_to_other_processes():
    assert [pickle.loads(pickle.dumps(x)) for x in (add, chain, round_to)] == [add, chain, round_to]
