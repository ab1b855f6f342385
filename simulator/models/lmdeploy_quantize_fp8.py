"""LMDeploy's FP8 quantisers for activations and weights."""

from typing import Any, NamedTuple

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import E4M3, Array, round_to, type_name, widen
from zeroulp.simulator.models.matrices import SCALE_BLOCK, ceil_div, require_format, shape_text
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle, get_oracle
from zeroulp.simulator.special_functions import rcp


class Quantized(NamedTuple):
    out: Array
    out_scale: Array


@checked
def lmdeploy_quantize_fp8(
    x: Array, *, block: tuple[int, int] = (1, 128), arch: str = "hopper", oracle: str | Oracle = "auto"
) -> Quantized:
    """e4m3 codes, and a float32 scale for each 1×128 or 128×128 block of an f16 or bf16 matrix.

    For 128×128 the factor is narrowed to the input's type, as in the original. In f16 it then overflows for a
    block whose largest magnitude is under about 0.0068, and the block becomes ±448 and NaN.
    """
    require_format("x", x, "f16", "bf16")
    if x.ndim != 2 or block not in ((1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK)):
        raise InputError(
            f"x is {shape_text(x)} and block is {list(block)}; use a matrix, and [1, 128] or [128, 128]"
        )
    form, height = get_oracle(oracle), block[0]
    codes = np.empty(x.shape, E4M3.dtype)
    scales = np.empty((ceil_div(len(x), height), ceil_div(x.shape[1], SCALE_BLOCK)), np.float32)
    for row in range(0, len(x) if x.size else 0, SCALE_BLOCK):
        values = x[row : row + SCALE_BLOCK].astype(np.float32)
        top = _largest(values, height)
        inverse = form.mul(448.0, rcp(top), ftz=True)
        if height > 1:
            inverse = round_to(inverse, type_name(x)).astype(np.float32)
        scales[row // height :][: len(top)] = form.mul(top, rcp(448.0), ftz=True)
        spread = inverse.repeat(SCALE_BLOCK, axis=1)[:, : x.shape[1]]
        codes[row : row + SCALE_BLOCK] = round_to(form.mul(values, spread, ftz=True), E4M3, saturate=True)
    return Quantized(codes, scales)


def _largest(values: Array, height: int) -> Array:
    """Each block's largest magnitude, passing over NaN, and at least 1e-8."""
    top = np.where(np.isnan(values), 0, np.abs(values))
    for axis, size in enumerate((height, SCALE_BLOCK)):
        top = np.maximum.reduceat(top, np.arange(0, top.shape[axis], size), axis)
    return np.asarray(np.maximum(top, np.float32(1e-8)))


def lmdeploy_quantize_fp8_float64(x: Array, *, block: tuple[int, int] = (1, 128), **_: Any) -> Array:
    values = widen(x)
    top = _largest(values, block[0]).repeat(block[0], 0).repeat(SCALE_BLOCK, 1)[: len(x), : x.shape[1]]
    with np.errstate(invalid="ignore"):
        return np.asarray(values * 448 / top)
