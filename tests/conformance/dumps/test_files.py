"""However a problem is stored, it is read as a clean capture is, or refused with the flag to give."""

import os
import random
import shlex
from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.dumps.capture import interpret, typed_outputs
from zeroulp.conformance.dumps.capture_files import load_capture
from zeroulp.conformance.dumps.interpretation import storage_settings
from zeroulp.conformance.dumps.readers.tensor_files import serialise
from zeroulp.conformance.families.matmul.inputs.fp8 import ordinary
from zeroulp.simulator import Model, pack_nibbles, round_to
from zeroulp.simulator.formats import BF16, E4M3, bits
from zeroulp.simulator.models.codes import E2M1_PAIR
from zeroulp.simulator.oracles import get_oracle

FP8 = "lmdeploy.gemm_fp8"
ROOT = Path(__file__).parents[3]
REAL = {
    path.stem: path
    for folder in ("tests/data/captures", "conformance/data")
    for path in sorted((ROOT / folder).glob("*/*.safetensors"))
}
CHOSEN = [
    *("triton_e5m2_e4m3_k512", "triton_bf16_bf16_k512", "triton_e5m2_e5m2_specials_k128", "fp8_grouped"),
    *("row_fast_bf16_k512", "tensor_fast_f32_k512", "splitk2_bf16_alpha_beta", "int8_bf16_bias"),
    *("epilogue_f16_specials_beta", "epilogue_bf16_specials_plain", "quant_rows_bf16"),
    *("bf16_u8_d64_h2_ragged_split3", "bf16_u4_d64_h1_edge_rows"),
]
STORAGE = {
    "as NumPy saves it": lambda x: x,
    "signed": lambda x: x.view(f"i{x.itemsize}") if x.itemsize < 4 else x,
    "unsigned": lambda x: bits(x) if x.itemsize < 4 else x,
    "widened": lambda x: x.astype(np.float32) if x.itemsize < 4 else x,
    "big-endian Fortran": lambda x: np.array(bits(x) if x.itemsize < 4 else x, order="F").astype(
        f">{x.dtype.kind if x.itemsize >= 4 else 'u'}{x.itemsize}"
    ),
}


def values(*shape, fmt, seed=0):
    return round_to(np.random.default_rng(seed).normal(size=shape), fmt)


def with_out(model, tensors, **params):
    return tensors | {"out": zeroulp.predict(model, **tensors, **params)}


def sets(**settings):
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]


@pytest.fixture
def good(fp8):
    return with_out(FP8, fp8)


@pytest.fixture
def check(cli):
    """Checks tensors as an .npz file. Gives the notes of an exact result, or the message of a refusal."""

    def run(tensors, *flags, model=FP8, code=0, **settings):
        np.savez("dump.npz", **{name: x for name, x in tensors.items() if x is not None})
        done = cli("check", "dump.npz", "--model", model, *flags, *sets(**settings), "--json")
        assert done.code == code, done.err
        return done.err if code == 2 else "\n".join(done.json["results"][0]["notes"])

    return run


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("name", CHOSEN)
def test_real_captures_in_any_storage(tmp_path, same_bits, name, storage):
    clean = load_capture(REAL[name])
    assert not clean.notes
    model, params = clean.problem.model, dict(clean.problem.params)
    with np.errstate(invalid="ignore"):
        np.savez(tmp_path / "x.npz", **{key.upper(): STORAGE[storage](x) for key, x in clean.tensors.items()})
    params |= {
        f"{key}_dtype": x.dtype.name for key, x in clean.tensors.items() if key in ("a", "b", "q", "x")
    }
    read = load_capture(
        tmp_path / "x.npz", model.name, params | {"b_layout": "nk"} if "b_dtype" in params else params
    )
    for key, x in clean.problem.inputs.items():
        got = read.problem.inputs[key]
        if storage == "widened" and x.itemsize == 1:  # NumPy drops the payload of an 8-bit NaN
            np.testing.assert_array_equal(got.astype(np.float32), x.astype(np.float32))
        else:
            same_bits(bits(got), bits(x))
    assert read.problem.params == clean.problem.params


@pytest.mark.parametrize("storage", STORAGE)
def test_a_model_with_one_format_needs_no_flag(check, good, storage):
    notes = check(
        {name: STORAGE[storage](x) for name, x in good.items()},
        **{"out_dtype": "bf16"} if storage == "widened" else {},
    )
    assert "read as e4m3" in notes


