"""The split-K and int8 GEMMs beside PyTorch's."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from zeroulp.conformance.bench.timing import LAUNCHES, Benchmark, Measurement, kernel_beside_torch, predicted
from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.observe.host import all_to_cupy
from zeroulp.device import gemm_int8, gemm_split_k
from zeroulp.device.machine import find_gpu, import_cupy, require_hopper
from zeroulp.simulator.formats import BF16, Array, round_to

SPLIT_K: tuple[tuple[tuple[int, int, int], dict[str, Any]], ...] = (
    ((16, 4096, 7168), {"tile_k": 128, "k_groups": 1, "splits": 2}),
    ((16, 4096, 7168), {"tile_k": 256, "k_groups": 2, "splits": 1}),
    ((64, 4096, 14336), {"tile_k": 256, "k_groups": 2, "splits": 2}),
    ((64, 4096, 14336), {"tile_k": 256, "k_groups": 4, "splits": 1}),
)


def halves(shape: tuple[int, int], fmt: str = "f16") -> Array:
    pool = round_to(Draws(shape).fine_bell((1 << 16,)) / 4, fmt)
    return np.asarray(pool[np.random.default_rng(shape).integers(len(pool), size=shape, dtype=np.uint16)])


def in_rotation(function: Callable[[Any], object], weights: list[Any]) -> Callable[[], object]:
    """Each launch of a graph reads another copy of the weights. Together they are many times the cache."""
    turns = cycle(weights)
    return lambda: function(next(turns))


def _split_k(m: int, n: int, k: int, params: dict[str, Any], name: str) -> Measurement:
    require_hopper(find_gpu())
    cupy, a, b = import_cupy(), halves((m, k)), halves((n, k))
    on_gpu, weights, out = (
        cupy.asarray(a),
        [cupy.asarray(b) for _ in range(LAUNCHES)],
        cupy.zeros((m, n), np.float16),
    )

    def peer(torch: Any) -> Callable[[], object]:
        return in_rotation(
            partial(torch.matmul, torch.from_dlpack(on_gpu)), [torch.from_dlpack(w).T for w in weights]
        )

    ours = in_rotation(partial(gemm_split_k, on_gpu, out=out, **params), weights)
    want = predicted("lmdeploy.gemm", {"a": a, "b": b}, **params)
    return kernel_beside_torch(
        name, "GB/s", 2 * m * n * k, a.nbytes + b.nbytes + out.nbytes, ours, "torch.matmul", peer, out, want
    )


def int8_problem(size: int) -> dict[str, Array]:
    draws, pick = Draws("int8"), np.random.default_rng(0)
    x = {name: pick.integers(-128, 128, (size, size), np.int8) for name in ("a", "b")}
    x |= {name: draws.floats((size, 1), -9, -8, signed=False) for name in ("scale_a", "scale_b")}
    return x | {"bias": draws.floats((size,), -1, 1, BF16)}


def _int8(size: int, name: str) -> Measurement:
    require_hopper(find_gpu())
    cupy, x = import_cupy(), int8_problem(size)
    arrays, out = all_to_cupy(x), cupy.zeros((size, size), np.uint16)

    def peer(torch: Any) -> Callable[[], object]:
        return partial(torch._int_mm, torch.from_dlpack(arrays["a"]), torch.from_dlpack(arrays["b"]).T)

    ours, want = partial(gemm_int8, **arrays, out=out), predicted("sglang.gemm_int8", x)
    return kernel_beside_torch(
        name, "TOP/s", 2 * size**3, 4 * size**2, ours, "torch._int_mm", peer, out, want
    )


def benchmarks() -> Iterator[Benchmark]:
    for (m, n, k), cut in SPLIT_K:
        name = f"split_k/{m}x{n}x{k}_{cut['splits']}_splits_{cut['k_groups']}_groups"
        yield Benchmark(name, partial(_split_k, m, n, k, cut))
    yield Benchmark("gemm_int8/4096x4096x4096", partial(_int8, 4096))
