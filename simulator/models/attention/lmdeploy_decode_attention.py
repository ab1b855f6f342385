"""LMDeploy's SIMT decode attention: one query token for each sequence, over a 16-bit or quantised cache."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal, Unpack, get_args

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import FORMATS, Array, get_format, type_name
from zeroulp.simulator.layouts.attention import TILE_TOKENS, simt_attention
from zeroulp.simulator.matrices import narrow, require_format, shape_text
from zeroulp.simulator.models.attention.decode_steps import MAX_SPLITS, Attention, Decode
from zeroulp.simulator.models.attention.decode_trace import watch_decode
from zeroulp.simulator.models.attention.hazards import attention_hazards
from zeroulp.simulator.models.codes import as_format
from zeroulp.simulator.models.coverage import HOPPERS_SFU
from zeroulp.simulator.models.model import Model, Outline, Problem, Tensors
from zeroulp.simulator.models.plans import OracleOption, planner, runs_plan
from zeroulp.simulator.models.quantise.lmdeploy_quantize_kv import typed_codes
from zeroulp.simulator.models.storage import HALVES, Storage
from zeroulp.simulator.oracles import Oracle, get_oracle
from zeroulp.simulator.trace import Element, Index, Trace

KvFormat = Literal["f16", "bf16", "u8", "u4", "e4m3", "e2m1"]


@dataclass(frozen=True)
class DecodePlan:
    steps: Decode
    q: Array
    sequences: list[Tensors]
    """Each one's share of the inputs, with codes in their true type."""
    out_dtype: str

    def outline(self) -> Outline:
        return {
            name: ((len(self.q), *shape), FORMATS[self.out_dtype if name == "out" else "f32"].dtype)
            for name, shape in self.steps.shapes(*self.q.shape[1:]).items()
        }

    def run(self, oracle: str | Oracle = "auto") -> Array | Attention:
        steps = replace(self.steps, form=get_oracle(oracle))
        outputs = {name: np.empty(shape, np.float32) for name, (shape, _) in self.outline().items()}

        def one_sequence(which: int) -> None:
            for name, values in steps.run(self.sequences[which]).items():
                outputs[name][which] = values

        steps.form.for_each(one_sequence, range(len(self.q)))
        out = narrow(outputs.pop("out"), self.out_dtype)
        return Attention(out, **outputs) if steps.partials else out

    def trace(self, index: Index) -> Trace:
        sequence, head, dimension = index
        x = dict(self.sequences[sequence])
        q, kv_head = x.pop("q"), head * x["k"].shape[1] // self.q.shape[1]
        one_head = {"q": q[head, None]} | {name: cache[:, kv_head, None] for name, cache in x.items()}
        log, out = watch_decode(replace(self.steps, form=get_oracle()), one_head, dimension)
        return Trace(log, [Element("out", index, narrow(out, self.out_dtype))])


@runs_plan(HOPPERS_SFU)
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
    **_: Unpack[OracleOption],
) -> DecodePlan:
    """Decode attention of q [B, Hq, D] over k and v [tokens, Hkv, D], whose sequences lie end to end.

    With `partials` it also gives each split's float32 O, M and L. Unused slots, and all those of a
    sequence with one part, are 0. A sequence of length 0 gives zeros.
    """
    _check_shapes(q, k, v)
    counts = _checked_lengths(np.asarray(lengths), len(q), len(k))
    if window < 0:
        raise InputError(f"window is {window}, but must be a number of tokens, or 0 for none")
    if kv_format is None and (k.dtype.kind in "iu" or type_name(k) not in get_args(KvFormat)):
        raise InputError(f"k is {type_name(k)}, which does not tell the cache's format; set kv_format")
    formats = kv_format or type_name(k), type_name(q)
    cache = _typed_cache("k", k, k_scale, k_zero, *formats) | _typed_cache("v", v, v_scale, v_zero, *formats)
    if not 1 <= splits <= MAX_SPLITS:
        raise InputError(f"splits is {splits}, but must be 1 to {MAX_SPLITS}")
    fmt, quantised, factor = get_format(q.dtype), k_scale is not None, score_factor(q, scale_log2)
    steps = Decode(fmt, quantised, factor, splits, window, fused_sum, partials, get_oracle("numpy"))
    sequences: list[Tensors] = [
        {"q": query} | {name: x[end - count : end] for name, x in cache.items()}
        for query, count, end in zip(q, counts, accumulate(counts), strict=True)
    ]
    return DecodePlan(steps, q, sequences, out_dtype or fmt.name)


