"""General attention on tensor cores, of which the models of FlashAttention and cuDNN are presets."""

from dataclasses import replace
from typing import Literal, Unpack, get_args

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.attention.flash_plan import (
    FlashPlan,
    OutDtype,
    check_splits,
    flash_model,
    plain_plan,
)
from zeroulp.simulator.models.attention.flash_steps import Exponent, Merge, RowSum
from zeroulp.simulator.models.coverage import EVERY_TENSOR_CORE
from zeroulp.simulator.models.plans import OracleOption, runs_plan

BlockKeys = Literal[16, 32, 64, 128, 256]


@runs_plan(EVERY_TENSOR_CORE)
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    is_causal: bool = False,
    scale: float | None = None,
    block_keys: BlockKeys = 128,
    backwards: bool = False,
    exponent: Exponent = "scaled",
    row_sum: RowSum = "by_block",
    fast_math: bool = True,
    key_warps: Literal[1, 2, 4] = 1,
    splits: int = 1,
    interleaved: bool = False,
    merge: Merge = "lse",
    visits_all: bool = False,
    fused_log: bool = False,
    partials: bool = False,
    out_dtype: OutDtype | None = None,
    arch: str = "hopper",
    **_: Unpack[OracleOption],
) -> FlashPlan:
    """Attention over blocks of keys, with the choices that correct kernels make differently as parameters.

    q is [B, H, Sq, D], and k and v are [B, Hkv, Sk, D]. `causal` aligns the mask bottom-right, and
    `is_causal` top-left. With `partials` it also gives each query's float32 log-sum-exp.
    """
    plan = plain_plan(q, k, v, causal, is_causal, scale, partials, out_dtype, arch)
    check_splits(splits)
    if key_warps > 1 and (block_keys < 16 * key_warps or row_sum == "running"):
        raise InputError(f"{key_warps} key_warps need 16 of block_keys each, and row_sum must be by_block")
    steps = replace(
        plan.steps,
        block_keys=block_keys,
        backwards=backwards,
        exponent=exponent,
        row_sum=row_sum,
        fast_math=fast_math,
        key_warps=key_warps,
        visits_all=visits_all,
        fused_log=fused_log,
    )
    if splits > 1:
        steps = replace(steps, splits=splits, interleaved=interleaved, merge=merge)
    return replace(plan, steps=steps)


MODEL = flash_model(
    "attention",
    attention,
    {
        "arch": ("hopper",),
        "block_keys": (128, 64, 32, 256),
        "backwards": (False, True),
        "exponent": get_args(Exponent),
        "row_sum": get_args(RowSum),
        "fast_math": (True, False),
    },
)
