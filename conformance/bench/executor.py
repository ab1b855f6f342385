"""The executor on Triton kernels, with its default checks, beside Triton's own interpreter."""

import json
import os
import statistics
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

from zeroulp.conformance.bench.timing import Benchmarks, Measurement, cpu_name
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.simulator.oracles import thread_count

_RUNS = 4  # with the one that compiles
_ONE_THREAD = dict.fromkeys(("ZEROULP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def _timed(name: str, runs: int, **environment: str) -> Any:
    return _printed_by("triton_kernels", name, str(runs), **_ONE_THREAD | environment)


def _printed_by(module: str, *arguments: str, **environment: str) -> Any:
    if not (find_spec("torch") and find_spec("triton")):
        raise DeviceUnavailable("PyTorch and Triton are not installed")
    command = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
    settings = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", **environment}
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    if done.returncode:
        raise DeviceUnavailable(done.stderr.strip().rpartition("\n")[2])
    return json.loads(done.stdout)


def _simulated(name: str, threads: int = 1) -> float:
    return float(statistics.median(_timed(name, _RUNS, ZEROULP_THREADS=str(threads))["seconds"][1:]))


def _beside_interpreter(name: str) -> Measurement:
    peer = _timed(name, 1, TRITON_INTERPRET="1")
    peer_name = f"TRITON_INTERPRET=1 of Triton {peer['triton']}"
    return Measurement(
        "s", _simulated(name), peer["seconds"][0], peer_name, hardware=f"one core of {cpu_name()}"
    )


def _two_cores(name: str) -> Measurement:
    if thread_count() < 2:
        return Measurement(note="not run: there is only one core here")
    return Measurement("s", _simulated(name, 2), _simulated(name), "one core", hardware=cpu_name())


def _start() -> Measurement:
    """The second process finds the kernel in Triton's cache, and nothing of ours, which keeps none."""
    seconds = [_timed("start", 1)["seconds"][0] for _ in range(2)]
    return Measurement(
        "s", seconds[1], note="a small kernel's first launch", hardware=f"one core of {cpu_name()}"
    )


def _verify(name: str) -> Measurement:
    """The first process leaves the kernel in Triton's cache."""
    two_cores = dict.fromkeys(_ONE_THREAD, "2")
    memory, times = (_printed_by("verified_kernels", name, x, **two_cores) for x in ("memory", "times"))
    note = (
        f"a process's first, with the error by line, takes {times['first']:.1f} s; "
        f"memory is {memory['times_the_tensors']:.0f}× the tensors"
    )
    hardware = f"two cores of {cpu_name()}"
    return Measurement("s", times["verify"], times["simulate"], "simulate()", hardware=hardware, note=note)


def benchmarks() -> Benchmarks:
    for name in ("rmsnorm", "softmax", "swiglu", "attention", "matmul"):
        yield f"executor/{name}", partial(_beside_interpreter, name)
    for name in ("rmsnorm", "softmax", "swiglu"):
        yield f"executor/two_cores_{name}", partial(_two_cores, name)
    yield "executor/start", _start
    for name in ("rmsnorm", "attention"):
        yield f"verify/{name}", partial(_verify, name)