def _float64(
    *tensors: Array,
    kv_format: str | None = None,
    scale_log2: float | None = None,
    window: int = 0,
    **others: Any,
) -> Array:
    plan: DecodePlan = _PLAN(*tensors, kv_format=kv_format, scale_log2=scale_log2, window=window, **others)
    with np.errstate(all="ignore"):
        return np.array([plan.steps.float64(x) for x in plan.sequences]).reshape(plan.q.shape)


def score_factor(q: Array, scale_log2: float | None) -> float:
    """By default log2(e) over the float32 √D, rounded once."""
    if scale_log2 is None:
        scale_log2 = 1.4426950408889634 / float(np.sqrt(np.float32(q.shape[2])))
    if not scale_log2 > 0:
        raise InputError(f"scale_log2 is {scale_log2}, but must be positive")
    return float(np.float32(scale_log2))


def _check_shapes(q: Array, k: Array, v: Array) -> None:
    require_format("q", q, "f16", "bf16")
    if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or k.shape[2] != q.shape[2]:
        raise InputError(
            f"q is {shape_text(q)}, k is {shape_text(k)} and v is {shape_text(v)}, "
            "but they must be [B, Hq, D] and twice [tokens, Hkv, D]"
        )
    (_, query_heads, size), heads = q.shape, k.shape[1]
    simt_attention(size)
    if not (heads and query_heads) or query_heads % heads:
        raise InputError(
            f"there are {query_heads} query heads, which must be a multiple of the {heads} KV heads"
        )


def _checked_lengths(counts: Array, batch: int, tokens: int) -> list[int]:
    if (batch and counts.dtype.kind not in "iu") or counts.shape != (batch,):
        raise InputError(f"lengths is {type_name(counts)} {shape_text(counts)}, but must be {batch} integers")
    if (counts < 0).any():
        raise InputError(f"lengths holds {counts.min()}, but no length may be negative")
    if sum(counts.tolist()) != tokens:
        raise InputError(f"lengths add up to {sum(counts.tolist())}, but must add up to {tokens}, as k has")
    return list(counts.tolist())


def _typed_cache(
    side: str, data: Array, scale: Array | None, zero: Array | None, kv_format: str, q_format: str
) -> dict[str, Array]:
    """K or V in its true type, with its scales and zeros if it is quantised."""
    if kv_format in HALVES:
        if kv_format != q_format:
            raise InputError(
                f"the cache is {kv_format} and q is {q_format}; a 16-bit cache has the type of q"
            )
        if scale is not None or zero is not None:
            raise InputError(f"a cache in {kv_format} has no {side}_scale or {side}_zero; leave them out")
        return {side: as_format(side, data, kv_format)}
    if scale is None or zero is None:
        raise InputError(f"a cache in {kv_format} needs {side}_scale and {side}_zero")
    names = side, f"{side}_scale", f"{side}_zero"
    codes = typed_codes(names, data, scale, zero, kv_format, get_format(q_format))
    return dict(zip(names, (codes, scale, zero), strict=True))


def _split_counts(problem: Problem) -> list[int]:
    """One count for each way of dealing out the tiles. Above 32 the parts are merged in two rounds."""
    lengths, window = np.unique(problem.inputs["lengths"]).astype(np.int64), problem.params.get("window", 0)
    tiles = -(-lengths // TILE_TOKENS) - (np.maximum(lengths - window, 0) // TILE_TOKENS if window else 0)
    counts: dict[object, int] = {}
    for splits in range(1, MAX_SPLITS + 1):
        each = tuple(np.maximum(-(-tiles // splits), 1))
        counts.setdefault((each, splits > 32 and bool((tiles > 1).any())), splits)
    return list(counts.values())


_PLAN = planner(lmdeploy_decode_attention)
_CACHE_ROWS = ("k_scale", "k_zero", "v_scale", "v_zero")

MODEL = Model(
    "lmdeploy.decode_attention",
    lmdeploy_decode_attention,
    _float64,
    on_request=("partial_o", "partial_m", "partial_l"),
    storage=Storage(
        {" ".join(("q", *_CACHE_ROWS)): HALVES, "k v kv_format": (*HALVES, "u8", "u4", "e4m3", "e2m1")},
        dict.fromkeys("qkv", 3) | dict.fromkeys(_CACHE_ROWS, 2) | {"lengths": 1},
    ),
    hazards=attention_hazards,
    family="decode",
    plan=_PLAN,
    searched={"splits": _split_counts, "fused_sum": (True, False)},
)
