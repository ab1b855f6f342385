"""PyTorch's FlashAttention-2 forward pass, as measured with PyTorch 2.11 and CUDA 13.0 on H100."""

from dataclasses import dataclass, replace
from math import sqrt
from typing import Any, Literal, Unpack

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import FORMATS, Array, type_name, widen
from zeroulp.simulator.matrices import ceil_div, narrow, require_format, shape_text
from zeroulp.simulator.models.attention.flash_steps import MAX_SPLITS, Flash, FlashOutputs, block_keys
from zeroulp.simulator.models.attention.flash_trace import watch_flash
from zeroulp.simulator.models.coverage import HOPPERS_LIBRARY
from zeroulp.simulator.models.model import Model, Outline, Problem
from zeroulp.simulator.models.plans import OracleOption, planner, runs_plan
from zeroulp.simulator.models.storage import HALVES, Storage
from zeroulp.simulator.oracles import Oracle, get_oracle
from zeroulp.simulator.trace import Element, Index, Trace

_ROWS = 256  # of the float64 form, at a time


@dataclass(frozen=True)
class FlashPlan:
    steps: Flash
    q: Array
    k: Array
    v: Array
    limits: Array
    """How many keys each query sees."""
    out_dtype: str
    partials: bool

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return int(self.q.shape[1] // self.k.shape[1])

    def outline(self) -> Outline:
        outline: Outline = {"out": (self.q.shape, FORMATS[self.out_dtype].dtype)}
        return outline | {"out_lse": (self.q.shape[:3], np.dtype(np.float32))} if self.partials else outline

    def run(self, oracle: str | Oracle = "auto") -> Array | FlashOutputs:
        steps = replace(self.steps, form=get_oracle(oracle))
        (batch, _, queries, size), group = self.q.shape, self.group
        out, lse = np.empty(*self.outline()["out"]), np.empty(self.q.shape[:3], np.float32)
        # The kernel's blocks of queries decide only whether a masked NaN or infinity in v is met.
        height = 64 if steps.splits > 1 or size > 192 else 128

        def some_queries(place: Index) -> None:
            b, h, block = place
            at = b, slice(h * group, (h + 1) * group), slice(block * height, (block + 1) * height)
            q, limits = self.q[at].reshape(-1, size), np.tile(self.limits[at[2]], group)
            with np.errstate(all="ignore"):
                found = steps.run(q, self.k[b, h], self.v[b, h], limits)
            out[at] = narrow(found.out, self.out_dtype).reshape(group, -1, size)
            lse[at] = found.out_lse.reshape(group, -1)

        steps.form.for_each(some_queries, list(np.ndindex(batch, self.k.shape[1], ceil_div(queries, height))))
        return FlashOutputs(out, lse) if self.partials else out

    def trace(self, index: Index) -> Trace:
        b, h, query, dimension = index
        steps, kv = replace(self.steps, form=get_oracle()), (b, h // self.group)
        log, out = watch_flash(
            steps, self.q[b, h, query], self.k[kv], self.v[kv], self.limits[query], dimension
        )
        return Trace(log, [Element("out", index, narrow(out, self.out_dtype))])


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


def _key_limits(queries: int, keys: int, causal: bool, is_causal: bool) -> Array:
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


@runs_plan(HOPPERS_LIBRARY)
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
    **_: Unpack[OracleOption],
) -> FlashPlan:
    """`scaled_dot_product_attention` with the flash backend, for q [B, H, Sq, D] and k and v [B, Hkv, Sk, D].

    `causal` aligns the mask bottom-right, and `is_causal` top-left, as PyTorch's argument of that name does.
    `splits` is by default what PyTorch picks on a GPU with so many `multiprocessors`. With `partials` it also
    gives each query's float32 log-sum-exp.
    """
    _check_tensors(q, k, v)
    if multiprocessors < 1 or not (splits is None or 1 <= splits <= MAX_SPLITS):
        raise InputError(f"splits must be 1 to {MAX_SPLITS}, and multiprocessors at least 1")
    if scale is not None and not scale > 0:
        raise InputError(f"scale is {scale}, but only positive scales are modelled")
    splits = splits or choose_splits(q.shape, k.shape, multiprocessors)
    steps = Flash(float(np.float32(scale or 1 / sqrt(q.shape[3]))), splits, arch, get_oracle("numpy"))
    limits = _key_limits(q.shape[2], k.shape[2], causal, is_causal)
    return FlashPlan(steps, q, k, v, limits, out_dtype or type_name(q), partials)


def torch_flash_attention_float64(
    *tensors: Array, causal: bool = False, is_causal: bool = False, scale: float | None = None, **others: Any
) -> Array:
    plan: FlashPlan = _PLAN(*tensors, causal=causal, is_causal=is_causal, scale=scale, **others)
    q, k, v, out = plan.q, plan.k, plan.v, np.empty(plan.q.shape)
    for b, h, chunk in np.ndindex(*q.shape[:2], ceil_div(q.shape[2], _ROWS)):
        rows, kv = slice(chunk * _ROWS, (chunk + 1) * _ROWS), (b, h // plan.group)
        with np.errstate(all="ignore"):
            scores = widen(q[b, h, rows]) @ widen(k[kv]).T * plan.steps.scale
            scores[np.arange(k.shape[2]) >= plan.limits[rows, None]] = -np.inf
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            out[b, h, rows] = weights / weights.sum(axis=1, keepdims=True) @ widen(v[kv])
    out[:, :, plan.limits == 0] = 0
    return out


def _check_tensors(q: Array, k: Array, v: Array) -> None:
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
    plan: FlashPlan = problem.with_params(splits=None).plan
    blocks = ceil_div(plan.k.shape[2], block_keys(plan.q.shape[3], True))
    counts = [ceil_div(blocks, ceil_div(blocks, count)) for count in range(1, MAX_SPLITS + 1)]
    return list(dict.fromkeys([plan.steps.splits, 1, 2, *counts]))


def _causal_values(problem: Problem) -> tuple[bool, ...]:
    """One query sees every key."""
    return (False,) if problem.inputs["q"].shape[2] == 1 else (False, True)


def _is_causal_values(problem: Problem) -> tuple[bool, ...]:
    """With as many queries as keys, `causal` is the same mask."""
    is_square = problem.inputs["q"].shape[2] == problem.inputs["k"].shape[2]
    return (False,) if is_square or problem.params["causal"] else (False, True)


_PLAN = planner(torch_flash_attention)

MODEL = Model(
    "torch.flash_attention",
    torch_flash_attention,
    torch_flash_attention_float64,
    on_request=("out_lse",),
    storage=Storage({"q k v": HALVES}, dict.fromkeys("qkv", 4), has_heads=True),
    family="flash",
    plan=_PLAN,
    searched={
        "arch": HOPPERS_LIBRARY.archs,
        "splits": _split_counts,
        "causal": _causal_values,
        "is_causal": _is_causal_values,
    },
)
