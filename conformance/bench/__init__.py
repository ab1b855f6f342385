"""What `zeroulp bench` measures."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from zeroulp.conformance.bench import attention, executor, fp8_gemms, gemms, launches, oracle, quantisers
from zeroulp.conformance.bench.timing import Measurement
from zeroulp.device.errors import DeviceUnavailable


@dataclass(frozen=True)
class Benchmark:
    name: str
    run: Callable[[], Measurement]


def all_benchmarks() -> list[Benchmark]:
    modules = fp8_gemms, gemms, attention, quantisers, launches, oracle, executor
    return [Benchmark(name, run) for module in modules for name, run in module.benchmarks()]


def measure(benchmark: Benchmark) -> Measurement:
    try:
        return replace(benchmark.run(), name=benchmark.name)
    except DeviceUnavailable as error:
        return Measurement(name=benchmark.name, note=f"not run: {error}")
