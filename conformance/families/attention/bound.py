"""How far a correct kernel's attention can lie from the exact one, as docs/diagnosis.md allows.

Let p be the exact probabilities and o = Σ p·v. All that goes wrong before a weight is rounded multiplies it
by some e^θ, with |θ| ≤ δ, in the numerator and the denominator alike. That moves the output by exactly
Σ p·(e^θ − 1)·(v − o) / Σ p·e^θ. The later roundings are each relative to Σ p·|v|, or to |o|.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import log, sqrt

import numpy as np

from zeroulp.conformance.diagnosis.replay import Replay
from zeroulp.conformance.diagnosis.rounding import Band
from zeroulp.conformance.families.attention.common_faults import LOG2_E
from zeroulp.conformance.families.attention.decode import Decoding
from zeroulp.conformance.families.attention.flash import Flashing
from zeroulp.conformance.families.error_units import (
    FLOAT32_CUT,
    FLUSHED,
    OVERFLOW,
    as_aligned,
    relative_error,
    subnormal_error,
    sum_error,
)
from zeroulp.simulator.formats import Array, Format, get_format, widen
from zeroulp.simulator.models.attention.decode_steps import Cache

_EXP_ERROR = 2.0**-12  # room for a polynomial; ex2.approx has 2^-22
_RESCALE_ERROR = 2 * FLOAT32_CUT
_EXPONENT_CUTS = 8
"""Scaling a score, subtracting maxima, and going through a log-sum-exp."""
_SCORES_AT_ONCE = 1 << 20


def _rounded(x: Array, fmt: Format) -> Array:
    return widen(x.astype(np.float32).astype(fmt.dtype))


@dataclass(frozen=True)
class _Attention:
    """Queries that share their keys, in float64."""

    q: Array
    k: Array
    v: Array
    limits: Array
    scale: float
    fmt: Format
    """Of the queries, and so of rounded weights."""
    cache_errors: tuple[Array, Array] | None = None
    """For a quantised cache, those of K and V in 16 bits. Its products are rounded to 16 bits too."""

    def _big(self, x: Array) -> Array:
        """With room for a rounding to the format."""
        return np.abs(as_aligned(x, self.fmt)) * (1 + 2 * relative_error(self.fmt))

    @cached_property
    def is_seen(self) -> Array:
        return np.arange(len(self.k)) < self.limits[:, None]

    @cached_property
    def scores(self) -> Array:
        return np.asarray(self.q @ self.k.T * self.scale)

    @cached_property
    def score_error(self) -> Array:
        """Of the sum over the head's dimensions, scaled."""
        q, k, size = self._big(self.q), self._big(self.k), self.q.shape[1]
        magnitude = q @ k.T
        error = sum_error(size) * magnitude + FLUSHED * (2 * size + q.sum(axis=1)[:, None] + k.sum(axis=1))
        if self.cache_errors:
            error += q @ self.cache_errors[0].T * (1 + 2 * relative_error(self.fmt))
            error += relative_error(self.fmt) * magnitude + size * subnormal_error(self.fmt)
            error[np.isinf(_rounded(np.outer(q.max(axis=1), k.max(axis=1)), self.fmt))] = np.inf
        return np.where(magnitude * max(self.scale * LOG2_E, 1) < OVERFLOW, error * self.scale, np.inf)

    def narrow_score_error(self) -> Array:
        """Where the scale is rounded into q, or into q and k, and where scores are kept in 16 bits.

        Each way is computed, since a bound on all of them at once would be ten times as wide.
        """
        error, root = self.score_error, sqrt(self.scale)
        for of_q, of_k in ((1, 1), (self.scale, 1), (self.scale * LOG2_E, 1), (root, root)):
            q, k = (
                _rounded(x * np.float32(factor), self.fmt) for x, factor in ((self.q, of_q), (self.k, of_k))
            )
            rest = self.scale / (of_q * of_k)
            for sign in (-1, 1):  # rounding is monotonic, so the ends of a range bound all of it
                sums = q @ k.T + sign * self.score_error * (1 + 4 * relative_error(self.fmt)) / rest
                kept = _rounded(sums, self.fmt) * rest
                for scores in (sums * rest, kept, _rounded(kept, self.fmt)):
                    error = np.maximum(error, np.abs(scores - self.scores))
        return error

    def band(self, is_narrow: bool) -> Band:
        """`is_narrow` allows for scores and splits' outputs in 16 bits."""
        v, keys, unit = self.v, len(self.k), relative_error(self.fmt)
        top = np.where(self.is_seen, self.scores, -np.inf).max(axis=1, keepdims=True, initial=-np.inf)
        p = np.where(self.is_seen, np.exp(self.scores - top), 0)
        p /= p.sum(axis=1, keepdims=True)
        out = p @ v

        # A running maximum that a key meets lies between its score and the top. Any key may rescale the rest.
        delta = self.narrow_score_error() if is_narrow else self.score_error
        delta = delta + _EXPONENT_CUTS * FLOAT32_CUT * (np.abs(self.scores) + np.abs(top) + log(keys + 1))
        delta = np.where(self.is_seen, delta + _EXP_ERROR + keys * _RESCALE_ERROR, 0)
        least_sum = (p * np.exp(-delta)).sum(axis=1, keepdims=True)
        moved, most = p * np.expm1(delta) / least_sum, p * np.exp(delta) / least_sum
        # Σ moved·|v − o|, by the triangle inequality and by Cauchy and Schwarz.
        mass, squares = moved.sum(axis=1, keepdims=True), moved @ np.square(v)
        spread = np.abs(squares - 2 * out * (moved @ v) + mass * np.square(out)) + squares * FLOAT32_CUT**2
        shift = np.minimum(moved @ np.abs(v) + mass * np.abs(out), np.sqrt(mass * spread))

        # Weights are rounded, before or after they are normalised. So, perhaps, are products and splits.
        roundings, big_v = 1 + is_narrow + bool(self.cache_errors), self._big(v)
        lost, largest_v = np.minimum(most, subnormal_error(self.fmt)), big_v.max(axis=0, initial=0)
        growth = (1 + unit) ** roundings * (1 + sum_error(2 * keys))
        numerator = (growth - 1) * (most @ big_v) + growth * (lost @ big_v)
        numerator += sum_error(2 * keys) * 2.0**self.fmt.min_exponent * largest_v + 4 * keys * FLUSHED
        if roundings > 1:
            numerator += (keys if self.cache_errors else 1) * subnormal_error(self.fmt)
        if self.cache_errors:
            numerator += growth * (most @ self.cache_errors[1])
        denominator = unit + 2 * sum_error(2 * keys) + lost.sum(axis=1, keepdims=True)
        radius = shift + (numerator + denominator * (np.abs(out) + shift)) / (1 - denominator)

        is_known = (self.limits[:, None] > 0) & (denominator < 1) & (largest_v * keys < OVERFLOW)
        size = np.maximum(np.abs(out), np.sqrt(np.square(p) @ np.square(v)))
        return Band(out, np.where(is_known, radius, np.inf), size)


