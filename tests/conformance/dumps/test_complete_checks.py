"""A pass means that everything was compared, and that the output had no say in how it was read."""

import json
import shlex
from fractions import Fraction
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.dumps.readers.tensor_files import serialise
from zeroulp.conformance.suites.hard_cases import hard_cases
from zeroulp.simulator import Model, round_to
from zeroulp.simulator.formats import bits

MATMUL = "triton.dot"  # it takes no bias
FLASH, QUANTISER = "torch.flash_attention", "lmdeploy.quantize_fp8"
BIAS = np.ones(6, np.float16)


def values(*shape, fmt="f16", seed=0):
    return round_to(np.random.default_rng(seed).normal(size=shape) * (30 if fmt == "e4m3" else 1), fmt)


def with_out(model, tensors, **params):
    return tensors | {"out": zeroulp.predict(model, **tensors, **params)}


def save(name, tensors, **metadata):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".safetensors"):
        Path(name).write_bytes(serialise(tensors, metadata))
    else:
        with open(name, "wb") as file:
            np.savez(file, **tensors)
    return name


def attention(queries, keys):
    return {name: values(1, 1, queries if name == "q" else keys, 32, seed=ord(name)) for name in "qkv"}


@pytest.fixture
def good():
    return with_out(MATMUL, {"a": values(4, 32), "b": values(6, 32, seed=1)}, out_dtype="f16")


@pytest.fixture
def check(cli):
    """Gives all that a check printed, which must end with this code."""

    def run(code, *arguments, model=MATMUL):
        done = cli("check", *arguments, "--model", model)
        assert done.code == code, done.out + done.err
        return done.out + done.err

    return run


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("bias", BIAS), ("attn_mask", np.ones((4, 6), bool)), ("sinks", [0.5, 1.5]), ("softcap", 30.0)),
        *(("scale_result", np.float32([0.5])), ("a_scale_inv", 2), ("kwargs.is_causal", True)),
        *(("anything", "30.0"), ("config", '{"softcap": 30}'), ("options", "{'relu': True}")),
        *(("out_triton", np.zeros((4, 6))), ("triton.out", np.zeros((4, 6))), ("object", Fraction(1, 2))),
        *(("window_right", 3), ("right", 3), ("ref_bias", np.ones((4, 6))), ("lora.b", BIAS)),
    ],
)
def test_whatever_is_unused_stops_a_pass(check, good, name, value):
    file = save("dump.npz", good | {name: value})
    assert f"--ignore {name}" in check(2, file)
    assert f"Ignored, as asked: {name}" in check(0, file, "--ignore", name)


@pytest.mark.parametrize("name", ["ref", "expected", "right", "golden", "out_ref", "expected.out", "ref_f64"])
def test_text_and_references_have_no_part(check, good, name):
    text = {"about": "layer 3", "tags": ["a", "b"], "run.b_layout": "see the log", "bias": None}
    check(0, save("dump.npz", good | text | {name: np.zeros((4, 6))}))


def test_a_reference_is_not_taken_for_the_output(check, good):
    right = good.pop("out")
    check(1, save("dump.npz", good | {"ref.out": right, "kernel.y": -right}))
    check(0, save("dump.npz", good | {"right": right, "out": -right}), "--map", "out=right")


def test_a_reference_does_not_stand_in_for_a_missing_output(check, good):
    check(0, save("dump.npz", {f"golden.{name}": x for name, x in good.items()}))
    good["expected.out"] = good.pop("out")
    assert "nothing to compare" in check(2, save("dump.npz", good))
    check(0, "dump.npz", "--map", "out=expected.out")


@pytest.mark.parametrize(
    ("key", "followed", "other"),
    [("b_layout", "NK", "kn"), ("out_dtype", "half", "f32"), ("arch", "H100", "ampere")],
)
def test_text_that_sets_a_parameter_must_have_been_followed(check, key, followed, other):
    dump = with_out("gemm", {"a": values(4, 32), "b": values(32, 32, seed=1)}, out_dtype="f16")
    for code, text in ((0, followed), (2, other)):
        check(code, save("dump.npz", dump | {f"config.{key}": text}), model="gemm")
        check(code, save("dump.safetensors", dump, **{key: text}), model="gemm")
    check(0, "dump.npz", "--set", f"{key}={followed}", model="gemm")


