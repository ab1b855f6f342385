"""e2m3 and e3m2, from the bytes that people hold to a verdict."""

import json

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.dumps.readers.tensor_files import write_tensors
from zeroulp.conformance.inputs import Draws
from zeroulp.simulator import (
    InputError,
    convert,
    gemm,
    mma,
    mx_gemm,
    pack_fp6,
    quantize,
    round_to,
    unpack_fp6,
)
from zeroulp.simulator.formats import bits, get_format, widen

X, W = (round_to(Draws(rows).fine_bell((rows, 192)), "bf16") for rows in (24, 40))
A, SCALE_A = quantize(X, recipe="torchao.mx_floor", out_dtype="e3m2")
B, SCALE_B = quantize(W, recipe="torchao.mx_floor", out_dtype="e2m3")
LOGICAL = {"a": A, "b": B, "scale_a": SCALE_A, "scale_b": SCALE_B}
NAMED = {"a_dtype": "fp6_e3m2", "b_dtype": "float6_e2m3fn"}
FLAGS = "--set", "a_dtype=e3m2", "--set", "b_dtype=e2m3"
OUT = mx_gemm(**LOGICAL)
STORED = {
    "bytes": {"a": bits(A), "b": bits(B)},
    "packed": {"a": pack_fp6(A), "b": pack_fp6(B)},
    "packed weights": {"a": bits(A), "b": pack_fp6(B).view(np.int8)},
    "packed and transposed": {"a": pack_fp6(A), "b": pack_fp6(B).T},
    "widened": {"a": A.astype(np.float32), "b": B.astype(np.float16)},
}