def test_a_widened_output_needs_its_format(check, good):
    wide = good | {"out": good["out"].astype(np.float32)}
    assert "--set out_dtype=bf16" in check(wide, code=2)
    assert "--set out_dtype=bf16" in check(wide, model="gemm", code=2, a_dtype="e4m3", b_dtype="e4m3")
    check(wide, out_dtype="bf16")
    check(wide, code=1, out_dtype="f32")


def test_codes_that_could_be_two_formats_name_the_flags(check, good):
    codes = {name: STORAGE["unsigned"](x) for name, x in good.items()}
    assert "--set a_dtype=e4m3 --set b_dtype=e4m3" in check(codes, model="torch.scaled_mm", code=2)
    flags = {"model": "torch.scaled_mm", "a_dtype": "e4m3", "b_dtype": "e4m3"}
    half = zeroulp.predict(
        "torch.scaled_mm", **{key: good[key] for key in good if key != "out"}, out_dtype="f16"
    )
    assert "--set out_dtype=f16" in check(codes | {"out": bits(half)}, code=2, **flags)
    check(codes | {"out": bits(half)}, out_dtype="f16", **flags)


def test_one_tensor_settles_the_others(check):
    model = "torch.flash_attention"
    x = with_out(model, {name: values(1, 2, 5, 64, fmt="bf16", seed=seed) for seed, name in enumerate("qkv")})
    codes = {
        "Query": bits(x["q"]),
        "key": x["k"].astype(np.float32),
        "value": bits(x["v"]),
        "o": bits(x["out"]),
    }
    assert "v is uint16, read as bf16" in check(codes, model=model, q_dtype="bf16")
    assert "q_dtype" in check(codes | {"key": bits(x["k"])}, model=model, code=2)


@pytest.mark.parametrize("settings", [{}, {"a_dtype": "e4m3"}])
def test_a_value_that_the_format_cannot_hold(check, good, settings):
    wide = good["a"].astype(np.float32)
    wide[4, 270] = 465
    assert "a[4, 270] is 465.0, which e4m3 cannot hold" in check(good | {"a": wide}, code=2, **settings)


def test_tf32_against_widened_values(check):
    x = {"a": values(3, 64, fmt="f16"), "b": values(5, 64, fmt="f16", seed=1)}
    wide = {name: y.astype(np.float32) for name, y in with_out("gemm", x).items()}
    assert "tf32" in check(wide, model="gemm", code=2)
    check(wide, model="gemm", a_dtype="f16", b_dtype="f16")
    check(with_out("gemm", {"a": values(3, 64, fmt="f32"), "b": wide["b"]}), model="gemm")


def padded(x, rows, cols):
    return np.pad(x, ((0, rows - x.shape[0]), (0, cols - x.shape[1])), constant_values=np.nan)


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda x: {"b": x["b"].T}, "read as [K, N]"),
        (lambda x: {"b": x["b"].T.copy(), "scale_b": x["scale_b"].T}, "read as [K, N]"),
        (lambda x: {"scale_a": x["scale_a"].T}, "read as [5, 3] transposed"),
        (lambda x: {"scale_a": padded(x["scale_a"], 8, 3)}, "without its padding"),
        (lambda x: {"scale_a": padded(x["scale_a"], 8, 3).T}, "transposed and without its padding"),
        (lambda x: {"scale_b": padded(x["scale_b"], 2, 4)}, "without its padding"),
        (lambda x: {name: y[None, None] for name, y in x.items()}, "read as [136, 272]"),
        (lambda x: {name: x[name][:4].reshape(2, 2, -1) for name in ("a", "scale_a", "out")}, "as [4, 272]"),
    ],
)
def test_shapes(check, good, change, note):
    changed = good | change(good)
    assert note in check(changed)
    zeroulp.assert_exact(changed.pop("out"), FP8, **changed)


def test_scales_for_finer_blocks_are_not_taken_for_padding(check):
    x = with_out(FP8, ordinary(5, 136, 256))
    finer = np.arange(1, 21, dtype=np.float32).reshape(5, 4)
    assert "they must be [5, 2]" in check(x | {"scale_a": finer}, code=2)


def test_scalar_vector_and_e8m0_scales(check, good):
    model, flags = "torch.scaled_mm", {"a_dtype": "e4m3", "b_dtype": "e4m3"}
    x = {name: good[name] for name in "ab"}
    whole = with_out(model, x | {"scale_a": 0.3, "scale_b": 2})
    assert "scale_a is a float64 number" in check(whole, model=model, **flags)
    powers = np.exp2(np.arange(136, dtype=np.float32) % 7)[:, None]
    rows = with_out(model, x | {"scale_a": np.full((5, 1), 0.3, np.float32), "scale_b": powers})
    for change in (
        {"scale_a": np.float32(0.3), "scale_b": powers.T},
        {"scale_a": np.float32([0.3] * 5 + [0] * 3), "scale_b": powers.ravel()},
        {"scale_b": bits(round_to(powers, "e8m0"))},
    ):
        check(rows | change, model=model, **flags)


