"""The steps of LMDeploy's SIMT decode attention, for all the heads of one sequence at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zeroulp.simulator.formats import Array, Format, widen
from zeroulp.simulator.layouts.attention import TILE_TOKENS, simt_attention
from zeroulp.simulator.matrices import ceil_div
from zeroulp.simulator.models.attention.softmax import (
    SoftmaxState,
    SoftmaxStep,
    merge_splits,
    merge_streams,
    online_softmax,
    sum_neighbours,
)
from zeroulp.simulator.models.model import Tensors
from zeroulp.simulator.models.quantise.lmdeploy_quantize_kv import restore
from zeroulp.simulator.oracles import Oracle

"""Of one sequence: q [Hq, D], k and v [tokens, Hkv, D], and any scales and zeros [tokens, Hkv]."""

MAX_SPLITS = 128
_CHUNK_ELEMENTS = 1 << 20  # of K or V, widened at a time


class Attention(NamedTuple):
    out: Array
    partial_o: Array
    partial_m: Array
    partial_l: Array


class Cache(NamedTuple):
    """K or V, with a scale and zero for each row if it is quantised."""

    data: Array
    scale: Array | None
    zero: Array | None

    def read(self, tokens: slice, form: Oracle) -> Array:
        """As float32, with zeros in the slots past the last token."""
        values = np.zeros((tokens.stop - tokens.start, *self.data.shape[1:]), np.float32)
        data = self.data[tokens]
        if self.scale is not None and self.zero is not None:
            data = restore(data, self.scale[tokens], self.zero[tokens], form)
        values[: len(data)] = data
        return values

    def float64(self, first: int) -> Array:
        """From this token on."""
        values = widen(self.data[first:])
        if self.scale is None or self.zero is None:
            return values
        return np.asarray(values * widen(self.scale[first:, :, None]) + widen(self.zero[first:, :, None]))


@dataclass(frozen=True)
class Decode:
    fmt: Format
    quantised: bool
    scale_log2: float
    splits: int
    window: int
    fused_sum: bool
    partials: bool
    form: Oracle
    first_maximum: float = -np.inf

    def visible(self, length: int) -> range:
        """The positions that count in a sequence of this length."""
        return range(max(length - self.window, 0) if self.window else 0, length)

    def split_tiles(self, length: int) -> list[range]:
        """Each split's run of tiles, counted from the front. Empty ones are dropped."""
        tiles = range(self.visible(length).start // TILE_TOKENS, ceil_div(length, TILE_TOKENS))
        each = max(ceil_div(len(tiles), self.splits), 1)
        return [tiles[first : first + each] for first in range(0, len(tiles), each)]

    def cache(self, x: Tensors, side: str) -> Cache:
        return Cache(x[side], x.get(f"{side}_scale"), x.get(f"{side}_zero"))

    def step(self, maximum: Array, total: Array, scores: Array) -> SoftmaxStep:
        return online_softmax(
            maximum, total, scores, self.scale_log2, fused_sum=self.fused_sum, oracle=self.form
        )

    def mask(self, scores: Array) -> Array:
        return self.form.add(scores, -np.inf, ftz=True)

    def numerator_weights(self, weights: Array) -> Array:
        return self.form.fma16(weights, 1.0, -0.0, self.fmt)

    def multiply(self, x: Array, y: Array) -> Array:
        """A quantised cache rounds each product to 16 bits."""
        return self.form.fma16(x, y, -0.0, self.fmt) if self.quantised else self.form.mul(x, y, ftz=True)

    def multiply_add(self, x: Array, y: Array, total: Array) -> Array:
        if self.quantised:
            return self.form.add(self.multiply(x, y), total, ftz=True)
        return self.form.fma(x, y, total, ftz=True)

    def scores(self, q: Array, keys: Array) -> Array:
        """[tokens, group, heads]. Each of 8 lanes takes its dimensions in order; they add as a tree."""
        dimensions = simt_attention(q.shape[-1], self.quantised).table()[1][0, :8, 0].T  # [element, lane]
        by_dimension = np.ascontiguousarray(keys.transpose(2, 1, 0))
        sums = np.zeros((len(q), 8 * q.shape[1], len(keys)), np.float32)
        for lanes in dimensions:
            of_k = by_dimension[lanes].reshape(-1, len(keys))
            for member, queries in enumerate(q):
                sums[member] = self.multiply_add(queries.T[lanes].reshape(-1, 1), of_k, sums[member])
        by_lane = sums.reshape(len(q), 8, -1, len(keys)).swapaxes(0, 1)
        return sum_neighbours(by_lane, self.form).transpose(2, 0, 1)

    def tiles(self, q: Array, k: Cache, v: Cache, tiles: range) -> Iterator[tuple[Array, Array]]:
        """From the last tile to the first: masked scores and values, both leading with [step, warp, row]."""
        token = simt_attention().table()[0][:, ::8, :, 0].transpose(2, 0, 1)
        stride, visible = max(_CHUNK_ELEMENTS // (TILE_TOKENS * q[0].size), 1), self.visible(len(k.data))
        for end in range(tiles.stop, tiles.start, -stride):
            chunk = slice(max(end - stride, tiles.start) * TILE_TOKENS, end * TILE_TOKENS)
            scores, values = self.scores(q, k.read(chunk, self.form)), v.read(chunk, self.form)
            position = np.arange(chunk.start, chunk.stop)
            masked = (position < visible.start) | (position >= visible.stop)
            scores[masked] = self.mask(scores[masked])
            for first in reversed(range(0, len(position), TILE_TOKENS)):
                yield scores[first + token], values[first + token]

    def attend(self, q: Array, k: Cache, v: Cache, tiles: range) -> SoftmaxState:
        """One thread block's work: a stream for each row of each warp. The 16 meet only at the end."""
        group, heads, size = q.shape
        maximum = np.full((4, 4, group, heads), self.first_maximum, np.float32)
        total, outputs = np.zeros_like(maximum), np.zeros((group, 16 * heads, size), np.float32)
        for scores, values in self.tiles(q, k, v, tiles):
            maximum, total, rescale, weights = self.step(maximum, total, scores)
            weights, rows = self.numerator_weights(weights), values.reshape(4, -1, size)
            for member in range(group):
                p, factor = weights[..., member, :].reshape(4, -1, 1), rescale[..., member, :].reshape(-1, 1)
                output = self.form.fma(outputs[member], factor, self.multiply(p[0], rows[0]), ftz=True)
                for step in range(1, 4):
                    output = self.multiply_add(p[step], rows[step], output)
                outputs[member] = output
        by_stream = outputs.reshape(group, 4, 4, heads, size).transpose(1, 2, 0, 3, 4)
        return self.join(SoftmaxState(by_stream, maximum, total))

    def join(self, streams: SoftmaxState) -> SoftmaxState:
        return merge_streams(streams, self.scale_log2, oracle=self.form)

    def merge(self, parts: list[SoftmaxState], normalise: bool) -> SoftmaxState:
        stacked = SoftmaxState(*map(np.stack, zip(*parts, strict=True)))
        return merge_splits(stacked, self.scale_log2, normalise=normalise, oracle=self.form)

    def finish(self, parts: list[SoftmaxState]) -> Array:
        if len(parts) == 1:
            inverse = self.form.sfu("rcp.approx.ftz", parts[0].total)
            return self.form.mul(parts[0].output, inverse[..., None], ftz=True)
        if self.splits > 32:  # the launch's count decides this, not the sequence's own
            parts = [self.merge(parts[first : first + 32], False) for first in range(0, len(parts), 32)]
        return self.merge(parts, True).output

    def shapes(self, heads: int, size: int) -> dict[str, tuple[int, ...]]:
        """Of one sequence's outputs."""
        slots = heads, self.splits
        partials = {"partial_o": (*slots, size), "partial_m": slots, "partial_l": slots}
        return {"out": (heads, size), **(partials if self.partials else {})}

    def run(self, x: Tensors) -> dict[str, Array]:
        """One sequence's outputs, all in float32."""
        q, k, v = _by_group(x).astype(np.float32), self.cache(x, "k"), self.cache(x, "v")
        parts = [self.attend(q, k, v, tiles) for tiles in self.split_tiles(len(k.data))]
        outputs = {name: np.zeros(shape, np.float32) for name, shape in self.shapes(*x["q"].shape).items()}
        if parts:
            outputs["out"][:] = _by_query_head(self.finish(parts))
        for slot, part in enumerate(parts if self.partials and len(parts) > 1 else ()):
            for name, values in zip(Attention._fields[1:], part, strict=True):
                outputs[name][:, slot] = _by_query_head(values)
        return outputs

    def float64(self, x: Tensors) -> Array:
        """One sequence's output without its roundings."""
        if not (visible := self.visible(len(x["k"]))):
            return np.zeros(x["q"].shape)
        keys, values = (self.cache(x, side).float64(visible.start) for side in "kv")
        scores = widen(_by_group(x)).swapaxes(0, 1) @ keys.transpose(1, 2, 0)
        weights = np.exp2((scores - scores.max(axis=-1, keepdims=True)) * self.scale_log2)
        weights /= weights.sum(axis=-1, keepdims=True)
        return np.asarray(weights @ values.swapaxes(0, 1)).reshape(x["q"].shape)


def _by_group(x: Tensors) -> Array:
    """The queries as [group, KV heads, D]."""
    return x["q"].reshape(x["k"].shape[1], -1, x["q"].shape[1]).swapaxes(0, 1)


def _by_query_head(x: Array) -> Array:
    return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])
