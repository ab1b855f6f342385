"""PyTorch's FlashAttention-2 forward pass, as measured with PyTorch 2.11 and CUDA 13.0 on H100."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import sqrt
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from zeroulp.simulator.architectures import tensor_core
from zeroulp.simulator.arithmetic.logarithms import LN_2
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import FORMATS, Array, type_name, widen
from zeroulp.simulator.models.coverage import HOPPERS_LIBRARY
from zeroulp.simulator.models.matrices import ceil_div, narrow, require_format, shape_text
from zeroulp.simulator.models.model import Model, Problem
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.models.storage import HALVES, Storage
from zeroulp.simulator.oracles import Oracle, get_oracle

MAX_SPLITS = 128
_LOG2_E = 1.4426950408889634
_ROWS = 256  # of the float64 form, at a time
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


def choose_splits(q_shape: tuple[int, ...], k_shape: tuple[int, ...], multiprocessors: int = 132) -> int:
    """PyTorch's count: the fewest splits that fill the GPU's waves 85 % as well as the best count does."""
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q_shape, k_shape
    if queries == 1:  # the heads that share keys then act as queries of one head
        heads, queries = kv_heads, heads // kv_heads
    blocks, slots = batch * heads * ceil_div(queries, 64), np.float32(2 * multiprocessors)
    key_blocks = ceil_div(keys, block_keys(size, True))
    if not (blocks and key_blocks) or blocks >= np.float32(0.8) * slots:
        return 1
    counts = [
        count
        for count in range(1, min(MAX_SPLITS, int(slots), key_blocks) + 1)
        if count == 1 or ceil_div(key_blocks, count) != ceil_div(key_blocks, count - 1)
    ]
    waves = np.array(counts, np.float32) * blocks / slots
    filled = widen(waves / np.ceil(waves))
    return counts[int(np.argmax(filled >= 0.85 * filled.max()))]


@dataclass(frozen=True)
class Flash:
    """The kernels' steps, for queries that share their keys. `limits` says how many keys each sees."""

    scale: np.float32
    splits: int
    arch: str
    form: Oracle

    @classmethod
    def of(cls, q: Array, k: Array, params: Mapping[str, Any], form: Oracle) -> Self:
        splits = params.get("splits") or choose_splits(q.shape, k.shape, params.get("multiprocessors", 132))
        return cls(softmax_scale(q.shape[3], params.get("scale")), splits, params.get("arch", "hopper"), form)

    @property
    def scale_log2(self) -> np.float32:
        return np.float32(float(self.scale) * _LOG2_E)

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
        lse = form.fma(state.maximum, self.scale, form.mul(form.sfu("lg2.approx.ftz", total), LN_2))
        inverse = np.float32(1) / np.where(usable, total, np.float32(1))
        return FlashOutputs(form.mul(state.output, inverse[:, None]), np.where(usable, lse, _MINUS_INFINITY))

    def combine(self, outputs: Array, lses: Array) -> FlashOutputs:
        """Both lead with the splits."""
        form, lanes = (
            self.form,
            min(128 // _combined_rows(outputs.shape[2]), 1 << (len(lses) - 1).bit_length()),
        )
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


def key_limits(queries: int, keys: int, causal: bool, is_causal: bool) -> Array:
    """How many keys each query sees.

    The mask of `causal` ends at the last query and the last key. That of `is_causal` starts at the first.
    """
    if causal and is_causal and queries != keys:
        raise InputError(
            f"with {queries} queries and {keys} keys, causal (bottom-right) and is_causal (top-left) "
            "are different masks; set one of them to false"
        )
    if is_causal:
        return np.arange(1, queries + 1).clip(max=keys)
    return np.arange(keys - queries + 1, keys + 1).clip(0) if causal else np.full(queries, keys)


def softmax_scale(head_size: int, scale: float | None) -> np.float32:
    if scale is not None and not scale > 0:
        raise InputError(f"scale is {scale}, but only positive scales are modelled")
    return np.float32(1 / sqrt(head_size) if scale is None else scale)


@checked(HOPPERS_LIBRARY)
def torch_flash_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    is_causal: bool = False,
    scale: float | None = None,
    splits: int | None = None,
    multiprocessors: int = 132,
    partials: bool = False,
    out_dtype: Literal["f16", "bf16", "f32"] | None = None,
    arch: str = "hopper",
    oracle: str | Oracle = "auto",
) -> Array | FlashOutputs:
    """`scaled_dot_product_attention` with the flash backend, for q [B, H, Sq, D] and k and v [B, Hkv, Sk, D].

    `causal` aligns the mask bottom-right, and `is_causal` top-left, as PyTorch's argument of that name does.
    `splits` is by default what PyTorch picks on a GPU with so many `multiprocessors`. With `partials` it also
    gives each query's float32 log-sum-exp.
    """
    check_tensors(q, k, v)
    if multiprocessors < 1 or not (splits is None or 1 <= splits <= MAX_SPLITS):
        raise InputError(f"splits must be 1 to {MAX_SPLITS}, and multiprocessors at least 1")
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    params = {"scale": scale, "splits": splits, "multiprocessors": multiprocessors, "arch": arch}
    flash = Flash.of(q, k, params, get_oracle(oracle))
    group, out_format = heads // kv_heads, out_dtype or type_name(q)
    out, lse = np.empty(q.shape, FORMATS[out_format].dtype), np.empty(q.shape[:3], np.float32)
    # The kernel's blocks of queries decide only whether a masked NaN or infinity in v is met.
    limits, step = key_limits(queries, keys, causal, is_causal), 64 if flash.splits > 1 or size > 192 else 128

    def some_queries(place: tuple[int, int, int]) -> None:
        b, h, first = place
        at = b, slice(h * group, (h + 1) * group), slice(first, first + step)
        with np.errstate(all="ignore"):
            found = flash.run(q[at].reshape(-1, size), k[b, h], v[b, h], np.tile(limits[at[2]], group))
        out[at] = narrow(found.out, out_format).reshape(group, -1, size)
        lse[at] = found.out_lse.reshape(group, -1)

    places = [(b, h, first) for b, h in np.ndindex(batch, kv_heads) for first in range(0, queries, step)]
    flash.form.for_each(some_queries, places)
    return FlashOutputs(out, lse) if partials else out