def test_a_mask_asked_for_in_words_or_in_params_is_not_lost(check):
    dump = with_out(FLASH, attention(4, 4))
    assert "--ignore causal" in check(2, save("dump.safetensors", dump, causal="yes"), model=FLASH)
    check(0, save("dump.safetensors", dump, causal="no"), model=FLASH)
    both = save("dump.npz", dump | {"params": '{"causal": true}', "causal": False})
    assert "--ignore params.causal" in check(2, both, model=FLASH)
    check(0, both, "--ignore", "params.causal", model=FLASH)
    check(0, both, "--set", "causal=false", model=FLASH)


def test_a_needless_map_makes_no_checkpoint_of_a_file(check, good):
    added = save("layer.npz", {"weight": good.pop("b"), "softcap": 30.0})
    assert "--ignore softcap" in check(2, save("dump.npz", good), "--with", added, "--map", "b=weight")


def test_a_refusal_is_exact_nowhere_in_the_report(cli, check, good):
    shown = check(2, save("dump.npz", good | {"bias": BIAS}), "--out", "report")
    (result,) = json.loads(Path("report/results.json").read_text())["results"]
    assert (result["status"], "exact" in shown.lower()) == ("error", False)
    assert 'errors="1"' in Path("report/junit.xml").read_text()
    assert cli(*shlex.split(result["command"])[1:]).code == 2


def test_a_mismatch_stays_one_and_repeats(cli, good):
    file = save("dump.npz", good | {"out": -good["out"], "bias": BIAS, "seed": 1})
    done = cli("check", file, "--model", MATMUL, "--ignore", "seed", "--out", "report", "--json")
    (result,) = done.json["results"]
    assert (done.code, "does not use bias;" in result["notes"][-1]) == (1, True)
    assert "--ignore seed" in result["command"]
    assert cli(*shlex.split(result["command"])[1:]).code == 1
    assert cli("check", Path("report", result["capture"])).code == 1


def test_ignore_takes_nests_and_endings_and_names_what_it_missed(check, good):
    file = save("dump.npz", good | {"config.seed": 1, "config.step": 2, "run.ms": 0.1})
    shown = check(0, file, "--ignore", "config", "--ignore", "ms", "--ignore", "bais")
    assert "--ignore bais matches no" in shown
    assert "nothing to compare" in check(2, file, "--ignore", "out")
    assert "nothing to compare" in check(2, file, "--ignore", file)


@pytest.mark.parametrize("text", [".125", "0.125", "1.25e-1"])
def test_a_value_is_in_use_however_it_is_spelt(check, text):
    dump = with_out(FLASH, attention(4, 4), scale=0.125)
    check(0, save("dump.npz", dump | {"scale": text}), model=FLASH)


def test_numbers_in_the_metadata(check, good):
    check(0, save("c.safetensors", good, format="pt", kernels='["nvjet_64x8"]', gpu="100", source="3"))
    assert "--ignore softcap" in check(2, save("c.safetensors", good, softcap="30.0"))
    check(0, "c.safetensors", "--ignore", "softcap")


def test_another_models_parameters_count_if_they_say_what_is_computed(check, good):
    save("c.safetensors", good, model="lmdeploy.gemm", params='{"alpha": 1.0, "tile_k": 32}')
    for model in (MATMUL, "torch.matmul"):
        check(0, "c.safetensors", model=model)
    assert "params.alpha" in check(
        2, save("c.safetensors", good, model="lmdeploy.gemm", params='{"alpha": 2}')
    )
    check(0, "c.safetensors", "--ignore", "alpha")


