"""Where kernels cannot be simulated, every way in gives the same one message."""

import platform
from importlib import metadata

import pytest

import zeroulp
from zeroulp.simulator.errors import ToolUnavailable
from zeroulp.simulator.ptx import toolchain

pytest_plugins = ["pytester"]


@pytest.fixture(params=["no extra", "another system"])
def message(request, monkeypatch):
    def files(wheel):
        raise metadata.PackageNotFoundError(wheel)

    toolchain.tool.cache_clear()
    monkeypatch.setattr(metadata, "files", files)
    if request.param == "another system":
        monkeypatch.setattr(platform, "machine", lambda: "ppc64le")
    return (
        "use a Linux container or WSL" if request.param == "another system" else 'pip install ".[simulate]"'
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: zeroulp.simulate().__enter__(),
        lambda: zeroulp.verify(print, print),
        lambda: zeroulp.cuda_kernel("__global__ void a() {}", "a"),
        lambda: zeroulp.cuda_kernel(".version 8.0", "a"),
    ],
    ids=["simulate", "verify", "CUDA", "PTX"],
)
def test_in_python(message, call):
    with pytest.raises(ToolUnavailable) as caught:
        call()
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "words",
    [("run", "--device", "simulated"), ("faults", "--device", "simulated"), ("simulate", __file__)],
    ids=lambda words: words[0],
)
def test_on_the_command_line(message, cli, words):
    done = cli(*words)
    (line,) = done.err.splitlines()
    assert (done.code, done.out, message in line) == (3, "", True)


def test_doctor_gives_it_too(message, cli, monkeypatch):
    monkeypatch.setattr("zeroulp.commands.doctor._recordings", str)  # the slow part
    (found,) = (check for check in cli("doctor", "--json").json["checks"] if check["name"] == "simulate")
    assert (found["ok"], message in found["text"]) == (False, True)


def test_in_pytest(message, pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    with pytest.raises(pytest.UsageError) as caught:
        pytester.parseconfigure("-p", "zeroulp.pytest_plugin", "--zeroulp-device", "simulated")
    assert message in str(caught.value)
