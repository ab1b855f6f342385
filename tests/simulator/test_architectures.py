"""Every architecture's record: against worked vectors, exact fractions, the fast form and a fake card."""

import json
import math
import re
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp.commands import doctor
from zeroulp.conformance.dumps.readers.tensor_files import serialise
from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.conformance.observe.observations import NoObservation
from zeroulp.conformance.observe.recordings import Recordings
from zeroulp.conformance.suites import steps
from zeroulp.conformance.suites.architecture_check import check_architecture, probes_of
from zeroulp.device.compiler import compile_cubin
from zeroulp.device.machine import Gpu
from zeroulp.device.runtime import for_gpu
from zeroulp.simulator import InputError, chain, gemm, mma, mul, mx_gemm, round_to
from zeroulp.simulator.architectures import ARCHITECTURES, CAPABILITIES
from zeroulp.simulator.arithmetic import tensor_core
from zeroulp.simulator.fast import chain as fast
from zeroulp.simulator.formats import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    F16,
    FORMATS,
    bits,
    get_format,
    widen,
)
from zeroulp.simulator.models.registry import MODELS

TWO = Fraction(2)
ROWS = [(arch, core) for arch, cores in ARCHITECTURES.items() for core in cores]
PLAIN = {
    f"{arch}-{core.instruction}-{core.operands[0]}-{core.accumulator.name}": (arch, core)
    for arch, core in ROWS
    if not core.kind
}
SCALED = {
    "mxfp8": (E4M3, E5M2, E8M0, 32, None),
    "mixed": (E2M1, E4M3, E8M0, 32, None),
    "mxfp6": (E2M3, E3M2, E8M0, 32, None),
    "mixed_fp6": (E4M3, E2M3, E8M0, 32, None),
    "mxfp4_k32": (E2M1, E2M1, E8M0, 32, "mxf8f6f4"),
    "mxfp4": (E2M1, E2M1, E8M0, 32, None),
    "mxfp4_by_16": (E2M1, E2M1, E8M0, 16, None),
    "nvfp4": (E2M1, E2M1, E4M3, 16, None),
}


def exactly(values, fmt):
    x = round_to(values, fmt)
    np.testing.assert_array_equal(widen(x), values)
    return x


def dot(a, b, c=0.0, operands="f16", accumulator="f32", scales=(), **params):
    """One dot product, on which both forms of the oracle must agree."""
    tensors = exactly([a], operands), exactly([b], operands), exactly([c], accumulator), *scales
    slow, quick = (mma(*tensors, **params, oracle=oracle) for oracle in ("numpy", "cpu"))
    assert slow.tobytes() == quick.tobytes()
    assert slow.dtype == FORMATS[accumulator].dtype
    return float(slow[0])


@pytest.mark.parametrize(
    ("arch", "instruction", "operands", "length", "places"),
    [
        ("volta", "mma", "f16", 4, 23),
        ("turing", "mma", "f16", 8, 24),
        ("ampere", "mma", "f16", 8, 24),
        ("ampere", "mma", "f32", 4, 24),
        ("ada", "mma", "bf16", 8, 24),
        ("ada", "mma", "e5m2", 16, 13),
        ("hopper", "mma", "f32", 8, 25),
        ("hopper", "wgmma", "e5m2", 32, 13),
        ("blackwell", "mma", "bf16", 16, 25),
        ("blackwell", "tcgen05", "e5m2", 32, 25),
        ("blackwell_rtx", "mma", "e5m2", 32, 25),
    ],
)
def test_the_grid_and_the_length_of_a_step(arch, instruction, operands, length, places):
    def beside_a_cancelled_pair(exponent, at):
        a, b = [2**10, -(2**10), *[0] * (at - 2), 2.0**exponent], [1, 1, *[0] * (at - 2), 2**-10]
        return dot(a, b, operands=operands, arch=arch, instruction=instruction) * 2**10

    last = 20 - places
    assert beside_a_cancelled_pair(last, length - 1) == 2.0**last
    assert beside_a_cancelled_pair(last - 1, length - 1) == 0
    assert beside_a_cancelled_pair(last - 1, length) == 2.0 ** (last - 1)


