"""An int8 GEMM with a scale for each row and column, launched with CuPy."""

from pathlib import Path

import cupy
import numpy as np

KERNEL = cupy.RawKernel(Path(__file__).with_suffix(".cu").read_text(), "int8_gemm")


def gemm(a, b, scale_a, scale_b):
    (m, k), n = a.shape, len(b)
    out = cupy.empty((m, n), np.float32)
    # CuPy checks no argument: it ignores strides, and passes a Python int as 64 bits.
    KERNEL((-(-n // 64), m), (64,), (a, b, scale_a, scale_b, out, *np.int32([m, n, k])))
    return out
