"""`--zeroulp-device simulated`: one run of a user's project under xdist, and what it says of each test."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.observe.observations import NoObservation
from zeroulp.conformance.observe.simulated import cupy
from zeroulp.conformance.observe.user import devices
from zeroulp.conformance.observe.user.kernels import UserKernel
from zeroulp.simulator.models.registry import get_model

pytest_plugins = ["pytester"]
pytestmark = pytest.mark.usefixtures("simulation")

SOURCE = """
extern "C" __global__ void dot(const char* a, const char* b, int* out, int k) {
  int sum = 0;
  for (int i = 0; i < k; ++i) sum += a[blockIdx.x * 32 + i] * b[threadIdx.x * 32 + i];
  out[blockIdx.x * blockDim.x + threadIdx.x] = sum;
}"""
PROJECT = """
import contextlib
from pathlib import Path

import cupy
import numpy as np
import pytest

import zeroulp

A = (np.arange(32 * 32).reshape(32, 32) % 101 - 50).astype(np.int8)
SOURCE = Path(__file__).with_name("dot.cu")
RAW = cupy.RawKernel(SOURCE.read_text(), "dot")
OURS = zeroulp.cuda_kernel(SOURCE, "dot")


def raw(a, b, k=32):
    out = cupy.empty((32, 32), cupy.int32)
    RAW((32,), (32,), (a, b, out, k))
    return out


def ours(a, b, rows=32):
    out = np.empty((32, 32), np.int32)
    OURS(rows, 32, (a, b, out, 32))
    return out


def on_the_cpu(a, b):
    return a.astype(np.int32) @ b.astype(np.int32).T


def falls_back(a, b, rows):
    ours(a, b)
    with contextlib.suppress(zeroulp.KernelError):
        ours(a, b, rows)
    return on_the_cpu(a, b)


def never_starts(a, b):
    with contextlib.suppress(zeroulp.InputError):
        ours(a, b, rows=0)
    return on_the_cpu(a, b)


def reuses_memory(a, b):
    on_the_cpu(a, b)  # leaves the answer in freed memory
    return ours(a, b, rows=31)


