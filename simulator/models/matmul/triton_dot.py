"""A loop over Triton's `tl.dot`, as measured with Triton 3.6 on H100."""

from dataclasses import replace
from typing import Unpack

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import product_shape, require_format
from zeroulp.simulator.models.coverage import HOPPERS_LIBRARY
from zeroulp.simulator.models.matmul.family import Options, product_model, product_storage, runs_product
from zeroulp.simulator.models.matmul.gemm import OutDtype
from zeroulp.simulator.models.matmul.product import Product, whole_steps
from zeroulp.simulator.models.matmul.scales import dense_product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.models.storage import FP8, HALVES

_WGMMA_ROWS = 64


@runs_product(HOPPERS_LIBRARY)
def triton_dot(
    a: Array,
    b: Array,
    *,
    out_dtype: OutDtype = "f32",
    max_num_imprecise_acc: int | None = None,
    block_m: int = _WGMMA_ROWS,
    arch: str = "hopper",
    **_: Unpack[Options],
) -> Product:
    """`total = tl.dot(x, y, total)` over K, with a float32 total. `block_m` is the height of its tiles."""
    product_shape(a, b)
    require_format("a", a, *FP8, *HALVES)
    require_format("b", b, *FP8, *HALVES)
    if block_m < 1 or (max_num_imprecise_acc or 0) % 32:
        raise InputError("block_m must be positive, and max_num_imprecise_acc a multiple of 32")
    product = dense_product(Gemm(out_dtype, arch), a, b)
    if a.itemsize > 1:
        return product
    if block_m < _WGMMA_ROWS:
        return replace(product, steps=replace(product.steps, as_operand=_widened))
    return replace(product, steps=replace(product.steps, promote_every=max_num_imprecise_acc or None))


def _widened(x: Array) -> Array:
    """FP8 as f16 for `mma.sync`. Of each 32 values, one step takes the even pairs, and the next the odd."""
    padded = np.pad(x.astype(np.float16), ((0, 0), (0, -x.shape[1] % 32)))
    return padded.reshape(len(x), padded.shape[1] // 32, 8, 2, 2).swapaxes(2, 3).reshape(padded.shape)


def _intervals(problem: Problem) -> list[int | None]:
    product: Product = problem.plan
    return whole_steps(problem) if product.operands["a"].itemsize == 1 else [None]


MODEL = product_model(
    "triton.dot",
    triton_dot,
    product_storage({"a": (*FP8, *HALVES), "b": (*FP8, *HALVES)}, library_takes_kn=True),
    searched={"block_m": (_WGMMA_ROWS, 16), "max_num_imprecise_acc": _intervals},
    other_names=("tl.dot", "triton.language.dot"),
)