def test_products_are_not_renormalised():
    assert dot([1.5, -1.5, 2**-12], [1.5, 1.5, 2**-12], arch="ampere") == 2**-24
    assert dot([2.25, -2.25, 2**-12], [1, 1, 2**-12], arch="ampere") == 0


def test_f32_sums_are_cut_and_f16_sums_go_to_the_nearest_even():
    assert dot([2**-12] * 3, [2**-12] * 3, 1, arch="ampere") == 1 + 2**-23
    assert dot([2**-11], [1], 1, accumulator="f16") == 1
    assert dot([2**-11], [3], 1, accumulator="f16") == 1 + 2**-9
    assert dot([15], [1], 65504, accumulator="f16") == 65504
    assert dot([16], [1], 65504, accumulator="f16") == np.inf
    assert math.copysign(1, dot([-(2**-14)], [2**-14], accumulator="f16")) == 1


@pytest.mark.parametrize(("arch", "last"), [("volta", -42), ("turing", -44), ("ada", -44), ("hopper", -46)])
def test_the_floor_decides_an_f16_tie(arch, last):
    for exponent, want in ((last, 2**-24), (last - 1, 0)):
        assert dot([2**-12, 2**-24], [2**-13, 2.0 ** (exponent + 24)], accumulator="f16", arch=arch) == want


@pytest.mark.parametrize(("arch", "last"), [("ampere", -156), ("blackwell", -158)])
def test_the_floor_decides_the_least_f32(arch, last):
    for exponent, want in ((last, 0), (last - 1, 2**-149)):
        assert dot([2**-75, -(2**-80)], [2**-74, 2.0 ** (exponent + 80)], operands="bf16", arch=arch) == want


def test_tf32_ignores_13_bits():
    assert dot([1 + 2**-10 + 2**-11 + 2**-23], [1], operands="f32") == 1 + 2**-10
    low_nan = np.array(0x7F800001, np.uint32).view(np.float32).reshape(1, 1)
    assert gemm(low_nan, np.ones((1, 1), np.float32)).item() == np.inf


@pytest.mark.parametrize("arch", ["hopper", "blackwell"])
def test_widened_fp8_takes_two_interleaved_steps_and_then_adds_c(arch):
    options = {"operands": "e5m2", "arch": arch}
    a, b = [2**10, -(2**10), 0, 0], [2**10, 2**10, 0, 0]
    assert dot([*a, 2**-6], [*b, 1], **options) == 0
    assert dot([*a[:3], 2**-6], [*b[:3], 1], **options) == 2**-6
    assert dot([1.5], [1], 2**23, **options) == 2**23 + 2


def test_block_scales_enter_the_exponents():
    options = {"arch": "blackwell_rtx", "operands": "e2m1"}
    a, b = np.zeros((2, 64))
    a[[0, 1, 32]], b[[0, 1, 32]] = [4, -4, 1], [4, 4, 1]

    def with_second_scale(exponent, kind):
        scales = exactly([[1, 2.0**exponent]], E8M0), exactly([[1, 1]], E8M0)
        return dot(a, b, scales=scales, kind=kind, **options)

    # The first run cancels but sets the grid, from its scales alone. In steps of 32 it is gone by then.
    assert with_second_scale(-35, "mxf4") == 2**-35
    assert with_second_scale(-36, None) == 0
    assert with_second_scale(-36, "mxf8f6f4") == 2**-36
    a[:2] = 0
    assert with_second_scale(-36, "mxf4") == 2**-36


def test_an_e4m3_scale_has_no_sign_and_a_nan_scale_spreads():
    options = {"arch": "blackwell", "instruction": "tcgen05", "operands": "e2m1"}
    assert dot([6], [-3], 1, scales=(exactly([[-1.5]], E4M3), exactly([[448]], E4M3)), **options) == -12095
    assert np.isnan(dot([0], [0], scales=(exactly([[np.nan]], E8M0), exactly([[1]], E8M0)), **options))


def floor_log2(x, least):
    """Of a number whose denominator is a power of two."""
    x = Fraction(x)
    return max(abs(x.numerator).bit_length() - x.denominator.bit_length(), least) if x else least


