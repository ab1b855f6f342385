"""Values as people type them give the clean value's result, and are never taken for another."""

import json
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import zeroulp
from zeroulp import InputError
from zeroulp.conformance.dumps.interpretation import settable
from zeroulp.conformance.dumps.readers.raw import RawLayout
from zeroulp.conformance.dumps.readers.tensor_files import open_tensors, serialise
from zeroulp.conformance.suites.hard_cases import hard_cases
from zeroulp.simulator.formats import BF16, E4M3, FORMATS, find_format
from zeroulp.simulator.models.parameters import Parameter
from zeroulp.simulator.models.registry import MODELS, get_model

RULES = {name: x for model in MODELS.values() for name, x in settable(model).items()}
A = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float16)
B = np.random.default_rng(1).normal(size=(5, 64)).astype(np.float16)


@pytest.mark.parametrize(
    ("name", "clean", "spellings"),
    [
        ("alpha", 0.125, [".125", "+.125", "1.25E-1", "1/8", " 1 / 8 ", Fraction(1, 8), np.array(0.125)]),
        ("alpha", -0.0, ["-0.0", "-.0"]),
        ("promote_every", 128, ["128", "0128", "128.", "1.28e2", 128.0, np.int64(128)]),
        ("causal", True, [1, "1", "True", "TRUE", "yes", "on", np.True_, np.int64(1)]),
        ("causal", False, [0, "0", "False", "no", "OFF"]),
        ("a_dtype", "bf16", ["BF16", "bfloat16", "torch.bfloat16", "tl.bfloat16", ml_dtypes.bfloat16]),
        ("a_dtype", "f16", ["FP16", "half", "torch.half", "np.float16"]),
        ("a_dtype", "f32", ["fp32", "torch.float", "Float32"]),
        ("a_dtype", "e4m3", ["e4m3fn", "E4M3", "float8_e4m3fn", "torch.float8_e4m3fn", "F8_E4M3", "fp8e4nv"]),
        ("a_dtype", "e4m3fnuz", ["E4M3FNUZ", "torch.float8_e4m3fnuz", "fp8e4b8"]),
        ("a_dtype", "int8", ["INT8", "torch.int8", "i8", np.int8]),
        ("a_dtype", "tf32", ["TF32"]),
        ("accumulator", "f16", ["fp16", np.float16]),
        ("kv_format", "u8", ["uint8", "U8"]),
        ("b_layout", "kn", ["KN"]),
        ("scale_order", "a_first", ["A-first"]),
        ("variant", "sm90", ["SM90", "sm_90"]),
        ("block", (1, 128), ["1x128", "1,128", "(1, 128)", [1, 128.0]]),
        ("arch", "hopper", ["Hopper", "sm_90", "sm90a", 90, 9.0, (9, 0), "h100", "H200", "NVIDIA H100 NVL"]),
        ("arch", "ampere", ["A100", "NVIDIA A100-SXM4-80GB", "sm_86", 8.6, "compute_80"]),
        ("arch", "blackwell", ["B200", "sm_100a", 10.0]),
        ("arch", "blackwell_rtx", ["sm_120", "Blackwell-RTX", "RTX5090"]),
    ],
)
def test_spellings(name, clean, spellings):
    assert [repr(RULES[name].check(x)) for x in spellings] == [repr(clean)] * len(spellings)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("alpha", ["1/0", "nan", "1e39", "0x3e000000", "0,125", "", True]),
        ("promote_every", ["1/8", "12.5", "inf", True]),
        ("causal", [2, -1, "", "maybe", 0.5]),
        ("a_dtype", ["fp8", "fp4", "float", float, "float8_e4m3", ml_dtypes.float8_e4m3, "int4", np.uint32]),
        ("kv_format", ["e4m3fnuz", "float8_e4m3fnuz", "int8"]),
        ("block", ["128", "1x2x3", [1, 1.5]]),
    ],
)
def test_what_is_unclear_or_different_is_refused(name, values):
    for value in values:
        with pytest.raises(InputError, match=f"{name} is .*, but must be"):
            RULES[name].check(value)


