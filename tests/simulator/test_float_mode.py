"""The caller's floating-point mode changes no bit of ours, and we leave it as it was."""

import ctypes
import os
import platform
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import zeroulp
from zeroulp import simulator
from zeroulp.conformance.observe.digests import tensors_digest
from zeroulp.conformance.observe.user.kernels import UserKernel
from zeroulp.conformance.suites.hard_cases import hard_cases
from zeroulp.simulator.formats import bits
from zeroulp.simulator.models.registry import MODELS, OWN_MODELS

# Which 32-bit word of a fenv_t is MXCSR or FPCR, and its bits for each mode.
WORD, MODES = {
    "x86_64": (7, {"flush": 0x8040, "down": 0x2000, "up": 0x4000}),
    "aarch64": (0, {"flush": 1 << 24, "down": 1 << 23, "up": 1 << 22}),
}.get(platform.machine() if sys.platform == "linux" else "", (0, {}))
pytestmark = pytest.mark.skipif(not MODES, reason="needs Linux on x86-64 or AArch64")
every_mode = pytest.mark.parametrize("mode", MODES)

TINY = np.full((1, 32), 2.0**-70, ml_dtypes.bfloat16)
_random = np.random.default_rng(0)
SMALL, ORDINARY = (_random.standard_normal((2, 64)) * [[2.0**-128], [3]]).astype(np.float32)
MIXED = np.concatenate([SMALL, ORDINARY, ORDINARY - 130])
STATE = simulator.SoftmaxState(
    MIXED.reshape(2, 2, 2, 24), MIXED[60:68].reshape(2, 2, 2), SMALL[:8].reshape(2, 2, 2)
)
TALL = np.repeat(TINY, 600, axis=0)  # several tiles, so several threads
FP8 = np.ones((96, 128), ml_dtypes.float8_e4m3fn)


def environment():
    words = (ctypes.c_uint32 * 16)()
    assert ctypes.CDLL(None).fegetenv(words) == 0
    return words


def present_mode():
    return environment()[WORD] & sum(MODES.values())


@contextmanager
def set_to(mode):
    before, changed = environment(), environment()
    changed[WORD] |= MODES[mode]
    ctypes.CDLL(None).fesetenv(changed)
    try:
        yield
        assert present_mode() == MODES[mode]
    finally:
        ctypes.CDLL(None).fesetenv(before)


@every_mode
@pytest.mark.parametrize("oracle", ["cpu", "numpy"])
@pytest.mark.parametrize("a", [TINY, TALL], ids=["one tile", "threads"])
def test_a_subnormal_product_keeps_its_bits(mode, oracle, a):
    with set_to(mode):
        results = [
            zeroulp.predict("gemm", a=a, b=TINY, out_dtype="f32", oracle=oracle),
            simulator.gemm(a, TINY, out_dtype="f32", oracle=oracle),
            simulator.chain(a, TINY, oracle=oracle),
        ]
    assert np.unique(bits(np.stack(results))).tolist() == [0x4000]


CALLS = {
    "add": lambda: simulator.add(SMALL, ORDINARY),
    "mul": lambda: simulator.mul(SMALL, ORDINARY),
    "fma": lambda: simulator.fma(SMALL, ORDINARY, SMALL),
    "round_to": lambda: simulator.round_to(MIXED, "bf16"),
    **{
        name: lambda name=name: getattr(simulator, name)(MIXED)
        for name in ("ex2", "rcp", "lg2", "exp2f", "expf", "logf", "sqrt", "rsqrt", "sin", "cos", "tanh")
    },
    "div_approx": lambda: simulator.div_approx(SMALL, ORDINARY),
    "div_full": lambda: simulator.div_full(ORDINARY, SMALL),
    "tanh16": lambda: simulator.tanh16(simulator.round_to(MIXED, "bf16"), "bf16"),
    "convert": lambda: simulator.convert(MIXED, out_dtype="bf16"),
    "online_softmax": lambda: (
        simulator.online_softmax(SMALL, SMALL, MIXED.reshape(3, 64), 0.3, oracle="numpy").weights
    ),
    "merge_streams": lambda: simulator.merge_streams(STATE, 0.3, oracle="numpy").output,
    "merge_splits": lambda: simulator.merge_splits(STATE, 0.3, normalise=False, oracle="numpy").output,
    "walk": lambda: simulator.ScaledGmma().walk(FP8[:64], FP8, ORDINARY[:, None], ORDINARY[:2, None]),
    "a Python number": lambda: zeroulp.predict(
        "torch.scaled_mm", a=FP8[:16], b=FP8.T, scale_a=1e-40, scale_b=0.3, out_dtype="f32", oracle="numpy"
    ),
}