def rational_round(x, fmt, kept_bits, to_whole):
    place = TWO ** (floor_log2(x, fmt.min_exponent) - kept_bits)
    x = to_whole(x / place) * place
    return float(x) if abs(x) < TWO ** (fmt.bias + 1) else math.copysign(math.inf, x)


def rational_step(terms, c, core):
    """Each term is a value with its exponent."""
    if not math.isfinite(c):
        return c
    terms = [*terms, (Fraction(c), floor_log2(c, core.accumulator.min_exponent))] if c else terms
    grid = TWO ** (max([core.floor_exponent, *(exponent for _, exponent in terms)]) - core.aligned_bits)
    total = sum(int(value / grid) for value, _ in terms) * grid
    return rational_round(total, core.accumulator, core.kept_bits, round if core.accumulator == F16 else int)


def rational_operand(x, fmt=None):
    least = (fmt or get_format(x.dtype)).min_exponent
    pairs = [(Fraction(value), floor_log2(value, least)) for value in widen(x).tolist()]
    return [(int(v / TWO ** (e - 10)) * TWO ** (e - 10), e) for v, e in pairs]  # only an f32 has more bits


def rational_dot(a, b, c, core):
    a, b = (rational_operand(x, F16 if core.widened else None) for x in (a, b))
    products = [(x * y, e + f) for (x, e), (y, f) in zip(a, b, strict=True)]
    for start in range(0, len(products), core.products):
        terms = [(k, term) for k, term in enumerate(products[start : start + core.products]) if term[0]]
        if not core.widened:
            c = rational_step([term for _, term in terms], c, core)
            continue
        first = rational_step([term for k, term in terms if not k & 2], 0.0, core)
        both = rational_step([term for k, term in terms if k & 2], first, core)
        finite, fmt = math.isfinite(both + c), core.accumulator
        c = (
            rational_round(Fraction(both) + Fraction(c), fmt, fmt.fraction_bits, round)
            if finite
            else both + c
        )
    return c


@pytest.mark.parametrize("name", PLAIN)
def test_every_row_equals_exact_fractions_and_its_fast_form(name, same_bits):
    arch, core = PLAIN[name]
    formats = FORMATS[core.operands[0]], FORMATS[core.operands[-1]], core.accumulator
    x = steps.hard_inputs(*formats, 2 * core.products + 3)
    options = {"arch": arch, "instruction": core.instruction}
    for a, b, c in zip(*x.values(), strict=True):
        got = chain(a, b, c, **options, oracle="numpy")
        same_bits(chain(a, b, c, **options, oracle="cpu"), got)
        same_bits(fast.chain(a, b, None, core), tensor_core.chain(a, b, None, core))
        for i in range(0, 8, 2):
            if np.isfinite(widen([a[i]])).all() and np.isfinite(widen([b[i]])).all():
                np.testing.assert_equal(float(got[i, i]) + 0, rational_dot(a[i], b[i], float(c[i, i]), core))


def test_the_largest_fp8_sums_do_not_overflow_the_fast_form():
    assert dot([1.875] * 32, [1.875] * 32, operands="e4m3", arch="blackwell_rtx") == 32 * 1.875**2


