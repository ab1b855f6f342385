"""Models that users write, name on the command line, or install."""

import sys

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.dumps import own_models as own
from zeroulp.conformance.dumps.readers.tensor_files import serialise
from zeroulp.simulator import InputError, Model, register_model
from zeroulp.simulator.models import registry as models

MODEL = '''
from zeroulp.simulator import Model, chain

def squared(a, b, *, gain: float = 1.0, rows=slice(None), cols=slice(None), oracle):
    """Two chains, multiplied."""
    first, second = (chain(a[rows], b[cols], oracle=oracle) for _ in range(2))
    return oracle.mul(oracle.mul(first, second), gain)

SQUARED = Model("lab.squared", squared)
'''
A = np.arange(64, dtype=np.float16).reshape(2, 32)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A user's module with a model, not yet imported."""
    (tmp_path / "lab_models.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    forget()
    yield tmp_path
    forget()


def forget():
    sys.modules.pop("lab_models", None)
    models.OWN_MODELS.clear()
    own.load_installed.cache_clear()


def install(lab, monkeypatch):
    info = lab / "lab-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: lab\nVersion: 1\n")
    entries = "[zeroulp.models]\nlab.broken = nowhere:X\nlab.squared = lab_models:SQUARED\n"
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(lab)


def test_a_users_model_is_checked_and_traced(lab, cli):
    want = zeroulp.predict("lab_models:SQUARED", a=A, b=A, gain=3)
    zeroulp.assert_exact(want, sys.modules["lab_models"].SQUARED, a=A, b=A, gain=3)
    zeroulp.assert_exact(want[1:], "lab.squared", a=A[1:], b=A, gain=3)
    assert zeroulp.predict("lab.squared", a=A, b=A, rows=[1]).shape == (1, 2)
    with pytest.raises(zeroulp.MismatchError, match="4 of 4 elements differ from lab"):
        zeroulp.assert_exact(want, "lab.squared", a=A, b=A)
    zeroulp.capture("c.safetensors", "lab.squared", a=A, b=A, gain=3, out=want)
    steps = cli("trace", "c.safetensors", "--at", "1,0", "--json").json["steps"]
    assert [step["op"] for step in steps] == ["mma"] * 4 + ["mul"] * 2
    assert steps[-1]["value"] == want[1, 0]


@pytest.mark.parametrize(
    "command", [("check", "--out", "r"), ("predict", "-o", "o"), ("trace", "--at", "0,0")]
)
def test_commands_import_the_model_that_is_named(lab, cli, undrawn, command):
    out = zeroulp.predict("lab_models:SQUARED", a=A, b=A, gain=3)
    zeroulp.capture("c.safetensors", "lab.squared", a=A, b=A, gain=3, out=out)
    forget()
    assert cli(*command, "c.safetensors").code == 2
    assert cli(*command, "c.safetensors", "--model", "lab_models:SQUARED").code == 0


def test_installed_models_are_found_beside_a_broken_one(lab, cli, monkeypatch):
    install(lab, monkeypatch)
    assert "lab.squared(a, b) -> out" in cli("models", "--details").out
    forget()
    assert zeroulp.predict("lab.squared", a=A, b=A).shape == (2, 2)
    with pytest.raises(InputError, match="does not load: cannot import nowhere:X"):
        zeroulp.predict("lab.broken", a=A, b=A)


def test_a_files_metadata_imports_nothing(lab, cli, monkeypatch):
    monkeypatch.syspath_prepend(lab)
    tensors = {"a": A, "b": A, "out": np.zeros((2, 2), np.float32)}
    (lab / "c.safetensors").write_bytes(serialise(tensors, {"model": "lab_models:SQUARED"}))
    done = cli("check", "c.safetensors")
    assert (done.code, "lab_models" in sys.modules) == (2, False)
    assert "--model package.module:name" in done.err


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (Model("gemm", lambda x: x), "cannot be named 'gemm'"),
        (Model("mine", lambda x, *, gain=1: x), "annotate each keyword-only argument"),
        (Model("mine", lambda x: x, outputs=("y",)), "begins with 'out'"),
        (Model("mine", lambda x, *, rows=None: x), "both rows and cols"),
        (Model("mine", lambda x: (x, x)), "must return a NumPy array for out"),
    ],
)
def test_faulty_models_are_refused(lab, model, text):
    with pytest.raises(InputError, match=text):
        zeroulp.predict(register_model(model).name, x=A)