def test_a_value_is_in_use_where_its_parameter_has_it(check):
    x = attention(8, 8)
    full, masked = with_out(FLASH, x), with_out(FLASH, x, causal=True)
    check(0, save("d.npz", full | {"config.is_causal": False}), model=FLASH)
    check(2, save("d.npz", full | {"config.is_causal": True}), model=FLASH)
    check(0, save("d.npz", masked | {"config.is_causal": True}), "--set", "is_causal=true", model=FLASH)
    twice = with_out(FLASH, x, scale=0.5) | {"scale": 0.25, "sm_scale": 0.5}
    assert "--ignore scale" in check(2, save("d.npz", twice), model=FLASH)


@pytest.mark.parametrize(
    ("home", "name"),
    [
        ("", "kwargs.is_causal"),
        ("call.", "call.is_causal"),
        ("call.args.", "call.kwargs.is_causal"),
    ],
)
def test_the_calls_own_arguments_are_applied(check, home, name):
    x = attention(8, 8)
    for code, causal in ((0, True), (1, False)):
        dump = {home + key: y for key, y in with_out(FLASH, x, causal=causal).items()}
        assert "is_causal=True is taken" in check(code, save("d.npz", dump | {name: True}), model=FLASH)


def test_other_values_and_contradictions_set_nothing_quietly(check):
    masked = with_out(FLASH, attention(8, 8), causal=True)
    for name in ("other.kwargs.is_causal", "config.is_causal"):
        assert f"--ignore {name}" in check(1, save("d.npz", masked | {name: True}), model=FLASH)
    for other in ({"is_causal": False}, {"params": '{"is_causal": false}'}):
        check(2, save("d.npz", masked | other | {"kwargs.is_causal": True}), model=FLASH)


@pytest.mark.parametrize("name", ["dropout_p", "kwargs.dropout_p"])
def test_dropout_has_no_part_only_at_zero(check, name):
    dump = with_out(FLASH, attention(4, 4))
    check(0, save("d.npz", dump | {name: 0.0}), model=FLASH)
    for value in (0.1, 1e-30, np.zeros(4)):
        assert f"--ignore {name}" in check(2, save("d.npz", dump | {name: value}), model=FLASH)


def test_a_square_weight_is_not_asked_about_but_is_tested(check):
    x = with_out("gemm", {"a": values(4, 32), "b": values(32, 32, seed=1)})
    b = x.pop("b")
    assert "b_layout" not in check(0, save("d.npz", x | {"weight": b}), model="gemm")
    assert "--set b_layout=kn" in check(2, save("d.npz", x | {"weight": b.T.copy()}), model="gemm")


@pytest.mark.parametrize("name", ["out_triton", "triton", "w2", "l0.out_triton"])
def test_a_checkpoint_hides_no_output(check, good, name):
    added = save("more.npz", {"w1": good.pop("b"), "out_proj": BIAS, name: -good["out"]})
    command = save("d.npz", good), "--with", added, "--map", "b=w1"
    assert f"does not use {name};" in check(2, *command)
    check(0, *command, "--ignore", name)


@pytest.mark.parametrize(("first", "second"), [("out", "out"), ("y", "y"), ("cublas", "triton")])
def test_a_second_call_is_no_other_layer(check, good, first, second):
    calls = {f"{call}.{name}": good[name] for call in ("c0", "c1") for name in "ab"}
    file = save("d.npz", calls | {f"c0.{first}": good["out"], f"c1.{second}": -good["out"]})
    command = file, "--map", f"a=c0.a,out=c0.{first}"
    assert f"does not use c1.{second};" in check(2, *command)
    check(0, *command, "--ignore", "c1")
    check(0, *command, "--ignore", second)


@pytest.mark.parametrize("together", [False, True])
def test_other_layers_are_exempt_but_not_the_layers_own_bias(check, good, together):
    run = {"input": good["a"], "output": good["out"]}
    layers = {"l0.weight": -good["b"], "l0.bias": BIAS, "l1.weight": good["b"], "norm.weight": BIAS}
    layers |= {"l0.output_scale": BIAS}
    for code, more in ((0, {}), (2, {"l1.bias": BIAS}), (2, {"l1.lora.weight": BIAS})):
        files = (
            [save("all.npz", run | layers | more)]
            if together
            else [
                save("run.npz", run),
                "--with",
                save("w.safetensors", layers | more | {"step": BIAS}, n="1"),
            ]
        )
        check(code, *files, "--map", "b=l1.weight")


