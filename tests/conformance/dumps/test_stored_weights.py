"""Weights and scales as checkpoints and kernels hold them."""

from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.inputs import Draws
from zeroulp.simulator import InputError, fma, gemm, mx_gemm, pack_nibbles, quantize, round_to
from zeroulp.simulator.formats import bits, widen
from zeroulp.simulator.layouts.scales import offset_128x4, to_128x4
from zeroulp.simulator.models.matmul.weights import Weights

DATA = Path(__file__).parents[2] / "data" / "quantisers"
N, K, GROUP = 48, 256, 64
DRAWS = Draws("weights")
A = round_to(DRAWS.fine_bell((16, K)), "f16")
CODES, ZEROS = DRAWS.integers((N, K), 0, 15), DRAWS.integers((N, K // GROUP), 1, 15)
SCALES = round_to(DRAWS.floats(ZEROS.shape, -6, -3, signed=False), "f16")
GROUPS = np.arange(K) // GROUP


def product(codes=CODES, zeros=ZEROS, groups=GROUPS):
    return gemm(A, round_to((codes - zeros[:, groups]) * widen(SCALES)[:, groups], "f16"), out_dtype="f16")


def words(x, order=range(8)):
    """Eight along the last axis in each. Nibble i holds element order[i]."""
    eights = x.reshape(len(x), -1, 8)
    return (
        sum(eights[..., source] << 4 * i for i, source in enumerate(order)).astype(np.uint32).view(np.int32)
    )


AWQ = (0, 2, 4, 6, 1, 3, 5, 7)
STORED = {
    "awq": {"b": words(CODES.T, AWQ), "zero_b": words(ZEROS.T, AWQ), "scale_b": SCALES.T},
    "gptq": {"b": words(CODES).T, "zero_b": words(ZEROS.T - 1), "scale_b": SCALES.T},
    "gptq_v2": {"b": words(CODES).T, "zero_b": words(ZEROS.T), "scale_b": SCALES.T},
    "compressed_tensors": {"b": words(CODES), "zero_b": words(ZEROS.T).T, "scale_b": SCALES},
}
LOGICAL = {"a": A, "b": CODES.astype(np.uint8), "b_dtype": "u4", "scale_b": SCALES, "zero_b": ZEROS}


@pytest.mark.parametrize("packing", STORED)
def test_each_packing_gives_the_plain_result(packing):
    zeroulp.assert_exact(product(), "gemm", a=A, b_packing=packing, **STORED[packing])
    if packing.startswith("gptq"):
        with pytest.raises(InputError, match="gptq and gptq_v2 all fit; set b_packing"):
            zeroulp.assert_exact(product(), "gemm", a=A, **STORED[packing])
    else:
        zeroulp.assert_exact(product(), "gemm", a=A, **STORED[packing])


def test_symmetric_weights_reordered_groups_and_transposed_codes():
    stored = STORED["gptq"]
    zeroulp.assert_exact(product(zeros=np.full_like(ZEROS, 8)), "gemm", a=A, b=stored["b"], scale_b=SCALES.T)
    shuffled = GROUPS[np.argsort(Draws(0).bell((K,)), kind="stable")]
    zeroulp.assert_exact(product(groups=shuffled), "gemm", a=A, g_idx=shuffled, b_packing="gptq", **stored)
    turned = {name: LOGICAL[name].T for name in ("b", "scale_b", "zero_b")}
    zeroulp.assert_exact(product(), "gemm", **LOGICAL | turned)


def test_a_checkpoints_names_and_a_triton_kernels_output_from_an_h200(cli):
    assert cli("check", DATA / "w4a16.safetensors", "--model", "gemm").code == 0


@pytest.mark.parametrize(
    ("got", "words"),
    [
        (lambda: product(zeros=ZEROS - 1), "zeros are one too small"),
        (lambda: product(zeros=ZEROS[:, [0, 0, 2, 2]]), "zeros of odd groups are those of the group before"),
        (lambda: product(codes=CODES[:, np.arange(K) ^ 1]), "swapped within each byte, along K"),
        (lambda: product(codes=CODES.reshape(-1, 8, K)[:, AWQ].reshape(N, K)), "AWQ's order, along N"),
    ],
)
def test_faults_of_weights_are_proved(got, words):
    with pytest.raises(zeroulp.MismatchError) as caught:
        zeroulp.assert_exact(got(), "gemm", **LOGICAL)
    cause = caught.value.result["causes"][0]
    assert (cause["kind"], cause["proved"]) == ("nibble_or_zero", True)
    assert words in cause["text"]


def test_weights_that_are_never_rounded_are_within_rounding():
    unrounded = widen(A) @ ((CODES - ZEROS[:, GROUPS]) * widen(SCALES)[:, GROUPS]).T
    for gain, is_within in ((0, True), (np.arange(N) % 7, False)):
        with pytest.raises(zeroulp.MismatchError) as caught:
            zeroulp.assert_exact((unrounded * (1 + gain)).astype(np.float32), "gemm", **LOGICAL)
        assert caught.value.result["within_rounding"] is is_within


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"zero_b": ZEROS + 0.5}, "whole numbers"),
        ({"zero_b": ZEROS[:, :2]}, "as scale_b is"),
        ({"scale_b": SCALES[:5]}, r"must be \[48, G\]"),
        ({"g_idx": GROUPS + 1}, "from 0 to 3"),
        ({"block": (1, 32)}, "4 groups for K = 256"),
        ({"scale_a": np.float32(1)}, "scale_b alone"),
        ({"b": np.uint8(3)}, "must be .M, K. and .N, K."),
        ({"b_packing": "awq"}, "not how awq packs"),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, words):
    with pytest.raises(InputError, match=words):
        zeroulp.assert_exact(product(), "gemm", **LOGICAL | change)