def test_a_square_b(check, cli):
    x = with_out(FP8, ordinary(3, 256, 256))
    assert "b is square" in check(x)
    as_kn = x | {"b": x["b"].T.copy(), "scale_b": x["scale_b"].T}
    assert "--set b_layout=kn" in check(as_kn, code=2)
    assert "transposed view" in check(as_kn | {"b": x["b"].T}, code=2)
    check(as_kn, b_layout="kn")
    check(x | {"out": None}, code=2)
    assert "b_layout" in cli("predict", "dump.npz", "--model", FP8, "-o", "x").err
    zeroulp.capture("c.safetensors", FP8, **x | {"b": as_kn["b"]})
    assert cli("check", "c.safetensors").code == 1


def test_a_square_scale(check):
    x = with_out(FP8, ordinary(3, 8, 384))
    assert "scale_a is square" in check(x)
    turned = x | {"scale_a": x["scale_a"].T.copy()}
    assert "--set scale_a_layout=km" in check(turned, code=2)
    assert "square" not in check(turned, scale_a_layout="km")


@pytest.mark.parametrize("order", ["low_first", "high_first", "halves", "interleaved"])
def test_packed_nibbles(check, order):
    model, flags = "lmdeploy.quantize_kv", {"kv_format": "u4"}
    x = values(6, 1, 64, fmt="f16")
    codes, scale, zero = zeroulp.predict(model, x=x, **flags)
    packed = pack_nibbles(codes, order)
    quantised = {"x": x, "out": packed, "out_scale": scale, "out_zero": zero}
    assert "nibble_order" in check(quantised, model=model, code=2, **flags)
    check(quantised, model=model, nibble_order=order, **flags)
    model = "lmdeploy.decode_attention"
    cache = {"k": codes, "v": codes, "k_scale": scale, "v_scale": scale, "k_zero": zero, "v_zero": zero}
    attention = with_out(model, cache | {"q": x[:1], "lengths": [6]}) | {"k": packed, "v": packed}
    assert "nibble_order" in check(attention, model=model, code=2, **flags)
    check(attention, model=model, nibble_order=order, **flags)


def test_mxfp4_as_pytorch_passes_it(check, cli):
    a, b = values(5, 64, fmt="e2m1"), values(7, 64, fmt="e2m1", seed=1)
    scales = {
        f"scale_{side}": round_to(np.arange(1.0, 2 * n + 1).reshape(n, 2), "e8m0")
        for side, n in (("a", 5), ("b", 7))
    }
    x = with_out("mx_gemm", {"a": a, "b": b, **scales})
    stored = x | {"a": pack_nibbles(a, "low_first"), "b": pack_nibbles(b, "low_first").T}
    stored["scale_a"] = np.pad(bits(x["scale_a"]), ((0, 123), (0, 2)))
    settings = {"a_dtype": "e2m1", "b_dtype": "e2m1", "scale_dtype": "e8m0", "nibble_order": "low_first"}
    check(stored, model="mx_gemm", **settings)
    zeroulp.capture("c.safetensors", "mx_gemm", **stored, **settings)
    assert cli("check", "c.safetensors").code == 0


def test_a_layer_of_a_checkpoint(cli, good):
    layers = {"l0.weight": good["b"][::-1], "l0.weight_scale_inv": good["scale_b"] * 2}
    layers |= {"l1.weight": good["b"], "l1.weight_scale_inv": good["scale_b"], "l0.bias": np.ones(136, "f4")}
    Path("model.safetensors").write_bytes(serialise(layers))
    np.savez("run.npz", input=good["a"], Input_Scale=good["scale_a"], output=good["out"])
    command = (
        "check",
        "run.npz",
        "--with",
        "model.safetensors",
        "--model",
        "torch.scaled_mm",
        "--set",
        "a_dtype=e4m3",
    )
    assert "--map b=l0.weight" in cli(*command).err
    assert "l1.weight_scale_inv is read as scale_b" in (done := cli(*command, "--map", "b=l1.weight")).out
    assert (done.code, cli(*command, "--map", "l0.weight=b").code) == (0, 1)
    assert "did you mean l1.weight" in cli(*command, "--map", "b=l1.weigt").err
    refusal = cli("predict", *command[1:], "--map", "b=l1.weight", "-o", "model.safetensors")
    assert "would be lost" in refusal.err


