import json
import math
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import hypothesis
import numpy as np
import pytest
from typer.testing import CliRunner

from zeroulp.cli import app
from zeroulp.conformance.families.matmul.inputs.fp8 import ordinary
from zeroulp.conformance.observe.devices import DeviceChoice, LiveGpu
from zeroulp.conformance.observe.host import all_to_cupy
from zeroulp.conformance.suites.runner import run_case
from zeroulp.device import DeviceUnavailable
from zeroulp.device.machine import find_gpu, require_hopper
from zeroulp.simulator.errors import ToolUnavailable
from zeroulp.simulator.oracles import get_oracle

os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC gives no report of registers for what the driver has cached
os.environ["ZEROULP_REPORT"] = "off"  # many tests expect `verify` to fail, and need no page of that
os.environ["ZEROULP_DIAGNOSIS_SECONDS"] = "inf"  # no diagnosis may depend on the machine's speed
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for workers: its idle threads spin on the others' cores

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _no_notice_of_a_slow_diagnosis():
    with mock.patch("zeroulp.api._SILENT_SECONDS", math.inf):
        yield


@pytest.fixture
def captures():
    """Captures of real kernels on an H100."""
    return Path(__file__).parent / "data" / "captures"


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        done = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
        document = json.loads(done.stdout, parse_constant=pytest.fail) if "--json" in arguments else None
        return SimpleNamespace(code=done.exit_code, out=done.stdout, err=done.stderr, json=document)

    return run


@pytest.fixture
def fp8():
    """The inputs of a small block-scaled problem."""
    return ordinary(5, 136, 272)


@pytest.fixture(scope="session")
def same_bits():
    def check(got, want):
        __tracebackhide__ = True
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), want.view(f"u{want.itemsize}"))

    return check


@pytest.fixture(scope="session")
def cupy():
    """CuPy with a Hopper GPU. Tests that take it are skipped elsewhere."""
    try:
        require_hopper(find_gpu())
    except DeviceUnavailable as error:
        pytest.skip(str(error))
    return pytest.importorskip("cupy")


@pytest.fixture(scope="session")
def live(cupy):
    return lambda case: run_case(case, LiveGpu(), get_oracle())


@pytest.fixture(scope="session")
def upload(cupy):
    return all_to_cupy


@pytest.fixture(scope="session")
def simulation():
    """Tests that take it are skipped where NVIDIA's compiler and assembler are not installed."""
    try:
        return DeviceChoice("simulated")
    except ToolUnavailable as error:
        pytest.skip(str(error))


@pytest.fixture
def undrawn(monkeypatch):
    """For tests that do not look at the page."""
    monkeypatch.setattr("zeroulp.reports.page.render_page", lambda *_: "<title>zeroulp: ")
