"""The steps of FlashAttention-2's forward kernels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zeroulp.simulator.architectures import tensor_core
from zeroulp.simulator.arithmetic.logarithms import LN_2
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.matrices import ceil_div, narrow
from zeroulp.simulator.oracles import Oracle

MAX_SPLITS = 128
_LOG2_E = 1.4426950408889634
_MINUS_INFINITY = np.float32(-np.inf)


class FlashOutputs(NamedTuple):
    out: Array
    out_lse: Array


class Running(NamedTuple):
    """Of each query: the weighted values, the largest score, and a sum of weights in each of four lanes."""

    output: Array
    maximum: Array
    sums: Array


def block_keys(head_size: int, split: bool) -> int:
    if split:
        return 256 if head_size <= 64 else 128 if head_size <= 128 else 64
    return 128 if head_size <= 64 else 64


@dataclass(frozen=True)
class Flash:
    """For queries that share their keys. `limits` says how many keys each sees."""

    scale: float
    """A value of float32."""
    splits: int
    arch: str
    form: Oracle

    @property
    def scale_log2(self) -> np.float32:
        return np.float32(self.scale * _LOG2_E)

    def chain(self, a: Array, b: Array, c: Array | None = None) -> Array:
        return self.form.chain(a, b, c, tensor_core(a, b, self.arch))

    def step(self, state: Running, scores: Array, values: Array, keys: range) -> Running:
        """One block of keys, whose scores are masked already."""
        form, c = self.form, self.scale_log2
        top = np.fmax(state.maximum, np.fmax.reduce(scores, axis=1))
        finite_top = np.where(top == -np.inf, np.float32(0), top)
        rescale = form.sfu("exp2f", form.mul(form.add(state.maximum, -finite_top), c))[:, None]
        weights = form.sfu("exp2f", form.add(form.mul(scores, c), -form.mul(finite_top, c)[:, None]))
        first, *others = weights.reshape(len(top), -1, 4, 2).transpose(1, 3, 0, 2).reshape(-1, len(top), 4)
        sums = form.fma(state.sums, rescale, first)
        for pair in others:
            sums = form.add(sums, pair)
        rounded = narrow(weights[:, : len(keys)], type_name(values), form.round_to)
        return Running(self.chain(rounded, values.T, form.mul(state.output, rescale)), top, sums)

    def total(self, state: Running) -> Array:
        return self.form.add(*self.form.add(state.sums[:, :2], state.sums[:, 2:]).T)

    def attend(self, q: Array, k: Array, v: Array, limits: Array, keys: range) -> FlashOutputs:
        """From the last block to the first. It normalises, and −∞ marks a query that saw no key."""
        form, width = self.form, block_keys(q.shape[1], self.splits > 1)
        state = Running(
            np.zeros(q.shape, np.float32), np.full(len(q), _MINUS_INFINITY), np.zeros((len(q), 4), np.float32)
        )
        for start in reversed(range(keys.start, min(keys.stop, limits.max()), width)):
            block, scores = slice(start, start + width), np.full((len(q), width), _MINUS_INFINITY)
            scores[:, : len(k[block])] = self.chain(q, k[block])
            scores[start + np.arange(width) >= limits[:, None]] = -np.inf
            state = self.step(state, scores, v[block], range(len(k))[block])
        total = self.total(state)
        usable = total > 0
        lse = form.fma(
            state.maximum, np.float32(self.scale), form.mul(form.sfu("lg2.approx.ftz", total), LN_2)
        )
        inverse = np.float32(1) / np.where(usable, total, np.float32(1))
        return FlashOutputs(form.mul(state.output, inverse[:, None]), np.where(usable, lse, _MINUS_INFINITY))

    def combine(self, outputs: Array, lses: Array) -> FlashOutputs:
        """Both lead with the splits."""
        form = self.form
        lanes = min(128 // _combined_rows(outputs.shape[2]), 1 << (len(lses) - 1).bit_length())
        top = np.fmax.reduce(lses)
        top = np.where(top == -np.inf, np.float32(0), top)
        padded = np.pad(lses, ((0, -len(lses) % lanes), (0, 0)), constant_values=-np.inf)
        first, *others = form.add(padded, -top).reshape(-1, lanes, len(top))
        totals = form.sfu("expf", first)
        for exponents in others:
            totals = form.add(totals, form.sfu("expf", exponents))
        while half := len(totals) // 2:
            totals = form.add(totals[:half], totals[half:])
        lse = np.where(totals[0] > 0, form.add(form.sfu("logf", totals[0]), top), np.float32(np.inf))
        out = np.zeros_like(outputs[0])
        for weight, output in zip(form.sfu("expf", form.add(lses, -lse)), outputs, strict=True):
            out = form.fma(weight[:, None], output, out)
        return FlashOutputs(out, lse)

    def run(self, q: Array, k: Array, v: Array, limits: Array) -> FlashOutputs:
        if self.splits == 1:
            out, lse = self.attend(q, k, v, limits, range(len(k)))
            return FlashOutputs(out, np.where(lse == -np.inf, np.float32(np.inf), lse))
        width = block_keys(q.shape[1], True)
        each = ceil_div(ceil_div(len(k), width), self.splits) * width
        parts = [self.attend(q, k, v, limits, range(i * each, (i + 1) * each)) for i in range(self.splits)]
        return self.combine(*map(np.stack, zip(*parts, strict=True)))


def _combined_rows(head_size: int) -> int:
    """Queries in a block of the combining kernel. Its 128 threads share them out, which shapes their sums."""
    built_for = next(size for size in (32, 64, 96, 128, 192, 256) if head_size <= size)
    return 4 if built_for % 128 == 0 else 8 if built_for % 64 == 0 else 16