CALLS = {
    "raw": (raw, "cupy", {}),
    "raw_edited": (raw, "cupy", {"k": 31}),
    "ours": (ours, "numpy", {}),
    "past_the_end": (ours, "numpy", {"rows": 33}),
    "falls_back": (falls_back, "numpy", {"rows": 33}),
    "reuses_memory": (reuses_memory, "numpy", {}),
    "on_the_cpu": (on_the_cpu, "numpy", {}),
    "never_starts": (never_starts, "numpy", {}),
    "library": (lambda a, b: cupy.matmul(a, b.T), "cupy", {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_it(zeroulp_check, name):
    kernel, arrays, options = CALLS[name]
    zeroulp_check(kernel, "torch.int_mm", arrays=arrays, options=options, a=A, b=A, b_layout="nk")
"""


def run_pytest(folder, *flags):
    paths = str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")
    command = "-m", "pytest", "-p", "zeroulp.pytest_plugin", "--zeroulp-device", "simulated", *flags
    environment = {"PYTHONPATH": os.pathsep.join(paths), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(
        [sys.executable, *command], cwd=folder, env=inherited | environment, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def run(simulation, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "dot.cu").write_text(SOURCE)
    (folder / "test_dot.py").write_text(PROJECT)
    (folder / "conftest.py").write_text(
        "import sys\nsys.modules.update(torch=None, triton=None)  # both are slow"
    )
    done = run_pytest(folder, "-p", "xdist.plugin", "-n", "1", "-v", "--junitxml=pytest.xml")
    tests = {x.get("name")[8:-1]: x for x in ElementTree.parse(folder / "pytest.xml").iter("testcase")}
    results = json.loads((folder / "zeroulp-report/pytest/results.json").read_text())["results"]
    failures = {name: x.findtext("failure") for name, x in tests.items()}
    return SimpleNamespace(folder=folder, out=done.stdout, tests=tests, results=results, failures=failures)


def test_right_kernels_pass_and_are_shown_as_simulated(run):
    assert {name for name, text in run.failures.items() if text is None} == {"raw", "ours"}
    assert run.out.count("PASSED (simulated)") == 2
    assert "0 cases ran live on a GPU, 0 were replayed from recordings, 6 were simulated" in run.out
    assert {
        x.get("value") for x in run.tests["raw"].iter("property") if x.get("name") == "zeroulp_device"
    } == {"simulated"}
    compared = [x for x in run.results if x["name"].startswith("test_dot")]
    assert (len(compared), {x["device"] for x in compared}) == (8, {"simulated"})
    assert all("--zeroulp-device=simulated" in x["command"] for x in compared if x["status"] != "exact")
    assert not (run.folder / "zeroulp-recordings").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("raw_edited", "elements differ from torch.int_mm"),
        ("raw_edited", "on a simulated H100"),
        ("past_the_end", "broke a rule: out_of_bounds"),
        ("past_the_end", "dot.cu:4"),
        ("falls_back", "broke a rule: out_of_bounds"),
        ("reuses_memory", "out differs between two launches in 32 elements"),
        ("on_the_cpu", "launched no kernel that can be simulated"),
        ("never_starts", "launched no kernel that can be simulated"),
        ("library", "cupy.matmul cannot be simulated"),
    ],
)
def test_what_fails_says_why(run, name, text):
    assert text in run.failures[name]


def test_a_simulation_is_never_recorded(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    with pytest.raises(pytest.UsageError, match="--zeroulp-record needs a live run"):
        pytester.parseconfigure(
            "-p", "zeroulp.pytest_plugin", "--zeroulp-device=simulated", "--zeroulp-record"
        )


def test_a_simulation_is_no_live_run(tmp_path, monkeypatch):
    def launcher(a, b):
        zeroulp.cuda_kernel(SOURCE, "dot")(32, 32, (a, b, out := np.empty((32, 32), np.int32), 32))
        return out

    monkeypatch.setattr(devices, "first_gpu", lambda: {"gpu": "Fake H100", "capability": "9.0"})
    case = SimpleNamespace(
        kernel=UserKernel(launcher, "numpy", {}),
        model=get_model("torch.int_mm"),
        inputs=dict.fromkeys("ab", np.ones((32, 32), np.int8)),
        require_file=lambda: None,
    )
    with pytest.raises(NoObservation) as caught:
        devices.choose_device("auto", "numpy", tmp_path / "recording", record=False).observe(case)
    assert "the kernel was simulated" in caught.value.message


def test_a_raw_modules_kernels_share_its_variables_and_flush():
    source = """
    __device__ float kept;
    extern "C" __global__ void keep(const float* x) { kept = x[0] * x[1]; }
    template <int N> __global__ void give(float* y, int i, float z) { y[i] = kept * N + z; }"""
    module = cupy.RawModule(code=source, options=("-ftz=false",), name_expressions=["give<2>"])
    keep, give, y = module.get_function("keep"), module.get_function("give<2>"), cupy.zeros(8, np.uint8)
    kept = cupy.ndarray((1,), np.float32, module.get_global("kept"))
    keep((1,), (1,), (cupy.asarray([2**-100, 2**-30], np.float32),))
    assert kept.get().tolist() == [0]
    keep((1,), (1,), (cupy.asarray([3, 5], np.float32),))
    give((1,), (1,), (cupy.ascontiguousarray(y), np.int64(0), np.float32(1)))
    give((1,), (1,), (y.data.ptr, 1, np.float32(2)))
    assert y.get().view(np.float32).tolist() == [31, 32]
    host = np.zeros(2, np.float32)
    for arguments, message in [
        ((y, 0, 1.0), "pass np.float32"),
        ((y, 0, 1), "pass np.float32"),
        ((host, 0, np.float32(1)), "which a GPU cannot read"),
        ((host.ctypes.data, 0, np.float32(1)), "an address in no CuPy array"),
    ]:
        with pytest.raises(zeroulp.InputError, match=message):
            give((1,), (1,), arguments)


def test_a_tensor_shares_its_memory_with_cupy():
    tensor = pytest.importorskip("torch").zeros(2, 3).T
    cupy.asarray(tensor)[2, 1] = 7
    assert tensor.tolist() == [[0, 0], [0, 0], [0, 7]]