def _joined(bands: Iterator[Band]) -> Band:
    return Band(*map(np.concatenate, zip(*bands, strict=True)))


def flash_bands(subject: Flashing, r: Replay) -> Iterator[Band]:
    limits, fmt = r.tensors["limits"], get_format(r.tensors["q"].dtype)
    q, k, v = widen(r.tensors["q"]), *(widen(r.tensors[side][: limits.max()]) for side in "kv")
    step = max(_SCORES_AT_ONCE // max(len(k), 1), 1)
    runs = [slice(start, start + step) for start in range(0, len(q), step)]
    for is_narrow in (False, True):
        yield _joined(
            _Attention(q[x], k, v, limits[x], subject.steps.scale, fmt).band(is_narrow) for x in runs
        )


def _restoring_error(cache: Cache, first: int, fmt: Format) -> Array:
    """Of code·scale + zero in 16 bits, fused or not. In float32 it is less than the last term."""
    assert cache.scale is not None
    exact, scaled = cache.float64(first), widen(cache.data[first:]) * widen(cache.scale[first:, :, None])
    ways = _rounded(exact, fmt), _rounded(_rounded(scaled, fmt) + (exact - scaled), fmt)
    errors = np.maximum(*(np.abs(way - exact) for way in ways))
    return np.asarray(errors + sum_error(len(exact) + exact.shape[2]) * (np.abs(scaled) + np.abs(exact)))


def decode_bands(subject: Decoding, r: Replay) -> Iterator[Band]:
    steps, x = subject.steps, r.tensors
    visible = steps.visible(len(x["k"]))

    def of_head(head: int, is_narrow: bool) -> Band:
        own = {name: tensor[:, head, None] for name, tensor in x.items() if name != "q"}
        k, v = (steps.cache(own, side) for side in "kv")
        errors = None
        if steps.quantised:
            of_k, of_v = (_restoring_error(cache, visible.start, steps.fmt)[:, 0] for cache in (k, v))
            errors = of_k, of_v
        keys, values = (cache.float64(visible.start)[:, 0] for cache in (k, v))
        q, limits = widen(x["q"][head, None]), np.array([len(visible)])
        return _Attention(q, keys, values, limits, steps.scale_log2 / LOG2_E, steps.fmt, errors).band(
            is_narrow
        )

    for is_narrow in (False, True):
        yield _joined(of_head(head, is_narrow) for head in range(len(r.rows)))
