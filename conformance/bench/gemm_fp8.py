"""The FP8 GEMM beside PyTorch's."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from zeroulp.conformance.bench.timing import Benchmark, Measurement, kernel_beside_torch, predicted
from zeroulp.conformance.inputs import Draws
from zeroulp.device.kernels.gemm_fp8 import gemm_fp8
from zeroulp.device.machine import find_gpu, import_cupy, require_hopper
from zeroulp.simulator.formats import E4M3, Array, bits, round_to

SHAPES = ((4096, 4096, 4096), (4096, 7168, 2048), (4096, 4096, 7168), (8192, 8192, 8192), (128, 4096, 7168))
GROUPED = ((8, 4096, 4096, 4096), (64, 8192, 2048, 4096))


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
    require_hopper(find_gpu())
    x = random_problem(m, n, k)
    arrays, out = on_gpu(x), import_cupy().zeros((m, n), np.uint16)
    ours, peer = partial(gemm_fp8, **arrays, out=out), partial(torch_peer, arrays=arrays)
    want = predicted("lmdeploy.gemm_fp8", x)
    moved = out.nbytes + sum(array.nbytes for array in x.values())
    return kernel_beside_torch(
        name, "TFLOP/s", 2 * m * n * k, moved, ours, "torch._scaled_mm", peer, out, want
    )


def grouped_problem(groups: int, m: int, n: int, k: int) -> dict[str, Array]:
    """Groups as uneven as a router makes them, each a multiple of 4 rows, which PyTorch demands."""
    x, draw = random_problem(m, n + groups, k), np.random.default_rng(groups)
    rows = 4 + 4 * draw.multinomial(m // 4 - groups, draw.dirichlet(np.full(groups, 2.0)))
    return x | {
        "b": np.stack([x["b"][group : group + n] for group in range(groups)]),
        "scale_b": np.stack([np.roll(x["scale_b"][: n // 128], group) for group in range(groups)]),
        "offsets": np.cumsum([0, *rows]).astype(np.int32),
    }


def _grouped(groups: int, m: int, n: int, k: int, name: str) -> Measurement:
    require_hopper(find_gpu())
    cupy, x = import_cupy(), grouped_problem(groups, m, n, k)
    arrays, out = on_gpu(x), cupy.zeros((m, n), np.uint16)
    ours = partial(gemm_fp8, **arrays, offsets=cupy.asarray(x["offsets"]), out=out)

    def peer(torch: Any) -> Callable[[], object]:
        calls = []
        for group, rows in enumerate(starmap(slice, pairwise(x["offsets"].tolist()))):
            own = {"a": arrays["a"][rows], "b": arrays["b"][group]}
            own |= {
                "scale_a": cupy.asarray(x["scale_a"][rows].T.copy()).T,
                "scale_b": arrays["scale_b"][group],
            }
            calls.append(torch_peer(torch, own))
        return lambda: [call() for call in calls]

    want = predicted("lmdeploy.gemm_fp8", x)
    moved = out.nbytes + sum(array.nbytes for array in x.values())
    return kernel_beside_torch(
        name, "TFLOP/s", 2 * m * n * k, moved, ours, "a loop of torch._scaled_mm", peer, out, want
    )


def benchmarks() -> Iterator[Benchmark]:
    for m, n, k in SHAPES:
        yield Benchmark(f"gemm_fp8/{m}x{n}x{k}", partial(_kernel, m, n, k))
    for groups, m, n, k in GROUPED:
        yield Benchmark(f"gemm_fp8/{groups}_groups_{m}x{n}x{k}", partial(_grouped, groups, m, n, k))
