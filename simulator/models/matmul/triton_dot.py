"""A loop over Triton's `tl.dot`, as measured with Triton 3.6 on H100."""

from typing import Any

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.coverage import HOPPERS_LIBRARY
from zeroulp.simulator.models.matmul.gemm import OutDtype, gemm
from zeroulp.simulator.models.matrices import Selection, product_shape, require_format
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle

_WGMMA_ROWS = 64


@checked(HOPPERS_LIBRARY)
def triton_dot(
    a: Array,
    b: Array,
    *,
    out_dtype: OutDtype = "f32",
    max_num_imprecise_acc: int | None = None,
    block_m: int = _WGMMA_ROWS,
    arch: str = "hopper",
    rows: Selection = None,
    cols: Selection = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """`total = tl.dot(x, y, total)` over K, with a float32 total. `block_m` is the height of its tiles."""
    a, b, interval = as_gemm(a, b, max_num_imprecise_acc, block_m)
    return gemm(
        a, b, out_dtype=out_dtype, promote_every=interval, arch=arch, rows=rows, cols=cols, oracle=oracle
    )


def as_gemm(
    a: Array, b: Array, max_num_imprecise_acc: int | None = None, block_m: int = _WGMMA_ROWS, **_: Any
) -> tuple[Array, Array, int | None]:
    """The operands and the `promote_every` with which `gemm` gives these bits."""
    product_shape(a, b)
    for name, x in (("a", a), ("b", b)):
        require_format(name, x, "e4m3", "e5m2", "f16", "bf16")
    if block_m < 1 or (max_num_imprecise_acc or 0) % 32:
        raise InputError("block_m must be positive, and max_num_imprecise_acc a multiple of 32")
    if a.itemsize > 1 or b.itemsize > 1:
        return a, b, None
    if block_m < _WGMMA_ROWS:
        return _widened(a), _widened(b), None
    return a, b, max_num_imprecise_acc or None


def _widened(x: Array) -> Array:
    """FP8 as f16 for `mma.sync`. Of each 32 values, one step takes the even pairs, and the next the odd."""
    padded = np.pad(x.astype(np.float16), ((0, 0), (0, -x.shape[1] % 32)))
    return padded.reshape(len(x), padded.shape[1] // 32, 8, 2, 2).swapaxes(2, 3).reshape(padded.shape)