def mxfp4(rows, seed):
    return quantize(
        round_to(Draws(seed).bell((rows, K)), "bf16"), recipe="torchao.mx_floor", out_dtype="e2m1"
    )


def in_blocks(codes):
    return pack_nibbles(codes, "low_first").reshape(len(codes), -1, 16)


def test_mxfp4_blocks():
    (a, scale_a), (b, scale_b) = mxfp4(16, 1), mxfp4(N, 2)
    stored = {"b": in_blocks(b), "scale_b": bits(scale_b)}
    weights = round_to(widen(b) * widen(scale_b).repeat(32, 1), "f16")
    zeroulp.assert_exact(gemm(A, weights), "gemm", a=A, **stored)
    zeroulp.assert_exact(
        mx_gemm(a, b, scale_a, scale_b), "mx_gemm", a=in_blocks(a), scale_a=scale_a, **stored
    )


@pytest.mark.parametrize("shape", [(-1,), (32, -1), (128, -1)])
def test_scales_in_tiles(shape):
    (a, scale_a), (b, scale_b) = mxfp4(100, 1), mxfp4(N, 2)
    out, layouts = mx_gemm(a, b, scale_a, scale_b), {"scale_a_layout": "128x4", "scale_b_layout": "128x4"}
    tiled = {"scale_a": to_128x4(scale_a).reshape(shape), "scale_b": to_128x4(scale_b).reshape(shape)}
    assert offset_128x4(33, 5, 8) == 533
    zeroulp.assert_exact(out, "mx_gemm", a=a, b=b, **tiled, **layouts)
    with pytest.raises((InputError, zeroulp.MismatchError), match="128x4"):
        zeroulp.assert_exact(out, "mx_gemm", a=a, b=b, **tiled)
    with pytest.raises(InputError, match="padded to a multiple of 128"):
        zeroulp.assert_exact(out, "mx_gemm", a=a, b=b, scale_a=scale_a, scale_b=scale_b, **layouts)


def test_nvfp4_scales_in_tiles_get_a_word(cli):
    check = "check", DATA / "nvfp4_swizzled_scales.safetensors", "--ignore", "plain_a", "--ignore", "plain_b"
    assert "set scale_a_layout and scale_b_layout to 128x4" in cli(*check).out
    assert cli(*check, "--set", "scale_a_layout=128x4", "--set", "scale_b_layout=128x4").code == 0


@pytest.mark.parametrize(("rows", "depth"), [(32, 64), (1, 32), (16, 256)])
def test_blocks_of_other_sizes(cli, tmp_path, rows, depth):
    draws = Draws((rows, depth))
    a, b = (round_to(draws.bell((size, 512)) * 64, "e4m3") for size in (16, N))
    u, v = (draws.floats((size, 512 // depth), -2, 2) for size in (16, -(-N // rows)))
    out = np.float32(0)
    for block, k in enumerate(range(0, 512, depth)):
        scales = u[:, block, None] * v[np.arange(N) // rows, block]
        out = fma(scales, gemm(a[:, k : k + depth], b[:, k : k + depth]), out)
    tensors = {"a": a, "b": b, "scale_a": u, "scale_b": v}
    zeroulp.assert_exact(out, "gemm", block=(rows, depth), **tensors | {"scale_b": v.T})
    zeroulp.capture(tmp_path / "dump.safetensors", "gemm", out=out, block=(rows, depth), **tensors)
    assert cli("identify", "dump.safetensors", "--model", "gemm").code == 0
    with pytest.raises(InputError, match="other sizes with block"):
        gemm(**tensors)


def test_a_diagnosis_makes_the_weights_once_and_sees_later_writes(monkeypatch):
    made, values = [], Weights.values
    monkeypatch.setattr(Weights, "values", lambda weights: made.append(weights) or values(weights))
    x = LOGICAL | {"b": LOGICAL["b"][::-1].copy(), "scale_b": 2 * SCALES}
    with pytest.raises(zeroulp.MismatchError) as caught:  # which keeps its plan alive
        zeroulp.assert_exact(product(), "gemm", **x)
    assert caught.value.result["status"] == "differs"
    assert sum(np.shares_memory(weights.codes, x["b"]) for weights in made) == 1
    x["b"][:], x["scale_b"][:] = CODES, SCALES
    zeroulp.assert_exact(product(), "gemm", **x)
