import pickle

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.dumps.capture_files import load_capture
from zeroulp.conformance.families.matmul.inputs.fp8 import ordinary
from zeroulp.simulator.formats import bits

MODEL = "torch.scaled_mm"


def test_exchanged_arguments_are_named(fp8):
    with pytest.raises(zeroulp.InputError, match="output first"):
        zeroulp.assert_exact(MODEL, zeroulp.predict(MODEL, **fp8), **fp8)


def test_one_wrong_bit_fails_with_its_place(fp8):
    got = zeroulp.predict(MODEL, **fp8, out_dtype="f32")
    zeroulp.assert_exact(got, MODEL, **fp8)
    bits(got)[3, 130] ^= 1
    with pytest.raises(AssertionError, match=r"(?s)1 of 680 .*out\[3, 130\].* 1 ULP apart") as failure:
        zeroulp.assert_exact(got, MODEL, **fp8)
    assert pickle.loads(pickle.dumps(failure.value)).result["first"][0]["index"] == [3, 130]


@pytest.mark.parametrize(
    ("value", "code", "ulps"), [(0.0, 0x8000, 0), (np.nan, 0x7FC0, None), (2.0**-133, 0x8001, 2)]
)
def test_zeros_and_nans_compare_as_bits(value, code, ulps):
    with pytest.raises(zeroulp.MismatchError) as failure:
        zeroulp.assert_exact(np.uint16([code]), "convert", x=np.float32([value]), out_dtype="bf16")
    assert failure.value.result["first"][0]["ulps"] == ulps


def test_any_storage_gives_the_same_bits(fp8, same_bits):
    want = zeroulp.predict(MODEL, **fp8)
    for change in (
        {name: np.asfortranarray(x) for name, x in fp8.items()},
        {name: x[::-1].repeat(2, axis=1)[::-1, ::2] for name, x in fp8.items()},
        {"b": fp8["b"].T, "scale_b": fp8["scale_b"].T},
        {"b": fp8["b"].T},
        {"a": fp8["a"].view(np.int8), "a_dtype": "e4m3"},
        {"scale_a": fp8["scale_a"].astype(">f4"), "scale_b": fp8["scale_b"].astype(np.float64)},
    ):
        same_bits(zeroulp.predict(MODEL, **fp8 | change), want)


def test_a_square_transposed_b_needs_its_layout(same_bits):
    x = ordinary(3, 256, 256)
    as_pytorch_takes_it = x | {"b": x["b"].T, "scale_b": x["scale_b"].T}
    with pytest.raises(zeroulp.InputError, match="b_layout"):
        zeroulp.predict(MODEL, **as_pytorch_takes_it)
    same_bits(
        zeroulp.predict(MODEL, **as_pytorch_takes_it, b_layout="kn"),
        zeroulp.predict(MODEL, **x, b_layout="nk"),
    )


def test_python_numbers_are_tensor_scales(fp8, same_bits):
    arrays = {"scale_a": np.float32([0.1]), "scale_b": np.float32(2)}
    same_bits(
        zeroulp.predict(MODEL, **fp8 | {"scale_a": 0.1, "scale_b": 2}), zeroulp.predict(MODEL, **fp8 | arrays)
    )


def test_pytorch_tensors(fp8):
    torch = pytest.importorskip("torch")
    tensors = {name: torch.from_numpy(bits(fp8[name])).view(torch.float8_e4m3fn) for name in "ab"}
    tensors |= {"b": tensors["b"].T, "scale_a": torch.tensor(fp8["scale_a"], requires_grad=True)}
    got = torch.from_numpy(zeroulp.predict(MODEL, **fp8).view(np.int16)).view(torch.bfloat16)
    zeroulp.assert_exact(got, MODEL, **fp8 | tensors, out_dtype=torch.bfloat16)
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.assert_exact(-got, MODEL, **fp8 | tensors)


def test_a_capture_holds_the_logical_form(fp8, tmp_path, same_bits):
    path, out = tmp_path / "new" / "bug.safetensors", zeroulp.predict(MODEL, **fp8, out_dtype="f16")
    stored = fp8 | {"a": np.asfortranarray(bits(fp8["a"])), "b": fp8["b"].T, "scale_b": fp8["scale_b"].T}
    zeroulp.capture(path, MODEL, **stored, a_dtype="e4m3", out=np.asfortranarray(out), gpu="H100")
    capture = load_capture(path)
    for name, x in (fp8 | {"out": out}).items():
        same_bits({**capture.problem.inputs, **capture.outputs}[name], x)
    assert (capture.problem.params, capture.origin) == ({"out_dtype": "f16"}, {"gpu": "H100"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fast_acum": True}, "did you mean fast_accum"),
        ({"b": None}, "needs the tensor b"),
        ({"a": "text"}, "not an array"),
        ({"a": np.zeros((5, 272), np.uint8)}, "a_dtype"),
        ({"out_dtype": "f32"}, "out is bf16, but must be f32"),
    ],
)
def test_bad_input_is_not_a_mismatch(fp8, change, message):
    with pytest.raises(zeroulp.InputError, match=message):
        zeroulp.assert_exact(zeroulp.predict(MODEL, **fp8), MODEL, **fp8 | change)


def test_an_output_of_another_shape_is_not_broadcast(fp8):
    with pytest.raises(zeroulp.InputError, match=r"give \[5, 136\]"):
        zeroulp.assert_exact(zeroulp.predict(MODEL, **fp8)[:1], MODEL, **fp8)


def test_a_missing_output_is_named():
    x = np.arange(64, dtype=np.float16).reshape(1, 1, 64)
    got = zeroulp.predict("lmdeploy.quantize_kv", x=x, kv_format="u8")
    for part, missing in ((got[:2], "out_zero"), (got.out, "out_scale or out_zero")):
        with pytest.raises(zeroulp.InputError, match=f"no {missing} was given"):
            zeroulp.assert_exact(part, "lmdeploy.quantize_kv", x=x, kv_format="u8")
