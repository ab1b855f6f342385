"""The oracle on the GPU beside the one on all cores, from NumPy inputs to a NumPy result."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from zeroulp.conformance.bench.epilogues import halves, int8_problem
from zeroulp.conformance.bench.gemm_fp8 import random_problem
from zeroulp.conformance.bench.timing import Benchmark, Measurement, cpu_name, cpu_seconds
from zeroulp.conformance.gpu_oracle import choose_oracle, predict_with
from zeroulp.device.machine import find_gpu
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.models.registry import get_model

SIZE = 4096


def _e4m3(scaled: bool) -> dict[str, Array]:
    x = random_problem(SIZE, SIZE, SIZE)
    return x if scaled else {"a": x["a"], "b": x["b"]}


def _halves(fmt: str) -> dict[str, Array]:
    both = halves((2 * SIZE, SIZE), fmt)
    return {"a": both[:SIZE], "b": both[SIZE:]}


PROBLEMS: dict[str, tuple[str, Callable[[], dict[str, Array]]]] = {
    "fp8_blocks": ("lmdeploy.gemm_fp8", partial(_e4m3, True)),
    "fp8_plain": ("gemm", partial(_e4m3, False)),
    "f16": ("gemm", partial(_halves, "f16")),
    "bf16": ("gemm", partial(_halves, "bf16")),
    "int8": ("sglang.gemm_int8", partial(int8_problem, SIZE)),
}


def _measure(model: str, inputs: Callable[[], dict[str, Array]], name: str) -> Measurement:
    gpu, forms = find_gpu(), (choose_oracle("gpu"), choose_oracle("cpu"))
    problem, results = get_model(model).bind(inputs(), {}), {}

    def predict(which: int) -> None:
        outputs, ran = predict_with(forms[which], problem.predict)
        results[ran] = bits(outputs["out"])

    ours, peer = (SIZE**3 / time / 1e9 for time in cpu_seconds([partial(predict, 0), partial(predict, 1)], 3))
    mismatches = int(np.count_nonzero(results["gpu"] != results["cpu"]))
    hardware = f"{gpu.name}, and {forms[1].threads} threads of {cpu_name()}"
    return Measurement(name, "GMAC/s", ours, peer, "the oracle on the CPU", mismatches, hardware)


def benchmarks() -> Iterator[Benchmark]:
    for name, (model, inputs) in PROBLEMS.items():
        yield Benchmark(f"oracle_on_gpu/{name}", partial(_measure, model, inputs))
