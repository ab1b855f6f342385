"""How far a correct kernel's product can lie from the exact one. docs/diagnosis.md lists what is allowed for.

A term is a·b with its scales. In any order a partial sum lies between the sum of the negative terms and that
of the positive ones, so none exceeds the peak, (Σ|term| + |Σ term|) / 2. Each loss below is a count of
roundings, times their unit, times the largest value that they can act on.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zeroulp.conformance.diagnosis.replay import Replay
from zeroulp.conformance.diagnosis.rounding import Band
from zeroulp.conformance.families.error_units import (
    FLUSHED,
    OVERFLOW,
    as_aligned,
    relative_error,
    subnormal_error,
    sum_error,
)
from zeroulp.conformance.families.matmul.subject import Multiplying
from zeroulp.conformance.families.matmul.switches import has_epilogue
from zeroulp.simulator.architectures import ARCHITECTURES, TensorCore, get_architecture
from zeroulp.simulator.formats import BF16, F16, F32, Array, Format, find_format, type_name, widen
from zeroulp.simulator.matrices import ceil_div
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.matmul.weights import Weights
from zeroulp.simulator.models.model import Tensors

_TF32_CUT = 2.0**-10
_PROMOTION = 128
"""The usual length of a chain in a narrow accumulator."""
_PIECE = 8
"""Splits are made of whole pieces of K."""
_SHORTEST_RUNNING_SPLIT, _MOST_RUNNING_SPLITS = 128, 16
_EPILOGUE_STAGES = 3
_WEIGHT_ROUNDINGS = 4  # the model's one and a kernel's two, with room for their errors of second order
_SILU_SLOPE = 1.1
_SIGMOID_ERROR = 2.0**-11  # of one made from tanh.approx; ex2 and rcp do better
_PARTIAL_FORMATS = {"f16": F16, "bf16": BF16, "e4m3": BF16, "e5m2": BF16}
"""For an output's format, that in which a kernel may keep partial results."""


class _Walk(NamedTuple):
    """The exact sums along K, a piece at a time."""

    pieces: Array
    """The sum of their magnitudes, which bounds that of the splits' magnitudes."""
    span: Array
    """The largest running sum less the least, which bounds the sum over any run of pieces."""


def _walk(pieces: Iterator[Array], shape: tuple[int, ...]) -> _Walk:
    total, sizes, high, low = np.zeros((4, *shape))
    for piece in pieces:
        total += piece
        sizes += np.abs(piece)
        np.maximum(high, total, out=high)
        np.minimum(low, total, out=low)
    return _Walk(sizes, high - low)


