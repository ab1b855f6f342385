"""`quantize`, against torchao's outputs, a GPU's, and the same arithmetic compiled from CUDA."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.suites.hard_cases import hard_cases
from zeroulp.simulator import InputError, pack_nibbles, quantize, round_to
from zeroulp.simulator.formats import bits, widen
from zeroulp.simulator.layouts.scales import to_128x4
from zeroulp.simulator.models.quantise.recipes import RECIPES
from zeroulp.simulator.models.registry import MODELS

DATA = Path(__file__).parents[2] / "data"
TORCHAO = json.loads((DATA / "torchao_digests.json").read_text())
X = round_to(Draws("quantize").fine_bell((128, 256)), "bf16")


@pytest.fixture(scope="module")
def cases():
    return hard_cases("quantize", formats=("bf16", "f32"), multiple_of={"k": 128})


def given(recipe):
    """The tensor's own scale, in the recipe's convention."""
    steps = RECIPES[recipe]
    if steps.scale_rule == "given":
        return {"tensor_scale": 0.03}
    if steps.scale_dtype != "e4m3":
        return {}
    return {"tensor_scale": 500.0 if steps.tensor_rule.startswith("multiplies") else 0.002}


def causes(got, model="quantize", **arguments):
    with pytest.raises(zeroulp.MismatchError) as caught:
        zeroulp.assert_exact(got, model, **arguments)
    return caught.value.result["causes"]


@pytest.mark.parametrize("entry", TORCHAO, ids=lambda entry: "-".join(map(str, entry["params"].values())))
def test_it_gives_torchaos_bits(entry, cases):
    assert len(entry["digests"]) >= len(cases) - 1
    for name, digest in entry["digests"].items():
        out, scale = quantize(cases[name]["x"], **entry["params"])
        codes = pack_nibbles(out, "low_first") if out.dtype.name == "float4_e2m1fn" else out
        assert hashlib.sha256(codes.tobytes() + scale.tobytes()).hexdigest()[:16] == digest, name


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_keeps_the_values(recipe, same_bits):
    steps, extra = RECIPES[recipe], given(recipe)
    out, scale = quantize(X, recipe=recipe, **extra)
    same_bits(quantize(X, recipe=recipe, oracle="numpy", **extra).out, out)
    step = 1 / widen(scale) if steps.scale_rule == "factor" else widen(scale)
    if steps.scale_dtype == "e4m3":
        step = step * min(extra["tensor_scale"], 1 / extra["tensor_scale"])
    error = widen(out) * steps.spread(step, X.shape) - widen(X)
    assert np.linalg.norm(error) / np.linalg.norm(widen(X)) < (0.12 if steps.out_dtype == "e2m1" else 0.04)


SOURCE = """
#include <cuda_fp8.h>
extern "C" __global__ void group(const float* x, unsigned char* out, float* scales) {
  int first = (blockIdx.x * blockDim.x + threadIdx.x) * 128;
  float top = FLOOR;
  for (int i = 0; i < 128; i++) top = fmaxf(top, fabsf(x[first + i]));
  float s = scales[first / 128] = SCALE;
  for (int i = 0; i < 128; i++) {
    float v = x[first + i];
    out[first + i] = __nv_cvt_float_to_fp8(VALUE, __NV_SATFINITE, __NV_E4M3);
  }
}"""


@pytest.mark.parametrize(
    ("recipe", "floor", "scale", "value", "options"),
    [
        ("vllm.group", "1e-10f", "top/448.f", "fminf(fmaxf(v/s,-448.f),448.f)", ()),
        ("vllm.token", "0.f", "fmaxf(top/448.f,1.f/(448*512))", "fmaxf(-448.f,fminf(v/s,448.f))", ()),
        ("vllm.tensor", "0.f", "top/448.f", "fmaxf(-448.f,fminf(v*(1.f/s),448.f))", ()),
        ("sglang.group", "1e-10f", "top*(1.f/448)", "v*(448.f/top)", ("--use_fast_math",)),
        ("sglang.token", "0.f", "top/448.f", "v*(s==0?0.f:1.f/s)", ("--use_fast_math",)),
    ],
)
def test_it_equals_its_arithmetic_as_compiled(
    simulation, cases, same_bits, recipe, floor, scale, value, options
):
    x = np.concatenate([case["x"].ravel()[: 128 * 128] for name, case in cases.items() if "f32" in name])
    x = x.reshape(-1, 128)
    source = SOURCE.replace("FLOOR", floor).replace("SCALE", scale).replace("VALUE", value)
    want = quantize(x, recipe=recipe, block=(1, 128))
    codes, scales = np.zeros(x.shape, np.uint8), np.zeros_like(want.out_scale)
    zeroulp.cuda_kernel(source, "group", options=options)((len(x) // 32,), (32,), (x, codes, scales))
    same_bits(scales, want.out_scale)
    same_bits(codes, bits(want.out))


@pytest.mark.parametrize(
    ("shape", "block", "blocks"),
    [
        ((2, 64, 256), (1, 128), (2, 64, 2)),
        ((2, 64, 256), (32, 0), (2, 2, 1)),
        ((2, 64, 256), (0, 0), (1, 1, 1)),
        ((128, 256), (100, 100), (2, 3)),
        ((128, 256), (0, 1), (1, 256)),
        ((32768,), (1, 128), (256,)),
    ],
)
def test_blocks_of_any_shape(shape, block, blocks):
    x = X.reshape(shape)
    out, scale = quantize(x, block=block)
    assert (out.shape, scale.shape) == (shape, blocks)
    matrix = abs(x.astype(np.float32)).reshape(-1, shape[-1])
    assert scale.flat[0] == matrix[: block[0] or None, : block[1] or None].max() / np.float32(448)
    index = (*[0] * (x.ndim - 1), 0 if block[1] == 1 else 5)
    traced = MODELS["quantize"].bind({"x": x}, {"block": block}).trace(index)
    assert [y.value.item() for y in traced.outputs] == [out[index], scale.flat[0]]
    assert traced.steps[-2]["operands"] == [x[index], scale.flat[0]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"recipe": "vllm"}, "recipe is 'vllm'"),
        ({"recipe": "vllm.static"}, "needs the tensor tensor_scale"),
        ({"recipe": "vllm.group", "tensor_scale": 2.0}, "tensor_scale is for NVFP4"),
        ({"recipe": "torchao.nvfp4", "tensor_scale": np.ones(2, np.float32)}, "must be one value"),
        ({"recipe": "torchao.mx_floor", "power_of_two": "up"}, "power_of_two does not go"),
        ({"largest": 500.0}, "at most 448"),
        ({"floor": -1.0}, "0 or more"),
        ({"block": (-1, 128)}, "must be counts"),
        ({"division": "full", "arch": "ampere"}, "not modelled on ampere"),
    ],
)
def test_choices_that_mean_nothing_are_refused(arguments, words):
    with pytest.raises(InputError, match=words):
        quantize(X, **arguments)


def test_a_triton_quantiser_from_an_h200_is_identified(cli):
    dump = DATA / "diagnosis" / "quant_triton.safetensors"
    assert cli("identify", dump, "--json").json["fits"][0]["params"]["recipe"] == "vllm.triton_group"
    assert cli("check", dump, "--model", "quantize", "--set", "recipe=vllm.triton_group").code == 0
    (cause,) = cli("check", dump, "--model", "lmdeploy.quantize_fp8", "--json").json["results"][0]["causes"]
    assert (cause["legal"], cause["proved"]) == (True, True)
    assert "vllm.triton_group" in cause["text"]


@pytest.mark.parametrize(
    "recipe",
    ["vllm.token", "deepgemm.block_ue8m0", "torchao.training_tensor", "torchao.mx_even", "modelopt.nvfp4"],
)
def test_identify_finds_the_recipe(cli, tmp_path, recipe):
    out, scale = quantize(X, recipe=recipe, **given(recipe))
    codes = {"out": bits(out), "out_scale": bits(scale) if scale.itemsize == 1 else scale}
    np.savez(
        tmp_path / "dump.npz",
        x=X.astype(np.float32),
        **codes,
        **{k: np.float32(v) for k, v in given(recipe).items()},
    )
    done = cli("identify", "dump.npz", "--set", f"out_dtype={RECIPES[recipe].out_dtype}", "--json")
    assert recipe in [fit["params"].get("recipe") for fit in done.json["fits"]]


@pytest.mark.parametrize(
    ("asked", "used"),
    [
        ("torchao.mx_floor", "torchao.mx_even"),
        ("vllm.group", "deepgemm.group_ue8m0"),
        ("vllm.group", "sglang.group"),
    ],
)
def test_another_recipe_is_a_legal_difference(asked, used):
    (cause,) = causes(quantize(X, recipe=used), x=X, recipe=asked)
    assert (cause["legal"], cause["proved"]) == (True, True)


def test_faults_are_proved():
    def proved(got, **arguments):
        return next((x["kind"], x["legal"]) for x in causes(got, x=X, **arguments) if x["proved"])

    assert proved(quantize(X, largest=240.0)) == ("flavour", False)
    inverted = quantize(X, recipe="torchao.nvfp4", tensor_scale=4.0)
    assert proved(inverted, recipe="torchao.nvfp4", tensor_scale=np.float32(0.25)) == ("scale_misuse", False)
    out, scale = quantize(X, recipe="torchao.mx_floor")
    tiled = out, to_128x4(scale).reshape(scale.shape)
    assert proved(tiled, recipe="torchao.mx_floor") == ("scale_layout", False)
    overwritten = np.zeros(out.size, out.dtype)
    for row, codes in enumerate(out):
        overwritten[row:][: len(codes)] = codes
    assert proved((overwritten.reshape(out.shape), scale), recipe="torchao.mx_floor") == (
        "permutation",
        False,
    )


def test_an_mx_scale_that_is_rounded_down_is_no_recipe(cli):
    check = "check", DATA / "quantisers" / "mxfp4_quantiser.safetensors", "--model", "quantize", "--set"
    for rule, name in (("floor", "right"), ("rceil", "right_up")):
        mapped = "--map", f"out={name}", "--map", f"out_scale={name}_scale"
        assert cli(*check, f"recipe=torchao.mx_{rule}", *mapped).code == 0
    cause = cli(*check, "recipe=torchao.mx_floor", "--json").json["results"][0]["causes"][0]
    assert (cause["kind"], cause["proved"], cause["legal"]) == ("scale_power_of_two", True, False)


def test_scales_in_tiles_are_read_with_a_setting():
    x = X[:100, :224]
    out, scale = quantize(x, recipe="torchao.nvfp4")
    stored = pack_nibbles(out, "low_first"), to_128x4(scale)
    arguments = {"x": x, "recipe": "torchao.nvfp4", "out_dtype": "e2m1", "nibble_order": "low_first"}
    zeroulp.assert_exact(stored, "quantize", out_scale_layout="128x4", **arguments)
    with pytest.raises(InputError, match="out_scale_layout=128x4"):
        zeroulp.assert_exact(stored, "quantize", **arguments)
    bits(stored[1])[533] ^= 1
    with pytest.raises(zeroulp.MismatchError, match=r"out_scale\[33, 5\]"):
        zeroulp.assert_exact(stored, "quantize", out_scale_layout="128x4", **arguments)


@pytest.mark.parametrize("model", ["quantize", "lmdeploy.quantize_fp8"])
def test_hard_cases_grow_to_a_kernels_tiles(model):
    found = hard_cases(model, formats="bf16", multiple_of={"m": 4, "k": 128})
    assert len(found) == 7
    assert all(case["x"].shape[0] % 4 == 0 == case["x"].shape[1] % 128 for case in found.values())


def test_hard_cases_tell_the_recipes_apart(cases):
    def outputs(recipe):
        inputs = (case["x"] for name, case in cases.items() if name != "special_bf16")
        return b"".join(y.tobytes() for x in inputs for y in quantize(x, recipe=recipe))

    # `div.full` is a product with the reciprocal, so the two Triton kernels have one arithmetic.
    names = [name for name in RECIPES if name != "sglang.triton_group" and not given(name)]
    assert len({hashlib.sha256(outputs(name)).digest() for name in names}) == len(names)
