"""Arithmetic in f16 and bf16. Values travel as float32, which holds them exactly."""

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.arithmetic.float32 import NAN, sum_to_odd
from zeroulp.simulator.formats import Array, Format, round_to


def fma16(a: ArrayLike, b: ArrayLike, c: ArrayLike, fmt: Format) -> Array:
    """`fma.rn.f16` or `fma.rn.bf16`: a·b + c rounded once to the format. Subnormals are kept."""
    with np.errstate(all="ignore"):
        x, y, z = (np.asarray(v, np.float32).astype(np.float64) for v in (a, b, c))
        result = round_to(sum_to_odd(x * y, z), fmt).astype(np.float32)
    return np.where(np.isnan(result), NAN, result)
