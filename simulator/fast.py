"""The Numba form of the tensor-core chain. Property tests hold it to the definition.

Functions that call each other share a file: Numba's cache misses a change to a callee in another.
They release the GIL; `oracles` spreads tiles over threads.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import numba
import numpy as np

from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.formats import Array, bits, get_format

_PANEL = 128  # columns of B unpacked at a time: one step of them stays in the first-level cache
_RUN = 16  # products that one pass over a panel takes; a constant, so that LLVM unrolls them
_BLOCK = _RUN * _PANEL
_ROWS = 16  # rows of A that go through a step's stages together
_ABSENT, _ABSENT_BYTE = -1000, -64  # the exponent of a zero, in 16 and in 8 bits
_NAN_BITS = 0x7FFFFFFF

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function) -> _Function:
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return cast(_Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # nowhere to write a cache
        return cast(_Function, numba.njit(**options)(function))


def _fused_signature(context: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return numba.float32(numba.float32, numba.float32, numba.float32), generate


fused = numba.extending.intrinsic(_fused_signature)


@cache
def _operand_table(dtype: np.dtype[Any], working: type) -> tuple[Array, Array]:
    """Every code's value and exponent, read from its bit fields."""
    fmt = get_format(dtype)
    codes = np.arange(1 << fmt.width_bits, dtype=f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        values: Array = codes.view(dtype).astype(working)
    field = ((codes & (fmt.sign_bit - 1)) >> fmt.fraction_bits).astype(np.int16)
    # Where sums of exponents fit a byte, a vector compares twice as many.
    small, absent = (np.int8, _ABSENT_BYTE) if fmt.exponent_bits <= 5 else (np.int16, _ABSENT)
    return values, np.where(values == 0, absent, np.maximum(field, 1) - fmt.bias).astype(small)


@compiled
def _is_moderate(codes: Array, exponents: Array) -> bool:
    """Whether float32 holds every product of such operands exactly, and the scale that aligns it."""
    moderate = True
    for i in range(codes.shape[0]):
        for k in range(codes.shape[1]):
            exponent = exponents[codes[i, k]]
            moderate &= (abs(exponent) <= 50) | (exponent == _ABSENT)
    return moderate


@compiled
def _power_of_two(exponent: int) -> Any:
    return np.int64((exponent + 1023) << 52).view(np.float64)


@compiled
def _aligned(count: int, dtype: Any) -> Array:
    """Zeros that start on a cache line, so that no vector load spans two."""
    room = np.zeros(count + 64, dtype)
    first = -np.int64(room.ctypes.data) % 64 // room.itemsize
    return room[first : first + count]


@compiled
def _unpack(
    codes: Array,
    k0: int,
    count: int,
    table: tuple[Array, Array],
    values: Array,
    exponents: Array,
    pitches: tuple[int, int],
) -> bool:
    """Look up a step's operands, `count` of each row from k0 on. Returns whether all are finite."""
    (value_of, exponent_of), (row_pitch, k_pitch), flat = table, pitches, codes.reshape(-1)
    for i in range(len(codes)):
        first = i * codes.shape[1] + k0
        for k in range(count):
            code, at = flat[np.uint64(first + k)], np.uint64(i * row_pitch + k * k_pitch)
            values[at], exponents[at] = value_of[code], exponent_of[code]
    specials = 0
    for j in range(len(values)):  # what an earlier, wider panel left counts too, which is harmless
        specials += not abs(values[j]) < np.inf
    return specials == 0


# The stages of a step. Each works on a few rows of one panel, stored end to end. Unsigned offsets spare the
# loops Numba's test for negative indices, which would keep them from being vectorised.


@compiled
def _largest_terms(largest: Array, tops: Array, c: Array, floor_exponent: int, absent: int) -> None:
    """A top below half of `absent` comes from products that are all zero."""
    codes, floor, real = c.view(np.int32), np.int32(floor_exponent), np.int32(absent // 2)
    for j in range(len(c)):
        of_c = np.int32(max(np.int32(codes[j] >> 23 & 0xFF), np.int32(1)) - 127) if c[j] != 0 else floor
        largest[j] = max(of_c, np.int32(tops[j]) if np.int32(tops[j]) > real else floor)


@compiled
def _largest_products(tops: Array, a: Array, b: Array, rows: int, products: int, absent: int) -> None:
    small = tops.dtype.type
    tops[:] = absent
    for i in range(rows):
        for run in range(products // _RUN):
            row, a0, b0 = np.uint32(i * _PANEL), np.uint32(i * products + run * _RUN), np.uint32(run * _BLOCK)
            for j in range(_PANEL):
                top = tops[row + j]
                for k in range(_RUN):
                    top = max(top, small(a[a0 + k] + b[b0 + k * _PANEL + j]))
                tops[row + j] = top


@compiled
def _start_sums(sums: Array, scale: Array, largest: Array, aligned_bits: int) -> None:
    sums[:] = 0
    if scale.itemsize == 8:
        for j in range(len(sums)):
            scale[j] = _power_of_two(aligned_bits - largest[j])
        return
    # Moderate operands would need a scale above 2^126 only where every product is zero.
    for j in range(len(sums)):
        field = min(np.int32(127 + aligned_bits - largest[j]), np.int32(253))
        scale[j] = np.int32(field << 23).view(np.float32)


@compiled
def _add_cut_products(sums: Array, a: Array, b: Array, scale: Array, rows: int, products: int) -> None:
    """Both multiplications are exact, and the conversion cuts toward zero. The sum stays below 2^31."""
    for i in range(rows):
        for run in range(products // _RUN):
            row, a0, b0 = np.uint32(i * _PANEL), np.uint32(i * products + run * _RUN), np.uint32(run * _BLOCK)
            for j in range(_PANEL):
                total = sums[row + j]
                for k in range(_RUN):
                    total = np.int32(total + np.int32(a[a0 + k] * b[b0 + k * _PANEL + j] * scale[row + j]))
                sums[row + j] = total


@compiled
def _add_specials(c: Array, a: Array, b: Array, rows: int, products: int) -> None:
    """Put into c each infinity or NaN that a plain float64 sum gives. Those do not depend on rounding."""
    for i in range(rows):
        row = c[i * _PANEL : (i + 1) * _PANEL]
        plain = row.astype(np.float64)
        for k in range(products):
            factor, others = np.float64(a[i * products + k]), b[k * _PANEL :]
            for j in range(_PANEL):
                plain[j] += factor * others[j]
        for j in range(_PANEL):
            row[j] = row[j] if abs(plain[j]) < np.inf else plain[j]


@compiled
def _finish_step(c: Array, sums: Array, largest: Array, aligned_bits: int, kept_bits: int) -> None:
    """Add the accumulator to the products' sum and cut the result. A c that is not finite stays."""
    for j in range(len(c)):
        old = np.float64(c[j])
        units = np.float64(sums[j]) + np.trunc(old * _power_of_two(aligned_bits - largest[j]))
        total = np.float64(units * _power_of_two(largest[j] - aligned_bits))
        exponent: Any = max((total.view(np.int64) >> 52 & 0x7FF) - 1023, -126)
        cut = np.trunc(total * _power_of_two(kept_bits - exponent)) * _power_of_two(exponent - kept_bits)
        c[j] = cut + 0.0 if abs(old) < np.inf else old


@compiled
def _finish_narrow_step(c: Array, sums: Array, scale: Array, kept_bits: int) -> None:
    """`_finish_step` where float32 holds every sum exactly, and none is subnormal or overflows."""
    mask = np.int32(-1 << (23 - kept_bits))
    for j in range(len(c)):
        units = np.float32(np.int32(sums[j] + np.int32(c[j] * scale[j])))
        cut = np.int32(units.view(np.int32) & mask).view(np.float32)
        inverse = np.int32((254 << 23) - np.float32(scale[j]).view(np.int32)).view(np.float32)
        c[j] = cut * inverse if abs(c[j]) < np.inf else c[j]


@compiled
def _chain(
    a: Array,
    b: Array,
    panels: Array,
    a_table: tuple[Array, Array],
    b_table: tuple[Array, Array],
    core: tuple[int, int, int, int],
    narrow: bool,
) -> None:
    products, aligned_bits, kept_bits, floor_exponent = core
    working, small, absent = a_table[0].dtype, a_table[1].dtype, a_table[1][0]
    a_values, a_exponents = np.zeros(len(a) * products, working), np.zeros(len(a) * products, small)
    b_values, b_exponents = _aligned(products * _PANEL, working), _aligned(products * _PANEL, small)
    largest, scale = _aligned(_ROWS * _PANEL, np.int32), _aligned(_ROWS * _PANEL, working)
    tops, sums = _aligned(_ROWS * _PANEL, small), _aligned(_ROWS * _PANEL, np.int32)

    for k0 in range(0, a.shape[1], products):
        count = min(products, a.shape[1] - k0)
        if count < products:
            a_values[:], b_values[:], a_exponents[:], b_exponents[:] = 0, 0, absent, absent
        a_finite = _unpack(a, k0, count, a_table, a_values, a_exponents, (products, 1))
        for p in range(len(panels)):
            codes = b[p * _PANEL : (p + 1) * _PANEL]
            b_finite = _unpack(codes, k0, count, b_table, b_values, b_exponents, (1, _PANEL))
            for i in range(0, len(a), _ROWS):
                rows = min(_ROWS, len(a) - i)
                c = panels[p, i * _PANEL : (i + rows) * _PANEL]
                if not (a_finite and b_finite):
                    _add_specials(c, a_values[i * products :], b_values, rows, products)
                _largest_products(tops, a_exponents[i * products :], b_exponents, rows, products, absent)
                _largest_terms(largest, tops, c, floor_exponent, absent)
                _start_sums(sums[: len(c)], scale, largest, aligned_bits)
                _add_cut_products(sums, a_values[i * products :], b_values, scale, rows, products)
                if narrow:
                    _finish_narrow_step(c, sums, scale, kept_bits)
                else:
                    _finish_step(c, sums, largest, aligned_bits, kept_bits)

    results = panels.reshape(-1).view(np.uint32)
    for j in range(len(results)):
        results[j] = _NAN_BITS if results[j] & 0x7FFFFFFF > 0x7F800000 else results[j]


def chain(a: Array, b: Array, c: Array | None, core: TensorCore) -> Array:
    """The fast form of `tensor_core.chain`."""
    if len(b) < min(len(a), _PANEL):  # the step is symmetric, and a narrow panel wastes lanes
        return chain(b, a, None if c is None else c.T, core).T
    m, n, count = len(a), len(b), -(-len(b) // _PANEL)
    panels = np.zeros((count, m * _PANEL), np.float32)
    if c is not None:
        padded = np.pad(c, ((0, 0), (0, count * _PANEL - n)))
        panels[:] = padded.reshape(m, count, _PANEL).swapaxes(0, 1).reshape(panels.shape)
    a_codes, b_codes = np.array(bits(a), order="C"), np.array(bits(b), order="C")
    tables = _operand_table(a.dtype, np.float32), _operand_table(b.dtype, np.float32)
    wide_range = get_format(a.dtype).exponent_bits > 6
    if wide_range and not (_is_moderate(a_codes, tables[0][1]) and _is_moderate(b_codes, tables[1][1])):
        tables = _operand_table(a.dtype, np.float64), _operand_table(b.dtype, np.float64)
    shape = core.products, core.aligned_bits, core.kept_bits, core.floor_exponent
    narrow = c is None and not wide_range and core.products << (core.aligned_bits + 3) <= 1 << 24
    _chain(a_codes, b_codes, panels, *tables, shape, narrow)
    return np.asarray(panels.reshape(count, m, _PANEL).swapaxes(0, 1).reshape(m, count * _PANEL)[:, :n])
