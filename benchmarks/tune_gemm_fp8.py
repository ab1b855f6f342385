"""Time configurations of the FP8 GEMM beside PyTorch, to choose the default. Needs a Hopper GPU.

python -m benchmarks.tune_gemm_fp8
"""

from dataclasses import replace
from functools import partial

from benchmarks.needs import cupy_on_hopper, torch_on_gpu
from zeroulp.conformance.bench.gemms import FP8_SHAPES, fp8_on_gpu, torch_scaled_mm
from zeroulp.conformance.bench.inputs import fp8_problem
from zeroulp.conformance.bench.timing import gpu_seconds
from zeroulp.device import GemmFp8Config, gemm_fp8
from zeroulp.device.kernels.gemm_fp8 import COSTS

cupy, torch = cupy_on_hopper(), torch_on_gpu()

CANDIDATES = [
    GemmFp8Config(),
    *(replace(config, multicast_a=a, multicast_b=b) for config in COSTS for a, b in ((1, 1), (2, 1), (1, 2))),
]


def speeds(m, n, k):
    """Each candidate's speed over PyTorch's, marked with ! where any bit differs from PyTorch's."""
    arrays = fp8_on_gpu(fp8_problem(m, n, k))
    peer = torch_scaled_mm(arrays, torch)
    want = cupy.from_dlpack(peer().view(torch.int16)).view("uint16")
    launches = [
        partial(gemm_fp8, **arrays, out=cupy.zeros_like(want), config=config) for config in CANDIDATES
    ]
    peer_seconds, *seconds = gpu_seconds([peer, *launches])
    marks = [" " if (launch.keywords["out"] == want).all() else "!" for launch in launches]
    cells = [f"{peer_seconds / time:.3f}{mark}" for time, mark in zip(seconds, marks, strict=True)]
    return [f"{2 * m * n * k / peer_seconds / 1e12:5.0f} ", *cells]


if __name__ == "__main__":
    print(*FP8_SHAPES)
    columns = [speeds(*shape) for shape in FP8_SHAPES]
    for label, *cells in zip(["PyTorch, TFLOP/s", *CANDIDATES], *columns, strict=True):
        print(*cells, label)
