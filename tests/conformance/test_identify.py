import json
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

import zeroulp
from zeroulp.conformance.dumps.capture_files import load_capture
from zeroulp.conformance.families.matmul.search.probes import Probes
from zeroulp.conformance.families.matmul.search.spaces import product_spaces
from zeroulp.conformance.identify.fits import spell
from zeroulp.conformance.identify.space import mismatches, respelled
from zeroulp.conformance.inputs import Draws
from zeroulp.simulator.formats import get_format, round_to
from zeroulp.simulator.models.matmul.gemm import gemm
from zeroulp.simulator.models.registry import MODELS, OWN_MODELS
from zeroulp.simulator.oracles import get_oracle


def tensors(dtype, m, n, k, scaling=None):
    return Probes(k, get_format(dtype), get_format(dtype), scaling, Draws(k)).random(m, n)


def dump(path, model, inputs, stored=None, **params):
    """A capture of the model's output, whose metadata has `stored` in place of the true parameters."""
    out = zeroulp.predict(model, **inputs, **params)
    zeroulp.capture(path, model, **inputs, out=out, **(stored or {}))
    return path


def has(fits, model, **params):
    rules = MODELS[model].parameters
    return any(
        fit["model"] == model and all(fit["params"].get(x, rules[x].default) == params[x] for x in params)
        for fit in fits
    )


def check(cli, path, fit, *flags):
    settings = [word for name, x in fit["params"].items() for word in ("--set", f"{name}={spell(x)}")]
    return cli("check", path, "--model", fit["model"], *settings, *flags).code


@pytest.mark.parametrize(
    "name",
    [
        "gemm/triton_e4m3_e4m3_promote64_k512",
        "gemm/triton_e5m2_e5m2_specials_k128",
        "gemm/triton_f16_f16_k512",
        "torch_scaled_mm/block_f32_k512",
        "torch_scaled_mm/row_promoted_bf16_k512",
        "lmdeploy_decode_attention/bf16_u8_d64_h2_ragged_split3",
        "lmdeploy_decode_attention/f16_f16_d64_h1_window100_split2",
        "sfu/expf",
    ],
)
def test_a_real_kernels_recipe_is_among_the_fits(cli, captures, name):
    path = captures / f"{name}.safetensors"
    problem, done = load_capture(path).problem, cli("identify", path, "--json")
    assert done.code == 0
    assert has(done.json["fits"], problem.model.name, **problem.params)
    assert check(cli, path, done.json["fits"][-1]) == 0


def test_wrong_stored_parameters_are_ignored_and_every_fit_overrides_them(cli, tmp_path):
    stored = {"promote_every": 32, "arch": "ada", "ftz": True}
    path = dump(tmp_path / "x.safetensors", "gemm", tensors("bf16", 8, 16, 500), stored, split_length=208)
    found = cli("identify", path, "--json").json
    assert found["recipes"] == 1
    assert found["fits"][0]["params"]["split_length"] == 208
    assert {fit["params"]["arch"] for fit in found["fits"]} == {"hopper", "blackwell", "blackwell_rtx"}
    assert has(found["fits"], "torch.matmul", split_length=208)
    assert [check(cli, path, fit) for fit in found["fits"]] == [0] * len(found["fits"])


def test_a_dump_in_the_users_own_names_and_layouts(cli, tmp_path):
    x = tensors("e4m3", 8, 16, 256, "row")
    out = zeroulp.predict("torch.scaled_mm", **x, out_dtype="f32")
    scales = {"scale_a": x["scale_a"].ravel(), "scale_b": x["scale_b"].T}
    np.savez(tmp_path / "x.npz", A=x["a"].view(np.uint8), w1=x["b"].view(np.uint8).T, **scales, out=out)
    flags = "--map", "b=w1", "--set", "a_dtype=e4m3", "--set", "b_dtype=e4m3"
    first = cli("identify", "x.npz", *flags, "--json").json["fits"][0]
    assert (first["model"], first["params"]["b_dtype"]) == ("torch.scaled_mm", "e4m3")
    assert check(cli, "x.npz", first, "--map", "b=w1") == 0


