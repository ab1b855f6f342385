"""The Numba form of the tensor-core chain. Property tests hold it to the definition.

The loops here take any operands and any accumulator. `ordinary` is quicker, and is tried first.
"""

from functools import cache
from typing import Any

import numpy as np

from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.arithmetic.float32 import NAN
from zeroulp.simulator.fast import fma_chain, ordinary
from zeroulp.simulator.fast.common import aligned, codes_of, compiled, every_code
from zeroulp.simulator.formats import F16, Array, bits, get_format

_PANEL = 128  # columns of B unpacked at a time: one step of them stays in the first-level cache
_RUN = 16  # products that one pass over a panel takes; a constant, so that LLVM unrolls them
_BLOCK = _RUN * _PANEL
_ROWS = 16  # rows of A that go through a step's stages together
_ABSENT, _ABSENT_BYTE = -1000, -64  # the exponent of a zero, in 16 and in 8 bits
_NAN_BITS = 0x7FFFFFFF


def _field_exponents(x: Array) -> Array:
    fmt = get_format(x.dtype)
    field = (bits(x) >> fmt.fraction_bits & (1 << fmt.exponent_bits) - 1).astype(np.int16)
    return np.asarray(np.maximum(field, fmt.has_zero) - fmt.bias)


@cache
def _operand_table(dtype: np.dtype[Any], working: type, in_runs: bool) -> tuple[Array, Array]:
    """Every code's value and exponent, read from its bit fields. A code may be an element with its scale."""
    x = every_code(dtype)
    with np.errstate(all="ignore"):
        if dtype.names:
            exact = x["element"].astype(np.float64) * x["scale"].astype(np.float64)
            exponents = _field_exponents(x["scale"]) + (0 if in_runs else _field_exponents(x["element"]))
        else:
            exact, exponents = x.astype(np.float64), _field_exponents(x)
        values: Array = exact.astype(working)
    # Where sums of exponents fit a byte, a vector compares twice as many.
    in_a_byte = not dtype.names and get_format(dtype).exponent_bits <= 5
    small, absent = (np.int8, _ABSENT_BYTE) if in_a_byte else (np.int16, _ABSENT)
    return values, np.where(exact == 0, absent, exponents).astype(small)


@compiled
def _is_moderate(codes: Array, exponents: Array, aligned_bits: int) -> bool:
    """Whether float32 holds every product of such operands exactly, and the scale that aligns it."""
    moderate, limit = True, (126 - aligned_bits) // 2
    for i in range(codes.shape[0]):
        for k in range(codes.shape[1]):
            exponent = exponents[codes[i, k]]
            moderate &= (abs(exponent) <= limit) | (exponent == _ABSENT)
    return moderate


