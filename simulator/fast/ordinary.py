"""The tensor-core chain in its ordinary case, where a step never leaves the vector registers.

That is a float32 accumulator that starts from zero, and finite operands with moderate exponents. No sum is
then subnormal or infinite, and float32 holds every product exactly.
"""

from functools import cache
from typing import Any

import numpy as np

from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.fast import lanes as v
from zeroulp.simulator.fast.common import aligned, codes_of, compiled, every_code
from zeroulp.simulator.fast.lanes import LANES
from zeroulp.simulator.formats import F32, Array, get_format

_BLOCK = 128  # how much of K goes by before the sums return to the output
_LIMIT = 40  # of an operand's exponent, so that a sum of two fits a byte and is above any sum with _ABSENT
_ABSENT = -128  # the exponent of a zero
_FP8_BITS = 13  # what an FP8 step keeps of its terms and of their sum, on Ada and Hopper
_NUDGE = 1 + 2.0**-20  # see `_fp8_step`. It is too slight to change what `_step` cuts an FP8 product to
_FP8_REACH = 23  # how many places below the grid `_fp8_step` still sees a product


@cache
def _values(dtype: np.dtype[Any], factor: float) -> Array:
    with np.errstate(invalid="ignore"):
        return every_code(dtype).astype(np.float32) * np.float32(factor)


@compiled
def _read_exponents(values: Array, least: int, exponents: Array) -> tuple[bool, int]:
    """Returns whether all the values are ordinary, and floor(log2 |x|) of the smallest that is not zero."""
    codes, low, high = values.view(np.int32), np.int32(_LIMIT), np.int32(0)
    for j in range(len(codes)):
        magnitude = np.int32(codes[j] & 0x7FFFFFFF)
        exponent = np.int32((magnitude >> 23) - 127)
        low, high = min(low, exponent if magnitude else np.int32(_LIMIT)), max(high, exponent)
        exponents[j] = max(exponent, np.int32(least)) if magnitude else _ABSENT
    return bool(low >= -_LIMIT and high <= _LIMIT), int(low)


