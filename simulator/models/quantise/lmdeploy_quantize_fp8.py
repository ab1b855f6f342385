"""LMDeploy's FP8 quantisers for activations and weights."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from zeroulp.simulator.arithmetic.special_functions import rcp
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import E4M3, Array, round_to, type_name, widen
from zeroulp.simulator.matrices import SCALE_BLOCK, ceil_div, require_format, shape_text
from zeroulp.simulator.models.blockwise import Blockwise
from zeroulp.simulator.models.coverage import HOPPERS_SFU
from zeroulp.simulator.models.model import Model, Outline
from zeroulp.simulator.models.plans import OracleOption, planner, runs_plan
from zeroulp.simulator.models.quantise.steps import Quantized
from zeroulp.simulator.models.storage import HALVES, Storage
from zeroulp.simulator.oracles import Oracle


@dataclass(frozen=True)
class Fp8Steps:
    """For blocks of `height` rows."""

    height: int
    factor_format: str
    floor: float = 1e-8
    largest: float = 448.0

    def extremes(self, x: Array) -> Array:
        """Each block's largest magnitude, passing over NaN."""
        top = np.where(np.isnan(x), 0, np.abs(x))
        for axis, size in enumerate((self.height, SCALE_BLOCK)):
            top = np.maximum.reduceat(top, np.arange(0, top.shape[axis], size), axis)
        return np.asarray(np.maximum(top, np.float32(self.floor)))

    def scale_and_factor(self, top: Array, form: Oracle) -> tuple[Array, Array]:
        return form.mul(top, rcp(self.largest), ftz=True), form.mul(self.largest, rcp(top), ftz=True)

    def spread(self, by_block: Array, shape: tuple[int, ...]) -> Array:
        return by_block.repeat(self.height, 0).repeat(SCALE_BLOCK, 1)[: shape[0], : shape[1]]

    def scaled(self, x: Array, form: Oracle) -> Quantized:
        """The outputs for float32 x, before `out` is rounded to codes."""
        scale, factor = self.scale_and_factor(self.extremes(x), form)
        if self.height > 1:
            factor = round_to(factor, self.factor_format).astype(np.float32)
        return Quantized(form.mul(x, self.spread(factor, x.shape), ftz=True), scale)

    def outline(self, x: Array) -> Outline:
        blocks = ceil_div(len(x), self.height), ceil_div(x.shape[1], SCALE_BLOCK)
        return {"out": (x.shape, E4M3.dtype), "out_scale": (blocks, np.dtype(np.float32))}

    def run(self, x: Array, form: Oracle) -> Quantized:
        codes, scales = (np.empty(*output) for output in self.outline(x).values())
        for row in range(0, len(x) if x.size else 0, SCALE_BLOCK):
            values, scale = self.scaled(x[row : row + SCALE_BLOCK].astype(np.float32), form)
            scales[row // self.height :][: len(scale)] = scale
            codes[row : row + SCALE_BLOCK] = form.round_to(values, E4M3, saturate=True)
        return Quantized(codes, scales)


@runs_plan(HOPPERS_SFU)
def lmdeploy_quantize_fp8(
    x: Array, *, block: tuple[int, int] = (1, 128), arch: str = "hopper", **_: Unpack[OracleOption]
) -> Blockwise[Quantized]:
    """e4m3 codes, and a float32 scale for each 1×128 or 128×128 block of an f16 or bf16 matrix.

    For 128×128 the factor is narrowed to the input's type, as in the original. In f16 it then overflows for a
    block whose largest magnitude is under about 0.0068, and the block becomes ±448 and NaN.
    """
    require_format("x", x, "f16", "bf16")
    if x.ndim != 2 or block not in ((1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK)):
        raise InputError(
            f"x is {shape_text(x)} and block is {list(block)}; use a matrix, and [1, 128] or [128, 128]"
        )
    return Blockwise(Fp8Steps(block[0], type_name(x)), x, block)


def lmdeploy_quantize_fp8_float64(x: Array, *, block: tuple[int, int] = (1, 128), **_: Any) -> Array:
    values, steps = widen(x), Fp8Steps(block[0], "f32")
    with np.errstate(invalid="ignore"):
        return np.asarray(values * 448 / steps.spread(steps.extremes(values), x.shape))


MODEL = Model(
    "lmdeploy.quantize_fp8",
    lmdeploy_quantize_fp8,
    lmdeploy_quantize_fp8_float64,
    ("out", "out_scale"),
    storage=Storage({"x": HALVES}, {"x": 2}),
    family="quantise_fp8",
    plan=planner(lmdeploy_quantize_fp8),
    searched={"block": ((1, 128), (128, 128))},
)
