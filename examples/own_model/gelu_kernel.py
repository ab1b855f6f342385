"""The launcher. CuPy compiles with -ftz=true, which is why the model flushes."""

from pathlib import Path

import cupy
import numpy as np

KERNEL = cupy.RawKernel(Path(__file__).with_suffix(".cu").read_text(), "gemm_gelu")


def gemm_gelu(a, b, bias):
    (m, k), n = a.shape, len(b)
    out = cupy.empty((m, n), np.float32)
    KERNEL((n // 8, m // 16), (32,), (a, b, bias, out, np.int32(n), np.int32(k)))
    return out
