"""The attention and KV-quantiser models. `test_models` holds them to captures of the real kernel."""

from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp import simulator
from zeroulp.conformance.dumps.capture_files import load_capture
from zeroulp.conformance.inputs import DATA, Draws
from zeroulp.conformance.suites.studies import attention_error
from zeroulp.conformance.verdict import check_capture
from zeroulp.simulator import (
    InputError,
    dequantize_kv,
    lmdeploy_decode_attention,
    lmdeploy_quantize_kv,
    round_to,
)
from zeroulp.simulator.formats import bits, widen
from zeroulp.simulator.oracles import get_oracle

MODEL = "lmdeploy.decode_attention"


def problem(lengths, kv_format="f16", size=64):
    draws = Draws((lengths, size))
    x = {
        "q": round_to(draws.fine_bell((len(lengths), 4, size)), "f16"),
        "lengths": np.array(lengths),
        "kv_format": kv_format,
    }
    for name in "kv":
        x[name] = round_to(draws.fine_bell((sum(lengths), 2, size)), "f16")
        if kv_format != "f16":
            x[name], x[f"{name}_scale"], x[f"{name}_zero"] = lmdeploy_quantize_kv(
                x[name], kv_format=kv_format
            )
    return x


@pytest.mark.parametrize("kv_format", ["f16", "u8", "u4", "e4m3", "e2m1"])
def test_both_forms_agree_and_it_is_attention(kv_format, same_bits):
    x = problem([0, 1, 63, 64, 65, 300], kv_format, 128)
    got = zeroulp.predict(MODEL, **x, splits=3, window=200, partials=True)
    for fast, plain in zip(
        got, zeroulp.predict(MODEL, **x, splits=3, window=200, partials=True, oracle="numpy"), strict=True
    ):
        same_bits(fast, plain)
    assert not bits(got.out[0]).any()
    assert [np.count_nonzero(totals[0]) for totals in got.partial_l] == [0, 0, 0, 0, 2, 2]
    bits(got.partial_m)[5, 1, 0] ^= 1
    with pytest.raises(zeroulp.MismatchError, match=r"partial_m\[5, 1, 0\]") as failure:
        zeroulp.assert_exact(got, MODEL, **x, splits=3, window=200)
    assert failure.value.result["float64_error"]["relative_rms"] < 2e-3


def test_a_sequence_gives_the_same_bits_alone_and_in_a_batch(same_bits):
    x = problem([70, 2200])
    alone = x | {"q": x["q"][1:], "k": x["k"][70:], "v": x["v"][70:], "lengths": [2200]}
    for splits in (1, 35):
        same_bits(*(lmdeploy_decode_attention(**y, splits=splits, out_dtype="f32")[-1] for y in (x, alone)))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("f16_f16_d64_h1_witness", {"fused_sum": True}),
        ("f16_f16_d64_h1_witness_split33", {"splits": 32}),
        ("f16_f16_d64_h1_window100_split2", {"window": 101}),
    ],
)
def test_a_wrong_parameter_shows(captures, name, wrong):
    (path,) = (path for folder in (captures, DATA) for path in folder.glob(f"*/{name}.safetensors"))
    capture = load_capture(path, overrides=wrong)
    assert check_capture("", capture, get_oracle()).status == "differs"


def test_the_default_scale_is_the_originals(captures):
    for path in (captures / "lmdeploy_decode_attention").iterdir():
        assert (
            check_capture("", load_capture(path, overrides={"scale_log2": None}), get_oracle()).status
            == "exact"
        )


@pytest.mark.parametrize(
    ("kv_format", "ends"), [("u8", [0, 255]), ("u4", [0, 15]), ("e4m3", [-448, 448]), ("e2m1", [-6, 6])]
)
def test_a_row_fills_its_codes_and_a_constant_row_comes_back(kv_format, ends, same_bits):
    x = np.float16([[[1, 2, 4, 7], [-0.3] * 4]])
    quantised = lmdeploy_quantize_kv(x, kv_format=kv_format)
    assert widen(quantised.out)[0, 0, [0, 3]].tolist() == ends
    same_bits(dequantize_kv(*quantised, kv_format=kv_format)[0, 1], x[0, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.zeros((2, 3, 64), np.float16)}, "multiple of the 2 KV heads"),
        ({"lengths": [3, 3]}, "add up to 7"),
        ({"lengths": [8, -1]}, "negative"),
        ({"k": np.full((7, 2, 64), 16, np.uint8)}, "too large for u4"),
        ({"v_zero": None}, "needs v_scale and v_zero"),
        ({"kv_format": "f16", **dict.fromkeys("kv", np.zeros((7, 2, 64), np.float16))}, "has no k_scale"),
        ({**dict.fromkeys("kv", np.zeros((7, 2, 64), np.uint8)), "kv_format": None}, "set kv_format"),
        ({"splits": 0}, "1 to 128"),
        ({"scale_log2": 0}, "must be positive"),
        ({"window": -1}, "window"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(InputError, match=message):
        zeroulp.predict(MODEL, **problem([3, 4], "u4") | change)


def test_check_warns_of_hazards_and_only_then(cli, captures):
    done = cli("check", DATA / "lmdeploy_decode_attention" / "f16_u8_d192_h1_product_overflow.safetensors")
    assert (done.code, "overflows f16" in done.out) == (0, True)
    assert (
        "collapse"
        in cli("check", captures / "lmdeploy_quantize_kv" / "f16_u8_d128_h3_edge_rows.safetensors").out
    )
    x = problem([5], "u8")
    for row, warns in ((np.full(64, 0.5), False), (np.arange(64) * 2.0**-16, True)):
        x["v"][:1], x["v_scale"][:1], x["v_zero"][:1] = lmdeploy_quantize_kv(
            np.float16([[row, row]]), kv_format="u8"
        )
        zeroulp.capture("c.safetensors", MODEL, **x, out=zeroulp.predict(MODEL, **x))
        assert ("warning" in cli("check", "c.safetensors").out) == warns


def test_the_report_splits_the_error_by_cause(cli):
    errors = {row["kv_format"]: row for row in attention_error(get_oracle())}
    assert not any(errors["f16"]["quantisation"])
    assert (
        max(errors["u8"]["arithmetic"])
        < min(errors["u8"]["quantisation"])
        < min(errors["u4"]["quantisation"]) / 8
    )
    assert cli("run", "--device", "recorded", "-k", "attention/window", "--json").json["studies"][
        "attention_error"
    ] == [*errors.values()]
    assert "Error by cache format and length" in Path("zeroulp-report/index.html").read_text(encoding="utf-8")


def test_layouts():
    assert simulator.simt_attention(128)(2, 11, 3, 9) == (45, 89)
    assert simulator.simt_attention(128, True).inverse(45, 57) == (2, 11, 3, 9)
    assert simulator.paged_cache([2, 0, 1], 3)(70) == (0, 6)
    with pytest.raises(InputError, match="pages 0 to 2"):
        simulator.paged_cache([3], 3)