def test_values_in_a_file_are_parameters(check, good):
    x = with_out(
        "torch.scaled_mm", {"a": good["a"], "b": good["b"], "scale_a": 1, "scale_b": 1}, fast_accum=True
    )
    saved = x | {"fast_accum": True, "a_dtype": "e4m3", "b_dtype": "torch.float8_e4m3fn"}
    assert "fast_accum=True is taken from the file" in check(saved, model="torch.scaled_mm")
    check(saved, model="torch.scaled_mm", code=1, fast_accum=False)


def test_folders_and_loose_files(cli, good):
    Path("all/one").mkdir(parents=True)
    for name, x in good.items():
        np.save(f"all/one/{name}.npy", x)
    np.savez_compressed("all/two.npz", **good)
    np.savez("all/losses.npz", loss=np.ones(3))
    zeroulp.capture("all/three.safetensors", FP8, **good)
    assert "--ignore all/losses.npz" in cli("check", "all", "--model", FP8).err
    done = cli("check", "all", "--model", FP8, "--ignore", "losses.npz", "--json")
    assert (done.code, [Path(x["name"]).stem for x in done.json["results"]]) == (0, ["one", "three", "two"])
    assert "losses.npz" in done.json["notes"][0]
    assert cli("check", *Path("all/one").iterdir(), "--model", FP8).code == 0
    assert cli("trace", "all/one", "--model", FP8, "--at", "0,0").code == 0


def test_the_command_of_a_failure_repeats_it(cli, good):
    Path("raw").mkdir()
    bits(good["out"])[0, 0] ^= 1
    good["a"].tofile("raw/a.bin")
    good["b"].tofile("my w.bin")
    padded(good["scale_a"], 8, 3).T.tofile("raw/scale_a.bin")
    np.savez("rest.npz", scale_b=good["scale_b"], out=good["out"])
    flags = ["--model", FP8, "--with", "my w.bin", "--with", "rest.npz", "--map", "b=my w"]
    assert "--raw a=TYPE:SHAPE" in cli("check", "raw", *flags).err
    flags += ["--raw", "a=e4m3:5x272", "--raw", "b=u8:136x272", "--raw", "scale_a=f32:5x3:F:ld=8"]
    (first,) = cli("check", "raw", *flags, "--json", "--out", "report").json["results"]
    for words in (shlex.split(first["command"])[1:], ["check", Path("report", first["capture"])]):
        (again,) = cli(*words, "--json").json["results"]
        assert (again["mismatches"], again["first"]) == (1, first["first"])


def test_nothing_is_inferred_for_a_model_that_does_not_describe_its_tensors():
    def codes_of(a, b):
        return np.concatenate([bits(a), bits(b)])

    model, codes = Model("tests.codes", codes_of), np.uint8([[0x38, 0x40, 0]])
    assert zeroulp.predict(model, a=codes, b=codes).dtype == np.uint8
    wide = codes.view(E4M3.dtype).astype(BF16.dtype)
    assert zeroulp.predict(model, a=wide, b=wide).dtype == np.uint16
    assert zeroulp.predict(model, a=wide, a_dtype="e4m3", b=codes).tolist() == [[0x38, 0x40, 0]] * 2


@pytest.mark.parametrize(
    "name",
    [
        "fp8_grouped",
        "row_fast_bf16_k512",
        "int8_bf16_bias",
        "quant_rows_bf16",
        "bf16_u8_d64_h2_ragged_split3",
        "splitk2_bf16_alpha_beta",
    ],
)
def test_tensors_of_any_type_and_shape_are_read_or_refused(name):
    clean, draw, outcomes = load_capture(REAL[name]), random.Random(name), set()
    model = clean.problem.model
    for _ in range(int(os.environ.get("ZEROULP_FUZZ_ROUNDS", 60))):
        tensors, params = clean.tensors, dict(clean.problem.params)
        for key in draw.sample(sorted(tensors), draw.randint(0, 2)):
            x = tensors[key]
            shapes = [
                x.shape,
                x.shape[::-1],
                (1, *x.shape),
                x.shape[1:],
                (x.size,),
                (),
                (0, 3),
                (1, 1),
                (8, 8),
            ]
            dtype = draw.choice(
                [x.dtype] * 4 + ["u1", "i2", "i8", "f2", "f4", "f8", "?", "V1", "V2", "V4", E2M1_PAIR]
            )
            tensors[key] = np.zeros(draw.choice(shapes), dtype)
        for setting in draw.sample([*storage_settings(model).values()], draw.randint(0, 1)):
            params[setting.name] = draw.choice(setting.choices)
        try:
            capture = interpret(model, tensors, params)
            typed_outputs(capture, capture.problem.outline(get_oracle()))
            outcomes.add("read")
        except zeroulp.InputError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_a_file_cannot_name_a_module_to_import(cli, good):
    Path("trap.py").write_text("open('ran', 'w')")
    np.savez("dump.npz", **good, model="trap:model")
    assert "unknown model" in cli("check", "dump.npz").err
    assert not Path("ran").exists()


