"""Other projects' checks, and the matrix that shows what they catch."""

import io
from functools import cache

import numpy as np
import pytest
from matplotlib.image import imread

from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.planted.tolerances import TOLERANCES
from zeroulp.conformance.results import Check, FaultMatrix, FaultResult
from zeroulp.reports.fault_matrix import fault_matrix, fault_table
from zeroulp.simulator.formats import round_to, type_name, widen
from zeroulp.simulator.models.quantise.lmdeploy_quantize_fp8 import lmdeploy_quantize_fp8
from zeroulp.simulator.models.quantise.lmdeploy_quantize_kv import lmdeploy_quantize_kv
from zeroulp.simulator.models.registry import MODELS
from zeroulp.simulator.oracles import get_oracle

BY_NAME = {check.name: check for check in TOLERANCES}
KINDS = ("fp8", "fp8_powers", "int8", "f16", "e4m3", "u8", "u4", "e2m1")


def attention(kind, draws, size):
    q, k = (round_to(draws.bell(shape), "f16") for shape in ((2, 4, 128), (500, 2, 128)))
    original = {"k": k, "v": round_to(size * draws.bell(k.shape), "f16")}
    tensors = {"q": q, "lengths": np.array([200, 300])}
    for name, x in original.items():
        names = name, f"{name}_scale", f"{name}_zero"
        tensors |= zip(names, lmdeploy_quantize_kv(x, kv_format=kind), strict=True)
    return MODELS["lmdeploy.decode_attention"].bind(tensors, {"kv_format": kind}), original


def product(kind, draws, size):
    a, b = round_to(draws.bell((33, 1040)), "bf16"), round_to(size * draws.bell((264, 1040)), "bf16")
    original = {"a": a, "b": b}
    if kind == "f16":
        return MODELS["lmdeploy.gemm"].bind({n: round_to(x, "f16") for n, x in original.items()}, {}), {}
    if kind == "int8":
        tensors = {"bias": round_to(size * draws.bell((264,)), "bf16")}
        for name, x in original.items():
            scale = (np.abs(widen(x)).max(axis=1, keepdims=True) / 127).astype(np.float32)
            tensors |= {name: np.rint(widen(x) / scale).astype(np.int8), f"scale_{name}": scale}
        return MODELS["sglang.gemm_int8"].bind(tensors, {}), original
    (a, u), (b, v) = lmdeploy_quantize_fp8(a), lmdeploy_quantize_fp8(b, block=(128, 128))
    if kind == "fp8_powers":
        a, b = (round_to(widen(x) * 64, "e4m3") for x in original.values())
        u, v = (np.full_like(x, 1 / 64) for x in (u, v))
    return MODELS["lmdeploy.gemm_fp8"].bind({"a": a, "b": b, "scale_a": u, "scale_b": v}, {}), original


@cache
def everyday(kind, size=1):
    problem, original = (product if kind in KINDS[:4] else attention)(kind, Draws(kind), size)
    return problem, problem.predict(get_oracle())["out"], original


def rejecting(kind, spoil=lambda x: x, size=1):
    problem, out, original = everyday(kind, size)
    got = round_to(spoil(widen(out)), type_name(out))
    return {c.name for c in TOLERANCES if c.applies(problem) and not c.passes(problem, got, original)}


def applying(kind):
    return {check.name for check in TOLERANCES if check.applies(everyday(kind)[0])}


def one_nan(x):
    x.flat[5] = np.nan
    return x


def test_each_check_applies_to_one_kind_of_kernel():
    kinds = [applying(kind) for kind in ("fp8_powers", "int8", "f16", "u8", "u4")]
    assert [len(names) for names in kinds] == [8, 2, 1, 4, 2]
    assert set().union(*kinds) == set(BY_NAME)
    assert len(BY_NAME) == len(TOLERANCES)
    assert applying("fp8_powers") - applying("fp8") == {"TransformerEngine: equal"}
    assert (applying("e4m3"), applying("e2m1")) == (applying("u8"), applying("u4"))


@pytest.mark.parametrize("kind", KINDS)
def test_checks_pass_the_correct_kernel_and_reject_a_wrong_one(kind):
    assert rejecting(kind) == set()
    assert rejecting(kind, np.negative) == applying(kind)


@pytest.mark.parametrize("kind", KINDS)
def test_one_nan_passes_only_a_check_that_lets_some_cells_fail(kind):
    assert applying(kind) - rejecting(kind, one_nan) == applying(kind) & {"FlashInfer: 98% within 0.05"}


def test_known_blind_spots():
    assert applying("fp8") - rejecting("fp8", lambda x: 2 * x) == {"FlashInfer: cosine > 0.99"}
    gain = rejecting("fp8", lambda x: 1.02 * x)
    assert "vLLM: mean error < 0.001" in gain
    assert "DeepGEMM: similarity > 0.999" not in gain


@pytest.mark.parametrize("kind", ["fp8", "int8", "u8", "u4"])
@pytest.mark.parametrize("gain", [1, 1.02, 1.3])
def test_verdicts_do_not_depend_on_the_size_of_the_data(kind, gain):
    assert rejecting(kind, lambda x: gain * x, size=64) == rejecting(kind, lambda x: gain * x)


def document():
    def fault(about, status, named, provoked, checks, kernel="FP8 GEMM"):
        found = {"named": named, "provoked": provoked, "checks": checks}
        return FaultResult("", kernel, about, None, status, "recorded", **found)

    return FaultMatrix(
        checks=[Check(name, name, "rule") for name in ("fair", "jumpy", "unused")],
        faults=[
            fault(r"$\broken$", "caught", "proved", True, {"fair": True, "jumpy": True}),
            fault("subtle", "caught", "hint", True, {"fair": False, "jumpy": True}),
            fault("dormant", "survived", None, False, {"fair": False, "jumpy": True}),
            fault("old", "stale", None, False, {}, "quantisers"),
        ],
        controls=[fault("no fault", "exact", None, False, {"fair": False, "jumpy": True})],
    )


def test_tables_give_no_credit_to_a_check_that_rejects_the_correct_kernel():
    gemm, quantisers = fault_table(document())
    assert [row[1:] for row in gemm[:5]] == [
        ["zeroulp", "named", "1", "2"],
        ["caught", "proved", "✓", "(✓)"],
        ["caught", "hint", "✗", "(✓)"],
        ["missed", "", "=", "(✓)"],
        ["2/3", "1/2", "1", "–"],
    ]
    assert gemm[-1][0] == "  2 jumpy: rule; rejects the correct kernel"
    assert quantisers[1] == ["old", "stale", ""]


def test_the_picture_shows_each_verdict():
    before, after = document(), document()
    after.faults[1].checks["fair"] = True
    first, second = (imread(io.BytesIO(fault_matrix(x))) for x in (before, after))
    assert first.shape == second.shape
    assert first.shape[1] == 1800
    assert (first != second).any()
