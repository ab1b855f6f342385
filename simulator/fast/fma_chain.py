"""The Numba form of a chain on CUDA cores: one fused multiply-add for each k."""

import numpy as np

from zeroulp.simulator.fast import lanes as v
from zeroulp.simulator.fast.common import compiled
from zeroulp.simulator.fast.lanes import LANES
from zeroulp.simulator.formats import Array

_ROWS = 4
_NAN_BITS = 0x7FFFFFFF


@compiled
def _accumulate(a: Array, b: Array, c: Array) -> Array:
    (m, k), n = a.shape, len(b)
    out, panel = np.empty((m, n), np.float32), np.zeros((k, LANES), np.float32)
    sums = np.zeros((_ROWS, LANES), np.float32)
    codes = out.view(np.uint32)
    for j in range(0, n, LANES):
        width = min(LANES, n - j)
        for col in range(width):
            for p in range(k):
                panel[p, col] = b[j + col, p]
        for i in range(0, m, _ROWS):
            height = min(_ROWS, m - i)
            sums[:height, :width] = c[i : i + height, j : j + width]
            a0, a1, a2, a3 = a[i], a[min(i + 1, m - 1)], a[min(i + 2, m - 1)], a[min(i + 3, m - 1)]
            s0, s1 = v.load(sums, 0), v.load(sums, LANES)
            s2, s3 = v.load(sums, 2 * LANES), v.load(sums, 3 * LANES)
            for p in range(np.uint64(k)):
                y = v.load(panel, np.int64(p) * LANES)
                s0, s1 = v.fma(v.spread(a0[p]), y, s0), v.fma(v.spread(a1[p]), y, s1)
                s2, s3 = v.fma(v.spread(a2[p]), y, s2), v.fma(v.spread(a3[p]), y, s3)
            v.store(sums, 0, s0)
            v.store(sums, LANES, s1)
            v.store(sums, 2 * LANES, s2)
            v.store(sums, 3 * LANES, s3)
            for row in range(height):
                for col in range(width):
                    value = np.float32(sums[row, col])
                    codes[i + row, j + col] = _NAN_BITS if np.isnan(value) else value.view(np.uint32)
    return out


def chain(a: Array, b: Array, c: Array | None) -> Array:
    start = np.zeros((len(a), len(b)), np.float32) if c is None else c
    return _accumulate(*(np.array(x, np.float32, order="C") for x in (a, b, start)))