@every_mode
@pytest.mark.parametrize("name", CALLS)
def test_public_functions_give_the_same_bits(mode, name, same_bits):
    with set_to(mode):
        got = CALLS[name]()
    same_bits(got, CALLS[name]())


@every_mode
def test_a_flushed_output_fails_with_the_same_findings(mode):
    def findings():
        with pytest.raises(zeroulp.MismatchError) as caught:
            zeroulp.assert_exact(np.zeros((1, 1), np.float32), "gemm", a=TINY, b=TINY, oracle="numpy")
        return caught.value.result

    with set_to(mode):
        found = findings()
    assert found == findings()
    assert found["first"][0]["want_bits"] == "0x00004000"


@every_mode
def test_a_users_model_runs_in_the_default_mode(mode, monkeypatch, same_bits):
    def third(x):
        """Rounded by NumPy."""
        return x / np.float32(3)

    monkeypatch.setitem(OWN_MODELS, "lab.third", None)  # so that it is forgotten afterwards
    with set_to(mode):
        got = zeroulp.predict(simulator.Model("lab.third", third), x=MIXED)
    same_bits(got, third(MIXED))


@every_mode
def test_a_users_kernel_runs_in_the_users_mode(mode):
    seen = set()

    def kernel(a, b):
        seen.add(present_mode())
        return simulator.gemm(a, b, out_dtype="f32")

    with set_to(mode):
        fits = zeroulp.identify(kernel, (4, 8, 32), "bf16", arch="hopper")
        UserKernel(kernel, "numpy", {}).launch(MODELS["gemm"], {"a": TINY, "b": TINY})
    assert seen == {MODES[mode]}
    assert fits
    assert str(fits) == str(zeroulp.identify(kernel, (4, 8, 32), "bf16", arch="hopper"))


@every_mode
def test_commands_give_the_same_results(mode, cli):
    zeroulp.capture("c.safetensors", "gemm", a=TINY, b=TINY, out=np.zeros((1, 1), np.float32))
    for line in ("check c.safetensors", "trace c.safetensors --at 0,0"):
        with set_to(mode):
            got = cli(*line.split(), "--json")
        assert got.out == cli(*line.split(), "--json").out
        assert "error" not in got.json


def test_hard_cases_are_the_same_if_the_mode_was_set_before_the_import(tmp_path):
    Path(tmp_path, "conftest.py").write_text(f"""
import ctypes
words = (ctypes.c_uint32 * 16)()
ctypes.CDLL(None).fegetenv(words)
words[{WORD}] |= {MODES["flush"] | MODES["up"]}
ctypes.CDLL(None).fesetenv(words)
""")
    cases = hard_cases("torch.matmul", formats="bf16")
    wanted = {name: tensors_digest({x: case[x] for x in "ab"}) for name, case in cases.items()}
    Path(tmp_path, "test_it.py").write_text(f"""
import pytest

@pytest.mark.zeroulp_cases("torch.matmul", formats="bf16")
def test_it(zeroulp_case, request):
    from zeroulp.conformance.observe.digests import tensors_digest
    from zeroulp.simulator.arithmetic.float32 import SMALLEST_NORMAL

    assert SMALLEST_NORMAL.hex() == "0x1.0000000000000p-126"
    assert tensors_digest({{x: zeroulp_case[x] for x in "ab"}}) == {wanted}[request.node.callspec.id]
""")
    settings = {
        "PYTHONPATH": str(Path(zeroulp.__file__).parents[1]),
        "PYTHONPYCACHEPREFIX": str(tmp_path / "compiled"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = sys.executable, "-m", "pytest", "-p", "zeroulp.pytest_plugin"
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
    assert f"{len(wanted)} passed" in done.stdout, done.stdout
