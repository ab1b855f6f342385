"""What a launch costs the Python program that makes it, beside one of PyTorch's."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

from zeroulp.conformance.bench.gemm_fp8 import on_gpu, random_problem, torch_peer
from zeroulp.conformance.bench.timing import (
    Benchmark,
    Measurement,
    count_differing,
    cpu_name,
    cuda_torch,
    predicted,
)
from zeroulp.conformance.families.matmul.inputs import halves, int8
from zeroulp.conformance.observe.cases import Tensors
from zeroulp.conformance.observe.host import all_to_cupy, to_numpy
from zeroulp.conformance.suites import attention
from zeroulp.device import PagedCache, decode_attention, gemm_fp8, gemm_int8, gemm_split_k
from zeroulp.device.machine import find_gpu, import_cupy, require_hopper

_CALLS, _ROUNDS = 200, 9  # few enough calls that the GPU's queue never fills

Call = tuple[Callable[[], Any], str, Tensors, dict[str, Any]]
"""A launch that makes its own output, and the model, tensors and parameters that predict it."""


def _fp8() -> Call:
    x = random_problem(128, 128, 512)
    return partial(gemm_fp8, **on_gpu(x)), "lmdeploy.gemm_fp8", x, {}


def _split_k() -> Call:
    x = halves.ordinary("f16", 16, 128, 512)
    return partial(gemm_split_k, **all_to_cupy(x), splits=2), "lmdeploy.gemm", x, {"splits": 2}


def _int8() -> Call:
    x = int8.ordinary(16, 128, 512, "f16")
    return partial(gemm_int8, **all_to_cupy(x)), "sglang.gemm_int8", x, {}


def _attention() -> Call:
    x = attention.ordinary("f16", "u8", 128, (100,))
    cache = PagedCache(**all_to_cupy(attention.paged(x, "u8", (100,), 64)), kv_format="u8")
    q, lengths = all_to_cupy({"q": x["q"], "lengths": x["lengths"]}).values()
    launch = partial(decode_attention, q, cache, lengths, check_indices=False)
    return launch, "lmdeploy.decode_attention", x, {"kv_format": "u8"}


def _microseconds(launch: Callable[[], Any]) -> float:
    import_cupy().cuda.runtime.deviceSynchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        launch()
    return (time.perf_counter() - start) / _CALLS * 1e6


def _measure(make: Callable[[], Call], name: str) -> Measurement:
    require_hopper(find_gpu())
    (ours, model, x, params), torch = make(), cuda_torch()
    launches = [ours, *([torch_peer(torch, on_gpu(random_problem(128, 128, 512)))] if torch else [])]
    times = [[_microseconds(launch) for launch in launches] for _ in range(_ROUNDS)]
    cost, peer, *_ = *map(median, zip(*times, strict=True)), None
    want = predicted(model, x, **params)
    mismatches = count_differing(to_numpy("out", ours()), want)
    peer_name, note = (
        ("torch._scaled_mm", "") if torch else ("", "no peer: PyTorch with CUDA is not installed")
    )
    return Measurement(name, "µs", cost, peer, peer_name, mismatches, cpu_name(), note)


def benchmarks() -> Iterator[Benchmark]:
    for name, make in (
        ("gemm_fp8", _fp8),
        ("split_k", _split_k),
        ("gemm_int8", _int8),
        ("attention", _attention),
    ):
        yield Benchmark(f"launch/{name}", partial(_measure, make))
