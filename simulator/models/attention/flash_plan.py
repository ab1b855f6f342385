"""A checked problem of attention over blocks of keys, and what makes a model of a function that gives one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any, Literal

import numpy as np

from zeroulp.simulator.architectures import tensor_core
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import FORMATS, Array, type_name, widen
from zeroulp.simulator.matrices import ceil_div, narrow, require_format, shape_text
from zeroulp.simulator.models.attention.flash_steps import MAX_SPLITS, Flash, FlashOutputs
from zeroulp.simulator.models.attention.flash_trace import watch_flash
from zeroulp.simulator.models.model import Candidates, Model, Outline, Problem
from zeroulp.simulator.models.plans import planner
from zeroulp.simulator.models.storage import HALVES, Storage
from zeroulp.simulator.oracles import Oracle, get_oracle
from zeroulp.simulator.trace import Element, Index, Trace

OutDtype = Literal["f16", "bf16", "f32"]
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
    block_queries: int = 128
    """They decide only whether a masked NaN or infinity in v is met."""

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
        height = self.block_queries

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

    def float64(self) -> Array:
        q, k, v, out = self.q, self.k, self.v, np.empty(self.q.shape)
        for b, h, chunk in np.ndindex(*q.shape[:2], ceil_div(q.shape[2], _ROWS)):
            rows, kv = slice(chunk * _ROWS, (chunk + 1) * _ROWS), (b, h // self.group)
            with np.errstate(all="ignore"):
                scores = widen(q[b, h, rows]) @ widen(k[kv]).T * self.steps.scale
                scores[np.arange(k.shape[2]) >= self.limits[rows, None]] = -np.inf
                weights = np.exp(scores - scores.max(axis=1, keepdims=True))
                out[b, h, rows] = weights / weights.sum(axis=1, keepdims=True) @ widen(v[kv])
        out[:, :, self.limits == 0] = 0
        return out

    def trace(self, index: Index) -> Trace:
        b, h, query, dimension = index
        steps, kv = replace(self.steps, form=get_oracle()), (b, h // self.group)
        log, out = watch_flash(
            steps, self.q[b, h, query], self.k[kv], self.v[kv], self.limits[query], dimension
        )
        return Trace(log, [Element("out", index, narrow(out, self.out_dtype))])


def plain_plan(
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    is_causal: bool,
    scale: float | None,
    partials: bool,
    out_dtype: str | None,
    arch: str,
) -> FlashPlan:
    """What is computed, with the steps' own defaults for how."""
    _check_tensors(q, k, v)
    tensor_core(q, k, arch)
    if scale is not None and not scale > 0:
        raise InputError(f"scale is {scale}, but only positive scales are modelled")
    steps = Flash(float(np.float32(scale or 1 / sqrt(q.shape[3]))), arch, get_oracle("numpy"))
    limits = _key_limits(q.shape[2], k.shape[2], causal, is_causal)
    return FlashPlan(steps, q, k, v, limits, out_dtype or type_name(q), partials)


def check_splits(splits: int | None, multiprocessors: int = 1) -> None:
    if not (splits is None or 1 <= splits <= MAX_SPLITS):
        raise InputError(f"splits must be 1 to {MAX_SPLITS}")
    if multiprocessors < 1:
        raise InputError("multiprocessors must be at least 1")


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


def _causal_values(problem: Problem) -> tuple[bool, ...]:
    """One query sees every key."""
    return (False,) if problem.inputs["q"].shape[2] == 1 else (False, True)


def _is_causal_values(problem: Problem) -> tuple[bool, ...]:
    """With as many queries as keys, `causal` is the same mask."""
    is_square = problem.inputs["q"].shape[2] == problem.inputs["k"].shape[2]
    return (False,) if is_square or problem.params["causal"] else (False, True)


def flash_model(
    name: str, function: Callable[..., Any], searched: Mapping[str, Candidates], **fields: Any
) -> Model:
    """The model of a function that `runs_plan`. The masks are searched too."""
    plan = planner(function)

    def float64(
        *tensors: Array,
        causal: bool = False,
        is_causal: bool = False,
        scale: float | None = None,
        **others: Any,
    ) -> Array:
        checked: FlashPlan = plan(*tensors, causal=causal, is_causal=is_causal, scale=scale, **others)
        return checked.float64()

    return Model(
        name,
        function,
        float64,
        on_request=("out_lse",),
        storage=Storage({"q k v": HALVES}, dict.fromkeys("qkv", 4), has_heads=True),
        family="flash",
        plan=plan,
        searched={**searched, "causal": _causal_values, "is_causal": _is_causal_values},
        **fields,
    )
