"""PyTorch's default attention on Hopper, as measured with PyTorch 2.11 and cuDNN 9.19 on H100 and H200."""

from dataclasses import replace
from typing import Any, Literal, Unpack

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import ceil_div
from zeroulp.simulator.models.attention.flash_plan import (
    FlashPlan,
    OutDtype,
    check_splits,
    flash_model,
    plain_plan,
)
from zeroulp.simulator.models.coverage import HOPPERS_LIBRARY
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.models.plans import OracleOption, planner, runs_plan
from zeroulp.simulator.oracles import Oracle

_WIDE_BLOCK, _HEADS_IN_A_BLOCK, _MOST_SPLITS = 128, 16, 64


def decode_block(heads: int, keys: int, multiprocessors: int) -> int:
    """The keys in a block, for so many query heads in the whole batch."""
    if keys <= 32:
        return 32
    return 64 if keys <= 128 or (keys <= 256 and heads <= multiprocessors) else _WIDE_BLOCK


def decode_splits(blocks: int, keys: int, multiprocessors: int) -> int:
    """The least power of two that gives every multiprocessor a block of threads, if there are keys enough."""
    if keys <= 4 * _WIDE_BLOCK or not 0 < 2 * blocks <= multiprocessors:
        return 1
    wanted = 1 << (ceil_div(multiprocessors, blocks) - 1).bit_length()
    return min(wanted, 1 << (keys // _WIDE_BLOCK).bit_length() - 1, _MOST_SPLITS)


@runs_plan(HOPPERS_LIBRARY)
def torch_cudnn_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    is_causal: bool = False,
    scale: float | None = None,
    mask_tensor: bool | None = None,
    block_keys: Literal[32, 64, 128] | None = None,
    splits: int | None = None,
    multiprocessors: int = 132,
    partials: bool = False,
    out_dtype: OutDtype | None = None,
    arch: str = "hopper",
    **_: Unpack[OracleOption],
) -> FlashPlan:
    """Plain `scaled_dot_product_attention`, which runs cuDNN, for q [B, H, Sq, D], k and v [B, Hkv, Sk, D].

    `causal` aligns the mask bottom-right, and `is_causal` top-left. `mask_tensor` says that the mask was
    passed as a boolean `attn_mask`, which is the default where `is_causal` cannot express it. One query runs
    other kernels, whose `block_keys` and `splits` are by default cuDNN's on so many `multiprocessors`.
    """
    plan = plain_plan(q, k, v, causal, is_causal, scale, partials, out_dtype, arch)
    check_splits(splits, multiprocessors)
    (batch, heads, queries, _size), (_batch, kv_heads, keys, _size) = q.shape, k.shape
    if mask_tensor is None:
        mask_tensor = causal and queries != keys
    if mask_tensor and not plan.limits.all():
        raise InputError(
            f"with {queries} queries and {keys} keys, the first queries see no key, and PyTorch's finite "
            "mask then gives them an average of all values, which is not modelled; leave those queries out"
        )
    steps = replace(plan.steps, exponent="scaled_twice" if mask_tensor else "scaled", visits_all=mask_tensor)
    if queries > 1:
        if block_keys not in (None, _WIDE_BLOCK) or splits not in (None, 1):
            raise InputError("cuDNN chooses block_keys and splits only for one query; leave them out")
        return replace(plan, steps=steps)
    width = block_keys or decode_block(batch * heads, min(keys, 128) if is_causal else keys, multiprocessors)
    steps = replace(steps, exponent="scaled_twice", block_keys=width, fused_log=True)
    if width == _WIDE_BLOCK:
        steps = replace(steps, key_warps=4)
        blocks = batch * kv_heads * ceil_div(heads // kv_heads, _HEADS_IN_A_BLOCK)
        splits = splits or decode_splits(blocks, keys, multiprocessors)
    if splits and splits > 1:
        steps = replace(steps, splits=splits, interleaved=True, merge="online")
    return replace(plan, steps=steps)


def _hazards(oracle: Oracle | None = None, predicted: Any = None, **arguments: Any) -> list[str]:
    if planner(torch_cudnn_attention)(**arguments).steps.key_warps == 1:
        return []
    return [
        "cuDNN's kernel for this shape adds four warps' sums atomically, so its bits change from run to run, "
        "and about 4 f16 outputs in 100,000 differ from any prediction"
    ]


def _block_sizes(problem: Problem) -> list[int | None]:
    return [None, 32, 64, 128] if problem.inputs["q"].shape[2] == 1 else [None]


def _split_counts(problem: Problem) -> list[int | None]:
    plan: FlashPlan = problem.with_params(splits=None).plan
    most = min(plan.k.shape[2] // _WIDE_BLOCK, _MOST_SPLITS) if plan.steps.key_warps > 1 else 0
    return [None, *(1 << power for power in range(most.bit_length()))]


MODEL = flash_model(
    "torch.cudnn_attention",
    torch_cudnn_attention,
    {
        "arch": HOPPERS_LIBRARY.archs,
        "mask_tensor": (None, False, True),
        "block_keys": _block_sizes,
        "splits": _split_counts,
    },
    hazards=_hazards,
    other_names=(
        *("sdpa", "torch.sdpa", "scaled_dot_product_attention", "f.scaled_dot_product_attention"),
        "torch.nn.functional.scaled_dot_product_attention",
    ),
)
