"""What `zeroulp bench` measures."""

from zeroulp.conformance.bench import attention, epilogues, gemm_fp8, gpu_oracle, launches, oracle
from zeroulp.conformance.bench.timing import Benchmark, Measurement
from zeroulp.device.errors import DeviceUnavailable


def all_benchmarks() -> list[Benchmark]:
    modules = gemm_fp8, epilogues, attention, launches, oracle, gpu_oracle
    return [benchmark for module in modules for benchmark in module.benchmarks()]


def measure(benchmark: Benchmark) -> Measurement:
    try:
        return benchmark.measure(benchmark.name)
    except DeviceUnavailable as error:
        return Measurement(benchmark.name, note=f"not run: {error}")
