"""PyTorch's FlashAttention-2 forward pass, as measured with PyTorch 2.11 and CUDA 13.0 on H100."""

from dataclasses import replace
from typing import Unpack

import numpy as np

from zeroulp.simulator.formats import Array, widen
from zeroulp.simulator.matrices import ceil_div
from zeroulp.simulator.models.attention.flash_plan import (
    FlashPlan,
    OutDtype,
    check_splits,
    flash_model,
    plain_plan,
)
from zeroulp.simulator.models.attention.flash_steps import MAX_SPLITS
from zeroulp.simulator.models.coverage import HOPPERS_LIBRARY
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.models.plans import OracleOption, runs_plan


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
    out_dtype: OutDtype | None = None,
    arch: str = "hopper",
    **_: Unpack[OracleOption],
) -> FlashPlan:
    """`scaled_dot_product_attention` with the flash backend, for q [B, H, Sq, D] and k and v [B, Hkv, Sk, D].

    `causal` aligns the mask bottom-right, and `is_causal` top-left, as PyTorch's argument of that name does.
    `splits` is by default what PyTorch picks on a GPU with so many `multiprocessors`. With `partials` it also
    gives each query's float32 log-sum-exp.
    """
    plan = plain_plan(q, k, v, causal, is_causal, scale, partials, out_dtype, arch)
    check_splits(splits, multiprocessors)
    splits = splits or choose_splits(q.shape, k.shape, multiprocessors)
    steps = replace(
        plan.steps,
        block_keys=block_keys(q.shape[3], splits > 1),
        backwards=True,
        exponent="unfused",
        row_sum="running",
        fast_math=False,
        splits=splits,
    )
    return replace(plan, steps=steps, block_queries=64 if splits > 1 or q.shape[3] > 192 else 128)


def _split_counts(problem: Problem) -> list[int]:
    """PyTorch's own count first, and then those that leave no split empty."""
    plan: FlashPlan = problem.with_params(splits=None).plan
    blocks = ceil_div(plan.k.shape[2], block_keys(plan.q.shape[3], True))
    counts = [ceil_div(blocks, ceil_div(blocks, count)) for count in range(1, MAX_SPLITS + 1)]
    return list(dict.fromkeys([plan.steps.splits, 1, 2, *counts]))


MODEL = flash_model(
    "torch.flash_attention", torch_flash_attention, {"arch": HOPPERS_LIBRARY.archs, "splits": _split_counts}
)
