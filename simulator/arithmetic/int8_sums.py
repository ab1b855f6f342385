"""The sums of an int8 matrix product, which every GPU forms exactly."""

import numpy as np

from zeroulp.simulator.formats import Array

_EXACT_RUN = 1024  # so many int8 products sum to at most 2^24, which float32 holds in any order


def exact_sums(a: Array, b: Array) -> Array:
    sums = np.zeros((len(a), len(b)), np.int32)
    for k in range(0, a.shape[1], _EXACT_RUN):
        x, y = (side[:, k : k + _EXACT_RUN].astype(np.float32) for side in (a, b))
        sums += (x @ y.T).astype(np.int32)
    return sums
