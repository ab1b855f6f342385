"""The tensor-core step, in plain NumPy. This is the definition; `fast` is held equal to it."""

import numpy as np

from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.float32 import NAN
from zeroulp.simulator.formats import F32, Array, exponents, get_format, widen

_ABSENT = -1000  # the exponent of a zero: so low that no product with it is ever the largest


def step(a: Array, b: Array, c: Array, core: TensorCore) -> Array:
    """c + Σ a·b over the last axis, as one instruction adds it. Leading axes broadcast.

    Products are exact, and a product's exponent is the sum of its operands' exponents. Every term is cut
    toward zero to a grid set by the largest exponent, the terms are added exactly, and the sum is cut toward
    zero again. Subnormals are kept, a zero result is +0, 2^128 and above become infinity, and a NaN operand,
    0·∞ or ∞ − ∞ give 0x7fffffff. Measured on H100 by the `instructions` suite.
    """
    total, _ = aligned_sum(a, b, c, core)
    with np.errstate(all="ignore"):
        last_place = np.ldexp(1.0, exponents(total, F32) - core.kept_bits)
        result = (np.trunc(total / last_place) * last_place + 0.0).astype(np.float32)
    return np.where(np.isnan(result), NAN, result)


def aligned_sum(a: Array, b: Array, c: Array, core: TensorCore) -> tuple[Array, Array]:
    """A step's float64 sum before its last cut, and the exponent to which its terms were aligned."""
    (a_values, a_exponents), (b_values, b_exponents) = _split(a), _split(b)
    c_value, c_exponent = _split(c)
    with np.errstate(all="ignore"):
        largest = np.maximum((a_exponents + b_exponents).max(axis=-1), c_exponent)
        exponent = np.maximum(largest, core.floor_exponent)
        quantum = np.ldexp(1.0, exponent - core.aligned_bits)
        terms = a_values * b_values
        terms *= (1 / quantum)[..., None]
        # Exact in any order: every addend is a small integer. Infinities and NaN pass through as in IEEE.
        return (np.trunc(terms, out=terms).sum(axis=-1) + np.trunc(c_value / quantum)) * quantum, exponent


def chain(a: Array, b: Array, c: Array | None, core: TensorCore) -> Array:
    """c + a·bᵀ for a [M, K] and b [N, K], as an unbroken run of steps. No `c` means zero.

    A K that ends inside a step acts as if padded with zeros, since those take no part.
    """
    total = np.zeros((len(a), len(b)), np.float32) if c is None else c
    # With K as the slowest axis in memory, NumPy reduces over it a whole row at a time.
    a, b = np.asfortranarray(a), np.asfortranarray(b)
    for k in range(0, a.shape[1], core.products):
        part = slice(k, k + core.products)
        total = step(a[:, None, part], b[None, :, part], total, core)
    return total


def _split(x: Array) -> tuple[Array, Array]:
    """The values as float64, and the exponents with which they enter a step."""
    values = widen(x)
    return values, np.where(values == 0, _ABSENT, exponents(values, get_format(x.dtype))).astype(np.int16)