def test_four_codes_are_one_little_endian_number(same_bits):
    words = (bits(B).reshape(-1, 4).astype(np.uint32) << np.uint32([0, 6, 12, 18])).sum(axis=1)
    assert pack_fp6(B).tobytes() == b"".join(int(word).to_bytes(3, "little") for word in words)
    same_bits(unpack_fp6(pack_fp6(B), "e2m3"), B)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack_fp6(np.uint8([64, 0, 0, 0])), "up to 63"),
        (lambda: pack_fp6(B[:, :6]), "4 elements"),
        (lambda: unpack_fp6(np.uint8([1, 2]), "e2m3"), "multiple of 3"),
        (lambda: unpack_fp6(np.uint8([1, 2, 3]), "e2m1"), "to e2m3 or e3m2"),
        (lambda: gemm(A, B), "not modelled on hopper"),
        (lambda: mx_gemm(**LOGICAL, kind="mxf4"), "must be e2m1"),
        (
            lambda: zeroulp.predict("convert", x=np.uint8([1, 64]), x_dtype="e2m3", out_dtype="f32"),
            "too large",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("name", ["e2m3", "e3m2"])
@pytest.mark.parametrize("rounding", ["rn", "rna", "rz", "rm", "rp", "rs"])
def test_nan_and_infinity_give_the_largest_value(name, rounding):
    x, random = np.float32([np.nan, -np.nan, np.inf, -np.inf]), np.uint32([0x89ABCDEF])
    out = convert(x, random if rounding == "rs" else None, out_dtype=name, rounding=rounding)
    assert bits(out).tolist() == [0x1F, 0x1F, 0x1F, 0x3F]


@pytest.mark.parametrize("arch", ["blackwell", "blackwell_rtx"])
@pytest.mark.parametrize("oracle", ["numpy", "cpu"])
def test_unscaled_products_are_exact(arch, oracle):
    """Each is a multiple of 2^-7, and their sums stay under 2^17."""
    exact, instruction = widen(A) @ widen(B).T, "tcgen05" if arch == "blackwell" else "mma"
    assert (gemm(A, B, arch=arch, oracle=oracle) == exact).all()
    dots = mma(A, B[:24], np.zeros(24, np.float32), arch=arch, instruction=instruction, oracle=oracle)
    assert (dots == exact.diagonal()).all()


@pytest.mark.parametrize("form", STORED)
def test_stored_operands_are_checked_saved_and_opened(form, cli, tmp_path):
    x = LOGICAL | STORED[form] | NAMED
    zeroulp.assert_exact(OUT, "mx_gemm", **x)
    zeroulp.capture(path := tmp_path / "call.safetensors", "mx_gemm", out=OUT, **x)
    assert cli("check", path).code == 0


@pytest.mark.parametrize("side", "ab")
def test_packed_bytes_that_could_be_codes_follow_the_other_operand(side):
    x = LOGICAL | {side: np.where(np.arange(192) % 4, 0, bits(LOGICAL[side])).view(LOGICAL[side].dtype)}
    packed = pack_fp6(x[side])
    assert packed.max() < 64
    zeroulp.assert_exact(mx_gemm(**x), "mx_gemm", **x | {side: packed}, **NAMED)


@pytest.mark.parametrize("store", [bits, pack_fp6])
def test_raw_files(store, cli, tmp_path):
    write_tensors(rest := tmp_path / "x.safetensors", {"scale_a": SCALE_A, "scale_b": SCALE_B, "out": OUT})
    store(A).tofile(tmp_path / "a.bin")
    store(B).tofile(tmp_path / "b.bin")
    raw = "--raw", "a=e3m2:24x192", "--raw", "b=e2m3:192x40:F"
    assert cli("check", rest, tmp_path / "a.bin", tmp_path / "b.bin", *raw, "--model", "mx_gemm").code == 0


def test_the_types_of_safetensors(cli, tmp_path):
    entries = {"x": ("F6_E2M3", pack_fp6(B)), "out": ("F6_E3M2", pack_fp6(round_to(B, "e3m2")))}
    header = json.dumps(
        {
            name: {"dtype": kind, "shape": B.shape, "data_offsets": [i * x.size, (i + 1) * x.size]}
            for i, (name, (kind, x)) in enumerate(entries.items())
        }
    ).encode()
    data = b"".join(x.tobytes() for _, x in entries.values())
    (path := tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    assert cli("check", path, "--model", "convert").code == 0


def causes(cli, *arguments):
    result = cli("check", *arguments, "--json").json["results"][0]
    return result["causes"][0]["text"], result["within_rounding"]


@pytest.mark.parametrize("store", [bits, pack_fp6])
@pytest.mark.parametrize("name", ["e2m3", "e3m2"])
def test_a_quantisers_dump_is_identified_and_diagnosed(store, name, cli, tmp_path):
    out, scale = quantize(W, recipe="torchao.mx_even", out_dtype=name)
    write_tensors(path := tmp_path / "x.safetensors", {"x": W, "out": store(out), "out_scale": scale})
    flags = "--set", f"out_dtype={name}"
    assert "torchao.mx_even" in cli("identify", path, *flags).out
    text, _ = causes(cli, path, "--model", "quantize", *flags, "--set", "recipe=torchao.mx_floor")
    assert "torchao.mx_even" in text
    arguments = {"x": W, "recipe": "torchao.mx_even", "out_dtype": name}
    zeroulp.capture(
        path := tmp_path / "call.safetensors", "quantize", out=store(out), out_scale=scale, **arguments
    )
    assert cli("check", path).code == 0


def test_one_format_taken_for_the_other_is_named_and_reported(cli, tmp_path):
    wrong = mx_gemm(**LOGICAL | {"b": B.view(get_format("e3m2").dtype)})
    write_tensors(path := tmp_path / "x.safetensors", LOGICAL | STORED["packed"] | {"out": wrong})
    text, within_rounding = causes(cli, path, "--model", "mx_gemm", *FLAGS, "--out", tmp_path / "report")
    assert "read as e3m2, not as e2m3" in text
    assert within_rounding is False
    assert "e2m3" in "".join(page.read_text() for page in (tmp_path / "report").rglob("*.html"))
