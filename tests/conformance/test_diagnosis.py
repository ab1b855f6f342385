import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.compare import compare
from zeroulp.conformance.diagnosis.engine import diagnose, hypotheses, subject_of
from zeroulp.conformance.diagnosis.replay import Hypothesis, Window
from zeroulp.conformance.diagnosis.search import Sample
from zeroulp.conformance.families.matmul.inputs import fp8, halves, int8
from zeroulp.conformance.families.registry import family_of
from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.results import Result
from zeroulp.conformance.suites import all_cases, attention, quantize_fp8
from zeroulp.simulator import round_to
from zeroulp.simulator.formats import bits
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import get_oracle

FP8, ATTENTION = "lmdeploy.gemm_fp8", "lmdeploy.decode_attention"


def flash_inputs():
    x = attention.ordinary("f16", "f16", 96, (100, 100, 100), (12, 2))
    return {"q": x["q"].reshape(1, 4, 9, 96)} | {name: x[name].reshape(1, 2, 300, 96) for name in "kv"}


def row_scaled(m, n, k):
    scales = int8.ordinary(m, n, 1)
    return fp8.ordinary(m, n, k) | {name: scales[name] for name in ("scale_a", "scale_b")}


def microscaled(codes, scales, block, m=20, n=24, k=384):
    draws, x = Draws(block), {}
    for side, rows in (("a", m), ("b", n)):
        x[side] = round_to(draws.fine_bell((rows, k)) * 2, codes)
        x[f"scale_{side}"] = round_to(draws.floats((rows, k // block), -4, 3, signed=False), scales)
    return x


PROBLEMS = {
    "block": (FP8, lambda: fp8.ordinary(20, 264, 400), {}),
    "grouped": (FP8, lambda: fp8.ordinary((5, 0, 9), 136, 256), {"out_dtype": "f32"}),
    "rows": ("torch.scaled_mm", lambda: row_scaled(20, 24, 384), {}),
    "tensor": (
        "gemm",
        lambda: row_scaled(9, 24, 384) | {"scale_a": np.float32([0.3]), "scale_b": np.float32(1e-4)},
        {"split_length": 128, "out_dtype": "e4m3"},
    ),
    "unscaled": ("gemm", lambda: halves.ordinary("bf16", 9, 24, 200), {}),
    "split_k": (
        "lmdeploy.gemm",
        lambda: halves.ordinary("f16", (9, 3), 24, 300, "f16", indexed=True, scale_bias=True),
        {"splits": 3, "alpha": 0.7, "beta": 2.0, "gated_silu": True},
    ),
    "epilogue": ("lmdeploy.epilogue", lambda: halves.hard_partials(3, "f32"), {"beta": 0.5}),
    "int8": ("sglang.gemm_int8", lambda: int8.ordinary(9, 24, 1100, "bf16", int8.TENSORS, 2), {}),
    "int32": ("torch.int_mm", lambda: {x: int8.ordinary(9, 24, 1100)[x] for x in "ab"}, {}),
    "mxfp4": ("mx_gemm", lambda: microscaled("e2m1", "e8m0", 32), {}),
    "nvfp4": ("mx_gemm", lambda: microscaled("e2m1", "e4m3", 16), {"alpha": 0.3, "out_dtype": "bf16"}),
    "f16_cache": (ATTENTION, lambda: attention.ordinary("f16", "f16", 64, (0, 150), (4, 2)), {"window": 99}),
    "u4_cache": (
        ATTENTION,
        lambda: attention.ordinary("bf16", "u4", 64, (130, 3), (4, 2)),
        {"kv_format": "u4", "splits": 2, "partials": True},
    ),
    "flash": ("torch.flash_attention", lambda: flash_inputs(), {"causal": True, "partials": True}),
    "fp8_rows": ("lmdeploy.quantize_fp8", lambda: quantize_fp8.hard("bf16", 9, 300), {}),
    "fp8_blocks": (
        "lmdeploy.quantize_fp8",
        lambda: quantize_fp8.hard("f16", 131, 139),
        {"block": (128, 128)},
    ),
    "kv": ("lmdeploy.quantize_kv", lambda: attention.hard_rows("f16", 64, 40), {"kv_format": "u8"}),
    "convert": (
        "convert",
        lambda: {"x": np.linspace(-500, 500, 4001, dtype=np.float32)},
        {"out_dtype": "e4m3"},
    ),
    "sfu": ("sfu", lambda: {"x": np.linspace(-5, 5, 99, dtype=np.float32)}, {"op": "expf"}),
}


def everywhere_wrong(problem):
    want = problem.predict(get_oracle())
    got = want | {"out": (bits(want["out"]) ^ 1).view(want["out"].dtype)}
    subject = subject_of(problem, family_of(problem.model), got, want, get_oracle())
    return subject, Sample(subject, Window(np.arange(subject.height), np.arange(subject.width)))


def failure(got, model, **arguments):
    with pytest.raises(zeroulp.MismatchError) as raised:
        zeroulp.assert_exact(got, model, **arguments)
    return raised.value.result


def proofs(result):
    return [(cause["kind"], cause["text"]) for cause in result["causes"] if cause["proved"]]


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if case.problem][::3], ids=lambda case: case.name
)
def test_a_replay_without_a_fault_is_the_model(case, same_bits):
    subject, whole = everywhere_wrong(case.problem(case.inputs()))
    outputs = whole.outputs(Hypothesis("race", "", lambda replay: replay))
    for name, x in subject.want.items():
        same_bits(outputs[name], x)


@pytest.mark.parametrize("name", PROBLEMS)
@np.errstate(all="ignore")
def test_every_hypothesis_runs_and_gives_a_window_what_it_gives_the_whole(name, same_bits):
    model, inputs, params = PROBLEMS[name]
    subject, whole = everywhere_wrong(get_model(model).bind(inputs(), params))
    window = Window(np.arange(subject.height)[1::2], np.arange(subject.width)[:: 1 + 4 * subject.by_columns])
    part, refused, known = Sample(subject, window), 0, list(hypotheses(subject, family_of(get_model(model))))
    for hypothesis in known if subject.height > 1 else ():
        try:
            outputs = whole.outputs(hypothesis)
        except zeroulp.InputError:
            refused += 1
            continue
        same_bits(part.outputs(hypothesis)["out"], window.of(outputs["out"]))
    assert refused <= len(known) // 20


def transposed_scales(x):
    return x | {"scale_b": x["scale_b"].reshape(x["scale_b"].shape[::-1]).T}


def test_a_wrong_scale_layout_is_proved_and_placed():
    x = fp8.ordinary(40, 300, 512)
    with pytest.raises(zeroulp.MismatchError, match="exact if B's scales are read transposed") as raised:
        zeroulp.assert_exact(zeroulp.predict(FP8, **transposed_scales(x)), FP8, **x)
    assert raised.value.result["first"][2]["where"] == "tile (0, 0), warp 0, lane 1, register 0"


def at_a_pitch_of_16(x):
    flat = np.pad(bits(x["scale_a"]).ravel(), (0, 4 * len(x["a"])))
    return x | {"scale_a": flat.reshape(-1, 16)[:, :12].view(x["scale_a"].dtype)}


def without_a_block(x):
    return x | {"a": (bits(x["a"]) * (np.arange(384) // 32 != 5)).astype(np.uint8).view(x["a"].dtype)}


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (
            at_a_pitch_of_16,
            "scale_layout",
            "A's scales are stored dense and row-major, but read as if row-major",
        ),
        (without_a_block, "k_tail", "K from 160 to 191 is dropped"),
        (
            lambda x: x | {"b": x["b"][:, np.arange(384) ^ 1]},
            "permutation",
            "two nibbles of each byte swapped",
        ),
        (lambda x: x | {"alpha": 2.0}, "scale_misuse", "the result is multiplied by 2.0"),
    ],
)
def test_a_block_scaled_product_gets_its_familys_proofs(fault, kind, words):
    x = microscaled("e2m1", "e8m0", 32)
    ((found, text),) = proofs(failure(zeroulp.predict("mx_gemm", **fault(x)), "mx_gemm", **x))
    assert (found, words in text) == (kind, True)


def test_a_product_of_whole_numbers_gets_its_familys_proofs():
    x = {side: int8.ordinary(20, 24, 300)[side] for side in "ab"}
    got = zeroulp.predict("torch.int_mm", **x).astype(np.int8).astype(np.int32)
    assert proofs(failure(got, "torch.int_mm", **x)) == [
        ("integer_width", "exact if the sums wrap at 8 bits")
    ]


def test_a_cause_that_misses_one_bit_is_only_a_hint():
    x = fp8.ordinary(200, 300, 512)
    got = zeroulp.predict(FP8, **transposed_scales(x))
    bits(got)[101, 77] ^= 1
    result = failure(got, FP8, **x)
    assert not proofs(result)
    assert [cause["kind"] for cause in result["causes"]][:2] == ["unknown", "scale_layout"]


def test_a_fault_in_a_few_rows_and_one_block():
    x = fp8.ordinary(128, 256, 2048)
    stale = x["scale_a"].copy()
    stale[120:, 9] = stale[120:, 8]
    result = failure(zeroulp.predict(FP8, **x | {"scale_a": stale}), FP8, **x)
    assert result["place"][0].startswith("only the last 8 rows (120 to 127)")
    ((kind, text),) = proofs(result)
    assert (kind, "block 9 of K" in text, "but only in the last 8 rows" in text) == (
        "stale_scale",
        True,
        True,
    )


def test_a_legal_difference_is_not_called_a_bug():
    x = halves.ordinary("f16", 16, 64, 2048)
    first = failure(zeroulp.predict("lmdeploy.gemm", **x, splits=5, out_dtype="f32"), "lmdeploy.gemm", **x)[
        "causes"
    ][0]
    assert (first["proved"], first["legal"], "splits=5" in first["text"]) == (True, True, True)
    x = attention.ordinary("f16", "f16", 64, (1000, 300))
    first = failure(zeroulp.predict(ATTENTION, **x, splits=8), ATTENTION, **x)["causes"][0]
    assert (first["proved"], first["legal"], "splits=8" in first["text"]) == (True, True, True)


@pytest.mark.parametrize(("ran", "assumed"), [("a_first", None), ("b_first", "a_first")])
def test_the_order_of_pytorchs_row_scales_is_a_legal_difference(ran, assumed, same_bits):
    x, model = row_scaled(20, 24, 384), "torch.scaled_mm"
    got = zeroulp.predict("gemm", **x, promote_every=128, scale_order=ran)
    (cause,) = failure(got, model, **x, scale_order=assumed)["causes"]
    assert (cause["proved"], cause["legal"]) == (True, True)
    assert cause["text"].endswith(f"(scale_order={ran})")
    same_bits(zeroulp.predict(model, **x, scale_order=ran, out_dtype="f32"), got)
    with pytest.raises(zeroulp.InputError, match="only for row scales"):
        zeroulp.predict(model, **fp8.ordinary(20, 264, 400), scale_order=ran)


def test_a_bug_in_a_kernel_that_also_differs_legally():
    x = fp8.ordinary(40, 300, 512)
    result = failure(zeroulp.predict("gemm", **transposed_scales(x), fused=False), "gemm", **x)
    ((kind, text),) = proofs(result)
    assert (kind, "not fused" in text, result["causes"][0]["legal"]) == ("scale_layout", True, False)


def test_right_values_in_wrong_places():
    x = fp8.ordinary(64, 128, 128)
    order = np.random.default_rng(0).permutation(64)
    result = failure(zeroulp.predict(FP8, **x)[order], FP8, **x)
    assert "right values in wrong places" in result["place"]
    assert f"0 ← {order[0]}" in proofs(result)[0][1]


def test_one_warp_of_one_tile():
    x = fp8.ordinary(256, 288, 128)
    got = zeroulp.predict(FP8, **x)
    got[160:176, 96:192] = round_to(np.random.default_rng(0).normal(size=(16, 96)), "bf16")
    result = failure(got, FP8, **x)
    assert result["place"] == [
        "only rows 160 to 175 and columns 96 to 191",
        "one tile of 128×96 (assumed), at (1, 1)",
        "within a tile, only warp 2",
    ]
    assert [(cause["kind"], cause["proved"]) for cause in result["causes"]] == [
        ("unknown", False),
        ("race", False),
    ]


def test_attention_is_placed_by_sequence_and_head():
    x = attention.ordinary("f16", "f16", 64, (70, 5, 9), (4, 2))
    got = zeroulp.predict(ATTENTION, **x)
    got[1, 2:] = 7
    result = failure(got, ATTENTION, **x)
    assert result["place"] == ["only the last 2 heads (2 to 3) of sequence 1 (length 5)"]
    assert result["first"][0]["where"] == "sequence 1 (length 5), head 2, KV head 1"


def test_nan_from_an_empty_sequence_beside_right_partials():
    x, params = attention.ordinary("f16", "f16", 64, (150, 0, 70), (4, 2)), {"splits": 2, "partials": True}
    got = zeroulp.predict(ATTENTION, **x, **params)
    got[0][1] = np.nan
    causes = failure(tuple(got), ATTENTION, **x, **params)["causes"]
    assert any("a sequence of length 0 gives NaN" in cause["text"] for cause in causes)


@pytest.mark.parametrize("out_is_right", [True, False])
def test_dirty_locks_name_their_own_cause(out_is_right):
    problem = get_model("lmdeploy.gemm").bind(halves.ordinary("f16", 16, 64, 256), {"splits": 2})
    want = problem.predict(get_oracle()) | {"locks": np.zeros(4, np.int32)}
    got = {"out": want["out"] if out_is_right else want["out"][::-1], "locks": np.ones(4, np.int32)}
    result = compare(Result("locks", "lmdeploy.gemm", "error", "capture"), got, want)
    causes = diagnose(result, got, want, problem, family_of(problem.model), get_oracle()).causes
    expected = [("semaphore", True)] if out_is_right else [("semaphore", False), ("permutation", True)]
    assert [(cause.kind, cause.proved) for cause in causes] == expected


@pytest.mark.parametrize("code", [0, 0x7FFF, 0x7FC0])
def test_a_patch_of_one_value_proves_only_a_missing_store(code):
    x = fp8.ordinary(133, 136, 256)
    got = zeroulp.predict(FP8, **x)
    bits(got)[128:] = code
    assert [kind for kind, _ in proofs(failure(got, FP8, **x))] == ["ragged_edge"]


def test_scattered_outputs_are_no_place():
    x = np.random.default_rng(0).normal(0, 0.05, 3000).astype(np.float32)
    got = zeroulp.predict("convert", x=np.where(abs(x) < 2**-6, 0, x), out_dtype="e4m3")
    assert [kind for kind, _ in proofs(failure(got, "convert", x=x))] == ["range_ends"]


def test_flash_attention_with_another_mask_or_split():
    x, model = flash_inputs(), "torch.flash_attention"
    result = failure(zeroulp.predict(model, **x, causal=True), model, **x)
    assert proofs(result) == [("length_or_head", "exact if there is a causal mask (causal=true)")]
    assert result["place"] == ["only the query rows 0 to 7 (all but the last 1)"]
    assert "splits=1" in proofs(failure(zeroulp.predict(model, **x, splits=1), model, **x))[0][1]


@pytest.mark.parametrize("name", PROBLEMS)
def test_damage_of_no_known_kind_proves_nothing(name):
    model, inputs, params = PROBLEMS[name]
    problem = get_model(model).bind(inputs(), params)
    outputs, draw = problem.predict(get_oracle()), np.random.default_rng(1)
    codes = bits(outputs["out"]).reshape(-1)
    codes[draw.choice(codes.size, 3, replace=False)] ^= np.array([1, 2, 5], codes.dtype)
    got = tuple(outputs.values()) if len(outputs) > 1 else outputs["out"]
    causes = failure(got, model, **problem.inputs, **problem.params)["causes"]
    assert (causes[0]["kind"], any(cause["proved"] for cause in causes)) == ("unknown", False)