def test_a_file_with_no_metadata(cli, tmp_path):
    inputs = tensors("f16", 8, 16, 300)
    save_file(inputs | {"out": gemm(**inputs, arch="volta", split_length=100)}, tmp_path / "x.safetensors")
    first = cli("identify", "x.safetensors", "--json").json["fits"][0]
    assert first["params"] == {"arch": "volta", "split_length": 100, "out_dtype": "f32"}


@pytest.mark.parametrize(
    ("model", "dtype", "scaling", "params"),
    [
        ("gemm", "e4m3", "row", {"promote_every": 64, "scale_order": "a_first"}),
        ("torch.scaled_mm", "e4m3", "row", {"scale_order": "a_first", "out_dtype": "f32"}),
        ("gemm", "e4m3", "row_block", {"fused": False, "scale_order": "b_first", "arch": "ada"}),
        ("gemm", "f16", None, {"accumulator": "f16", "arch": "ampere", "promote_every": 64}),
        ("lmdeploy.gemm", "f16", None, {"tile_k": 128, "k_groups": 4, "splits": 3, "out_dtype": "f32"}),
        ("triton.dot", "e4m3", None, {"block_m": 16}),
    ],
)
def test_a_float32_dump_gives_its_recipe(cli, tmp_path, model, dtype, scaling, params):
    path = dump(tmp_path / "x.safetensors", model, tensors(dtype, 8, 16, 600, scaling), **params)
    assert has(cli("identify", path, "--json").json["fits"], model, **params)


def test_attention_splits_int8_variants_and_vectors(cli, tmp_path):
    draws = Draws("others")
    q, k, v = (round_to(draws.fine_bell((1, 2, rows, 128)), "f16") for rows in (4, 700, 700))
    a, b = (draws.integers((rows, 64), -128, 127).astype(np.int8) for rows in (8, 16))
    int8 = tensors("f16", 8, 16, 64, "row") | {"a": a, "b": b}
    vectors = tensors("bf16", 64, 64, 16) | {"c": draws.floats((64,), -2, 2)}
    for model, inputs, params in (
        (
            "torch.flash_attention",
            {"q": q, "k": k, "v": v},
            {"splits": 3, "causal": True, "out_dtype": "f32"},
        ),
        ("sglang.gemm_int8", int8, {"variant": "sm90", "out_dtype": "f32"}),
        ("mma", vectors, {"arch": "ada"}),
    ):
        found = cli("identify", dump(tmp_path / "x.safetensors", model, inputs, **params), "--json").json
        assert has(found["fits"], model, **params)
        assert found["recipes"] == 1