@compiled
def _power_of_two(exponent: int) -> Any:
    return np.int64((exponent + 1023) << 52).view(np.float64)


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
def _largest_terms(
    largest: Array, tops: Array, c: Array, floor_exponent: int, c_min_exponent: int, absent: int
) -> None:
    """A top below half of `absent` comes from products that are all zero."""
    codes, floor, real = c.view(np.int32), np.int32(floor_exponent), np.int32(absent // 2)
    least_field = np.int32(c_min_exponent + 127)
    for j in range(len(c)):
        of_c = np.int32(max(np.int32(codes[j] >> 23 & 0xFF), least_field) - 127) if c[j] != 0 else floor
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
    """Both multiplications are exact, and the conversion cuts toward zero. A run's sum stays below 2^31."""
    for i in range(rows):
        for run in range(products // _RUN):
            row, a0, b0 = np.uint32(i * _PANEL), np.uint32(i * products + run * _RUN), np.uint32(run * _BLOCK)
            for j in range(_PANEL):
                total = np.int32(0)
                for k in range(_RUN):
                    total = np.int32(total + np.int32(a[a0 + k] * b[b0 + k * _PANEL + j] * scale[row + j]))
                sums[row + j] += total


@compiled
def _add_cut_runs(sums: Array, a: Array, b: Array, scale: Array, rows: int, products: int) -> None:
    """As `_add_cut_products`, but a run is added first. That is exact: it has 20 bits at most."""
    for i in range(rows):
        for run in range(products // _RUN):
            row, a0, b0 = np.uint32(i * _PANEL), np.uint32(i * products + run * _RUN), np.uint32(run * _BLOCK)
            for j in range(_PANEL):
                total = a[a0] * b[b0 + j]
                for k in range(1, _RUN):
                    total += a[a0 + k] * b[b0 + k * _PANEL + j]
                sums[row + j] += np.int64(total * scale[row + j])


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
def _total(c: Any, products: Any, largest: Any, aligned_bits: int) -> Any:
    units = np.float64(products) + np.trunc(c * _power_of_two(aligned_bits - largest))
    return np.float64(units * _power_of_two(largest - aligned_bits))


@compiled
def _finish_step(c: Array, sums: Array, largest: Array, aligned_bits: int, kept_bits: int) -> None:
    """Add the accumulator to the products' sum and cut the result. A c that is not finite stays."""
    for j in range(len(c)):
        old = np.float64(c[j])
        total = _total(old, sums[j], largest[j], aligned_bits)
        exponent: Any = max((np.float64(total).view(np.int64) >> 52 & 0x7FF) - 1023, -126)
        cut = np.trunc(total * _power_of_two(kept_bits - exponent)) * _power_of_two(exponent - kept_bits)
        c[j] = cut + 0.0 if abs(old) < np.inf else old


@compiled
def _finish_f16_step(c: Array, sums: Array, largest: Array, aligned_bits: int) -> None:
    """`_finish_step` that rounds to the nearest f16."""
    for j in range(len(c)):
        old = np.float64(c[j])
        total = _total(old, sums[j], largest[j], aligned_bits)
        exponent: Any = max((np.float64(total).view(np.int64) >> 52 & 0x7FF) - 1023, -14)
        nearest = np.rint(total * _power_of_two(10 - exponent)) * _power_of_two(exponent - 10)
        nearest = nearest + 0.0 if abs(nearest) < 65536 else nearest * np.inf
        c[j] = nearest if abs(old) < np.inf else old


@compiled
def _chain(
    a: Array,
    b: Array,
    panels: Array,
    a_table: tuple[Array, Array],
    b_table: tuple[Array, Array],
    core: tuple[int, int, int, int, int, int],
    sum_type: Any,
) -> None:
    depth, run, aligned_bits, kept_bits, floor_exponent, c_min_exponent = core
    products = max(depth, _RUN)  # a shorter step is padded with zeros
    working, small, absent = a_table[0].dtype, a_table[1].dtype, a_table[1][0]
    a_values, a_exponents = np.zeros(len(a) * products, working), np.zeros(len(a) * products, small)
    b_values, b_exponents = aligned(products * _PANEL, working), aligned(products * _PANEL, small)
    largest, scale = aligned(_ROWS * _PANEL, np.int32), aligned(_ROWS * _PANEL, working)
    tops, sums = aligned(_ROWS * _PANEL, small), aligned(_ROWS * _PANEL, sum_type)

    for k0 in range(0, a.shape[1], depth):
        count = min(depth, a.shape[1] - k0)
        if k0 == 0 or count < depth:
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
                _largest_terms(largest, tops, c, floor_exponent, c_min_exponent, absent)
                _start_sums(sums[: len(c)], scale, largest, aligned_bits)
                if run > 1:
                    _add_cut_runs(sums, a_values[i * products :], b_values, scale, rows, products)
                else:
                    _add_cut_products(sums, a_values[i * products :], b_values, scale, rows, products)
                if c_min_exponent == -14:
                    _finish_f16_step(c, sums, largest, aligned_bits)
                else:
                    _finish_step(c, sums, largest, aligned_bits, kept_bits)

    results = panels.reshape(-1).view(np.uint32)
    for j in range(len(results)):
        results[j] = _NAN_BITS if results[j] & 0x7FFFFFFF > 0x7F800000 else results[j]


def _widened_chain(a: Array, b: Array, c: Array | None, core: TensorCore) -> Array:
    order = np.argsort(np.arange(core.products) % 4 // 2, kind="stable")
    padding = (0, 0), (0, -a.shape[1] % core.products)
    a, b = np.pad(a.astype(np.float16), padding), np.pad(b.astype(np.float16), padding)
    total = np.zeros((len(a), len(b)), np.float32) if c is None else c
    with np.errstate(all="ignore"):
        for k in range(0, a.shape[1], core.products):
            total = total + chain(a[:, k + order], b[:, k + order], None, core.unwidened)
            if core.accumulator == F16:  # float32 has over twice the bits, so rounding twice is harmless
                total = total.astype(np.float16).astype(np.float32)
    return np.where(np.isnan(total), NAN, total)


def chain(a: Array, b: Array, c: Array | None, core: TensorCore) -> Array:
    """The fast form of `tensor_core.chain`."""
    if core.is_fma:
        return fma_chain.chain(a, b, c)
    if core.widened:
        return _widened_chain(a, b, c, core)
    if len(b) < min(len(a), _PANEL):  # the step is symmetric, and a narrow panel wastes lanes
        return chain(b, a, None if c is None else c.T, core).T
    quick = ordinary.chain(a, b, core) if c is None else None
    return general_chain(a, b, c, core) if quick is None else quick


def general_chain(a: Array, b: Array, c: Array | None, core: TensorCore) -> Array:
    m, n, count = len(a), len(b), -(-len(b) // _PANEL)
    panels = np.zeros((count, m * _PANEL), np.float32)
    if c is not None:
        padded = np.zeros((m, count * _PANEL), np.float32)
        padded[:, :n] = c
        panels[:] = padded.reshape(m, count, _PANEL).swapaxes(0, 1).reshape(panels.shape)
    codes = codes_of(a), codes_of(b)
    tables = [_operand_table(x.dtype, np.float32, core.run > 1) for x in (a, b)]
    wide_range = tables[0][1].itemsize > 1
    if wide_range and not all(_is_moderate(codes[i], tables[i][1], core.aligned_bits) for i in (0, 1)):
        tables = [_operand_table(x.dtype, np.float64, core.run > 1) for x in (a, b)]
    places = core.aligned_bits, core.kept_bits, core.floor_exponent, core.accumulator.min_exponent
    sum_bound = core.products << (core.aligned_bits + 2)
    sum_type = np.dtype(np.int32 if sum_bound <= 1 << 31 else np.int64)
    _chain(*codes, panels, tables[0], tables[1], (core.products, core.run, *places), sum_type)
    return np.asarray(panels.reshape(count, m, _PANEL).swapaxes(0, 1).reshape(m, count * _PANEL)[:, :n])