def scaled_inputs(name, centre, spread, shape=(9, 5, 150)):
    (a, b, scale, block, _), (m, n, k), draws = SCALED[name], shape, Draws((name, centre, spread))
    tensors = {}
    for side, count, fmt in (("a", m, a), ("b", n, b)):
        tensors[side] = draws.sprinkle(draws.floats((count, k), -8, 8, fmt), [0.0, -0.0], 3)
        tensors[side][::3, :48] = 0
        size = count, -(-k // block)
        tensors[f"scale_{side}"] = draws.floats(size, centre - spread, centre + spread, scale, signed=False)
    return tensors


def rational_scaled_dot(a, b, scale_a, scale_b, block, in_runs):
    wanted = "mxf4" if in_runs else "mxf8f6f4"
    core = next(core for core in ARCHITECTURES["blackwell"] if core.kind == wanted)
    length, run = (64, 16) if in_runs else (32, 1)
    a, b, u, v = map(rational_operand, (a, b, scale_a, scale_b))
    c = 0.0
    for start in range(0, len(a), length):
        terms = []
        for k in range(start, min(start + length, len(a)), run):
            (s, of_s), (t, of_t) = u[k // block], v[k // block]
            products = [x * y * s * t for (x, _), (y, _) in zip(a[k : k + run], b[k : k + run], strict=True)]
            if any(products):
                terms.append((sum(products), of_s + of_t + (0 if in_runs else a[k][1] + b[k][1])))
        c = rational_step(terms, c, core)
    return c


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize(("centre", "spread"), [(0, 2), (0, 20), (-43, 2), (-72, 4), (58, 4), (0, 130)])
def test_scaled_products_equal_exact_fractions_and_their_fast_form(name, centre, spread, same_bits):
    (a, b, _, block, kind), x = SCALED[name], scaled_inputs(name, centre, spread)
    got = mx_gemm(**x, kind=kind, oracle="numpy")
    for i in range(5):
        row = {key: value[i] for key, value in x.items()}
        assert got[i, i] == rational_scaled_dot(**row, block=block, in_runs=a == b == E2M1 and not kind)
    same_bits(mx_gemm(**x, kind=kind, oracle="cpu"), got)
    draws = Draws(name)
    wild = {
        key: draws.sprinkle(value, special_values(get_format(value.dtype)), 30) for key, value in x.items()
    }
    same_bits(mx_gemm(**wild, kind=kind, oracle="cpu"), mx_gemm(**wild, kind=kind, oracle="numpy"))


def test_mx_gemm_takes_codes_alpha_and_chosen_rows(cli, same_bits):
    x = scaled_inputs("nvfp4", 0, 3, (70, 140, 200))
    out = round_to(mul(mx_gemm(**x), 0.3), "bf16")
    same_bits(mx_gemm(**x, alpha=0.3, out_dtype="bf16", rows=[69, 2], cols=[5]), out[[69, 2]][:, [5]])
    params = {"a_dtype": "e2m1", "b_dtype": "e2m1", "scale_dtype": "e4m3", "alpha": 0.3}
    tensors = {key: bits(x[key]) for key in x} | {"out": out}
    Path("c.safetensors").write_bytes(serialise(tensors, {"model": "mx_gemm", "params": json.dumps(params)}))
    assert cli("check", "c.safetensors").code == 0
    assert cli("check", "c.safetensors", "--set", "alpha=0.31").code == 1


@pytest.mark.parametrize(
    ("operands", "params"),
    [
        ("f32", {"arch": "ampere"}),
        ("f16", {"arch": "volta", "accumulator": "f16"}),
        ("e4m3", {"instruction": "mma"}),
        ("e2m1", {"arch": "blackwell"}),
    ],
)
def test_gemm_and_mma_agree_and_a_wrong_bit_is_reported(operands, params, same_bits):
    a, b = round_to(Draws(operands).fine_bell((2, 40, 100)), operands)
    out = gemm(a, b, **params, out_dtype=params.get("accumulator", "f32"))
    assert np.linalg.norm(out - widen(a) @ widen(b).T) < np.linalg.norm(widen(out)) / 100
    one = {"arch": params.get("arch", "hopper"), "instruction": "tcgen05" if operands == "e2m1" else "mma"}
    c = np.zeros(40, out.dtype)
    same_bits(mma(a, b, c, **one), out.diagonal())
    bits(out)[3, 3] ^= 1
    with pytest.raises(AssertionError, match="1 of 1,600 elements"):
        zeroulp.assert_exact(out, "gemm", a=a, b=b, **params)
    with pytest.raises(AssertionError, match="1 of 40 elements"):
        zeroulp.assert_exact(out.diagonal(), "mma", a=a, b=b, c=c, **one)


@pytest.mark.parametrize(
    ("operands", "params", "message"),
    [
        ("f16", {"arch": "rubin"}, "not modelled; use one of volta"),
        ("bf16", {"arch": "turing"}, "must be f16; others are not modelled on turing"),
        ("f16", {"arch": "ada", "instruction": "wgmma"}, "ada has no instruction 'wgmma'; use mma"),
        ("bf16", {"accumulator": "f16"}, "it must be f32"),
        ("e2m1", {}, "not modelled on hopper"),
    ],
)
def test_what_an_architecture_lacks_is_refused(operands, params, message):
    x = round_to(np.ones((2, 32)), operands)
    with pytest.raises(InputError, match=message):
        gemm(x, x, **params)


def test_bad_vectors_and_scales_are_refused():
    x, c = scaled_inputs("nvfp4", 0, 1, (4, 4, 64)), np.zeros(4, np.float32)
    fp8 = round_to(np.ones((4, 64)), "e4m3")
    for change, message in (
        ({"c": c[:3]}, r"\[n, k\], \[n, k\] and \[n\]"),
        ({"c": c.astype(np.float64)}, "must be f32 or f16"),
        ({"c": c.astype(np.float16)}, "it must be f32"),
        ({"scale_b": None}, "both scale_a and scale_b"),
        ({"scale_a": bits(x["scale_a"])}, "scale_dtype"),
        ({"scale_a": x["scale_a"][:, :2]}, r"\[4, 4\] and \[4, 4\] \(blocks of 16\)"),
        ({"kind": "mxf8f6f4"}, "only e8m0"),
        ({"a": fp8, "b": fp8}, "both must be e2m1"),
        ({"arch": "blackwell"}, "use tcgen05"),
    ):
        with pytest.raises(InputError, match=message):
            mma(**x | {"c": c, "arch": "blackwell_rtx"} | change)


def test_a_preset_holds_only_where_there_is_evidence(same_bits):
    a = round_to(Draws("presets").fine_bell((4, 128)), "f16")
    on_ampere = zeroulp.predict("lmdeploy.gemm", a=a, b=a, out_dtype="f32", arch="ampere")
    same_bits(on_ampere, gemm(a, a, arch="ampere"))
    assert (on_ampere != gemm(a, a)).any()
    for name, params in (
        ("lmdeploy.gemm", {"arch": "ampere", "gated_silu": True}),
        ("lmdeploy.gemm", {"arch": "turing"}),
        ("sglang.gemm_int8", {"arch": "ada", "variant": "sm90"}),
        ("mx_gemm", {"arch": "hopper"}),
        *((name, {"arch": "ada"}) for name in ("sfu", "lmdeploy.gemm_fp8", "lmdeploy.decode_attention")),
        *((name, {"arch": "blackwell"}) for name in ("torch.scaled_mm", "torch.flash_attention")),
    ):
        with pytest.raises(InputError, match=f"not modelled on {params['arch']}"):
            MODELS[name].function(**params)


@pytest.mark.parametrize("case", list(steps.cases()), ids=lambda case: case.name)
def test_the_h100_recordings_rule_out_the_nearest_records(case):
    x = case.inputs()
    seen = Recordings().observe(case).outputs["out"]
    instruction, operands = case.name.removeprefix("steps/").split("_")[0], get_format(x["a"].dtype).name
    core = next(
        core
        for core in ARCHITECTURES["hopper"]
        if (core.instruction, core.accumulator.dtype) == (instruction, seen.dtype)
        and operands in core.operands
    )

    def fits(**change):
        problems = zip(x["a"], x["b"], x["c"].astype(np.float32), strict=True)
        out = np.stack([tensor_core.chain(*problem, replace(core, **change)) for problem in problems])
        return round_to(out, core.accumulator).tobytes() == seen.tobytes()

    assert fits()
    assert not fits(products=x["a"].shape[-1] // 2)
    for by in (-1, 1):
        assert not fits(aligned_bits=core.aligned_bits + by)
        if x["a"].dtype == seen.dtype:  # other products never come down to the floor
            assert not fits(floor_exponent=core.floor_exponent + by)


def card(capability):
    return Gpu(0, "a card", capability, 1, 0)


def computing_as(arch):
    def run(case, inputs):
        probe = next(probe for probe in probes_of(arch) if case.name.endswith(probe.name))
        return steps.case_of(probe, arch).predict(inputs, "cpu"), []

    return run


@pytest.mark.parametrize("capability", sorted(CAPABILITIES)[1:], ids=str)
def test_the_probes_compile_for_each_card_and_its_record_holds_on_a_faithful_one(capability):
    arch = CAPABILITIES[capability]
    holds, text = check_architecture(card(capability), computing_as(arch))
    assert holds
    assert text.startswith(f"arch={arch} holds")
    pytest.importorskip("cuda.bindings")
    for probe in probes_of(arch):
        if E5M2 not in probe:
            cubin, _ = compile_cubin(for_gpu(steps.case_of(probe).kernel, card(capability)))
            assert cubin.startswith(b"\x7fELF")


def test_a_card_that_computes_otherwise_is_told_where():
    holds, text = check_architecture(card((12, 0)), computing_as("blackwell"))
    assert not holds
    assert re.findall(r"mma_\w+", text) == [p.name for p in probes_of("blackwell_rtx") if p.depth == 32]


@pytest.mark.parametrize(("capability", "words"), [((10, 3), "10.3 has no record"), ((7, 0), "not checked")])
def test_a_card_without_a_record_or_a_probe_is_not_passed(capability, words):
    holds, text = check_architecture(card(capability), pytest.fail)
    assert not holds
    assert words in text


def test_doctor_reports_the_record_or_why_no_probe_ran(monkeypatch, cli):
    def broken(case, inputs):
        raise NoObservation("error", "the launch failed")

    for name in ("_recordings", "_gpu", "driver_version", "compiler_version"):
        monkeypatch.setattr(doctor, name, lambda: "fake")
    monkeypatch.setattr(doctor, "import_cupy", lambda: np)
    monkeypatch.setattr(doctor, "find_gpu", lambda: card((8, 6)))
    monkeypatch.setattr(doctor, "_live", lambda: doctor.Finding("live", False, "fake"))
    for run, ok, words in (
        (computing_as("ampere"), True, "arch=ampere holds"),
        (computing_as("hopper"), False, "arch=ampere does not hold"),
        (broken, False, "did not run"),
    ):
        monkeypatch.setattr(doctor, "check_architecture", lambda gpu, run=run: check_architecture(gpu, run))
        (found,) = (check for check in cli("doctor", "--json").json["checks"] if check["name"] == "arch")
        assert (found["ok"], words in found["text"]) == (ok, True)


def test_models_gives_the_evidence_of_every_row(cli):
    document, text = cli("models", "--json").json, cli("models", "--details").out
    measured = {row["arch"] for row in document["architectures"] if row["evidence"] == "measured"}
    assert (len(document["architectures"]), measured) == (len(ROWS), {"hopper"})
    assert {row["evidence"] for row in document["architectures"]} == set(document["evidence"])
    assert re.search(r"^turing +mma +f16 +f16 +8 +24 +10 +-20 +literature$", text, re.MULTILINE)
    assert "Khattak" in text


def test_the_docs_give_every_row_as_it_is():
    page = (Path(__file__).parents[2] / "docs" / "architectures.md").read_text(encoding="utf-8")
    documented = set()
    for line in re.findall(r"^\| `(?:{})`.*".format("|".join(ARCHITECTURES)), page, re.MULTILINE):
        if len(cells := [cell.strip(" `") for cell in line.strip("|").split("|")]) == 9:
            arch, instructions, operands, accumulator, *numbers, _, evidence = cells
            documented |= {
                (arch, instruction.strip("`").split("`")[0], operand, accumulator, *numbers, evidence)
                for instruction in instructions.split(", ")
                for operand in operands.split(", ")
            }
    names = {"f32": "tf32", "e4m3": "FP8", "e5m2": "FP8", "e2m3": "FP6", "e3m2": "FP6", "e2m1": "FP4"}
    assert documented == {
        (
            *(arch, core.instruction, names.get(operand, operand), core.accumulator.name),
            *(str(core.products), str(core.aligned_bits), str(core.kept_bits), core.evidence),
        )
        for arch, core in ROWS
        for operand in core.operands
    }