def test_a_users_model_has_its_switches_searched(cli, tmp_path, monkeypatch, request):
    source = "def f(x, *, negated: bool = False):\n    return -x if negated else x\n\n"
    source += "from zeroulp.simulator import Model\nmodel = Model('test.negation', f)\n"
    (tmp_path / "negation.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(OWN_MODELS.clear)
    np.savez(tmp_path / "x.npz", x=np.float32([1, 2]), out=np.float32([-1, -2]))
    fits = cli("identify", "x.npz", "--model", "negation:model", "--json").json["fits"]
    assert fits == [{"model": "negation:model", "params": {"negated": True}, "recipe": 0}]


def test_ties_are_counted_and_described(cli, tmp_path):
    path = dump(tmp_path / "x.safetensors", "gemm", tensors("bf16", 2, 4, 256), out_dtype="bf16")
    found, text = cli("identify", path, "--json").json, cli("identify", path).out
    assert found["fits"][0]["params"] == {"arch": "hopper", "out_dtype": "bf16"}
    assert f"{found['recipes']} recipes tie" in text
    assert all(
        words in text for words in ("split_length: ", "float32", "zeroulp.identify", "cannot show ftz")
    )
    assert not any("ftz" in fit["params"] for fit in found["fits"])
    confined = cli(
        "identify", path, "--model", "gemm", "--set", "arch=ada", "--set", "promote_every=64", "--json"
    )
    assert 0 < confined.json["recipes"] < found["recipes"]
    assert all(has([fit], "gemm", arch="ada", promote_every=64) for fit in confined.json["fits"])


def test_when_everything_fits_the_rest_is_counted_and_not_listed(cli, tmp_path):
    ones = {name: np.ones((2, 1024), np.float16) for name in "ab"}
    found = cli("identify", dump(tmp_path / "x.safetensors", "gemm", ones), "--json").json
    assert found["recipes"] <= len(found["fits"]) < 1000 < found["untested"]


def test_one_wrong_output_is_no_fit(cli, tmp_path):
    inputs = tensors("e4m3", 70, 140, 256)
    out = gemm(**inputs, out_dtype="bf16")
    out.view(np.uint16)[37, 99] ^= 16
    zeroulp.capture(tmp_path / "x.safetensors", "gemm", **inputs, out=out)
    done = cli("identify", "x.safetensors")
    assert done.code == 1
    assert all(words in done.out for words in ("No fit", "every split_length", "ada, hopper"))
    assert cli("identify", "x.safetensors", "--json").json["fits"] == []


def test_bad_input(cli, tmp_path):
    inputs = tensors("f16", 4, 4, 64)
    save_file(inputs, tmp_path / "no_out.safetensors")
    save_file(inputs | {"out": np.zeros((3, 5), np.float32)}, tmp_path / "shape.safetensors")
    save_file(inputs | {"out": gemm(**inputs)}, tmp_path / "good.safetensors", {"params": json.dumps([1])})
    assert cli("identify", "good.safetensors").code == 0
    for arguments, words in (
        (["no_out.safetensors"], "no tensor named out"),
        (["shape.safetensors"], "out is [3, 5]"),
        (["good.safetensors", "--set", "colour=red"], "'colour' is not a parameter"),
        (["good.safetensors", "--set", "split_length=many"], "whole number"),
        (["good.safetensors", "--set", "split_length=7"], "multiple of"),
        (["good.safetensors", "--set", "arch=kepler"], "not modelled"),
    ):
        done = cli("identify", *arguments)
        assert done.code == 2
        assert words in done.err


@pytest.mark.parametrize(
    ("model", "dtype", "scaling"),
    [
        ("gemm", "f16", None),
        ("gemm", "e4m3", "row"),
        ("gemm", "e4m3", "block"),
        ("lmdeploy.gemm", "bf16", None),
    ],
)
def test_the_screen_keeps_just_the_recipes_that_the_model_proves(tmp_path, model, dtype, scaling):
    inputs, oracle = tensors(dtype, 1, 2, 200, scaling), get_oracle()
    if scaling:
        inputs["bias"] = np.float32([0.3, -0.7])
    capture = load_capture(dump(tmp_path / "x.safetensors", model, inputs, out_dtype="f32"))
    (space,) = product_spaces(capture, {}, oracle)
    wrong = {x: mismatches(respelled(capture, space.spell(x)[0]), oracle)["out"] for x in space.recipes}
    kept = space.screened(capture, np.ones((1, 2), bool)).recipes
    assert kept == [recipe for recipe in space.recipes if not wrong[recipe].any()]
    assert 0 < len(kept) < len(space.recipes)


@pytest.mark.parametrize(
    ("model", "shape", "dtype", "scaling", "params"),
    [
        ("torch.matmul", (1, 300, 2000), "bf16", None, {"split_length": 704}),
        ("torch.matmul", (200, 16, 512), "bf16", None, {"split_length": None}),
        ("gemm", (1, 1, 201), "f16", None, {"arch": "volta", "split_length": 200}),
        ("gemm", (1, 8, 513), "bf16", None, {"split_length": 512, "ftz": True}),
        ("gemm", (3, 64, 700), "f16", None, {"arch": "ampere", "promote_every": 64, "split_length": 328}),
        ("gemm", (1, 64, 300), "f16", None, {"accumulator": "f16", "out_dtype": "f16"}),
        ("gemm", (1, 64, 300), "f32", None, {"promote_every": 128, "out_dtype": "f16"}),
        ("gemm", (1, 64, 1000), "e5m2", None, {"instruction": "mma", "split_length": 320}),
        ("gemm", (2, 8, 333), "e4m3", "tensor", {"arch": "ada", "scale_order": "a_first", "ftz": True}),
        ("gemm", (1, 130, 600), "e4m3", "row_block", {"fused": False, "split_length": 256}),
        ("gemm", (130, 2, 300), "e4m3", "block_row", {"promote_every": 32, "scale_order": "b_first"}),
        ("torch.scaled_mm", (1, 64, 1100), "e4m3", "row", {"split_length": 384}),
        ("torch.scaled_mm", (5, 64, 512), "e4m3", "tensor", {"fast_accum": True}),
        ("torch.scaled_mm", (5, 300, 512), "e4m3", "block", {"split_length": None}),
        ("lmdeploy.gemm", (1, 32, 777), "bf16", None, {"k_groups": 2, "splits": 5}),
    ],
)
def test_probes_find_a_functions_one_recipe_through_a_16_bit_output(model, shape, dtype, scaling, params):
    params = {"out_dtype": "bf16", **params}
    function = partial(MODELS[model].function, **params, **({"scaling": scaling} if scaling else {}))
    fits = zeroulp.identify(function, shape, dtype, scaling=scaling)
    assert (fits.recipes, fits.untested, fits.notes) == (1, 0, [])
    assert has(map(vars, fits), model, **params)
    assert len(set(map(str, fits))) == len(fits)


def test_b_may_come_as_k_by_n():
    def function(a, b, scale_a, scale_b):
        assert (a.shape, b.shape, scale_a.shape, scale_b.shape) == ((3, 256), (256, 40), (3, 1), (1, 40))
        return gemm(a, b.T, scale_a, scale_b.T, promote_every=64, out_dtype="bf16")

    fits = zeroulp.identify(
        function, (3, 40, 256), ("e5m2", "e4m3"), scaling="row", b_layout="kn", arch="hopper"
    )
    assert fits[0].params == {"arch": "hopper", "promote_every": 64, "scaling": "row", "out_dtype": "bf16"}


def test_functions_that_follow_no_recipe():
    def by_tile(a, b):
        return np.hstack(
            [gemm(a, b[:200], out_dtype="f16"), gemm(a, b[200:], split_length=64, out_dtype="f16")]
        )

    def right_only_on_probes(a, b):
        return gemm(a, b) * (1 if (a == a[0]).all() else 2)

    assert "stream-K" in str(zeroulp.identify(by_tile, (2, 300, 256), "f16"))
    for function in (right_only_on_probes, lambda a, b: a.astype(np.float32) @ b.astype(np.float32).T):
        fits = zeroulp.identify(function, (4, 32, 256), "f16")
        assert fits == []
        assert "every split_length" in str(fits)


def test_pytorch_arrays():
    torch = pytest.importorskip("torch")

    def function(a, b):
        assert (a.dtype, b.shape) == (torch.bfloat16, (256, 16))
        return zeroulp.predict("torch.matmul", a=a, b=b, split_length=192)

    assert zeroulp.identify(function, (2, 16, 256), torch.bfloat16)[0].params["split_length"] == 192


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("x.safetensors", (1, 1, 1), "f16"), {}, "must be a function"),
        ((gemm, (1, 0, 1), "f16"), {}, "three positive"),
        ((gemm, (1, 1, 1 << 20), "f16"), {}, "only up to 65536"),
        ((gemm, (1, 1, 1), "u8"), {}, "dtype is u8"),
        ((gemm, (1, 1, 1), "f16"), {"arrays": "jax"}, "numpy | cupy | torch"),
        ((gemm, (1, 1, 1), "f16"), {"colour": 1}, "no argument colour"),
        ((lambda a, b: a, (2, 3, 4), "f16"), {}, "returned f16"),
    ],
)
def test_bad_arguments(arguments, options, words):
    with pytest.raises(zeroulp.InputError, match=words):
        zeroulp.identify(*arguments, **options)
