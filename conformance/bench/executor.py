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
from zeroulp.simulator.oracles import ONE_THREAD, thread_count

_RUNS, _CHAIN_RUNS = 4, 8  # with the one that compiles


def _timed(name: str, runs: int, **environment: str) -> Any:
    return _printed_by("triton_kernels", name, str(runs), **ONE_THREAD | environment)


def _printed_by(module: str, *arguments: str, **environment: str) -> Any:
    if not (find_spec("torch") and find_spec("triton")):
        raise DeviceUnavailable("PyTorch and Triton are not installed")
    command = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
    settings = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", **environment}
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    if done.returncode:
        raise DeviceUnavailable(done.stderr.strip().rpartition("\n")[2])
    return json.loads(done.stdout)


def _simulated(name: str, threads: int = 1) -> tuple[float, int]:
    """The seconds of a launch, and the mismatches of all."""
    found = _timed(name, _RUNS, ZEROULP_THREADS=str(threads))
    return statistics.median(found["seconds"][1:]), found["mismatches"]


def _beside_interpreter(name: str) -> Measurement:
    peer, (seconds, mismatches) = _timed(name, 1, TRITON_INTERPRET="1"), _simulated(name)
    return Measurement(
        "s",
        seconds,
        peer["seconds"][0],
        f"TRITON_INTERPRET=1 of Triton {peer['triton']}",
        mismatches + peer["mismatches"],
        f"one core of {cpu_name()}",
    )


def _beside_chain(name: str) -> Measurement:
    found = _printed_by("triton_kernels", name, str(_CHAIN_RUNS), "chain", **ONE_THREAD)
    ours, peer = found["ours"] / 1e9, found["chain"] / 1e9
    return Measurement("GMAC/s", ours, peer, "chain", found["mismatches"], f"one core of {cpu_name()}")


def _two_cores(name: str) -> Measurement:
    if thread_count() < 2:
        return Measurement(note="not run: there is only one core here")
    (two, of_two), (one, of_one) = _simulated(name, 2), _simulated(name)
    return Measurement("s", two, one, "one core", of_two + of_one, cpu_name())


def _start() -> Measurement:
    """The second process finds the kernel in Triton's cache, and nothing of ours, which keeps none."""
    _, found = (_timed("start", 1) for _ in range(2))
    return Measurement(
        "s",
        found["seconds"][0],
        mismatches=found["mismatches"],
        hardware=f"one core of {cpu_name()}",
        note="a small kernel's first launch",
    )


def _verify(name: str) -> Measurement:
    """The first process leaves the kernel in Triton's cache."""
    two_cores = dict.fromkeys(ONE_THREAD, "2")
    memory, times = (_printed_by("verified_kernels", name, x, **two_cores) for x in ("memory", "times"))
    note = (
        f"a process's first, with the error by line, takes {times['first']:.1f} s; "
        f"memory is {memory['times_the_tensors']:.0f}× the tensors"
    )
    hardware = f"two cores of {cpu_name()}"
    return Measurement(
        "s", times["verify"], times["simulate"], "simulate()", times["mismatches"], hardware, note
    )


def benchmarks() -> Benchmarks:
    for name in ("rmsnorm", "softmax", "swiglu", "attention", "matmul"):
        yield f"executor/{name}", partial(_beside_interpreter, name)
    for name in ("rmsnorm", "softmax", "swiglu"):
        yield f"executor/two_cores_{name}", partial(_two_cores, name)
    for name in ("attention", "matmul"):
        yield f"executor/products_{name}", partial(_beside_chain, name)
    yield "executor/start", _start
    for name in ("rmsnorm", "attention"):
        yield f"verify/{name}", partial(_verify, name)