class _Products:
    """The terms of some outputs' sums."""

    def __init__(self, steps: Gemm, x: Tensors) -> None:
        self.x, self.k = x, x["a"].shape[1]
        self.unscaled = {name: widen(x[name]) for name in ("a", "b", "scale_a", "scale_b") if name in x}
        self.a, self.b = steps.real_operands(self.unscaled)
        aligned = {side: as_aligned(self.unscaled[side], find_format(x[side].dtype)) for side in "ab"}
        self.big_a, self.big_b = steps.real_operands(self.unscaled | aligned)
        self.total, self.magnitude = self.a @ self.b.T, np.abs(self.big_a) @ np.abs(self.big_b).T

    @cached_property
    def size(self) -> Array:
        return np.asarray(np.sqrt(np.square(self.a) @ np.square(self.b).T))

    @cached_property
    def walk(self) -> _Walk:
        starts = range(0, self.k, _PIECE)
        return _walk(
            (self.a[:, k : k + _PIECE] @ self.b[:, k : k + _PIECE].T for k in starts), self.total.shape
        )

    def peak(self, ks: slice = slice(None)) -> Array:
        a, b = self.big_a[:, ks], self.big_b[:, ks]
        return np.asarray((np.abs(a) @ np.abs(b).T + np.abs(a @ b.T)) / 2)

    def operand_loss(self) -> Array | float:
        """A float32 operand is cut or rounded to tf32, and a subnormal of float32 may be flushed."""
        if not {type_name(self.x[side]) for side in "ab"} & {"f32", "bf16"}:
            return 0.0
        a, b = np.abs(self.a), np.abs(self.b)
        of_a, of_b = (
            values * np.where(np.abs(widen(x)) < FLUSHED, 1, _TF32_CUT * (x.dtype == F32.dtype))
            for values, x in ((a, self.x["a"]), (b, self.x["b"]))
        )
        return of_a @ (b + of_b).T + a @ of_b.T if of_a.any() or of_b.any() else 0.0

    def weight_loss(self, weights: Weights, rows: Array) -> Array:
        """A kernel may scale after the sum, or round code·scale and zero·scale apart."""
        scales, zeros = (widen(x[rows])[:, weights.groups] for x in (weights.scales, weights.zeros))
        sizes = (np.abs(widen(weights.codes[rows])) + zeros) * np.abs(scales)
        errors = _WEIGHT_ROUNDINGS * (relative_error(weights.fmt) * sizes + subnormal_error(weights.fmt))
        return np.asarray(np.abs(self.a) @ errors.T)

    def range_loss(self) -> Array:
        """What underflow loses, times all that may multiply it later. Overflow has no bound."""
        gains = []
        for side in "ab":
            factors = (self.unscaled[name] for name in (side, f"scale_{side}") if name in self.x)
            gains.append(np.prod([np.abs(x).max(axis=1, initial=1) for x in factors], axis=0))
        reach = np.outer(*gains) * (self.k + 1)
        return np.where(reach < OVERFLOW, 4 * reach * FLUSHED, np.inf)

    def cuts(self, core: TensorCore, ks: slice = slice(None)) -> Array:
        """A narrow accumulator's loss over these k, relative to its largest value.

        Products are cut toward zero, so only those of one sign add up their losses. Each step also cuts the
        accumulator and the new sum.
        """
        a, b = (np.sign(x[:, ks]).astype(np.float32) for x in (self.big_a, self.big_b))
        of_one_sign = (a.shape[1] + widen(np.abs(a @ b.T))) / 2
        return np.asarray((of_one_sign + 2 * ceil_div(a.shape[1], core.products)) * 2.0**-core.aligned_bits)

    def promoted_loss(self, core: TensorCore, depth: int) -> Array:
        """Each block of K is a chain of its own, or several. Cuts toward zero never pass the peak."""
        blocks = (slice(k, k + depth) for k in range(0, self.k, depth))
        return np.asarray(sum(self.cuts(core, ks) * self.peak(ks) for ks in blocks))

    def unpromoted_loss(self, core: TensorCore, in_any_order: bool) -> Array:
        """Chains of any length. One that goes along K holds at most the span, and its own error."""
        cuts = self.cuts(core)
        loss = cuts * self.peak()
        if in_any_order:
            return np.asarray(loss)
        largest_term = np.outer(*(np.abs(x).max(axis=1) for x in (self.big_a, self.big_b)))
        in_order = np.maximum(self.walk.span, largest_term) * cuts / (1 - cuts)
        return np.where(cuts < 1, np.minimum(loss, in_order), loss)


def _narrow_core(steps: Gemm, x: Tensors) -> TensorCore | None:
    """The architecture's instruction for these operands whose accumulator is short of float32, if any."""
    for core in ARCHITECTURES[get_architecture(steps.arch)]:
        takes_them = {type_name(x["a"]), type_name(x["b"])} <= {*core.operands}
        if takes_them and core.accumulator == F32 and core.kept_bits < F32.fraction_bits:
            return core
    return None