def test_with_exempts_only_a_checkpoint(check, good):
    a, b, out = ({name: x} for name, x in good.items())
    np.save("bias.npy", BIAS)
    check(2, save("d.npz", good), "--with", "bias.npy")
    check(2, "d.npz", "--with", save("more.npz", {"kwargs.softcap": 30}))
    check(2, save("d.npz", a | b), "--with", save("more.npz", {"x.out": good["out"], "y.triton": BIAS}))
    check(2, save("d.npz", a | out), "--with", save("more.npz", b | {"mask": BIAS}))
    flat = {"w1": good["b"], "w2": BIAS, "embedding": BIAS}
    check(0, "d.npz", "--with", save("more.npz", flat), "--map", "b=w1")
    check(2, "d.npz", "--with", save("more.npz", flat | {"w1_bias": BIAS}), "--map", "b=w1")


def test_predict_identify_and_trace_name_what_is_unused(cli, good):
    file = save("dump.npz", good | {"softcap": 30.0})
    for command in (["predict", file, "-o", "want.safetensors"], ["identify", file]):
        done = cli(*command, "--model", MATMUL)
        assert (done.code, "--ignore softcap" in done.err) == (2, True)
        assert cli(*command, "--model", MATMUL, "--ignore", "softcap").code == 0
    assert "does not use softcap" in cli("trace", file, "--model", MATMUL, "--at", "0,0").out


def test_a_model_that_takes_a_bias_uses_the_layers_own(check, good):
    layers = {"l0.weight": -good["b"], "l0.bias": -BIAS, "l1.weight": good["b"], "l1.bias": BIAS}
    right = zeroulp.predict("torch.matmul", a=good["a"], b=good["b"], bias=BIAS)
    for code, out in ((0, right), (1, good["out"])):
        file = save("d.npz", layers | {"input": good["a"], "output": out})
        check(code, file, "--map", "b=l1.weight", model="torch.matmul")


def test_identify_does_not_fit_by_dropping_a_bias(cli, good):
    assert cli("identify", save("dump.npz", good | {"bias": BIAS})).code == 2


@pytest.mark.parametrize("model", ["lmdeploy.gemm", "lmdeploy.epilogue"])
def test_a_c_that_nothing_reads_stops_a_pass(check, good, model):
    x = (
        {"a": good["a"], "b": good["b"]}
        if model == "lmdeploy.gemm"
        else {"partials": values(2, 4, 6, fmt="f32")}
    )
    x = with_out(model, x | {"c": values(4, 6)}, out_dtype="f16")
    file = save("d.npz", x)
    assert "c is not read without beta" in check(2, file, model=model)
    check(1, file, "--set", "beta=1", model=model)
    check(0, file, "--set", "beta=0", model=model)
    check(0, file, "--ignore", "c", model=model)
    out = x.pop("out")
    with pytest.raises(zeroulp.InputError, match="without beta"):
        zeroulp.assert_exact(out, model, **x)
    zeroulp.assert_exact(out, model, **x, beta=0)


def test_python_takes_no_keyword_that_the_model_lacks(good):
    with pytest.raises(zeroulp.InputError, match="bias"):
        zeroulp.assert_exact(good.pop("out"), MATMUL, **good, bias=BIAS)


def test_every_output_of_a_quantiser_is_needed(cli, check):
    x = values(2, 128)
    out, scale = zeroulp.predict(QUANTISER, x=x)
    file = save("d.safetensors", {"x": x, "out": out, "x_scale": 0 * scale})
    assert "--map out_scale=NAME" in check(2, file, model=QUANTISER)
    check(2, file, "--ignore", "x_scale", model=QUANTISER)
    check(1, file, "--map", "out_scale=x_scale", model=QUANTISER)
    check(0, file, "--ignore", "x_scale", "--ignore", "out_scale", model=QUANTISER)
    assert cli("identify", file, "--model", QUANTISER, "--ignore", "x_scale").code == 2


