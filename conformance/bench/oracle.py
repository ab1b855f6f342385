"""The oracle's forms: on the CPU beside NumPy, one core and ml_dtypes, and on the GPU beside the CPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np

from zeroulp.conformance.bench.inputs import fp8_problem, halves, int8_problem
from zeroulp.conformance.bench.timing import Benchmarks, Measurement, count_differing, cpu_name, in_turn
from zeroulp.conformance.gpu_oracle import choose_oracle, predict_with
from zeroulp.device.machine import find_gpu
from zeroulp.simulator import lmdeploy_gemm, lmdeploy_gemm_fp8
from zeroulp.simulator.formats import E2M1, E4M3, Array, Format, round_to
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import Oracle, get_oracle

_SIZE, _K, _GPU_SIZE = 1024, 4096, 4096
_RUNS = 8  # of each side, with the one that warms up
_CONVERTED = 1 << 22


def _form(name: str, threads: int = 1) -> Oracle:
    return replace(get_oracle(name), threads=threads)


def _mismatches(outputs: list[Array], want: Array) -> int:
    return sum(count_differing(got, want) for got in outputs)


def _gemm(fmt: str, size: int) -> Callable[..., Array]:
    if fmt == "fp8":
        return partial(lmdeploy_gemm_fp8, *fp8_problem(size, size, _K).values())
    return partial(lmdeploy_gemm, halves((size, _K), fmt), halves((size, _K), fmt)[::-1], splits=4)


def _beside_numpy(fmt: str) -> Measurement:
    """Each run of NumPy takes other rows, so that together they give the whole output."""
    model, shares = _gemm(fmt, _SIZE), iter(np.split(np.arange(_SIZE), _RUNS))

    def next_share() -> Array:
        return model(rows=next(shares), oracle=_form("numpy"))

    fast, plain = in_turn([partial(model, oracle=_form("cpu")), next_share], _RUNS)
    work, mismatches = _SIZE**2 * _K / 1e9, _mismatches(fast.outputs, np.concatenate(plain.outputs))
    rates = work / fast.seconds, work / _RUNS / plain.seconds
    return Measurement("GMAC/s", *rates, "the NumPy definition", mismatches, f"one core of {cpu_name()}")


def _two_cores() -> Measurement:
    if get_oracle("cpu").threads < 2:
        return Measurement(note="not run: the oracle has only one core here")
    model = _gemm("fp8", 2 * _SIZE)
    two, one = in_turn([partial(model, oracle=_form("cpu", threads)) for threads in (2, 1)], _RUNS)
    work, mismatches = 4 * _SIZE**2 * _K / 1e9, _mismatches(two.outputs + one.outputs[1:], one.outputs[0])
    return Measurement("GMAC/s", work / two.seconds, work / one.seconds, "one core", mismatches, cpu_name())


def _conversion(fmt: Format, spread: float) -> Measurement:
    """Bell-shaped values that fill the format's range."""
    x = np.random.default_rng(0).standard_normal(_CONVERTED, np.float32) * spread
    model, form = get_model("convert"), _form("cpu")

    def convert() -> Array:
        return model.bind({"x": x}, {"out_dtype": fmt.name}).predict(form)["out"]

    ours, peer = in_turn([convert, partial(x.astype, fmt.dtype)], _RUNS)
    work, mismatches = _CONVERTED / 1e9, _mismatches(ours.outputs, round_to(x, fmt, saturate=True))
    peer_name, hardware = f"ml_dtypes {ml_dtypes.__version__}", f"one core of {cpu_name()}"
    return Measurement("Gvalues/s", work / ours.seconds, work / peer.seconds, peer_name, mismatches, hardware)


def _large_problem(kind: str) -> Problem:
    if kind == "int8":
        return get_model("sglang.gemm_int8").bind(int8_problem(_GPU_SIZE), {})
    if kind in ("f16", "bf16"):
        a, b = np.split(halves((2 * _GPU_SIZE, _GPU_SIZE), kind), 2)
        return get_model("gemm").bind({"a": a, "b": b}, {})
    x = fp8_problem(_GPU_SIZE, _GPU_SIZE, _GPU_SIZE)
    if kind == "fp8_plain":
        return get_model("gemm").bind({"a": x["a"], "b": x["b"]}, {})
    return get_model("lmdeploy.gemm_fp8").bind(x, {})


def _on_gpu(kind: str) -> Measurement:
    """From NumPy inputs to a NumPy result, beside all cores."""
    gpu, forms = find_gpu(), (choose_oracle("gpu"), choose_oracle("cpu"))
    problem, results = _large_problem(kind), {}

    def predict(form: Oracle) -> None:
        outputs, ran = predict_with(form, problem.predict)
        results[ran] = outputs["out"]

    ours, peer = in_turn([partial(predict, form) for form in forms], 4)
    rates = _GPU_SIZE**3 / 1e9 / ours.seconds, _GPU_SIZE**3 / 1e9 / peer.seconds
    mismatches = count_differing(results["gpu"], results["cpu"])
    hardware = f"{gpu.name}, and {forms[1].threads} threads of {cpu_name()}"
    return Measurement("GMAC/s", *rates, "the oracle on the CPU", mismatches, hardware)


def benchmarks() -> Benchmarks:
    for operands in ("fp8", "f16", "bf16"):
        yield f"oracle/{operands}", partial(_beside_numpy, operands)
    yield "oracle/two_cores", _two_cores
    for fmt, spread in ((E4M3, 64.0), (E2M1, 2.0)):
        yield f"oracle/convert_{fmt.name}", partial(_conversion, fmt, spread)
    for kind in ("fp8_blocks", "fp8_plain", "f16", "bf16", "int8"):
        yield f"oracle_on_gpu/{kind}", partial(_on_gpu, kind)
