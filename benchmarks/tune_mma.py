"""Time tilings of the split-K and int8 GEMMs beside PyTorch, to choose the defaults. Needs a GPU.

python -m benchmarks.tune_mma
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.needs import cupy_on_hopper, torch_on_gpu
from zeroulp.conformance.bench.gemms import in_rotation, torch_int_mm, torch_matmul
from zeroulp.conformance.bench.inputs import halves, int8_problem
from zeroulp.conformance.bench.timing import LAUNCHES, gpu_seconds
from zeroulp.conformance.observe.host import all_to_cupy
from zeroulp.device import SplitKWorkspace, Tiling, gemm_int8, gemm_split_k

cupy, torch = cupy_on_hopper(), torch_on_gpu()

# tile_m, tile_n, warps_m, warps_n, stages; then tile_k, k_groups, splits
SPLIT_K = {
    (16, 4096, 7168): [
        ((16, 64, 1, 4, 5), (128, 1, 2)),
        ((16, 64, 1, 4, 8), (128, 1, 2)),
        ((16, 64, 1, 4, 5), (128, 1, 4)),
        ((16, 64, 1, 4, 5), (256, 2, 2)),
        ((16, 32, 1, 2, 6), (256, 2, 1)),
        ((16, 32, 1, 2, 6), (128, 2, 2)),
        ((16, 128, 1, 4, 5), (128, 1, 4)),
    ],
    (64, 4096, 14336): [
        ((64, 128, 2, 4, 4), (128, 1, 4)),
        ((64, 128, 2, 4, 7), (64, 1, 4)),
        ((64, 128, 1, 4, 4), (128, 2, 4)),
        ((64, 64, 2, 2, 6), (128, 1, 2)),
        ((64, 64, 2, 2, 6), (128, 2, 2)),
        ((64, 64, 2, 2, 3), (256, 2, 2)),
        ((64, 32, 2, 1, 4), (256, 4, 1)),
    ],
}
# tile_m, tile_n, warps_m, warps_n, stages, swizzle
INT8 = [
    (128, 128, 2, 2, 3, 3),
    (128, 128, 2, 4, 3, 3),
    (128, 256, 2, 4, 3, 3),
    (128, 256, 2, 4, 4, 2),
    (256, 128, 4, 2, 4, 3),
]


def tiling(values):
    names = "tile_m", "tile_n", "warps_m", "warps_n", "stages", "swizzle"
    return Tiling(**dict(zip(names, values, strict=False)))


def report(title, peer, candidates):
    with ThreadPoolExecutor() as pool:  # the first launch of each compiles it
        list(pool.map(lambda launch: launch(), candidates.values()))
    peer_seconds, *seconds = gpu_seconds([peer, *candidates.values()])
    print(f"{title}: PyTorch takes {peer_seconds * 1e6:.1f} µs")
    for label, time in zip(candidates, seconds, strict=True):
        print(f"  {peer_seconds / time:.3f}× {label}")


def tune_split_k(m, n, k):
    a, b, out = cupy.asarray(halves((m, k))), cupy.asarray(halves((n, k))), cupy.zeros((m, n), "f2")
    weights, candidates = [b.copy() for _ in range(LAUNCHES)], {}
    for shape, cut in SPLIT_K[m, n, k]:
        params = dict(zip(("tile_k", "k_groups", "splits"), cut, strict=True))
        launch = partial(
            gemm_split_k, a, out=out, tiling=tiling(shape), workspace=SplitKWorkspace(), **params
        )
        candidates[shape, cut] = in_rotation(launch, weights)
    peer = torch_matmul(a, weights, torch)
    report(f"f16 {m}×{n}×{k}", peer, candidates)


def tune_int8(size):
    arrays = all_to_cupy(int8_problem(size))
    launch = partial(gemm_int8, **arrays, out=cupy.zeros((size, size), "u2"))
    peer = torch_int_mm(arrays, torch)
    tilings = {"wgmma": "wgmma"} | {shape: tiling(shape) for shape in INT8}
    report(f"int8 {size}³", peer, {label: partial(launch, tiling=value) for label, value in tilings.items()})


if __name__ == "__main__":
    for problem in SPLIT_K:
        tune_split_k(*problem)
    tune_int8(4096)
