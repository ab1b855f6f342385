"""Online softmax and the merge of its partial results: the pieces from which attention models are built.

Scores and maxima stay unscaled. `scale_log2`, the softmax scale times log2(e), enters only in the exponents.
All arithmetic is float32 and flushes subnormals.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import Array
from zeroulp.simulator.oracles import Oracle, get_oracle


class SoftmaxState(NamedTuple):
    """Attention over some tokens, not normalised: weighted values, largest score, and sum of weights."""

    output: Array
    maximum: Array
    total: Array


class SoftmaxStep(NamedTuple):
    maximum: Array
    total: Array
    rescale: Array
    """The factor for all that was summed before this step."""
    weights: Array


def rescale_factor(maximum: ArrayLike, new_maximum: Array, scale_log2: float, form: Oracle) -> Array:
    """What moves a sum from one maximum to a larger one. It is 0 while every score is −∞."""
    exponent = form.mul(form.add(maximum, -new_maximum, ftz=True), scale_log2, ftz=True)
    return np.where(new_maximum == -np.inf, np.float32(0), form.sfu("ex2.approx.ftz", exponent))


@in_default_mode
def online_softmax(
    maximum: Array,
    total: Array,
    scores: Array,
    scale_log2: float,
    *,
    fused_sum: bool = True,
    oracle: str | Oracle = "auto",
) -> SoftmaxStep:
    """Take in the scores along the first axis, in order. Start from a maximum of −∞ and a total of 0.

    The exponent is fma(score, c, −maximum·c), so the largest score's weight can differ from 1.
    """
    form = get_oracle(oracle)
    top = np.fmax(maximum, np.fmax.reduce(scores))
    rescale = rescale_factor(maximum, top, scale_log2, form)
    exponents = form.fma(scores, scale_log2, -form.mul(top, scale_log2, ftz=True), ftz=True)
    weights = np.where(top == -np.inf, np.float32(0), form.sfu("ex2.approx.ftz", exponents))
    return SoftmaxStep(top, running_sum(total, rescale, weights, fused_sum, form), rescale, weights)


def running_sum(total: Array, rescale: ArrayLike, weights: Array, fused: bool, form: Oracle) -> Array:
    added = sum_in_order(weights, form)
    if fused:
        return form.fma(total, rescale, added, ftz=True)
    return form.add(form.mul(total, rescale, ftz=True), added, ftz=True)


@in_default_mode
def merge_streams(streams: SoftmaxState, scale_log2: float, *, oracle: str | Oracle = "auto") -> SoftmaxState:
    """Merge states that lead with [warps, rows]: a warp's rows as a tree, then the warps in order."""
    form = get_oracle(oracle)
    top = np.fmax.reduce(streams.maximum, axis=(0, 1))
    factor = rescale_factor(streams.maximum, top, scale_log2, form)
    outputs = sum_neighbours(form.mul(streams.output, factor[..., None], ftz=True).swapaxes(0, 1), form)
    totals = sum_neighbours(form.mul(streams.total, factor, ftz=True).swapaxes(0, 1), form)
    outputs[0] = form.add(outputs[0], 0.0, ftz=True)  # the output's sum starts from +0
    return SoftmaxState(sum_in_order(outputs, form), top, sum_in_order(totals, form))


@in_default_mode
def merge_splits(
    parts: SoftmaxState, scale_log2: float, *, normalise: bool, oracle: str | Oracle = "auto"
) -> SoftmaxState:
    """Merge up to 32 states along the first axis, as one warp of the split-KV reduction does."""
    form, count = get_oracle(oracle), len(parts.maximum)
    if not 1 <= count <= 32:
        raise InputError(f"there are {count} parts, but one pass merges 1 to 32; merge runs of 32 first")
    top, absent = np.fmax.reduce(parts.maximum), parts.maximum == -np.inf
    weights = rescale_factor(parts.maximum, top, scale_log2, form)
    totals = np.zeros((32, *top.shape), np.float32)
    totals[:count] = np.where(absent, 0, form.mul(weights, parts.total, ftz=True))
    while half := len(totals) // 2:
        totals = form.add(totals[:half], totals[half:], ftz=True)
    if normalise:
        weights = form.mul(weights, form.sfu("rcp.approx.ftz", totals[0]), ftz=True)
    sums = np.zeros((4, *parts.output.shape[1:]), np.float32)
    for i, weight in enumerate(np.where(absent, np.float32(0), weights)):
        sums[i % 4] = form.fma(parts.output[i], weight[..., None], sums[i % 4], ftz=True)
    return SoftmaxState(sum_neighbours(sums[[0, 2, 1, 3]], form), top, totals[0])


def sum_in_order(x: Array, form: Oracle) -> Array:
    total: Array = x[0]
    for term in x[1:]:
        total = form.add(total, term, ftz=True)
    return total


def sum_neighbours(x: Array, form: Oracle) -> Array:
    """A tree over the first axis, whose length is a power of two: (x0 + x1) + (x2 + x3), and so on."""
    if len(x) & (len(x) - 1):
        raise InputError(f"a tree adds a power of two of terms, not {len(x)}; pad them with empty states")
    while len(x) > 1:
        x = form.add(x[0::2], x[1::2], ftz=True)
    return np.asarray(x[0])