def _running_roundings(k: int) -> int:
    return min(max(k - 1, 0) // _SHORTEST_RUNNING_SPLIT, _MOST_RUNNING_SPLITS - 1)


def _partials_loss(fmt: Format, walk: _Walk, loss: Array, splits: int, running: int) -> Array:
    """Each split's sum is rounded to 16 bits, and so is the running sum over splits, so many times."""
    unit, largest = relative_error(fmt), 2.0 ** (fmt.bias + 1) * (1 - 2 * relative_error(fmt))
    added = unit * (walk.pieces + loss + running * (walk.span + loss)) + (splits + running) * subnormal_error(
        fmt
    )
    added /= 1 - running * unit
    return np.where(walk.span + loss + added < largest, added, np.inf)


def _finished(steps: Gemm, x: Tensors, sums: Band, terms: int, kept_in: Format | None = None) -> Band:
    """Through the epilogue. An addend may start the sum, and each stage may be rounded to `kept_in`."""
    gain, addends = np.ones((1, 1)), np.abs(widen(x["bias"])) if "bias" in x else np.zeros(1)
    if "scale_bias" in x:
        gain, shift = np.split(np.abs(widen(x["scale_bias"])), 2, axis=1)
        addends = addends * gain + shift
    gain, addends = gain * abs(steps.alpha), addends * abs(steps.alpha)
    if "c" in x and steps.reads_c:
        addends = addends + np.abs(widen(x["c"]) * steps.beta)
    unit = relative_error(kept_in or F32)
    stages = (_EPILOGUE_STAGES + 1) * unit if has_epilogue(steps, x) else 0
    radius = gain * sums.radius + sum_error(terms) * addends
    reach = gain * np.abs(sums.centre) + addends + radius
    underflow = (1 + gain) * (1 + abs(steps.alpha)) * (1 + abs(steps.beta)) * subnormal_error(kept_in or F32)
    radius = radius + stages * reach + _EPILOGUE_STAGES * underflow
    if kept_in:
        radius = radius + _running_roundings(terms) * unit * addends
    summed = {**x, "partials": (sums.centre + x.get("bias", 0))[None]}
    centre = replace(steps, gated_silu=False).float64(summed)
    band = Band(centre, np.where(reach < OVERFLOW, radius, np.inf), gain * sums.size + addends)
    return _gated(band, unit) if steps.gated_silu else band


def _gated(band: Band, unit: float) -> Band:
    gate, value = (Band(*(x[:, first::2] for x in band)) for first in (0, 1))
    silu = gate.centre / (1 + np.exp(-gate.centre))
    error = _SILU_SLOPE * gate.radius + (_SIGMOID_ERROR + 3 * unit) * (np.abs(gate.centre) + gate.radius)
    radius = error * (np.abs(value.centre) + value.radius) + np.abs(silu) * value.radius + FLUSHED
    return Band(silu * value.centre, radius, gate.size * value.size)


def _given_sums(steps: Gemm, x: Tensors) -> Iterator[Band]:
    partials = widen(x["partials"])
    count, total, magnitude = len(partials), partials.sum(axis=0), np.abs(partials).sum(axis=0)
    loss = np.where(magnitude < OVERFLOW, sum_error(count) * magnitude + 2 * count * FLUSHED, np.inf)
    yield _finished(steps, x, Band(total, loss, magnitude), count)
    if fmt := _PARTIAL_FORMATS.get(steps.out_dtype):
        loss = loss + _partials_loss(fmt, _walk(iter(partials), total.shape), loss, count, count - 1)
        yield _finished(steps, x, Band(total, loss, magnitude), count, fmt)


def product_bands(subject: Multiplying, r: Replay) -> Iterator[Band]:
    steps, x = subject.steps, r.tensors
    if "partials" in x:
        yield from _given_sums(steps, x)
        return
    terms = _Products(steps, x)
    total, k = terms.total, terms.k
    if steps.out_dtype == "int32":  # exact in any order, unless it wraps
        yield Band(total, np.where(np.abs(total) < 2**31, 0, np.inf), np.abs(total))
        return
    if steps.accumulator != "f32":
        yield _finished(steps, x, Band(total, np.full_like(total, np.inf), total), k)
        return
    of_operands, core = terms.operand_loss(), _narrow_core(steps, x)
    if steps.weights:
        of_operands = of_operands + terms.weight_loss(steps.weights, r.cols)
    depth, fixed = steps.scale_depth or _PROMOTION, of_operands + terms.range_loss()

    # Most results lie in a band that needs no further product: a peak is at least half the magnitude.
    least_cuts = (k % depth or min(depth, k)) / 2 * 2.0**-core.aligned_bits if core else 0
    loss = fixed + (sum_error(k) + least_cuts) * terms.magnitude / 2
    yield _finished(
        steps, x, Band(total, loss, np.maximum(np.abs(total), terms.magnitude / np.sqrt(k + 1))), k
    )

    size, narrow_loss = np.maximum(np.abs(total), terms.size), np.zeros_like(total)
    wide_loss = fixed + sum_error(k) * (terms.peak() + of_operands)
    if core and k:
        narrow_loss = terms.promoted_loss(core, depth)
    yield _finished(steps, x, Band(total, wide_loss + narrow_loss * (1 + sum_error(k)), size), k)

    if core and k > depth and not steps.scale_depth:
        is_unpromoted = steps.cut(k).chain_length > depth
        narrow_loss = np.maximum(narrow_loss, terms.unpromoted_loss(core, is_unpromoted))
    loss = wide_loss + narrow_loss * (1 + sum_error(k))
    if fmt := _PARTIAL_FORMATS.get(steps.out_dtype):
        loss = loss + _partials_loss(fmt, terms.walk, loss, ceil_div(k, _PIECE), _running_roundings(k))
    yield _finished(steps, x, Band(total, loss, size), k, fmt)
