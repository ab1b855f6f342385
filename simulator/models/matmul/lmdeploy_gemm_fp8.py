"""LMDeploy's block-scaled FP8 GEMM (GemmUniversalSm90_v5), whose bits our own kernel gives too."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.coverage import Coverage
from zeroulp.simulator.models.matmul.gemm import gemm, gemm_float64
from zeroulp.simulator.models.matrices import (
    Selection,
    as_float32,
    group_bounds,
    new_output,
    product_shape,
    require_format,
    select,
    shape_text,
)
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle

_ARCHITECTURES = Coverage(("hopper",), "the kernel exists only for Hopper")


@checked(_ARCHITECTURES)
def lmdeploy_gemm_fp8(
    a: Array,
    b: Array,
    scale_a: ArrayLike,
    scale_b: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    out_dtype: Literal["bf16", "f32"] = "bf16",
    arch: str = "hopper",
    rows: Selection = None,
    cols: Selection = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """Block-scaled e4m3 GEMM, dense or grouped: acc = fma(scale_a·scale_b, chain, acc) for each 128 of K.

    The arithmetic flushes subnormals. With `offsets`, group g owns rows offsets[g] to offsets[g + 1] - 1,
    and `b` and `scale_b` lead with a group axis.
    """
    require_format("a", a, "e4m3")
    require_format("b", b, "e4m3")
    dense = partial(gemm, out_dtype=out_dtype, scaling="block", ftz=True, arch=arch, oracle=oracle)
    empty = partial(new_output, out_dtype=out_dtype)
    return _by_group(dense, empty, a, b, scale_a, scale_b, offsets, rows, cols)


def lmdeploy_gemm_fp8_float64(
    a: Array,
    b: Array,
    scale_a: ArrayLike,
    scale_b: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    rows: Selection = None,
    cols: Selection = None,
    **_: object,
) -> Array:
    dense = partial(gemm_float64, scaling="block")
    return _by_group(dense, lambda m, n: np.empty((m, n)), a, b, scale_a, scale_b, offsets, rows, cols)


def _by_group(
    dense: Callable[..., Array],
    empty: Callable[[int, int], Array],
    a: Array,
    b: Array,
    scale_a: ArrayLike,
    scale_b: ArrayLike,
    offsets: ArrayLike | None,
    rows: Selection,
    cols: Selection,
) -> Array:
    u, v = as_float32("scale_a", scale_a), as_float32("scale_b", scale_b)
    if offsets is None:
        if b.ndim == 3:
            raise InputError(f"b is {shape_text(b)}, with a group axis; give offsets too, or b as [N, K]")
        return dense(a, b, u, v, rows=rows, cols=cols)
    if b.ndim != 3 or v.ndim != 3 or len(b) != len(v) or not len(b):
        raise InputError(
            f"b is {shape_text(b)} and scale_b is {shape_text(v)}, "
            "but with offsets both must have three axes and lead with the same number of groups"
        )
    m, n, _ = product_shape(a, b[0])
    row_index, col_index = select("rows", rows, m), select("cols", cols, n)
    owner = np.searchsorted(group_bounds(offsets, len(b), m), row_index, side="right") - 1
    out = empty(len(row_index), len(col_index))
    for group in np.unique(owner):
        owned = owner == group
        out[owned] = dense(a, b[group], u, v[group], rows=row_index[owned], cols=col_index)
    return out
