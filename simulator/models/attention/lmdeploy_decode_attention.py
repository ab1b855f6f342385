"""LMDeploy's SIMT decode attention: one query token for each sequence, over a 16-bit or quantised cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, Format, get_format, type_name, widen
from zeroulp.simulator.layouts.attention import TILE_TOKENS, simt_attention
from zeroulp.simulator.models.attention.hazards import attention_hazards
from zeroulp.simulator.models.attention.softmax import (
    SoftmaxState,
    SoftmaxStep,
    merge_splits,
    merge_streams,
    online_softmax,
    sum_neighbours,
)
from zeroulp.simulator.models.codes import as_format
from zeroulp.simulator.models.coverage import HOPPERS_SFU
from zeroulp.simulator.models.matrices import ceil_div, narrow, require_format, shape_text
from zeroulp.simulator.models.model import Model, Problem
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.models.quantise.lmdeploy_quantize_kv import restore, typed_codes
from zeroulp.simulator.models.storage import HALVES, Storage
from zeroulp.simulator.oracles import Oracle, get_oracle

KvFormat = Literal["f16", "bf16", "u8", "u4", "e4m3", "e2m1"]
MAX_SPLITS = 128
_CHUNK_ELEMENTS = 1 << 20  # of K or V, widened at a time


class Attention(NamedTuple):
    out: Array
    partial_o: Array
    partial_m: Array
    partial_l: Array


@dataclass(frozen=True)
class _Cache:
    """K or V: [tokens, heads, D], with a scale and zero for each row if it is quantised."""

    data: Array
    scale: Array | None
    zero: Array | None

    @classmethod
    def check(
        cls, name: str, data: Array, scale: Array | None, zero: Array | None, kv_format: str, fmt: Format
    ) -> "_Cache":
        if kv_format in ("f16", "bf16"):
            if kv_format != fmt.name:
                raise InputError(
                    f"the cache is {kv_format} and q is {fmt.name}; a 16-bit cache has the type of q"
                )
            if scale is not None or zero is not None:
                raise InputError(f"a cache in {kv_format} has no {name}_scale or {name}_zero; leave them out")
            return cls(as_format(name, data, kv_format), None, None)
        if scale is None or zero is None:
            raise InputError(f"a cache in {kv_format} needs {name}_scale and {name}_zero")
        return cls(
            typed_codes((name, f"{name}_scale", f"{name}_zero"), data, scale, zero, kv_format, fmt),
            scale,
            zero,
        )

    def read(self, tokens: slice, slots: int, form: Oracle) -> Array:
        """As float32, with zeros in the slots past these tokens."""
        values = np.zeros((slots, *self.data.shape[1:]), np.float32)
        data = self.data[tokens]
        if self.scale is not None and self.zero is not None:
            data = restore(data, self.scale[tokens], self.zero[tokens], form)
        values[: len(data)] = data
        return values

    def float64(self, tokens: slice) -> Array:
        if self.scale is None or self.zero is None:
            return widen(self.data[tokens])
        return np.asarray(
            widen(self.data[tokens]) * widen(self.scale[tokens, :, None]) + widen(self.zero[tokens, :, None])
        )


@dataclass(frozen=True)
class _Sequence:
    """Its queries [group, KV heads, D], where its tokens start, and the positions that count."""

    q: Array
    start: int
    visible: range

    def parts(self, splits: int) -> list[range]:
        """Runs of tiles, counted from the front. Empty ones are dropped."""
        tiles = range(self.visible.start // TILE_TOKENS, ceil_div(self.visible.stop, TILE_TOKENS))
        each = max(ceil_div(len(tiles), splits), 1)
        return [tiles[first : first + each] for first in range(0, len(tiles), each)]


@dataclass(frozen=True)
class Block:
    """What one thread block does, for all the heads of a sequence at once."""

    k: _Cache
    v: _Cache
    fmt: Format
    scale_log2: float
    fused_sum: bool
    form: Oracle
    first_maximum: float = -np.inf

    def step(self, maximum: Array, total: Array, scores: Array) -> SoftmaxStep:
        return online_softmax(
            maximum, total, scores, self.scale_log2, fused_sum=self.fused_sum, oracle=self.form
        )

    def mask(self, scores: Array) -> Array:
        return self.form.add(scores, -np.inf, ftz=True)

    def numerator_weights(self, weights: Array) -> Array:
        return self.form.fma16(weights, 1.0, -0.0, self.fmt)

    def join(self, streams: SoftmaxState) -> SoftmaxState:
        return merge_streams(streams, self.scale_log2, oracle=self.form)

    def multiply_add(self, x: Array, y: Array, total: Array) -> Array:
        """A quantised cache rounds each product to 16 bits."""
        if self.k.scale is None:
            return self.form.fma(x, y, total, ftz=True)
        return self.form.add(self.form.fma16(x, y, -0.0, self.fmt), total, ftz=True)

    def scores(self, q: Array, keys: Array) -> Array:
        """[tokens, group, heads]. Each of 8 lanes takes its dimensions in order; they add as a tree."""
        dimensions = (
            simt_attention(q.shape[-1], self.k.scale is not None).table()[1][0, :8, 0].T
        )  # [element, lane]
        by_dimension = np.ascontiguousarray(keys.transpose(2, 1, 0))
        sums = np.zeros((len(q), 8 * q.shape[1], len(keys)), np.float32)
        for lanes in dimensions:
            of_k = by_dimension[lanes].reshape(-1, len(keys))
            for member, queries in enumerate(q):
                sums[member] = self.multiply_add(queries.T[lanes].reshape(-1, 1), of_k, sums[member])
        return sum_neighbours(sums.reshape(len(q), 8, -1, len(keys)).swapaxes(0, 1), self.form).transpose(
            2, 0, 1
        )

    def tiles(self, sequence: _Sequence, tiles: range) -> Iterator[tuple[Array, Array]]:
        """From the last tile to the first: masked scores and values, both leading with [step, warp, row]."""
        token = simt_attention().table()[0][:, ::8, :, 0].transpose(2, 0, 1)
        stride = max(_CHUNK_ELEMENTS // (TILE_TOKENS * sequence.q[0].size), 1)
        for end in range(tiles.stop, tiles.start, -stride):
            position = np.arange(max(end - stride, tiles.start) * TILE_TOKENS, end * TILE_TOKENS)
            stored = slice(
                sequence.start + position[0], sequence.start + min(position[-1] + 1, sequence.visible.stop)
            )
            scores = self.scores(sequence.q, self.k.read(stored, len(position), self.form))
            masked = (position < sequence.visible.start) | (position >= sequence.visible.stop)
            scores[masked] = self.mask(scores[masked])
            values = self.v.read(stored, len(position), self.form)
            for first in range(len(position) - TILE_TOKENS, -1, -TILE_TOKENS):
                yield scores[first + token], values[first + token]

    def attend(self, sequence: _Sequence, tiles: range) -> SoftmaxState:
        """16 streams, one for each row of each warp, that exchange nothing until they are merged."""
        form, (group, heads, size) = self.form, sequence.q.shape
        maximum, total = (
            np.full((4, 4, group, heads), self.first_maximum, np.float32),
            np.zeros((4, 4, group, heads), np.float32),
        )
        outputs = np.zeros((group, 16 * heads, size), np.float32)
        for scores, values in self.tiles(sequence, tiles):
            maximum, total, rescale, weights = self.step(maximum, total, scores)
            weights = self.numerator_weights(weights)
            rows = values.reshape(4, -1, size)
            for member in range(group):
                p = weights[..., member, :].reshape(4, -1, 1)
                first = (
                    form.mul(p[0], rows[0], ftz=True)
                    if self.k.scale is None
                    else form.fma16(p[0], rows[0], -0.0, self.fmt)
                )
                output = form.fma(outputs[member], rescale[..., member, :].reshape(-1, 1), first, ftz=True)
                for step in range(1, 4):
                    output = self.multiply_add(p[step], rows[step], output)
                outputs[member] = output
        by_stream = outputs.reshape(group, 4, 4, heads, size).transpose(1, 2, 0, 3, 4)
        return self.join(SoftmaxState(by_stream, maximum, total))

    def finish(self, parts: list[SoftmaxState], splits: int) -> Array:
        if len(parts) == 1:
            return self.form.mul(
                parts[0].output, self.form.sfu("rcp.approx.ftz", parts[0].total)[..., None], ftz=True
            )
        if splits > 32:  # the launch's count decides this, not the sequence's own
            parts = [self.merge(parts[first : first + 32], False) for first in range(0, len(parts), 32)]
        return self.merge(parts, True).output

    def merge(self, parts: list[SoftmaxState], normalise: bool) -> SoftmaxState:
        stacked = SoftmaxState(*map(np.stack, zip(*parts, strict=True)))
        return merge_splits(stacked, self.scale_log2, normalise=normalise, oracle=self.form)


@checked(HOPPERS_SFU)
def lmdeploy_decode_attention(
    q: Array,
    k: Array,
    v: Array,
    lengths: ArrayLike,
    k_scale: Array | None = None,
    k_zero: Array | None = None,
    v_scale: Array | None = None,
    v_zero: Array | None = None,
    *,
    kv_format: KvFormat | None = None,
    scale_log2: float | None = None,
    splits: int = 1,
    window: int = 0,
    fused_sum: bool = True,
    partials: bool = False,
    out_dtype: Literal["f16", "bf16", "f32"] | None = None,
    arch: str = "hopper",
    oracle: str | Oracle = "auto",
) -> Array | Attention:
    """Decode attention of q [B, Hq, D] over k and v [tokens, Hkv, D], whose sequences lie end to end.

    With `partials` it also gives each split's float32 O, M and L. Unused slots, and all those of a
    sequence with one part, are 0. A sequence of length 0 gives zeros.
    """
    options: Any = {"kv_format": kv_format, "scale_log2": scale_log2, "splits": splits, "window": window}
    options |= {"fused_sum": fused_sum, "partials": partials, "out_dtype": out_dtype, "oracle": oracle}
    return decode(Block, q, k, v, lengths, k_scale, k_zero, v_scale, v_zero, **options)


def decode(
    block_class: Callable[..., Block],
    q: Array,
    k: Array,
    v: Array,
    lengths: ArrayLike,
    k_scale: Array | None = None,
    k_zero: Array | None = None,
    v_scale: Array | None = None,
    v_zero: Array | None = None,
    *,
    kv_format: str | None = None,
    scale_log2: float | None = None,
    splits: int = 1,
    window: int = 0,
    fused_sum: bool = True,
    partials: bool = False,
    out_dtype: str | None = None,
    arch: str = "hopper",
    oracle: str | Oracle = "auto",
) -> Array | Attention:
    """The model, with `Block` or a subclass of it that watches or alters some of its steps."""
    sequences, keys, values = _check(q, k, v, lengths, k_scale, k_zero, v_scale, v_zero, kv_format, window)
    if not 1 <= splits <= MAX_SPLITS:
        raise InputError(f"splits is {splits}, but must be 1 to {MAX_SPLITS}")
    block = block_class(
        keys, values, get_format(q.dtype), score_factor(q, scale_log2), fused_sum, get_oracle(oracle)
    )
    out = np.zeros(q.shape, np.float32)
    slots = (*q.shape[:2], splits if partials else 0)
    kept = SoftmaxState(np.zeros((*slots, q.shape[2]), np.float32), *np.zeros((2, *slots), np.float32))

    def by_query_head(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])

    def one_sequence(which: int) -> None:
        parts = [block.attend(sequences[which], tiles) for tiles in sequences[which].parts(splits)]
        if parts:
            out[which] = by_query_head(block.finish(parts, splits))
        for slot, part in enumerate(parts if partials and len(parts) > 1 else ()):
            for whole, x in zip(kept, part, strict=True):
                whole[which, :, slot] = by_query_head(x)

    block.form.for_each(one_sequence, range(len(sequences)))
    out = narrow(out, out_dtype or type_name(q))
    return Attention(out, *kept) if partials else out


def lmdeploy_decode_attention_float64(
    q: Array,
    k: Array,
    v: Array,
    lengths: ArrayLike,
    k_scale: Array | None = None,
    k_zero: Array | None = None,
    v_scale: Array | None = None,
    v_zero: Array | None = None,
    *,
    kv_format: KvFormat | None = None,
    scale_log2: float | None = None,
    window: int = 0,
    **_: Any,
) -> Array:
    sequences, keys, values = _check(q, k, v, lengths, k_scale, k_zero, v_scale, v_zero, kv_format, window)
    out = np.zeros(q.shape)
    for result, sequence in zip(out, sequences, strict=True):
        if sequence.visible:
            tokens = slice(sequence.start + sequence.visible.start, sequence.start + sequence.visible.stop)
            with np.errstate(all="ignore"):
                scores = widen(sequence.q).swapaxes(0, 1) @ keys.float64(tokens).transpose(1, 2, 0)
                weights = np.exp2((scores - scores.max(axis=-1, keepdims=True)) * score_factor(q, scale_log2))
                weights /= weights.sum(axis=-1, keepdims=True)
                result[:] = (weights @ values.float64(tokens).swapaxes(0, 1)).reshape(result.shape)
    return out


def score_factor(q: Array, scale_log2: float | None) -> float:
    """By default log2(e) over the float32 √D, rounded once."""
    if scale_log2 is None:
        scale_log2 = 1.4426950408889634 / float(np.sqrt(np.float32(q.shape[2])))
    if not scale_log2 > 0:
        raise InputError(f"scale_log2 is {scale_log2}, but must be positive")
    return float(np.float32(scale_log2))


def _check(
    q: Array,
    k: Array,
    v: Array,
    lengths: ArrayLike,
    k_scale: Array | None,
    k_zero: Array | None,
    v_scale: Array | None,
    v_zero: Array | None,
    kv_format: str | None,
    window: int,
) -> tuple[list[_Sequence], _Cache, _Cache]:
    require_format("q", q, "f16", "bf16")
    if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or k.shape[2] != q.shape[2]:
        raise InputError(
            f"q is {shape_text(q)}, k is {shape_text(k)} and v is {shape_text(v)}, "
            "but they must be [B, Hq, D] and twice [tokens, Hkv, D]"
        )
    (batch, query_heads, size), heads = q.shape, k.shape[1]
    simt_attention(size)
    if not (heads and query_heads) or query_heads % heads:
        raise InputError(
            f"there are {query_heads} query heads, which must be a multiple of the {heads} KV heads"
        )
    counts = np.asarray(lengths)
    if (batch and counts.dtype.kind not in "iu") or counts.shape != (batch,):
        raise InputError(f"lengths is {type_name(counts)} {shape_text(counts)}, but must be {batch} integers")
    if (counts < 0).any():
        raise InputError(f"lengths holds {counts.min()}, but no length may be negative")
    if sum(counts.tolist()) != len(k):
        raise InputError(f"lengths add up to {sum(counts.tolist())}, but must add up to {len(k)}, as k has")
    if window < 0:
        raise InputError(f"window is {window}, but must be a number of tokens, or 0 for none")
    if kv_format is None and (k.dtype.kind in "iu" or type_name(k) not in get_args(KvFormat)):
        raise InputError(f"k is {type_name(k)}, which does not tell the cache's format; set kv_format")
    fmt, kv_format = get_format(q.dtype), kv_format or type_name(k)
    queries = q.astype(np.float32).reshape(batch, heads, query_heads // heads, size).swapaxes(1, 2)
    ends = np.cumsum(counts).tolist()
    sequences = [
        _Sequence(query, end - count, range(max(count - window, 0) if window else 0, count))
        for query, count, end in zip(queries, counts.tolist(), ends, strict=True)
    ]
    return (
        sequences,
        _Cache.check("k", k, k_scale, k_zero, kv_format, fmt),
        _Cache.check("v", v, v_scale, v_zero, kv_format, fmt),
    )


def _split_counts(problem: Problem) -> list[int]:
    """One count for each way of dealing out the tiles. Above 32 the parts are merged in two rounds."""
    lengths, window = np.unique(problem.inputs["lengths"]).astype(np.int64), problem.params.get("window", 0)
    tiles = -(-lengths // TILE_TOKENS) - (np.maximum(lengths - window, 0) // TILE_TOKENS if window else 0)
    counts: dict[object, int] = {}
    for splits in range(1, MAX_SPLITS + 1):
        each = tuple(np.maximum(-(-tiles // splits), 1))
        counts.setdefault((each, splits > 32 and bool((tiles > 1).any())), splits)
    return list(counts.values())


_CACHE_ROWS = ("k_scale", "k_zero", "v_scale", "v_zero")

MODEL = Model(
    "lmdeploy.decode_attention",
    lmdeploy_decode_attention,
    lmdeploy_decode_attention_float64,
    on_request=("partial_o", "partial_m", "partial_l"),
    storage=Storage(
        {" ".join(("q", *_CACHE_ROWS)): HALVES, "k v kv_format": (*HALVES, "u8", "u4", "e4m3", "e2m1")},
        dict.fromkeys("qkv", 3) | dict.fromkeys(_CACHE_ROWS, 2) | {"lengths": 1},
    ),
    hazards=attention_hazards,
    family="decode",
    searched={"splits": _split_counts, "fused_sum": (True, False)},
)
