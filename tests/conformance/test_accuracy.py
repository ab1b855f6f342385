from dataclasses import replace

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance import samples
from zeroulp.conformance.accuracy import error_profile
from zeroulp.conformance.dumps.capture_files import load_capture, save_capture
from zeroulp.conformance.families.attention import sample as cache_samples
from zeroulp.conformance.families.matmul.inputs import halves
from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.suites import attention
from zeroulp.conformance.suites.studies import promotion_error, split_error
from zeroulp.conformance.verdict import check_capture
from zeroulp.simulator.formats import bits, round_to, widen
from zeroulp.simulator.oracles import get_oracle


@pytest.fixture
def budget(tmp_path):
    """The error budget of a capture that holds the oracle's own output."""

    def measure(model, **arguments):
        path = tmp_path / "c.safetensors"
        zeroulp.capture(path, model, **arguments, out=zeroulp.predict(model, **arguments))
        result = check_capture("", load_capture(path), get_oracle())
        assert (result.status, result.notes, result.error_budget.excess) == ("exact", [], 0)
        return result.error_budget

    return measure


def rms(x, y, reference):
    return pytest.approx(np.linalg.norm(widen(x) - widen(y)) / np.linalg.norm(reference), rel=1e-6)


def quantised(codes, m=40, n=48):
    """A product with a scale for each row, and its originals."""
    x, originals = {}, {}
    for name, rows in (("a", m), ("b", n)):
        values = originals[f"{name}_original"] = Draws(name).fine_bell((rows, 256)).astype(np.float32)
        scale = x[f"scale_{name}"] = np.abs(values).max(axis=1, keepdims=True) / np.float32(127)
        x[name] = (
            np.rint(values / scale).astype(np.int8) if codes == "int8" else round_to(values / scale, codes)
        )
    return x, originals


def test_the_error_against_float64_is_in_ulps_of_the_output():
    profile = error_profile(
        "out", np.float16([1, 1, 1, np.inf]), np.array([1, 1 + 2.0**-12, 1 + 3 * 2.0**-10, 1])
    )
    assert (profile.equal, profile.not_finite, profile.histogram) == (1, 1, {"-2": 1, "1": 1})


@pytest.mark.parametrize(("model", "codes"), [("torch.scaled_mm", "e4m3"), ("sglang.gemm_int8", "int8")])
def test_each_part_of_the_budget_is_what_its_name_says(budget, model, codes):
    x, originals = quantised(codes)
    ideal = widen(originals["a_original"]) @ widen(originals["b_original"]).T
    exact = (widen(x["a"]) * x["scale_a"]) @ (widen(x["b"]) * x["scale_b"]).T
    wide, narrow = (zeroulp.predict(model, **x, out_dtype=name) for name in ("f32", "bf16"))
    measured = budget(model, **x, **originals)
    assert (measured.quantisation, measured.estimated) == (rms(exact, ideal, exact), False)
    assert measured.accumulation == rms(wide, exact, exact)
    assert measured.output_rounding == rms(narrow, wide, exact)
    transposed = {"b": x["b"].T, "b_original": originals["b_original"].T}
    assert budget(model, **x | originals | transposed) == measured
    for guessed in (budget(model, **x), budget(model, **x, a_original=originals["a_original"])):
        assert (guessed.quantisation, guessed.estimated) == (pytest.approx(measured.quantisation, 0.15), True)


@pytest.mark.parametrize("kv_format", attention.CODE_FORMATS)
def test_attention_estimates_come_close_to_the_measurement(budget, kv_format):
    original = attention.ordinary("f16", "f16", 64, (70, 0, 33, 100), (8, 2))
    x = attention.quantised(original, kv_format) | {"kv_format": kv_format}
    measured = budget("lmdeploy.decode_attention", **x, k_original=original["k"], v_original=original["v"])
    guessed = budget("lmdeploy.decode_attention", **x)
    assert (measured.estimated, guessed.estimated) == (False, True)
    assert guessed.quantisation == pytest.approx(measured.quantisation, 0.25)
    assert measured.quantisation > measured.accumulation > 0


def test_16_bit_operands_and_a_c_in_the_outputs_format(budget):
    x = halves.ordinary("f16", 20, 24, 128, c="f16")
    measured = budget("lmdeploy.gemm", **x, beta=0.5)
    assert measured.quantisation is None
    assert 0 < measured.accumulation < measured.output_rounding / 100


def test_large_problems_are_sampled(budget, monkeypatch):
    for module in (samples, cache_samples):
        monkeypatch.setattr(module, "OPERAND_ELEMENTS", 1 << 12)
    assert budget("torch.scaled_mm", **quantised("e4m3")[0]).sampled == 16 * 16
    x = attention.ordinary("f16", "u8", 64, range(20, 30), (6, 3))
    measured = budget("lmdeploy.decode_attention", **x, kv_format="u8")
    assert (measured.sampled, measured.accumulation < 1e-3) == (8 * 2 * 64, True)


def test_the_excess_covers_elements_outside_the_sample():
    x, _ = quantised("e4m3", m=600, n=8)
    want = zeroulp.predict("torch.scaled_mm", **x)
    got = want.copy()
    bits(got)[40, 3] ^= 0x8000
    with pytest.raises(zeroulp.MismatchError) as failure:
        zeroulp.assert_exact(got, "torch.scaled_mm", **x)
    assert failure.value.result["error_budget"]["excess"] == rms(got, want, widen(want))


def test_originals_that_do_not_fit_are_refused_in_a_call_and_noted_in_a_file(tmp_path):
    x, originals = quantised("e4m3")
    path, short = tmp_path / "c.safetensors", originals["a_original"][:1]
    with pytest.raises(zeroulp.InputError, match=r"a_original is f32 \[1, 256\]"):
        zeroulp.capture(path, "gemm", **x, a_original=short)
    zeroulp.capture(path, "gemm", **x, out=zeroulp.predict("gemm", **x))
    save_capture(path, replace(load_capture(path), originals={"a": short}))
    result = check_capture("", load_capture(path), get_oracle())
    assert (result.status, "originals are not used" in result.notes[0]) == ("exact", True)


def test_error_grows_with_the_length_of_a_chain():
    for curves in (promotion_error(get_oracle()), split_error(get_oracle())[::-1]):
        at_largest_k = [curve.error[-1] for curve in curves]
        assert at_largest_k == sorted(set(at_largest_k))
        assert curves[-1].error[-1] > 4 * curves[-1].error[0]
