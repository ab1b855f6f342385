"""The matrix product whose block scales the tensor core itself applies."""

from typing import Literal

import numpy as np

from zeroulp.simulator.architectures import Kind
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.coverage import Coverage
from zeroulp.simulator.models.matmul.block_scales import ScaleDtype, scaled_core, scaled_operands
from zeroulp.simulator.models.matrices import Selection, narrow, new_output, product_shape, select
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle, get_oracle

_ARCHITECTURES = Coverage(
    ("blackwell", "blackwell_rtx"), "from the literature only; no other has block scales"
)


@checked(_ARCHITECTURES)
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
    rows: Selection = None,
    cols: Selection = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """MXFP8, MXFP4 or NVFP4 GEMM: one chain of block-scaled steps over K, times alpha.

    The scales are [M, K/block] and [N, K/block], rounded up. For NVFP4, `alpha` is the product of the two
    tensors' own scales.
    """
    (m, n, _), form = product_shape(a, b), get_oracle(oracle)
    x, y = scaled_operands(a, b, scale_a, scale_b, scale_dtype)
    core = scaled_core(x, y, arch, None, "f32", kind)
    i, j = select("rows", rows, m), select("cols", cols, n)
    out = new_output(len(i), len(j), out_dtype)

    def tile(tile_rows: slice, tile_cols: slice) -> Array:
        total = form.chain(x.operand(i[tile_rows]), y.operand(j[tile_cols]), None, core)
        return narrow(total if alpha == 1 else form.mul(total, alpha), out_dtype, form.round_to)

    form.fill(out, tile)
    return out


def mx_gemm_float64(
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    *,
    alpha: float = 1.0,
    scale_dtype: ScaleDtype | None = None,
    rows: Selection = None,
    cols: Selection = None,
    **_: object,
) -> Array:
    x, y = scaled_operands(a, b, scale_a, scale_b, scale_dtype)
    with np.errstate(all="ignore"):
        total = x.float64(select("rows", rows, len(a))) @ y.float64(select("cols", cols, len(b))).T
        return np.asarray(total * np.float32(alpha))
