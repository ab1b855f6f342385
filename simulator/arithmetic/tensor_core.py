"""The tensor-core step, in plain NumPy. This is the definition; `fast` is held equal to it.

Accumulators travel as float32, which holds an f16 one exactly.
"""

import numpy as np

from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.arithmetic.float32 import NAN, add, fma
from zeroulp.simulator.arithmetic.half import fma16
from zeroulp.simulator.formats import F16, F32, Array, Format, bits, exponents, get_format, widen

TF32_IGNORED_BITS = 13
_ABSENT = -1000  # the exponent of a zero: so low that no product with it is ever the largest


def step(a: Array, b: Array, c: Array, core: TensorCore) -> Array:
    """c + Σ a·b over the last axis, as one instruction adds it. Leading axes broadcast.

    Products are exact, and a product's exponent is the sum of its operands' exponents. Every term is cut
    toward zero to a grid set by the largest exponent, the terms are added exactly, and the sum is cut toward
    zero again, or rounded to the nearest f16. Subnormals are kept, a zero result is +0, one beyond the range
    becomes infinity, and a NaN operand, 0·∞ or ∞ − ∞ give 0x7fffffff. Each record names its evidence.
    """
    if core.is_fma:
        return fma(a[..., 0].astype(np.float32), b[..., 0].astype(np.float32), c)
    if core.widened:
        return _widened_step(a, b, c, core)
    total, _ = aligned_sum(a, b, c, core)
    to_whole = np.rint if core.accumulator == F16 else np.trunc
    with np.errstate(all="ignore"):
        last_place = np.ldexp(1.0, exponents(total, core.accumulator) - core.kept_bits)
        result = (to_whole(total / last_place) * last_place + 0.0).astype(core.accumulator.dtype)
    return np.where(np.isnan(result), NAN, result.astype(np.float32))


def _widened_step(a: Array, b: Array, c: Array, core: TensorCore) -> Array:
    """What the compiler makes of an FP8 `mma.sync` for a GPU that has no such instruction."""
    total, first = np.zeros_like(c), np.arange(a.shape[-1]) % 4 < 2
    for ks in (first, ~first):
        total = step(a[..., ks].astype(np.float16), b[..., ks].astype(np.float16), total, core.unwidened)
    return fma16(total, 1.0, c, F16) if core.accumulator == F16 else add(total, c)


def aligned_sum(a: Array, b: Array, c: Array, core: TensorCore) -> tuple[Array, Array]:
    """A step's float64 sum before its last rounding, and the exponent to which its terms were aligned."""
    (terms, largest), (c_value, c_exponent) = products(a, b, core), _split(c, core.accumulator)
    with np.errstate(all="ignore"):
        exponent = np.maximum(np.maximum(largest, c_exponent), core.floor_exponent)
        quantum = np.ldexp(1.0, exponent - core.aligned_bits)
        terms *= (1 / quantum)[..., None]
        # Exact in any order: every addend is a small integer. Infinities and NaN pass through as in IEEE.
        return (np.trunc(terms, out=terms).sum(axis=-1) + np.trunc(c_value / quantum)) * quantum, exponent


def products(a: Array, b: Array, core: TensorCore) -> tuple[Array, Array]:
    """A step's exact terms other than c, and the largest of their exponents."""
    (a_values, a_exponents), (b_values, b_exponents) = operand(a, core), operand(b, core)
    with np.errstate(invalid="ignore"):
        terms = a_values * b_values
        if core.run > 1:  # exact: the products of a run share their scales
            terms = np.add.reduceat(terms, np.arange(0, terms.shape[-1], core.run), axis=-1)
    return terms, (a_exponents + b_exponents).max(axis=-1, initial=2 * _ABSENT)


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


def with_scales(x: Array, scales: Array, block: int) -> Array:
    """The operand of a step with block scales: each element beside the scale of its block of K."""
    pairs = np.empty(x.shape, [("element", x.dtype), ("scale", scales.dtype)])
    unsigned = bits(scales) & (0xFF ^ get_format(scales.dtype).sign_bit)  # an e4m3 scale's top bit is ignored
    bits(pairs["element"])[...] = bits(x)
    bits(pairs["scale"])[...] = unsigned.repeat(block, axis=-1)[..., : x.shape[-1]]
    return pairs


def operand(x: Array, core: TensorCore) -> tuple[Array, Array]:
    """The values as float64, and the exponents with which they enter a step."""
    if core.kind:
        (element, of_element), (scale, of_scale) = _split(x["element"]), _split(x["scale"])
        with np.errstate(invalid="ignore"):
            values = element * scale
        return values, np.where(values == 0, _ABSENT, of_scale if core.run > 1 else of_scale + of_element)
    if x.dtype == F32.dtype:
        x = (bits(x) >> TF32_IGNORED_BITS << TF32_IGNORED_BITS).view(np.float32)
    return _split(x)


def _split(x: Array, fmt: Format | None = None) -> tuple[Array, Array]:
    values = widen(x)
    found = exponents(values, fmt or get_format(x.dtype))
    return values, np.where(values == 0, _ABSENT, found).astype(np.int16)