def test_a_second_output_file(check, good):
    np.save("out.npy", right := good.pop("out"))
    np.save("out_1.npy", -right)
    assert "--ignore out_1" in check(2, save("in.npz", good), "out.npy", "out_1.npy")
    for name in ("out_1", "out_1.npy"):
        check(0, "in.npz", "out.npy", "out_1.npy", "--ignore", name)


@pytest.mark.parametrize(
    ("name", "write", "code"),
    [
        ("positional.npz", lambda path, x: np.savez(path, *x.values()), 2),
        ("wrong.dat", save, 1),
        ("wrong", save, 1),
        ("wrong.h5", lambda path, x: Path(path).write_bytes(b"\x89HDF\r\n\x1a\n\0"), 2),
        ("wrong.csv", lambda path, x: np.savetxt(path, x["out"], delimiter=","), 2),
        ("wrong.json", lambda path, x: Path(path).write_text(json.dumps({"out": x["out"].tolist()})), 2),
        ("good.json", lambda path, x: Path(path).write_text('{"softcap": 30}'), 2),
        ("gone", lambda path, x: Path(path).symlink_to("unmounted"), 2),
    ],
)
def test_no_file_of_a_folder_is_passed_over(check, good, name, write, code):
    save("all/good.npz", good)
    write(f"all/{name}", good | {"out": -good["out"]})
    assert name in check(code, "all")
    check(0, "all", "--ignore", name)


def test_prose_pictures_and_reports_in_a_folder_are_no_dumps(check, good):
    save("all/good.npz", good)
    np.save("all/ref.npy", good["out"])
    for name, content in {"README": b"3 dumps\n", "plot.png": b"\x89PNG\0", ".DS_Store": b"\0\1"}.items():
        Path("all", name).write_bytes(content)
    check(1, save("bad.npz", good | {"out": -good["out"]}), "--out", "all/report")
    check(0, "all")


def test_a_tensors_name_does_not_hide_a_folder(check, good):
    save("all/good.npz", good)
    save("all/bias/wrong.npz", good | {"out": -good["out"]})
    check(1, "all", "--ignore", "bias")
    check(0, "all", "--ignore", "bias/")


def test_links_in_a_circle(cli, good):
    save("all/one/good.npz", good)
    save("elsewhere/good.npz", good)
    save("outside.npz", {"loss": 1})
    links = {"all/self": ".", "all/one/up": "..", "all/top": "..", "all/x": "y", "all/y": "x"}
    for link, target in (links | {"all/away": "../elsewhere", "elsewhere/back": "../all"}).items():
        Path(link).symlink_to(target)
    done = cli("check", "all", "--model", MATMUL, "--json")
    assert (done.code, len(done.json["results"])) == (0, 2)


def test_an_output_rounded_through_bf16_does_not_pass_as_f32(cli, check):
    x = with_out(
        MATMUL, {"a": values(4, 32, fmt="bf16"), "b": values(6, 32, fmt="bf16", seed=1)}, out_dtype="bf16"
    )
    file = save("d.safetensors", x | {"out": x["out"].astype(np.float32)})
    assert "out_dtype" in check(2, file)
    check(1, file, "--set", "out_dtype=f32")
    check(0, file, "--set", "out_dtype=bf16")
    assert cli("trace", file, "--model", MATMUL, "--at", "0,0").code == 2
    assert "out_dtype" in cli("identify", file).err
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.assert_exact(x.pop("out").astype(np.float32), MATMUL, **x)


