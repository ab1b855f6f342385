"""A clean dump is read once and predicted once, and the NumPy oracle needs no Numba."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.dumps import dump
from zeroulp.conformance.dumps.capture_files import load_capture
from zeroulp.conformance.families.matmul.inputs.fp8 import ordinary
from zeroulp.simulator import round_to
from zeroulp.simulator.formats import bits
from zeroulp.simulator.models.registry import MODELS


def values(fmt, *shape):
    return round_to(np.random.default_rng(shape).normal(size=shape), fmt)


def operands(fmt, k=64):
    return {"a": values(fmt, 3, k), "b": values(fmt, 5, k)}


def small_problems():
    integers = {name: x.view(np.int8) for name, x in operands("e4m3").items()}
    rows = {"scale_a": values("f32", 3, 1), "scale_b": values("f32", 5, 1)}
    blocks = {name: round_to(np.ones((len(x), 2)), "e8m0") for name, x in rows.items()}
    codes, scale, zero = zeroulp.predict("lmdeploy.quantize_kv", x=values("f16", 6, 1, 64), kv_format="u8")
    cache = {"k": codes, "v": codes, "k_scale": scale, "v_scale": scale, "k_zero": zero, "v_zero": zero}
    return {
        "convert": {"x": values("f32", 9), "out_dtype": "e4m3"},
        "sfu": {"x": values("f32", 9), "op": "exp2f"},
        "mma": {"a": values("f16", 3, 16), "b": values("f16", 3, 16), "c": values("f32", 3)},
        "gemm": operands("f16") | {"out_dtype": "f16"},
        "mx_gemm": operands("e2m1") | blocks,
        "torch.scaled_mm": operands("e4m3") | rows,
        "torch.matmul": operands("bf16"),
        "torch.int_mm": integers,
        "triton.dot": operands("f16"),
        **dict.fromkeys(("lmdeploy.gemm_fp8", "deepgemm.gemm_fp8"), ordinary(3, 5, 128)),
        "lmdeploy.gemm": operands("f16"),
        "lmdeploy.epilogue": {"partials": values("f32", 2, 3, 4)},
        "sglang.gemm_int8": integers | rows,
        "quantize": {"x": values("bf16", 2, 128), "recipe": "vllm.group"},
        "lmdeploy.quantize_fp8": {"x": values("bf16", 2, 128)},
        "lmdeploy.quantize_kv": {"x": values("f16", 2, 1, 64), "kv_format": "u4"},
        "lmdeploy.decode_attention": cache
        | {"q": values("f16", 1, 1, 64), "lengths": [6], "kv_format": "u8"},
        **dict.fromkeys(
            ("attention", "torch.cudnn_attention", "torch.flash_attention"),
            dict.fromkeys("qkv", values("f16", 1, 1, 4, 32)),
        ),
    }


def costly_steps(monkeypatch, problem):
    """Gives a list that from now on logs each reading of a dump, and each prediction of such a problem."""
    taken = []

    def count(owner, name):
        step = getattr(owner, name)

        def counted(*arguments, **keywords):
            taken.append("read" if owner is dump else "predict")
            return step(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)

    count(dump, "interpret")
    # A model's other parts could run its plan again, and not through the problem.
    count(*((type(problem.plan), "run") if hasattr(problem.plan, "run") else (type(problem), "predict")))
    return taken


@pytest.mark.parametrize("model", MODELS)
def test_a_clean_capture_is_read_once_and_predicted_once(cli, monkeypatch, model):
    x = small_problems()[model]
    zeroulp.capture("c.safetensors", model, **x, out=zeroulp.predict(model, **x))
    calls = costly_steps(monkeypatch, load_capture(Path("c.safetensors")).problem)
    assert (cli("check", "c.safetensors").code, calls) == (0, ["read", "predict"])


def test_so_is_a_dump_with_several_readings(cli, monkeypatch):
    x = ordinary(2, 256, 256)
    np.savez("d.npz", **x, out=bits(zeroulp.predict("lmdeploy.gemm_fp8", **x)))
    calls = costly_steps(monkeypatch, MODELS["lmdeploy.gemm_fp8"].bind(x, {}))
    done = cli("check", "d.npz", "--model", "lmdeploy.gemm_fp8")
    assert done.out.count("is square") == 3
    assert (done.code, calls) == (0, ["read", "predict"])
    (result,) = cli("check", "d.npz", "--model", "lmdeploy.gemm_fp8", "--json").json["results"]
    assert result["error_budget"]["accumulation"] > 0


RUN_COMMANDS = """
import json, sys
from typer.testing import CliRunner
from zeroulp.cli import app
codes = [CliRunner().invoke(app, [*words, "--oracle", "numpy"]).exit_code for words in json.load(sys.stdin)]
print(codes, "numba" in sys.modules)
"""


def test_the_numpy_oracle_does_not_import_numba(cli):
    Path("right").mkdir()
    Path("wrong").mkdir()
    for model, x in small_problems().items():
        out = zeroulp.predict(model, **x)
        zeroulp.capture(f"right/{model}.safetensors", model, **x, out=out)
        bits(out[0] if isinstance(out, tuple) else out).flat[1] ^= 1
        zeroulp.capture(f"wrong/{model}.safetensors", model, **x, out=out)
    square = {"a": values("f16", 3, 32), "b": values("f16", 32, 32)}
    np.savez("square.npz", **square, out=zeroulp.predict("gemm", **square, b_layout="kn"), model="gemm")
    commands = [
        (0, ["check", "right", "--json"]),
        (1, ["check", "wrong"]),
        (1, ["check", "wrong/gemm.safetensors", "--out", "report"]),
        (2, ["check", "square.npz"]),
        (2, ["predict", "square.npz", "-o", "want.safetensors"]),
        *((0, ["predict", str(path), "-o", "want.safetensors"]) for path in Path("right").iterdir()),
    ]
    codes, words = zip(*commands, strict=True)
    done = subprocess.run(
        [sys.executable, "-c", RUN_COMMANDS], input=json.dumps(words), capture_output=True, text=True
    )
    assert done.stdout.strip() == f"{list(codes)} False", done.stderr
