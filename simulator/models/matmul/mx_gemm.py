"""The matrix product whose block scales the tensor core itself applies."""

from typing import Literal, Unpack

from zeroulp.simulator.architectures import Kind
from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import product_shape
from zeroulp.simulator.models.coverage import Coverage
from zeroulp.simulator.models.matmul.block_scales import MX_SCALES, MX_SCALINGS, ScaleDtype, block_scaled
from zeroulp.simulator.models.matmul.family import Options, product_model, product_storage, runs_product
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.storage import FP6, FP8

_ARCHITECTURES = Coverage(
    ("blackwell", "blackwell_rtx"), "from the literature only; no other has block scales"
)


@runs_product(_ARCHITECTURES)
def mx_gemm(
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    *,
    out_dtype: Literal["f32", "f16", "bf16"] = "f32",
    alpha: float = 1.0,
    kind: Kind | None = None,
    scale_dtype: ScaleDtype | None = None,
    arch: str = "blackwell",
    **_: Unpack[Options],
) -> Product:
    """MXFP8, MXFP6, MXFP4 or NVFP4 GEMM: one chain of block-scaled steps over K, times alpha.

    The scales are [M, K/block] and [N, K/block], rounded up. For NVFP4, `alpha` is the product of the two
    tensors' own scales.
    """
    product_shape(a, b)
    return block_scaled(Gemm(out_dtype, arch, alpha=alpha), a, b, scale_a, scale_b, scale_dtype, kind)


MODEL = product_model(
    "mx_gemm",
    mx_gemm,
    product_storage(
        {"a": (*FP8, *FP6, "e2m1"), "b": (*FP8, *FP6, "e2m1"), **MX_SCALES},
        MX_SCALINGS,
        tiled_scales=("scale_a", "scale_b"),
    ),
)
