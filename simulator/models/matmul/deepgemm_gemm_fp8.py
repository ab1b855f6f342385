"""DeepGEMM's block-scaled FP8 GEMM on Hopper, as measured with the wheel sgl-deep-gemm 0.1.3."""

from dataclasses import replace
from typing import Literal, Unpack

from numpy.typing import ArrayLike

from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.coverage import HOPPERS_LIBRARY
from zeroulp.simulator.models.matmul import lmdeploy_gemm_fp8 as lmdeploy
from zeroulp.simulator.models.matmul.family import Options, product_model, runs_product
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.plans import planner


@runs_product(HOPPERS_LIBRARY)
def deepgemm_gemm_fp8(
    a: Array,
    b: Array,
    scale_a: ArrayLike,
    scale_b: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    out_dtype: Literal["bf16", "f32"] = "bf16",
    arch: str = "hopper",
    **_: Unpack[Options],
) -> Product:
    """DeepGEMM's `fp8_gemm_nt`: acc = fma(scale_a·scale_b, chain, acc) for each 128 of K, with no flushing.

    With `offsets` it is the contiguous grouped GEMM, without the rows that pad its groups.
    """
    like: Product = planner(lmdeploy.lmdeploy_gemm_fp8)(a, b, scale_a, scale_b, offsets, out_dtype=out_dtype)
    return replace(like, steps=replace(like.steps, arch=arch, ftz=False), tile=(128, 128))


MODEL = product_model(
    "deepgemm.gemm_fp8",
    deepgemm_gemm_fp8,
    lmdeploy.MODEL.storage,
    other_names=("deepgemm", "deep_gemm", "deep_gemm.fp8_gemm_nt", "fp8_gemm_nt"),
)
