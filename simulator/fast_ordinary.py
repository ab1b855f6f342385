"""The tensor-core chain in its ordinary case, where a step never leaves the vector registers.

That is a float32 accumulator that starts from zero, and finite operands with moderate exponents. No sum is
then subnormal or infinite, and float32 holds every product exactly.
"""

from functools import cache
from typing import Any

import numpy as np

from zeroulp.simulator import fast_lanes as v
from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.fast_common import aligned, codes_of, compiled, every_code
from zeroulp.simulator.fast_lanes import LANES
from zeroulp.simulator.formats import F32, Array, get_format

_BLOCK = 128  # how much of K goes by before the sums return to the output
_LIMIT = 40  # of an operand's exponent, so that a sum of two fits a byte and is above any sum with _ABSENT
_ABSENT = -128  # the exponent of a zero
_FP8_BITS = 13  # what an FP8 step keeps of its terms and of their sum, on Ada and Hopper


@cache
def _values(dtype: np.dtype[Any]) -> Array:
    with np.errstate(invalid="ignore"):
        return every_code(dtype).astype(np.float32)


@compiled
def _read_exponents(values: Array, least: int, exponents: Array) -> bool:
    """Returns whether all the values are ordinary."""
    codes, worst = values.view(np.int32), np.int32(0)
    for j in range(len(codes)):
        magnitude = np.int32(codes[j] & 0x7FFFFFFF)
        exponent = max(np.int32((magnitude >> 23) - 127), np.int32(least))
        worst = max(worst, np.int32(abs(exponent)) if magnitude else np.int32(0))
        exponents[j] = exponent if magnitude else _ABSENT
    return bool(worst <= _LIMIT)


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
def _grid(c: Any, top: Any, aligned_bits: int) -> tuple[Any, Any]:
    """The power of two to whose multiples a step cuts its terms, and its inverse."""
    of_products = v.shift_left(v.plus(v.convert(top, np.int32), 127), 23)
    code = v.minus(v.maximum(of_products, v.mask(v.bitcast(c, np.int32), 0x7F800000)), aligned_bits << 23)
    return v.bitcast(code, np.float32), v.bitcast(v.minus(254 << 23, code), np.float32)


@compiled
def _step(c: Any, top: Any, a: Array, b: Array, first: int, core: tuple[int, int, int]) -> Any:
    """Both multiplications are exact, and the conversion cuts toward zero."""
    depth, aligned_bits, kept_bits = core
    (grid, scale), total = _grid(c, top, aligned_bits), v.spread(np.int32(0))
    for k in range(depth):
        product = v.multiply(v.load(b, k * LANES), a[np.uint64(first + k)])
        total = v.plus(total, v.convert(v.multiply(product, scale), np.int32))
    of_c = v.convert(v.multiply(c, scale), np.int32)  # with it, the sum might overflow 32 bits
    units = v.add(v.convert(total, np.float64), v.convert(of_c, np.float64))
    cut = v.bitcast(v.mask(v.bitcast(units, np.int64), -1 << 52 - kept_bits), np.float64)
    return v.multiply(v.convert(cut, np.float32), grid)


@compiled
def _move_signs(a: Array, places: Array, depth: int) -> None:
    """For `_fp8_step`: leave -|a|, and where to find b times the sign of a. In memory -b follows b."""
    for j in range(len(a)):
        places[j] = ((j & depth - 1) + (depth if a[j] < 0 else 0)) * LANES
        a[j] = -abs(a[j])


@compiled
def _fp8_step(c: Any, top: Any, a: Array, places: Array, b: Array, first: int, depth: int) -> Any:
    """`_step` with three operations for each product and not four: the addition itself does the cutting.

    Beside `magic`, float32 rounds to the grid. In grid units a product has 8 significant bits and is below
    2^15, so its fraction is at most 1 - 2^-8. Moved toward zero by 1/2 - 2^-9, which float32 does with an
    error too small to matter, it is therefore nearest to its whole part, and never a tie.
    """
    grid, scale = _grid(c, top, _FP8_BITS)
    half, magic = v.multiply(grid, 0.5 - 2.0**-9), v.multiply(grid, 1.5 * 2.0**23)
    of_c = v.convert(v.multiply(c, scale), np.int32)
    total = v.bitcast(v.plus(v.bitcast(magic, np.int32), of_c), np.float32)
    for k in range(depth):
        signed = v.load(b, places[np.uint64(first + k)])
        total = v.subtract(total, v.fma(signed, a[np.uint64(first + k)], v.copy_sign(half, signed)))
    return v.bitcast(v.mask(v.bitcast(v.subtract(total, magic), np.int32), -1 << 23 - _FP8_BITS), np.float32)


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
    (m, n), depth, (a_table, b_table) = out.shape, core[0], tables
    fours = m + -m % 4  # `_largest_products` goes on to here, and nothing reads those results
    # A block of A, step after step, and one step of a panel of B, with K as its slow axis.
    a_values, a_exponents = aligned(m * _BLOCK, np.float32), aligned(fours * _BLOCK, np.int8)
    b_values, b_exponents = aligned(2 * depth * LANES, np.float32), aligned(depth * LANES, np.int8)
    places, tops = aligned(m * _BLOCK, np.uint16), aligned(fours * LANES, np.int8)
    sums = aligned(m * LANES, np.float32)

    for k0 in range(0, a.shape[1], _BLOCK):
        length = min(_BLOCK, a.shape[1] - k0)
        for s in range(0, length, depth):
            for i in range(m):
                for k in range(depth):
                    a_values[np.uint64(s * m + i * depth + k)] = a_table[a[i, np.uint64(k0 + s + k)]]
        if not _read_exponents(a_values[: m * length], least[0], a_exponents):
            return False
        if fp8:
            _move_signs(a_values[: m * length], places, depth)

        for j0 in range(0, n, LANES):
            for s in range(0, length, depth):
                for j in range(LANES):
                    for k in range(depth):
                        b_values[np.uint64(k * LANES + j)] = b_table[b[j0 + j, np.uint64(k0 + s + k)]]
                if not _read_exponents(b_values[: depth * LANES], least[1], b_exponents):
                    return False
                for k in range(depth if fp8 else 0):
                    v.store(b_values, (depth + k) * LANES, v.multiply(v.load(b_values, k * LANES), -1.0))
                _largest_products(tops, a_exponents[s * m :], b_exponents, depth)

                for i in range(m):
                    if s:
                        c = v.load(sums, i * LANES)
                    else:
                        c = v.load(out, i * n + j0) if k0 else v.spread(np.float32(0))
                    top, first = v.load(tops, i * LANES), s * m + i * depth
                    if fp8:
                        c = _fp8_step(c, top, a_values, places, b_values, first, depth)
                    else:
                        c = _step(c, top, a_values, b_values, first, core)
                    if s + depth < length:
                        v.store(sums, i * LANES, c)
                    else:
                        v.store(out, i * n + j0, c)
    return True


def _padded_codes(x: Array, rows: int, depth: int) -> Array:
    padding = (0, -len(x) % rows), (0, -x.shape[1] % depth)
    return np.pad(codes_of(x), padding) if padding[0][1] or padding[1][1] else codes_of(x)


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
    ordinary = _chain(*codes, (_values(a.dtype), _values(b.dtype)), least, numbers, fp8, out)
    return out[:, : len(b)] if ordinary else None
