"""What a launch costs the Python program that makes it, beside one of PyTorch's."""

import time
from collections.abc import Callable
from functools import partial

from zeroulp.conformance.bench import timing
from zeroulp.conformance.bench.fp8_gemms import fp8_on_gpu, torch_scaled_mm
from zeroulp.conformance.bench.inputs import fp8_problem
from zeroulp.conformance.bench.timing import Measurement, Work, predicted
from zeroulp.conformance.families.matmul.inputs import halves, int8
from zeroulp.conformance.observe.host import all_to_cupy, to_numpy
from zeroulp.conformance.suites import attention
from zeroulp.device import PagedCache, decode_attention, gemm_fp8, gemm_int8, gemm_split_k
from zeroulp.simulator.formats import Array

_CALLS = 200  # few enough that the GPU's queue never fills

_Call = tuple[Work, Array]
"""A launch that makes its own output, and the oracle's output."""


def _fp8() -> _Call:
    x = fp8_problem(128, 128, 512)
    return partial(gemm_fp8, **fp8_on_gpu(x)), predicted("lmdeploy.gemm_fp8", x)


def _split_k() -> _Call:
    x = halves.ordinary("f16", 16, 128, 512)
    return partial(gemm_split_k, **all_to_cupy(x), splits=2), predicted("lmdeploy.gemm", x, splits=2)


def _int8() -> _Call:
    x = int8.ordinary(16, 128, 512, "f16")
    return partial(gemm_int8, **all_to_cupy(x)), predicted("sglang.gemm_int8", x)


def _attention() -> _Call:
    x = attention.ordinary("f16", "u8", 128, (100,))
    cache = PagedCache(**all_to_cupy(attention.paged(x, "u8", (100,), 64)), kv_format="u8")
    q, lengths = all_to_cupy({"q": x["q"], "lengths": x["lengths"]}).values()
    launch = partial(decode_attention, q, cache, lengths, check_indices=False)
    return launch, predicted("lmdeploy.decode_attention", x, kv_format="u8")


def _measure(make: Callable[[], _Call]) -> Measurement:
    cupy, torch = timing.hopper_cupy(), timing.cuda_torch()
    ours, want = make()

    def microseconds(launch: Work) -> float:
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            launch()
        return (time.perf_counter() - start) / _CALLS * 1e6

    launches = [ours, torch_scaled_mm(fp8_on_gpu(fp8_problem(128, 128, 512)), torch)] if torch else [ours]
    costs = timing.medians(microseconds, launches)
    mismatches = timing.count_differing(to_numpy("out", ours()), want)
    if not torch:
        return Measurement("µs", costs[0], None, "", mismatches, timing.cpu_name(), timing.NO_TORCH)
    return Measurement("µs", costs[0], costs[1], "torch._scaled_mm", mismatches, timing.cpu_name())


def benchmarks() -> timing.Benchmarks:
    calls = {"gemm_fp8": _fp8, "split_k": _split_k, "gemm_int8": _int8, "attention": _attention}
    for name, make in calls.items():
        yield f"launch/{name}", partial(_measure, make)