@compiled
def _signs_of_a(values: Array, depth: int, signs: Array) -> None:
    """For each row of a step, a word with a bit for each positive value, and one for the negative ones."""
    for i in range(len(values) // depth):
        positive = negative = np.int32(0)
        for k in range(np.uint32(depth)):
            x, bit = values[np.uint64(i * depth + k)], np.int32(1 << (k & 31))
            positive = np.int32(positive | (bit if x > 0 else 0))
            negative = np.int32(negative | (bit if x < 0 else 0))
        signs[0, i], signs[1, i] = positive, negative


@compiled
def _signs_of_b(values: Array, depth: int, signs: Array) -> None:
    """The same for each column."""
    signs[:] = 0
    for k in range(depth):
        for j in range(LANES):
            x, bit = values[np.uint64(k * LANES + j)], np.int32(1 << k)
            signs[0, j] |= bit if x > 0 else 0
            signs[1, j] |= bit if x < 0 else 0


@compiled
def _largest_products(tops: Array, a: Array, b: Array, depth: int) -> None:
    """Four rows at a time. Where all products are zero, the top is so low that nothing is cut off c."""
    for i in range(0, len(tops) // LANES, 4):
        top0 = top1 = top2 = top3 = v.spread(np.int8(-2 * _LIMIT))
        for k in range(depth):
            of_b, at = v.load(b, k * LANES), i * depth + k
            top0 = v.maximum(top0, v.saturating_plus(of_b, a[np.uint64(at)]))
            top1 = v.maximum(top1, v.saturating_plus(of_b, a[np.uint64(at + depth)]))
            top2 = v.maximum(top2, v.saturating_plus(of_b, a[np.uint64(at + 2 * depth)]))
            top3 = v.maximum(top3, v.saturating_plus(of_b, a[np.uint64(at + 3 * depth)]))
        v.store(tops, i * LANES, top0)
        v.store(tops, (i + 1) * LANES, top1)
        v.store(tops, (i + 2) * LANES, top2)
        v.store(tops, (i + 3) * LANES, top3)


@compiled
def _grid(c: Any, top: Any, aligned_bits: int) -> Any:
    """The code of the power of two to whose multiples a step cuts its terms."""
    of_products = v.shift_left(v.plus(v.convert(top, np.int32), 127), 23)
    return v.minus(v.maximum(of_products, v.mask(v.bitcast(c, np.int32), 0x7F800000)), aligned_bits << 23)


@compiled
def _units(x: Any, grid: Any) -> Any:
    """The multiplication is exact, and the conversion cuts toward zero."""
    return v.convert(v.multiply(x, v.bitcast(v.minus(254 << 23, grid), np.float32)), np.int32)


@compiled
def _step(c: Any, grid: Any, a: Array, b: Array, first: int, depth: int, kept_bits: int) -> Any:
    total = v.spread(np.int32(0))
    for k in range(depth):
        total = v.plus(total, _units(v.multiply(v.load(b, k * LANES), a[np.uint64(first + k)]), grid))
    units = v.add(v.convert(total, np.float64), v.convert(_units(c, grid), np.float64))  # may need 33 bits
    cut = v.bitcast(v.mask(v.bitcast(units, np.int64), -1 << 52 - kept_bits), np.float64)
    return v.multiply(v.convert(cut, np.float32), v.bitcast(grid, np.float32))


@compiled
def _fp8_step(c: Any, grid: Any, a: Array, b: Array, first: int, depth: int, negatives: Any) -> Any:
    """`_step` with two operations for each product and not four: the addition itself does the cutting.

    In units of the grid, a product p has 8 significant bits and is below 2^15. `_NUDGE` moves it just off
    the whole numbers, away from zero, so p cut toward zero is floor(p), plus 1 if p is negative. And floor(p)
    is the whole number nearest to p - `half`, to which float32 rounds whatever it adds to `magic`. That
    difference is rounded too, once or twice, which can hide only a negative p beyond `_FP8_REACH`.
    """
    unit = v.bitcast(grid, np.float32)
    minus_half, magic = v.multiply(unit, 2.0**-25 - 0.5), v.multiply(unit, 1.5 * 2.0**23)
    total = magic
    for k in range(depth):
        total = v.add(total, v.multiply_add(v.load(b, k * LANES), a[np.uint64(first + k)], minus_half))
    total = v.bitcast(v.plus(v.bitcast(total, np.int32), v.plus(_units(c, grid), negatives)), np.float32)
    return v.bitcast(v.mask(v.bitcast(v.subtract(total, magic), np.int32), -1 << 23 - _FP8_BITS), np.float32)


@compiled
def _negative_products(a_signs: Array, row: int, b_signs: Array) -> Any:
    positive, negative = v.load(b_signs, 0), v.load(b_signs, LANES)
    at = np.uint64(row)
    return v.count_ones(v.either(v.mask(positive, a_signs[1, at]), v.mask(negative, a_signs[0, at])))


@compiled
def _chain(
    a: Array,
    b: Array,
    tables: tuple[Array, Array],
    least: tuple[int, int],
    core: tuple[int, int, int],
    fp8: bool,
    out: Array,
) -> bool:
    """Gives up, and returns False, at the first operand that is not ordinary."""
    (m, n), (depth, aligned_bits, kept_bits), (a_table, b_table) = out.shape, core, tables
    fours = m + -m % 4  # `_largest_products` goes on to here, and nothing reads those results
    # A block of A, step after step, and one step of a panel of B, with K as its slow axis.
    a_values, a_exponents = aligned(m * _BLOCK, np.float32), aligned(fours * _BLOCK, np.int8)
    b_values, b_exponents = aligned(depth * LANES, np.float32), aligned(depth * LANES, np.int8)
    a_signs, b_signs = np.empty((2, m * _BLOCK // depth), np.int32), np.empty((2, LANES), np.int32)
    sums, tops = aligned(m * LANES, np.float32), aligned(fours * LANES, np.int8)

    for k0 in range(0, a.shape[1], _BLOCK):
        length = min(_BLOCK, a.shape[1] - k0)
        for s in range(0, length, depth):
            for i in range(m):
                for k in range(depth):
                    a_values[np.uint64(s * m + i * depth + k)] = a_table[a[i, np.uint64(k0 + s + k)]]
        ordinary, a_low = _read_exponents(a_values[: m * length], least[0], a_exponents)
        if not ordinary:
            return False
        if fp8:
            _signs_of_a(a_values[: m * length], depth, a_signs)

        for j0 in range(0, n, LANES):
            for s in range(0, length, depth):
                for j in range(LANES):
                    for k in range(depth):
                        b_values[np.uint64(k * LANES + j)] = b_table[b[j0 + j, np.uint64(k0 + s + k)]]
                ordinary, b_low = _read_exponents(b_values, least[1], b_exponents)
                if not ordinary:
                    return False
                if fp8:
                    _signs_of_b(b_values, depth, b_signs)
                coarsest, first_row = a_low + b_low + _FP8_REACH + 127 << 23, s // depth * m
                _largest_products(tops, a_exponents[s * m :], b_exponents, depth)

                for i in range(m):
                    if s:
                        c = v.load(sums, i * LANES)
                    else:
                        c = v.load(out, i * n + j0) if k0 else v.spread(np.float32(0))
                    grid, first = _grid(c, v.load(tops, i * LANES), aligned_bits), s * m + i * depth
                    if fp8 and not v.any_above(grid, coarsest):
                        negatives = _negative_products(a_signs, first_row + i, b_signs)
                        c = _fp8_step(c, grid, a_values, b_values, first, depth, negatives)
                    else:
                        c = _step(c, grid, a_values, b_values, first, depth, kept_bits)
                    if s + depth < length:
                        v.store(sums, i * LANES, c)
                    else:
                        v.store(out, i * n + j0, c)
    return True


def _padded_codes(x: Array, rows: int, depth: int) -> Array:
    codes, (m, k) = codes_of(x), x.shape
    if m % rows == k % depth == 0:
        return codes
    padded = np.zeros((m + -m % rows, k + -k % depth), codes.dtype)  # `np.pad` is slow on small arrays
    padded[:m, :k] = codes
    return padded


def chain(a: Array, b: Array, core: TensorCore) -> Array | None:
    """`tensor_core.chain` from zero, or None if the case is not ordinary."""
    depth, aligned_bits, kept_bits = numbers = core.products, core.aligned_bits, core.kept_bits
    fits = depth in (4, 8, 16, 32) and depth << aligned_bits + 2 <= 1 << 31
    if not (fits and a.size) or core.kind or core.accumulator != F32 or core.floor_exponent > -2 * _LIMIT:
        return None
    codes = _padded_codes(a, 1, depth), _padded_codes(b, LANES, depth)
    least = get_format(a.dtype).min_exponent, get_format(b.dtype).min_exponent
    fp8 = a.itemsize == b.itemsize == 1 and aligned_bits == kept_bits == _FP8_BITS
    out = np.empty((len(a), len(codes[1])), np.float32)
    tables = _values(a.dtype, _NUDGE if fp8 else 1), _values(b.dtype, 1)
    ordinary = _chain(*codes, tables, least, numbers, fp8, out)
    return out[:, : len(b)] if ordinary else None
