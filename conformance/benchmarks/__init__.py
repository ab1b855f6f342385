"""What `zeroulp bench` measures."""

from zeroulp.conformance.benchmarks import attention, epilogues, gemm_fp8, launches
from zeroulp.conformance.benchmarks.timing import Benchmark, Measurement
from zeroulp.device.errors import DeviceUnavailable


def all_benchmarks() -> list[Benchmark]:
    return [*gemm_fp8.benchmarks(), *epilogues.benchmarks(), *attention.benchmarks(), *launches.benchmarks()]


def measure(benchmark: Benchmark) -> Measurement:
    try:
        return benchmark.measure(benchmark.name)
    except DeviceUnavailable as error:
        return Measurement(benchmark.name, note=f"not run: {error}")
