"""PyTorch's FP8 matrix product, as measured with PyTorch 2.11 and CUDA 13.0 on H100."""

from typing import Any, Literal

from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.gemm import BY_BLOCK, OutDtype, Scaling, gemm, scaling_mode
from zeroulp.simulator.models.matrices import Selection, as_float32, product_shape, require_format
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle


@checked
def torch_scaled_mm(
    a: Array,
    b: Array,
    scale_a: ArrayLike,
    scale_b: ArrayLike,
    *,
    out_dtype: OutDtype = "bf16",
    fast_accum: bool = False,
    scaling: Literal["tensor", "row", "block"] | None = None,
    arch: str = "hopper",
    rows: Selection = None,
    cols: Selection = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """`torch._scaled_mm` with a scale for each tensor, each row, or each 1×128 and 128×128 block."""
    require_format("a", a, "e4m3", "e5m2")
    require_format("b", b, "e4m3", "e5m2")
    u, v = as_float32("scale_a", scale_a), as_float32("scale_b", scale_b)
    options = recipe(scaling_mode(u, v, *product_shape(a, b), scaling), fast_accum)
    return gemm(a, b, u, v, out_dtype=out_dtype, **options, arch=arch, rows=rows, cols=cols, oracle=oracle)


def recipe(scaling: Scaling, fast_accum: bool) -> dict[str, Any]:
    """The parameters with which `gemm` gives these bits."""
    if scaling == "row_block":
        raise InputError("PyTorch's recipe for 1×128 scales of b is not modelled; use the model gemm")
    if fast_accum and scaling in BY_BLOCK:
        raise InputError("fast_accum with block scales is not modelled; set fast_accum to false")
    order = "b_first" if scaling == "row" else "product"
    return {"scaling": scaling, "promote_every": None if fast_accum else 128, "scale_order": order}
