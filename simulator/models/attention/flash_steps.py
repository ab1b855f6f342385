"""Attention over blocks of keys on tensor cores. Every such model is these steps, with the choices made."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.architectures import tensor_core
from zeroulp.simulator.arithmetic.logarithms import LN_2
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.matrices import ceil_div, narrow
from zeroulp.simulator.oracles import Oracle

MAX_SPLITS = 128
Exponent = Literal["scaled", "scaled_twice", "unfused", "fused"]
RowSum = Literal["by_block", "running"]
Merge = Literal["lse", "online"]

_LOG2_E = 1.4426950408889634
_MINUS_INFINITY = np.float32(-np.inf)


class FlashOutputs(NamedTuple):
    out: Array
    out_lse: Array


class Running(NamedTuple):
    """Of each query: the weighted values, the largest score, and a sum of weights in each of four lanes.

    The values lead with the warps that share the keys.
    """

    output: Array
    maximum: Array
    sums: Array


class Split(NamedTuple):
    """For the merge `lse`, a normalised output and its log-sum-exp; else a raw one and its top logit."""

    output: Array
    logit: Array
    total: Array


@dataclass(frozen=True)
class Flash:
    """For queries that share their keys. `limits` says how many keys each sees.

    docs/models.md describes each choice.
    """

    scale: float
    """A value of float32."""
    arch: str
    form: Oracle
    block_keys: int = 128
    backwards: bool = False
    exponent: Exponent = "scaled"
    row_sum: RowSum = "by_block"
    fast_math: bool = True
    key_warps: int = 1
    splits: int = 1
    interleaved: bool = False
    merge: Merge = "lse"
    visits_all: bool = False
    fused_log: bool = False

    @property
    def scales_first(self) -> bool:
        """Whether maxima are taken over scaled scores, in units of log2."""
        return self.exponent in ("scaled", "scaled_twice")

    def add(self, a: ArrayLike, b: ArrayLike) -> Array:
        return self.form.add(a, b, ftz=self.fast_math)

    def mul(self, a: ArrayLike, b: ArrayLike) -> Array:
        return self.form.mul(a, b, ftz=self.fast_math)

    def fma(self, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
        return self.form.fma(a, b, c, ftz=self.fast_math)

    def exp2(self, x: Array) -> Array:
        return self.form.sfu("ex2.approx.ftz" if self.fast_math else "exp2f", x)

    def exp(self, x: Array) -> Array:
        return self.exp2(self.mul(x, np.float32(_LOG2_E))) if self.fast_math else self.form.sfu("expf", x)

    def chain(self, a: Array, b: Array, c: Array | None = None) -> Array:
        return self.form.chain(a, b, c, tensor_core(a, b, self.arch))

    def halves(self, x: Array) -> Array:
        """The sum over the first axis: its upper half is added to the lower, until one is left."""
        while half := len(x) // 2:
            x = self.add(x[:half], x[half:])
        return np.asarray(x[0])

    def exponents(self, maximum: Array, scores: Array) -> tuple[Array, Array, Array]:
        """The new maximum, the exponent that rescales what was summed so far, and those of the weights."""
        if self.exponent == "scaled":
            scores = self.mul(scores, np.float32(self.scale) * np.float32(_LOG2_E))
        elif self.exponent == "scaled_twice":
            scores = self.mul(self.mul(scores, np.float32(self.scale)), np.float32(_LOG2_E))
        top = np.fmax(maximum, np.fmax.reduce(scores, axis=1))
        less = -_finite(top)
        if self.scales_first:
            return top, self.add(maximum, less), self.add(scores, less[:, None])
        c = np.float32(self.scale * _LOG2_E)
        shift = self.mul(less, c)[:, None]
        shifted = (
            self.fma(scores, c, shift) if self.exponent == "fused" else self.add(self.mul(scores, c), shift)
        )
        return top, self.mul(self.add(maximum, less), c), shifted

    def step(self, state: Running, scores: Array, values: Array, keys: range) -> Running:
        """One block of keys, whose scores are masked already."""
        top, *exponents = self.exponents(state.maximum, scores)
        rescale, weights = self.exp2(exponents[0])[:, None], self.exp2(exponents[1])
        rounded = narrow(weights[:, : len(keys)], type_name(values), self.form.round_to)
        output, share = self.mul(state.output, rescale), self.block_keys // self.key_warps
        for warp, start in enumerate(range(0, len(keys), share)):
            own = slice(start, start + share)
            output[warp] = self.chain(rounded[:, own], values[own].T, output[warp])
        return Running(output, top, self.summed(state.sums, rescale, weights))

    def summed(self, sums: Array, rescale: Array, weights: Array) -> Array:
        """A lane holds two neighbours of every eight keys."""
        by_lane = weights.reshape(len(weights), self.key_warps, -1, 4, 2).transpose(2, 4, 1, 0, 3)
        first, *others = by_lane.reshape(-1, self.key_warps, *sums.shape)
        if self.row_sum == "running":
            return np.asarray(reduce(self.add, others, self.fma(sums, rescale, first))[0])
        return self.fma(sums, rescale, self.add_warps(reduce(self.add, others, first)))

    def add_warps(self, sums: Array) -> Array:
        return np.asarray(reduce(self.add, sums))

    def total(self, state: Running) -> Array:
        return self.halves(state.sums.T if self.row_sum == "running" else state.sums.T[[0, 2, 1, 3]])

    def log_sum_exp(self, maximum: Array, total: Array) -> Array:
        log2 = self.form.sfu("lg2.approx.ftz", total)
        if not self.scales_first:
            return np.where(
                total > 0, self.fma(maximum, np.float32(self.scale), self.mul(log2, LN_2)), -np.inf
            )
        fused, rounded = (log2, maximum) if self.fused_log else (maximum, log2)
        return self.fma(fused, LN_2, self.mul(rounded, LN_2))

    def normalised(self, output: Array, total: Array) -> Array:
        total = np.where(total > 0, total, np.float32(1))
        inverse = self.form.sfu("rcp.approx.ftz", total) if self.fast_math else np.float32(1) / total
        return self.mul(output, inverse[:, None])

    def attend(self, q: Array, k: Array, v: Array, limits: Array, starts: Sequence[int]) -> Split:
        """Over the blocks that start at these keys. −∞ marks a query that saw no key."""
        width, warps = self.block_keys, self.key_warps
        state = Running(
            np.zeros((warps, *q.shape), np.float32),
            np.full(len(q), _MINUS_INFINITY),
            np.zeros((len(q), 4), np.float32),
        )
        for start in reversed(starts) if self.backwards else starts:
            block, scores = slice(start, start + width), np.full((len(q), width), _MINUS_INFINITY)
            scores[:, : len(k[block])] = self.chain(q, k[block])
            scores[start + np.arange(width) >= limits[:, None]] = -np.inf
            state = self.step(state, scores, v[block], range(len(k))[block])
        output, total = self.halves(state.output), self.total(state)
        if self.splits > 1 and self.merge == "online":
            return Split(output, self.mul(state.maximum, LN_2 if self.scales_first else self.scale), total)
        return Split(self.normalised(output, total), self.log_sum_exp(state.maximum, total), total)

    def combine(self, outputs: Array, logits: Array, totals: Array) -> FlashOutputs:
        """All lead with the splits."""
        if self.merge == "online":
            return self._combine_online(outputs, logits, totals)
        lanes = min(128 // _combined_rows(outputs.shape[2]), 1 << (len(logits) - 1).bit_length())
        top = _finite(np.fmax.reduce(logits))
        padded = np.pad(logits, ((0, -len(logits) % lanes), (0, 0)), constant_values=-np.inf)
        total = self.halves(reduce(self.add, self.exp(self.add(padded, -top)).reshape(-1, lanes, len(top))))
        lse = np.where(total > 0, self.add(self.form.sfu("logf", total), top), np.float32(np.inf))
        out = np.zeros_like(outputs[0])
        for weight, output in zip(self.exp(self.add(logits, -lse)), outputs, strict=True):
            out = self.fma(weight[:, None], output, out)
        return FlashOutputs(out, lse)

    def _combine_online(self, outputs: Array, logits: Array, totals: Array) -> FlashOutputs:
        out, top, total = np.zeros_like(outputs[0]), logits[0], np.zeros_like(totals[0])
        for output, logit, own in zip(outputs, logits, totals, strict=True):
            earlier, top = top, np.fmax(top, logit)
            rescale, weight = (self.exp(self.add(x, -_finite(top))) for x in (earlier, logit))
            out = self.fma(out, rescale[:, None], self.mul(output, weight[:, None]))
            total = self.fma(total, rescale, self.mul(own, weight))
        lse = self.fma(self.form.sfu("lg2.approx.ftz", total), LN_2, top)
        return FlashOutputs(self.normalised(out, total), lse)

    def run(self, q: Array, k: Array, v: Array, limits: Array) -> FlashOutputs:
        starts = range(0, len(k) if self.visits_all else limits.max(), self.block_keys)
        if self.splits == 1:
            out, lse, _ = self.attend(q, k, v, limits, starts)
            return FlashOutputs(out, lse if self.scales_first else np.where(lse == -np.inf, np.inf, lse))
        each = ceil_div(ceil_div(len(k), self.block_keys), self.splits)
        shares = (
            starts[i :: self.splits] if self.interleaved else starts[i * each : (i + 1) * each]
            for i in range(self.splits)
        )
        return self.combine(
            *map(np.stack, zip(*(self.attend(q, k, v, limits, x) for x in shares), strict=True))
        )


def _finite(top: Array) -> Array:
    return np.where(top == -np.inf, np.float32(0), top)


def _combined_rows(head_size: int) -> int:
    """Queries in a block of the combining kernel. Its 128 threads share them out, which shapes their sums."""
    built_for = next(size for size in (32, 64, 96, 128, 192, 256) if head_size <= size)
    return 4 if built_for % 128 == 0 else 8 if built_for % 64 == 0 else 16