def test_float64_is_doubted_as_float32_is(check, good):
    def wide(tensors):
        return {name: x.astype(np.float64) for name, x in tensors.items()}

    assert "out_dtype=bf16" in check(wide(good), code=2)
    product = wide(with_out("gemm", {"a": values(4, 64, fmt=BF16), "b": values(8, 64, fmt=BF16, seed=1)}))
    assert "bf16; set a_dtype and b_dtype" in check(product, model="gemm", code=2)
    check(product, model="gemm", a_dtype="bf16", b_dtype="bf16")


def test_integers_may_be_widened(check):
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 8, 32))
    tensors = with_out("torch.int_mm", {"a": a.astype(np.int8), "b": b.astype(np.int8)}) | {"a": a, "b": b}
    tensors["out"] = tensors["out"].astype(np.int64)
    assert "read as int8" in check(tensors, model="torch.int_mm")
    a[1, 2] = 128
    assert "a[1, 2] is 128" in check(tensors, model="torch.int_mm", code=2)


FLASH = "torch.flash_attention"


def attention(queries, **params):
    shapes = {"q": (1, 4, queries, 32), "k": (1, 2, 12, 32), "v": (1, 2, 12, 32)}
    tensors = {name: values(*shape, fmt=BF16, seed=ord(name)) for name, shape in shapes.items()}
    return with_out(FLASH, tensors, **params)


def test_tokens_may_come_before_heads(check):
    prefill, decode = ({name: x.swapaxes(1, 2) for name, x in attention(size).items()} for size in (12, 1))
    assert "read as [B, S, H, D]" in check(decode, model=FLASH)
    assert "looks like --set qkv_layout=bshd" in check(prefill, model=FLASH, code=2)
    check(prefill, model=FLASH, qkv_layout="bshd")
    bits(prefill["out"])[0, 5, 1, 0] ^= 1
    check(prefill, model=FLASH, qkv_layout="bshd", code=1)


def test_parameters_may_have_pytorchs_names(check):
    tensors = attention(12, causal=True, scale=0.25) | {"is_causal": True, "softmax_scale": 0.25}
    assert "causal=True is taken from the file" in check(tensors, model=FLASH)


@pytest.mark.parametrize(("view", "code"), [("V1", 2), ("u1", 2), ("i1", 1)])
def test_identify_asks_for_the_format_of_bytes_that_do_not_fit_as_int8(cli, view, code):
    tensors = with_out("gemm", {"a": values(4, 64, fmt=E4M3), "b": values(8, 64, fmt=E4M3, seed=1)})
    np.savez("dump.npz", **tensors | {name: tensors[name].view(view) for name in "ab"})
    done = cli("identify", "dump.npz")
    assert done.code == code
    assert "--set a_dtype=e4m3" in done.out + done.err
    assert cli("identify", "dump.npz", *sets(a_dtype="e4m3", b_dtype="e4m3")).code == 0


def test_identify_asks_for_the_format_of_block_scales(cli):
    tensors = {name: values(8, 64, fmt="e2m1", seed=ord(name)) for name in "ab"}
    tensors |= dict.fromkeys(("scale_a", "scale_b"), round_to(np.full((8, 4), 1.5), E4M3))
    np.savez("dump.npz", **with_out("mx_gemm", tensors))
    done = cli("identify", "dump.npz", *sets(a_dtype="e2m1", b_dtype="e2m1"))
    assert done.code == 2
    assert "scale_a_dtype" in done.err


def test_identify_takes_e8m0_scales(cli, fp8):
    tensors = fp8 | {name: round_to(abs(fp8[name]), "e8m0") for name in ("scale_a", "scale_b")}
    np.savez("dump.npz", **with_out(FP8, tensors))
    assert FP8 in cli("identify", "dump.npz", *sets(a_dtype="e4m3", b_dtype="e4m3"), "--json").out
