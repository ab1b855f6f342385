"""The models of the split-K GEMM, its epilogue, the int8 GEMM, the quantisers and the special functions."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zeroulp
from zeroulp import simulator
from zeroulp.conformance.compare import compare
from zeroulp.conformance.dumps.capture_files import load_capture
from zeroulp.conformance.inputs import DATA, Draws
from zeroulp.conformance.results import Result
from zeroulp.conformance.suites import gemm_int8 as int8_suite
from zeroulp.conformance.suites import sfu as sfu_suite
from zeroulp.conformance.suites import split_k as suite
from zeroulp.conformance.suites.runner import _with_parts
from zeroulp.conformance.verdict import check_capture
from zeroulp.simulator import InputError, chain, lmdeploy_epilogue, lmdeploy_gemm, sglang_gemm_int8
from zeroulp.simulator.arithmetic.sfu_tables import TABLES, pack_tables, table
from zeroulp.simulator.formats import bits, widen
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.oracles import get_oracle


@pytest.mark.parametrize("op", sfu_suite.OPS)
def test_fast_special_functions_equal_the_definition(op, same_bits):
    x = np.concatenate([sfu_suite.sample()["x"], np.arange(0, 2**32, 9973, dtype=np.uint32).view(np.float32)])
    same_bits(simulator.sfu(x, op=op, oracle="cpu"), simulator.sfu(x, op=op, oracle="numpy"))


def test_special_functions_take_scalars():
    values = [
        simulator.ex2(-3),
        simulator.rcp(-0.0),
        simulator.exp2f(-140),
        simulator.expf(0),
        simulator.ex2(-140),
    ]
    assert [float(value) for value in values] == [0.125, -np.inf, 2.0**-140, 1, 0]


def test_measured_tables_pack_into_the_shipped_form():
    packed, shipped = (
        np.load(io.BytesIO(pack_tables({name: table(name) for name in ("ex2", "rcp")}))),
        np.load(TABLES),
    )
    assert sorted(packed) == sorted(shipped)
    for name in shipped:
        np.testing.assert_array_equal(packed[name], shipped[name], strict=True)


def test_one_bad_part_of_an_exhaustive_case_makes_it_differ():
    def part(value):
        return compare(
            Result("", "", "error", "gpu"), {"out": np.float32([1, value])}, {"out": np.float32([1, 1])}
        )

    result = _with_parts(part(1), [part(1), part(2), part(1)])
    assert (result.status, result.elements, result.mismatches, result.first[0].got) == ("differs", 8, 1, 2)


def test_the_cut_of_k():
    assert [(ks.stop - ks.start) // 64 for (ks,) in Gemm(splits=5).chains(13 * 64)] == [2, 2, 3, 3, 3]
    assert [ks.stop - ks.start for (ks,) in Gemm(splits=9).chains(130)] == [64, 64, 2]
    first, second = Gemm(k_groups=2).chains(100)[0]
    assert (first.tolist(), second.tolist()) == (
        [*range(32), *range(64, 96)],
        [*range(32, 64), *range(96, 100)],
    )


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("lmdeploy_gemm/splitk5_bf16_cancel", {"splits": 4}),
        ("lmdeploy_gemm/splitk2_f16_kgroups_cancel", {"k_groups": 1}),
        ("sglang_gemm_int8/int8_sm90_bf16_bias", {"variant": "visitor"}),
    ],
)
def test_a_wrong_parameter_shows(name, wrong):
    assert (
        check_capture("", load_capture(DATA / f"{name}.safetensors", overrides=wrong), get_oracle()).status
        == "differs"
    )


def test_the_gemm_is_its_partial_sums_and_then_the_epilogue(same_bits):
    x = suite.ordinary("bf16", 7, 10, 192, "f32", scale_bias=True)
    stages = {"alpha": 0.3, "beta": 2.0, "gated_silu": True, "out_dtype": "f32"}
    partials = np.stack([chain(x["a"][:, part], x["b"][:, part]) for part in (slice(64), slice(64, None))])
    same_bits(
        lmdeploy_gemm(**x, splits=2, **stages), lmdeploy_epilogue(partials, x["c"], x["scale_bias"], **stages)
    )


def test_scale_and_bias_come_after_the_sum_and_before_alpha_and_beta():
    out = lmdeploy_epilogue(
        np.float32([[[1]], [[2]]]), np.float32([[100]]), np.float16([[5, 7]]), alpha=2, beta=3
    )
    assert out.item() == ((1 + 2) * 5 + 7) * 2 + 300


@given(rows=st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(sum), gated=st.booleans())
def test_groups_and_indices_are_separate_flat_problems(rows, gated, same_bits):
    x, params = suite.ordinary("f16", tuple(rows), 12, 80, indexed=True), {"splits": 2, "gated_silu": gated}
    pieces = np.split(x["a"][x["indices"]], x["offsets"][1:-1])
    want = np.concatenate([lmdeploy_gemm(a, b, **params) for a, b in zip(pieces, x["b"], strict=True)])
    same_bits(lmdeploy_gemm(**x, **params), want)
    same_bits(lmdeploy_gemm(**x, **params, rows=[-1, 0], cols=[5, 2]), want[[-1, 0]][:, [5, 2]])


@pytest.mark.parametrize(
    "x", [suite.cancelling("f16"), suite.cancelling("bf16"), suite.ordinary("f16", 9, 40, 384)]
)
def test_the_cases_show_the_order_of_the_sum(x):
    outputs = [
        bits(lmdeploy_gemm(**x, splits=s, k_groups=g, out_dtype="f32")) for s, g in ((3, 1), (3, 2), (2, 1))
    ]
    assert min(np.mean(outputs[0] != other) for other in outputs[1:]) > 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gated_silu": True}, "must be even"),
        ({"offsets": np.array([0, 8, 7])}, "fall from 8 to 7"),
        ({"indices": np.full(7, 4)}, "indices holds 4"),
        ({"indices": np.full(7, -1)}, "indices holds -1"),
        ({"splits": 0}, "at least 1"),
        ({"tile_k": 48, "k_groups": 2}, "multiple of 16"),
        ({"beta": 1}, "there is no c"),
        ({"beta": 1, "c": np.full((7, 9), 0.1, np.float32)}, "f16 cannot hold"),
        ({"c": np.zeros((9, 9), np.float16)}, r"must be \[7, 9\]"),
        ({"alpha": float("nan")}, "finite"),
        ({"offsets": None}, "with offsets"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(InputError, match=message):
        zeroulp.predict("lmdeploy.gemm", **suite.ordinary("f16", (3, 4), 9, 64, indexed=True) | change)


def test_a_users_own_visitor():
    x = int8_suite.large_sums()

    def zero_diagonal(visit):
        return np.where(visit.rows[:, None] == visit.cols, 0, visit.sums % 1000).astype(np.float32)

    want = (x["a"].astype(np.int64) @ x["b"].T) % 1000 * (1 - np.eye(9, 24))
    np.testing.assert_array_equal(simulator.gemm_int8_with_visitor(x["a"], x["b"], zero_diagonal), want)
    with pytest.raises(InputError, match="the visitor gave int32"):
        simulator.gemm_int8_with_visitor(x["a"], x["b"], lambda visit: visit.sums)


@pytest.mark.parametrize("batched", [int8_suite.TENSORS, ["a"], ["b", "bias"], ["scale_b"]])
def test_a_batch_is_its_members(batched, same_bits):
    x = int8_suite.ordinary(5, 6, 40, "f16", batched)
    members = [{name: array[i] if name in batched else array for name, array in x.items()} for i in range(3)]
    want = np.stack([sglang_gemm_int8(**member) for member in members])
    zeroulp.assert_exact(want, "sglang.gemm_int8", **x)
    same_bits(sglang_gemm_int8(**x, rows=[4], cols=[0, 5]), want[:, 4:, ::5])


def test_int8_as_sglang_passes_it(same_bits):
    x = int8_suite.ordinary(3, 32, 4096)  # N is also K / 128
    same_bits(zeroulp.predict("sglang.gemm_int8", **x | {"b": x["b"].T}), sglang_gemm_int8(**x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": np.zeros((3, 8), np.int16)}, "must be int8"),
        ({"bias": np.zeros((3, 4), np.float16)}, r"must be \[4\]"),
        ({"bias": np.zeros(4, np.float16), "out_dtype": "bf16"}, "bias is f16"),
        ({"a": np.zeros((2, 3, 8), np.int8), "b": np.zeros((5, 4, 8), np.int8)}, "batch axes"),
        ({"a": np.zeros((3, 2**17), np.int8), "b": np.zeros((4, 2**17), np.int8)}, "overflow"),
    ],
)
def test_bad_int8_arguments(change, message):
    with pytest.raises(InputError, match=message):
        zeroulp.predict("sglang.gemm_int8", **int8_suite.ordinary(3, 4, 8) | change)


def test_both_outputs_of_the_quantiser_are_checked(cli):
    model, x = "lmdeploy.quantize_fp8", simulator.round_to(Draws(0).bell((3, 200)), "bf16")
    codes, scales = got = zeroulp.predict(model, x=x, block=[1, 128])
    assert (got.out_scale.shape, np.abs(widen(got.out)).max(axis=1).tolist()) == ((3, 2), [448] * 3)
    zeroulp.assert_exact(got, model, x=x)
    with pytest.raises(zeroulp.MismatchError, match="out_scale"):
        zeroulp.assert_exact((codes, scales * 2), model, x=x)
    with pytest.raises(InputError, match="out and out_scale"):
        zeroulp.assert_exact(codes, model, x=x)
    zeroulp.capture("c.safetensors", model, x=x, out=codes)
    refused = cli("check", "c.safetensors")
    assert (refused.code, "out_scale is missing" in refused.err) == (2, True)


@pytest.mark.parametrize(
    "layout",
    [
        *(simulator.mma_fragment(operand, dtype) for operand in "abc" for dtype in ("f16", "int8")),
        *(simulator.stmatrix(count, flip) for count in (1, 2, 4) for flip in (False, True)),
        simulator.Rearrangement(32, 64, 1, 2, 4).writes,
        simulator.Rearrangement(128, 256, 2, 4).reads,
        simulator.threadblock_swizzle(3, 5, 2),
    ],
    ids=lambda layout: layout.name,
)
def test_layouts_are_one_to_one(layout):
    np.testing.assert_array_equal(
        layout.inverse(*layout.table()), np.indices([size for _, size in layout.source])
    )


def test_known_places():
    assert [simulator.mma_fragment("a")(5, element) for element in (1, 2, 4)] == [(1, 3), (9, 2), (1, 10)]
    assert [simulator.mma_fragment("b", "int8")(5, element) for element in (3, 4)] == [(1, 7), (1, 20)]
    assert simulator.threadblock_swizzle(3, 8, 2)(6, 1) == (1, 6)
