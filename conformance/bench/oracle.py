"""The oracle on the CPU: beside its NumPy definition, on two cores beside one, and beside ml_dtypes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np

from zeroulp.conformance.bench.epilogues import halves
from zeroulp.conformance.bench.gemm_fp8 import random_problem
from zeroulp.conformance.bench.timing import Benchmark, Measurement, count_differing, cpu_name, cpu_seconds
from zeroulp.simulator import lmdeploy_gemm, lmdeploy_gemm_fp8
from zeroulp.simulator.formats import E2M1, E4M3, Array, Format, round_to
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import Oracle, get_oracle

SIZE, K = 1024, 4096
RUNS = 8  # of each side, with the one that warms up
CONVERTED = 1 << 22


def _form(name: str, threads: int = 1) -> Oracle:
    return replace(get_oracle(name), threads=threads)


def _in_turn(*works: Callable[[], Array]) -> tuple[list[float], list[list[Array]]]:
    """The time of each, and the outputs of all its runs."""
    outputs: list[list[Array]] = [[] for _ in works]

    def run(which: int) -> None:
        outputs[which].append(works[which]())

    return cpu_seconds([partial(run, which) for which in range(len(works))], RUNS - 1), outputs


def _mismatches(outputs: list[Array], want: Array) -> int:
    return sum(count_differing(got, want) for got in outputs)


def _gemm(fmt: str, size: int) -> Callable[..., Array]:
    if fmt == "fp8":
        return partial(lmdeploy_gemm_fp8, *random_problem(size, size, K).values())
    return partial(lmdeploy_gemm, halves((size, K), fmt), halves((size, K), fmt)[::-1], splits=4)


def _beside_numpy(fmt: str, name: str) -> Measurement:
    """Each run of NumPy takes other rows, so that together they give the whole output."""
    model, shares = _gemm(fmt, SIZE), iter(np.split(np.arange(SIZE), RUNS))
    (fast, plain), (outputs, parts) = _in_turn(
        partial(model, oracle=_form("cpu")), lambda: model(rows=next(shares), oracle=_form("numpy"))
    )
    work, mismatches = SIZE * SIZE * K / 1e9, _mismatches(outputs, np.concatenate(parts))
    hardware = f"one core of {cpu_name()}"
    return Measurement(
        name, "GMAC/s", work / fast, work / RUNS / plain, "the NumPy definition", mismatches, hardware
    )


def _two_cores(name: str) -> Measurement:
    if get_oracle("cpu").threads < 2:
        return Measurement(name, note="not run: the oracle has only one core here")
    model = _gemm("fp8", 2 * SIZE)
    (two, one), (outputs, alone) = _in_turn(*(partial(model, oracle=_form("cpu", n)) for n in (2, 1)))
    work, mismatches = 4 * SIZE * SIZE * K / 1e9, _mismatches(outputs + alone[1:], alone[0])
    return Measurement(name, "GMAC/s", work / two, work / one, "one core", mismatches, cpu_name())


def _conversion(fmt: Format, spread: float, name: str) -> Measurement:
    """Bell-shaped values that fill the format's range."""
    x = np.random.default_rng(0).standard_normal(CONVERTED, np.float32) * spread
    model, form = get_model("convert"), _form("cpu")
    (ours, peer), (outputs, _) = _in_turn(
        lambda: model.bind({"x": x}, {"out_dtype": fmt.name}).predict(form)["out"],
        partial(x.astype, fmt.dtype),
    )
    work, mismatches = CONVERTED / 1e9, _mismatches(outputs, round_to(x, fmt, saturate=True))
    peer_name, hardware = f"ml_dtypes {ml_dtypes.__version__}", f"one core of {cpu_name()}"
    return Measurement(name, "Gvalues/s", work / ours, work / peer, peer_name, mismatches, hardware)


def benchmarks() -> Iterator[Benchmark]:
    for operands in ("fp8", "f16", "bf16"):
        yield Benchmark(f"oracle/{operands}", partial(_beside_numpy, operands))
    yield Benchmark("oracle/two_cores", _two_cores)
    for fmt, spread in ((E4M3, 64.0), (E2M1, 2.0)):
        yield Benchmark(f"oracle/convert_{fmt.name}", partial(_conversion, fmt, spread))
