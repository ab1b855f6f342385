"""LMDeploy's block-scaled FP8 GEMM (GemmUniversalSm90_v5), whose bits our own kernel gives too."""

from dataclasses import replace
from typing import Literal, Unpack

from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import as_float32, group_bounds, require_format, shape_text
from zeroulp.simulator.models.coverage import Coverage
from zeroulp.simulator.models.matmul.family import Options, product_model, product_storage, runs_product
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.scales import dense_product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.storage import F32_SCALES, SCALINGS

_TILE = 128, 96


@runs_product(Coverage(("hopper",), "the kernel exists only for Hopper"))
def lmdeploy_gemm_fp8(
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
    """Block-scaled e4m3 GEMM, dense or grouped: acc = fma(scale_a·scale_b, chain, acc) for each 128 of K.

    The arithmetic flushes subnormals. With `offsets`, group g owns rows offsets[g] to offsets[g + 1] - 1,
    and `b` and `scale_b` lead with a group axis.
    """
    require_format("a", a, "e4m3")
    require_format("b", b, "e4m3")
    steps, v = Gemm(out_dtype, arch, ftz=True), as_float32("scale_b", scale_b)
    if offsets is None:
        if b.ndim == 3:
            raise InputError(f"b is {shape_text(b)}, with a group axis; give offsets too, or b as [N, K]")
        return replace(dense_product(steps, a, b, scale_a, v, scaling="block"), tile=_TILE)
    if b.ndim != 3 or v.ndim != 3 or len(b) != len(v) or not len(b):
        raise InputError(
            f"b is {shape_text(b)} and scale_b is {shape_text(v)}, "
            "but with offsets both must have three axes and lead with the same number of groups"
        )
    first = dense_product(steps, a, b[0], scale_a, v[0], scaling="block")
    bounds = group_bounds(offsets, len(b), len(a))
    return Product(first.steps, {**first.tensors, "b": b, "scale_b": v}, bounds, tile=_TILE)


MODEL = product_model(
    "lmdeploy.gemm_fp8",
    lmdeploy_gemm_fp8,
    product_storage({"a b": ("e4m3",), **F32_SCALES}, {"block": SCALINGS["block"]}),
)
