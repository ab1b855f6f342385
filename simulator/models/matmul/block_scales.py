"""The scales that MX and NVFP4 instructions take: one for each 16 or 32 elements of a row."""

from dataclasses import replace
from typing import Literal

import numpy as np

from zeroulp.simulator.architectures import Kind, tensor_core
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.matrices import ceil_div, shape_text
from zeroulp.simulator.models.codes import as_format
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.storage import Granularity

ScaleDtype = Literal["e8m0", "e4m3"]

MX_SCALES = {"scale_a scale_b scale_dtype": ("e8m0", "e4m3")}
MX_SCALINGS = {"block32": Granularity(1, 1, 32, "e8m0"), "block16": Granularity(1, 1, 16)}

_SCHEMES: dict[tuple[str, int], tuple[Kind, ...]] = {
    ("e8m0", 32): ("mxf4", "mxf8f6f4"),
    ("e8m0", 16): ("mxf4",),
    ("e4m3", 16): ("mxf4",),
}
"""For each format and block length, the kinds of instruction that take it."""


def block_scaled(
    steps: Gemm,
    a: Array,
    b: Array,
    scale_a: Array | None,
    scale_b: Array | None,
    scale_dtype: ScaleDtype | None,
    kind: Kind | None,
) -> Product:
    """The product in which the tensor core applies these scales. Their shapes tell the block's length."""
    if scale_a is None or scale_b is None:
        raise InputError("block scales need both scale_a and scale_b")
    u, v = np.asarray(scale_a), np.asarray(scale_b)
    if scale_dtype is not None:
        u, v = as_format("scale_a", u, scale_dtype), as_format("scale_b", v, scale_dtype)
    if u.dtype != v.dtype or not (blocks := [block for name, block in _SCHEMES if name == type_name(u)]):
        raise InputError(
            f"scale_a is {type_name(u)} and scale_b is {type_name(v)}, but both must be e8m0, or e4m3; "
            "for integer codes, name their format with scale_dtype"
        )
    shapes = {block: [[len(x), ceil_div(x.shape[1], block)] for x in (a, b)] for block in blocks}
    block = next((block for block in blocks if [list(u.shape), list(v.shape)] == shapes[block]), None)
    if block is None:
        choices = ", or ".join(f"{x} and {y} (blocks of {block})" for block, (x, y) in shapes.items())
        raise InputError(
            f"scale_a is {shape_text(u)} and scale_b is {shape_text(v)}, but in {type_name(u)} they must be "
            f"{choices}; if they are in tiles of 128×4, set scale_a_layout and scale_b_layout to 128x4"
        )
    kinds = _SCHEMES[type_name(u), block]
    if kind not in (None, *kinds):
        raise InputError(f"kind {kind} takes only e8m0 scales for blocks of 32; use mxf4, or leave kind out")
    steps = replace(steps, kinds=(kind,) if kind else kinds, scaling=Granularity(1, 1, block))
    tensor_core(a, b, steps.arch, steps.instruction, steps.accumulator, steps.kinds)
    return Product(steps, {"a": a, "b": b, "scale_a": u, "scale_b": v})
