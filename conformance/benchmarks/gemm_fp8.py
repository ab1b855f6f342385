"""The FP8 GEMM beside PyTorch's, and its oracle beside plain NumPy."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.conformance.benchmarks.timing import Benchmark, Measurement, cpu_seconds, cuda_torch, gpu_seconds
from zeroulp.conformance.inputs import Draws
from zeroulp.device.fp8_launcher import gemm_fp8
from zeroulp.device.machine import find_gpu, import_cupy, require_hopper
from zeroulp.simulator.formats import E4M3, Array, bits, round_to
from zeroulp.simulator.models.lmdeploy_gemm_fp8 import lmdeploy_gemm_fp8
from zeroulp.simulator.oracles import get_oracle

SHAPES = ((4096, 4096, 4096), (4096, 7168, 2048), (4096, 4096, 7168), (8192, 8192, 8192), (128, 4096, 7168))


def random_problem(m: int, n: int, k: int) -> dict[str, Array]:
    """Bell-shaped values that fill e4m3's range, as quantised weights and activations do."""
    draws, pick = Draws("bench"), np.random.default_rng(0)
    pool = round_to(draws.bell((1 << 16,)) * 128, E4M3, saturate=True)
    return {
        "a": pool[pick.integers(len(pool), size=(m, k), dtype=np.uint16)],
        "b": pool[pick.integers(len(pool), size=(n, k), dtype=np.uint16)],
        "scale_a": draws.floats((m, k // 128), -8, -7, signed=False),
        "scale_b": draws.floats((n // 128, k // 128), -8, -7, signed=False),
    }


def on_gpu(x: dict[str, Array]) -> dict[str, Any]:
    """With scale_a column-major, which PyTorch demands. Both kernels read the same memory."""
    cupy = import_cupy()
    arrays = {name: cupy.asarray(bits(x[name])) for name in ("a", "b")}
    return arrays | {"scale_a": cupy.asarray(x["scale_a"].T.copy()).T, "scale_b": cupy.asarray(x["scale_b"])}


def torch_peer(torch: Any, arrays: dict[str, Any]) -> Callable[[], object]:
    a, b, u, v = (torch.from_dlpack(array) for array in arrays.values())
    a, b = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn)
    return partial(torch._scaled_mm, a, b.T, u, v.T, out_dtype=torch.bfloat16)


def _kernel(m: int, n: int, k: int, name: str) -> Measurement:
    gpu, torch = find_gpu(), cuda_torch()
    require_hopper(gpu)
    x = random_problem(m, n, k)
    arrays, out = on_gpu(x), import_cupy().zeros((m, n), np.uint16)
    launches: list[Callable[[], object]] = [partial(gemm_fp8, **arrays, out=out)]
    peer_name, note = "", "no peer: PyTorch with CUDA is not installed"
    if torch:
        try:
            (peer := torch_peer(torch, arrays))()
        except (RuntimeError, ValueError):
            note = f"no peer: PyTorch {torch.__version__} refuses block scales"
        else:
            launches, peer_name, note = [*launches, peer], f"torch._scaled_mm {torch.__version__}", ""
    rates = [2 * m * n * k / seconds / 1e12 for seconds in gpu_seconds(launches)]
    mismatches = int(np.count_nonzero(out.get() != bits(lmdeploy_gemm_fp8(*x.values()))))
    return Measurement(
        name, "TFLOP/s", rates[0], rates[1] if peer_name else None, peer_name, mismatches, gpu.name, note
    )


def _oracle(name: str) -> Measurement:
    size, k, sample = 1024, 4096, 128  # NumPy's rate does not depend on the number of its tiles
    x, results = random_problem(size, size, k), {}

    def predict(form: str, rows: int) -> None:
        oracle = replace(get_oracle(form), threads=1)
        results[form] = bits(lmdeploy_gemm_fp8(*x.values(), rows=slice(rows), oracle=oracle))

    fast, plain = cpu_seconds([partial(predict, "cpu", size), partial(predict, "numpy", sample)], rounds=3)
    mismatches = int(np.count_nonzero(results["cpu"][:sample] != results["numpy"]))
    ours, peer = size * size * k / fast / 1e9, sample * size * k / plain / 1e9
    return Measurement(
        name, "GMAC/s", ours, peer, "the NumPy definition", mismatches, f"one core of {cpu_name()}"
    )


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next(
        (line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine()
    )


def benchmarks() -> Iterator[Benchmark]:
    for m, n, k in SHAPES:
        yield Benchmark(f"gemm_fp8/{m}x{n}x{k}", partial(_kernel, m, n, k))
    yield Benchmark("oracle/fp8", _oracle)