@pytest.mark.parametrize("arch", ["sm_87", "sm_103", "9", "RTX A1000", "H1000", "a100 or h100", "MI300X"])
def test_an_unknown_card_is_refused(arch):
    with pytest.raises(InputError, match="is not modelled"):
        zeroulp.predict("gemm", a=A, b=B, arch=arch)


def test_no_other_type_of_ml_dtypes_or_numpy_is_taken_for_a_format():
    types = [x for module in (ml_dtypes, np) for x in vars(module).values() if isinstance(x, type)]
    found = {x: fmt for x in types if (fmt := find_format(x))}
    assert {fmt.name for fmt in found.values()} == FORMATS.keys()
    assert all(np.dtype(x) == fmt.dtype for x, fmt in found.items())


def test_a_models_own_choices_are_kept():
    assert Parameter("out_dtype", None, str, ("half", "f16")).check("half") == "half"
    assert Parameter("label", "", str).check("BF16") == "BF16"
    with pytest.raises(InputError):
        Parameter("mode", None, str, ("Ab", "aB")).check("ab")


def test_models_names():
    for name in ("torch._scaled_mm", "Torch.Scaled_MM", "torch_scaled_mm", "torch.ops.aten._scaled_mm"):
        assert get_model(name).name == "torch.scaled_mm"
    assert all(get_model(name.upper()) is model for name, model in MODELS.items())
    with pytest.raises(InputError, match="unknown model"):
        get_model("torch._scaled_mm_v2")


def test_every_route_gives_and_stores_the_clean_result(cli, same_bits):
    clean = {"out_dtype": "bf16", "arch": "ampere", "fused": False, "promote_every": 32}
    typed = {"out_dtype": "BF16", "arch": "sm_80", "fused": 0, "promote_every": "32."}
    want = zeroulp.predict("gemm", a=A, b=B, **clean)
    same_bits(zeroulp.predict("GEMM", a=A, b=B, **typed), want)
    zeroulp.capture("python.safetensors", "GEMM", a=A, b=B, out=want, **typed)
    stored = open_tensors(Path("python.safetensors")).metadata
    assert (stored["model"], json.loads(stored["params"])) == ("gemm", clean)

    tensors = {"a": A, "b": B, "out": want}
    Path("bare").write_bytes(serialise(tensors))
    Path("metadata").write_bytes(serialise(tensors, {"model": "GEMM", "params": json.dumps(typed)}))
    np.savez("values.npz", **tensors, **typed, model="GEMM")
    flags = ["--model", "GEMM", *(f"--set={key}={value}" for key, value in typed.items())]
    for arguments in (["bare", *flags], ["metadata"], ["values.npz"]):
        [result] = cli("check", *arguments, "--json").json["results"]
        assert (result["status"], result["model"], result["params"]) == ("exact", "gemm", clean)
    fit = cli("identify", "bare", *flags, "--json").json["fits"][0]
    assert fit["model"] == "gemm"
    assert json.dumps([fit["params"][key] for key in clean]) == json.dumps([*clean.values()])


def test_a_models_other_spelling_does_not_excuse_an_unknown_parameter(cli):
    tensors = {"a": A, "b": B, "out": zeroulp.predict("gemm", a=A, b=B)}
    Path("x").write_bytes(serialise(tensors, {"model": "GEMM", "params": '{"softcap": 30}'}))
    done = cli("check", "x")
    assert done.code == 2
    assert "softcap" in done.out + done.err


def test_hard_cases_and_raw_files_take_them_too():
    cases = hard_cases("torch._scaled_mm", formats="E4M3fn", scaling="Tensor")
    assert {case["a"].dtype for case in cases.values()} == {E4M3.dtype}
    assert RawLayout.parse("torch.BFloat16:2x3").dtype == BF16.dtype


def test_a_tensor_subclass_is_named_as_the_cause():
    torch = pytest.importorskip("torch")

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise NotImplementedError

    with pytest.raises(InputError, match="b is of the tensor subclass Wrapper"):
        zeroulp.predict("gemm", a=A, b=torch.Tensor._make_wrapper_subclass(Wrapper, B.shape))
    assert zeroulp.predict("gemm", a=A, b=torch.nn.Parameter(torch.from_numpy(B))).shape == (3, 5)
