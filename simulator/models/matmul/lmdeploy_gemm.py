"""LMDeploy's f16 and bf16 GEMM (GemmUniversal): K groups, split-K, and the epilogue."""

from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.matrices import ceil_div, group_bounds, product_shape, require_format, shape_text
from zeroulp.simulator.models.coverage import SFU_TABLES, Coverage
from zeroulp.simulator.models.matmul.family import Options, product_model, product_storage, runs_product
from zeroulp.simulator.models.matmul.lmdeploy_epilogue import OutDtype, epilogue_tensors
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.models.storage import FLOATS, HALVES

_ARCHITECTURES = Coverage(
    ("ampere", "ada", "hopper", "blackwell", "blackwell_rtx"),
    f"chains of mma.m16n8k16, captured on Hopper; for gated_silu, {SFU_TABLES}",
    (("gated_silu", True),),
)
_MOST_SEARCHED_SPLITS = 128


@runs_product(_ARCHITECTURES)
def lmdeploy_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    offsets: ArrayLike | None = None,
    indices: ArrayLike | None = None,
    scale_bias: Array | None = None,
    *,
    tile_k: int = 64,
    k_groups: int = 1,
    splits: int = 1,
    alpha: float = 1.0,
    beta: float = 0.0,
    gated_silu: bool = False,
    out_dtype: OutDtype | None = None,
    arch: str = "hopper",
    **_: Unpack[Options],
) -> Product:
    """f16 or bf16 GEMM with K groups and split-K, then the stages of lmdeploy.epilogue.

    The logical A is `a[indices]`. With `offsets`, `b` leads with a group axis. The output has the type of `a`
    by default.
    """
    require_format("a", a, *HALVES)
    if (b.ndim == 3) != (offsets is not None) or (b.ndim == 3 and not len(b)):
        raise InputError(f"b is {shape_text(b)}, but must be [G, N, K] with offsets, and [N, K] without")
    (m, n, _k), tensors = product_shape(a, b if offsets is None else b[0]), {"a": a, "b": b}
    if indices is not None:
        tensors["indices"] = _row_indices(np.asarray(indices), m)
        m = len(tensors["indices"])
    bounds = None if offsets is None else group_bounds(offsets, len(b), m)
    if splits < 1:
        raise InputError(f"splits is {splits}, but must be at least 1")
    if not (1 <= k_groups <= 64 and 1 <= tile_k < 2**31) or tile_k % (16 * k_groups):
        raise InputError(
            f"tile_k is {tile_k} and k_groups is {k_groups}, but each group needs a positive multiple of 16"
        )
    steps = Gemm(
        out_dtype or type_name(a),
        arch,
        splits=splits,
        tile_k=tile_k,
        k_groups=k_groups,
        from_zero=True,
        ftz=True,
        alpha=alpha,
        beta=beta,
        gated_silu=gated_silu,
    )
    return Product(steps, {**tensors, **epilogue_tensors(steps, m, n, c, scale_bias)}, bounds)


def _row_indices(indices: Array, rows: int) -> Array:
    """Only the rows of a are gathered. Those of the output are never scattered."""
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise InputError(
            f"indices is {type_name(indices)} {shape_text(indices)}, but must be a list of integers"
        )
    if (outside := indices[(indices < 0) | (indices >= rows)]).size:
        raise InputError(f"indices holds {outside[0]}, but a has rows 0 to {rows - 1}")
    return indices.astype(np.intp, copy=False)


def _split_counts(problem: Problem) -> range:
    product: Product = problem.plan
    return range(1, min(ceil_div(product.k, product.steps.tile_k), _MOST_SEARCHED_SPLITS) + 1)


MODEL = product_model(
    "lmdeploy.gemm",
    lmdeploy_gemm,
    product_storage({"a b": HALVES, "c out": FLOATS}),
    read_only_with={"c": "beta"},
    searched={
        "gated_silu": (False, True),
        "k_groups": (1, 2, 4),
        "tile_k": (64, 32, 128),
        "splits": _split_counts,
    },
)