def torch_flash_attention_float64(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> Array:
    out, group = np.empty(q.shape), q.shape[1] // k.shape[1]
    limits = key_limits(q.shape[2], k.shape[2], causal, is_causal)
    for b, h, chunk in np.ndindex(*q.shape[:2], ceil_div(q.shape[2], _ROWS)):
        rows = slice(chunk * _ROWS, (chunk + 1) * _ROWS)
        with np.errstate(all="ignore"):
            scores = widen(q[b, h, rows]) @ widen(k[b, h // group]).T * softmax_scale(q.shape[3], scale)
            scores[np.arange(k.shape[2]) >= limits[rows, None]] = -np.inf
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            out[b, h, rows] = weights / weights.sum(axis=1, keepdims=True) @ widen(v[b, h // group])
    out[:, :, limits == 0] = 0
    return out


def check_tensors(q: Array, k: Array, v: Array) -> None:
    require_format("q", q, "f16", "bf16")
    for name, x in (("k", k), ("v", v)):
        require_format(name, x, type_name(q))
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        raise InputError(
            f"q is {shape_text(q)}, k is {shape_text(k)} and v is {shape_text(v)}, "
            "but they must be [B, H, Sq, D] and twice [B, Hkv, Sk, D]"
        )
    if not (q.shape[1] and k.shape[1]) or q.shape[1] % k.shape[1]:
        raise InputError(
            f"q has {q.shape[1]} heads, not a multiple of k's {k.shape[1]}; heads must come before tokens"
        )
    if not (0 < q.shape[3] <= 256 and k.shape[2]):
        raise InputError(f"k is {shape_text(k)}, but needs at least one key, and a head size from 1 to 256")


def _split_counts(problem: Problem) -> list[int]:
    """PyTorch's own count first, and then those that leave no split empty."""
    q, k, v = (problem.inputs[name] for name in "qkv")
    check_tensors(q, k, v)
    blocks = max(ceil_div(k.shape[2], block_keys(q.shape[3], True)), 1)
    counts = [ceil_div(blocks, ceil_div(blocks, count)) for count in range(1, MAX_SPLITS + 1)]
    usual = choose_splits(q.shape, k.shape, problem.params.get("multiprocessors", 132))
    return list(dict.fromkeys([usual, 1, 2, *counts]))


def _causal_values(problem: Problem) -> tuple[bool, ...]:
    """One query sees every key."""
    return (False,) if problem.inputs["q"].shape[2] == 1 else (False, True)


def _is_causal_values(problem: Problem) -> tuple[bool, ...]:
    """With as many queries as keys, `causal` is the same mask."""
    is_square = problem.inputs["q"].shape[2] == problem.inputs["k"].shape[2]
    return (False,) if is_square or problem.params["causal"] else (False, True)


MODEL = Model(
    "torch.flash_attention",
    torch_flash_attention,
    torch_flash_attention_float64,
    on_request=("out_lse",),
    storage=Storage({"q k v": HALVES}, dict.fromkeys("qkv", 4), has_heads=True),
    family="attention",
    searched={
        "arch": HOPPERS_LIBRARY.archs,
        "splits": _split_counts,
        "causal": _causal_values,
        "is_causal": _is_causal_values,
    },
)