def test_an_outputs_values_do_not_choose_among_formats():
    def narrowed(x, *, out_dtype: Literal["f16", "bf16"] = "f16"):
        return round_to(x, out_dtype)

    model, x = Model("tests.narrowed", narrowed), np.float32([1e6, 1.001])
    got = round_to(x, "bf16").astype(np.float32)
    with pytest.raises(zeroulp.InputError, match="out_dtype"):
        zeroulp.assert_exact(got, model, x=x)
    zeroulp.assert_exact(got, model, x=x, out_dtype="bf16")


def test_an_outputs_type_does_not_say_what_the_inputs_codes_are(good):
    with pytest.raises(zeroulp.InputError, match="a_dtype"):
        zeroulp.assert_exact(good["out"], MATMUL, a=bits(good["a"]), b=bits(good["b"]))


@pytest.mark.parametrize(
    ("model", "fmt"),
    [(MATMUL, "f16"), ("triton.dot", "f16"), ("torch.scaled_mm", "e4m3"), ("torch.int_mm", "")],
)
def test_a_square_b_needs_its_layout_where_the_library_takes_kn(cli, check, model, fmt):
    a, b = (values(rows, 32, fmt=fmt or "e4m3", seed=rows) for rows in (4, 32))
    x = {"a": a, "b": b} if fmt else {"a": a.view(np.int8), "b": b.view(np.int8)}
    x |= {"scale_a": np.float32([1]), "scale_b": np.float32([1])} if fmt == "e4m3" else {}
    outs = {layout: zeroulp.predict(model, **x, b_layout=layout) for layout in ("nk", "kn")}
    for layout, out in outs.items():
        with pytest.raises(zeroulp.InputError, match="b_layout"):
            zeroulp.assert_exact(out, model, **x)
        zeroulp.assert_exact(out, model, **x, b_layout=layout)
        assert "b_layout" in check(2, save("d.safetensors", x | {"out": out}), model=model)
    with pytest.raises(zeroulp.InputError, match="b_layout"):
        zeroulp.capture("c.safetensors", model, **x)
    zeroulp.capture("c.safetensors", model, **x, out=outs["kn"], b_layout="kn")
    check(0, "c.safetensors", model=model)
    check(
        0,
        save("c.safetensors", x, model=model),
        "--with",
        save("o.safetensors", {"out": outs["nk"]}),
        model=model,
    )
    x["weight"] = x.pop("b")
    check(0, save("d.safetensors", x | {"out": outs["nk"]}), model=model)


def test_a_hard_case_settles_its_own_layout():
    case = hard_cases(MATMUL, formats="f16", multiple_of={"n": 136, "k": 136})["short_k_f16"]
    assert (list(case), case["b"].shape) == (["a", "b"], (136, 136))
    out = zeroulp.predict("gemm", **case, out_dtype="f16")
    zeroulp.assert_exact(out, MATMUL, a=case["a"], b=case["b"].copy())
    with pytest.raises(zeroulp.InputError, match="b_layout"):
        zeroulp.assert_exact(out, MATMUL, a=case["a"], b=case["b"].T.copy())


@pytest.mark.parametrize(("queries", "keys"), [(4, 16), (16, 4), (1, 16)])
def test_is_causal_is_aligned_top_left(cli, check, queries, keys):
    x = attention(queries, keys)
    seen = [
        {"q": x["q"][:, :, [i]], "k": x["k"][:, :, : i + 1], "v": x["v"][:, :, : i + 1]}
        for i in range(queries)
    ]
    top_left = np.concatenate([zeroulp.predict(FLASH, **row) for row in seen], axis=2)
    zeroulp.assert_exact(top_left, FLASH, **x, is_causal=True)
    check(0, file := save("d.npz", x | {"out": top_left, "is_causal": True}), model=FLASH)
    assert "is_causal=true" in cli("identify", file, "--model", FLASH).out
    traced = cli("trace", file, "--model", FLASH, "--at", "0,0,0,0", "--json").json
    assert traced["outputs"][0]["ulps"] == 0
    check(1, save("d.npz", with_out(FLASH, x, causal=True) | {"is_causal": True}), model=FLASH)
    assert "different masks" in check(2, file, "--set", "causal=true", model=FLASH)
