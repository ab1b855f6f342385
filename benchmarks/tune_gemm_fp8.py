"""Time configurations of the FP8 GEMM beside DeepGEMM, to choose the default. Needs it and a Hopper GPU.

python -m benchmarks.tune_gemm_fp8
"""

import sys
from dataclasses import replace
from functools import partial

from benchmarks.needs import cupy_on_hopper
from zeroulp.conformance.bench.fp8_gemms import SHAPES, deep_gemm_peer, fp8_on_gpu
from zeroulp.conformance.bench.inputs import fp8_problem
from zeroulp.conformance.bench.timing import gpu_seconds
from zeroulp.device import GemmFp8Config, gemm_fp8
from zeroulp.device.kernels.gemm_fp8 import COSTS

cupy = cupy_on_hopper()

CANDIDATES = [
    GemmFp8Config(),
    *(replace(config, multicast_a=a, multicast_b=b) for config in COSTS for a, b in ((1, 1), (2, 1), (1, 2))),
]


def speeds(m, n, k):
    """Each candidate's speed over DeepGEMM's, marked with ! where any bit differs from DeepGEMM's."""
    arrays = fp8_on_gpu(fp8_problem(m, n, k))
    if not (peer := next(deep_gemm_peer([arrays]), None)):
        sys.exit("this needs PyTorch with CUDA, and DeepGEMM; see docs/performance.md")
    launches = [
        partial(gemm_fp8, **arrays, out=cupy.zeros((m, n), "uint16"), config=config) for config in CANDIDATES
    ]
    peer_seconds, *seconds = gpu_seconds([peer.work, *launches])
    want = cupy.asarray(peer.bits())
    marks = [" " if (launch.keywords["out"] == want).all() else "!" for launch in launches]
    cells = [f"{peer_seconds / time:.3f}{mark}" for time, mark in zip(seconds, marks, strict=True)]
    return [f"{2 * m * n * k / peer_seconds / 1e12:5.0f} ", *cells]


if __name__ == "__main__":
    print(*SHAPES)
    columns = [speeds(*shape) for shape in SHAPES]
    for label, *cells in zip(["DeepGEMM, TFLOP/s", *CANDIDATES], *columns, strict=True):
        print(*cells, label)
