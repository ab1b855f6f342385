"""The steps of a symmetric quantiser. Every recipe of `quantize` is these, with the choices made."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from zeroulp.simulator.arithmetic.float32 import SMALLEST_NORMAL
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import E8M0, F32, FORMATS, Array, bits, largest_value, round_to, round_toward
from zeroulp.simulator.matrices import ceil_div
from zeroulp.simulator.models.model import Outline
from zeroulp.simulator.models.quantise.arithmetic import Arithmetic, Division, NanRule
from zeroulp.simulator.oracles import Oracle

ScaleDtype = Literal["f32", "e8m0", "e4m3"]
ScaleRule = Literal["divide", "multiply", "invert", "factor", "given", "mx_floor", "mx_ceil", "mx_even"]
PowerOfTwo = Literal["no", "up", "log2"]
Application = Literal["divide", "reciprocal", "factor"]
Guard = Literal["none", "unit_scale", "zero_factor", "unit_factor", "finite_factor", "normal_scale"]
TensorRule = Literal["divides_scale", "divides_top", "multiplies_scale", "multiplies_top"]

OF_THE_FACTOR = ("invert", "factor")
"""The rules that start from largest / top."""
OF_THE_EXPONENT = ("mx_floor", "mx_ceil", "mx_even")

_CHUNK_ELEMENTS = 1 << 18
_FRACTION = (1 << F32.fraction_bits) - 1
_ONE, _ZERO, _LARGEST_F32 = np.float32(1), np.float32(0), np.finfo(np.float32).max


class Quantized(NamedTuple):
    out: Array
    out_scale: Array


@dataclass(frozen=True)
class Quantiser:
    """docs/quantisers.md describes each choice. The steps take float32 matrices."""

    block: tuple[int, int] = (1, 128)
    """0 stands for a whole axis."""
    out_dtype: str = "e4m3"
    scale_dtype: ScaleDtype = "f32"
    largest: float | None = None
    floor: float = 0.0
    ceiling: float | None = None
    scale_rule: ScaleRule = "divide"
    scale_floor: float = 0.0
    power_of_two: PowerOfTwo = "no"
    narrow_scale: bool = False
    apply: Application = "divide"
    division: Division = "ieee"
    guard: Guard = "none"
    nan: NanRule = "skip"
    tensor_rule: TensorRule = "divides_scale"
    tensor_scale: float | None = None
    x_format: str = "f32"

    @property
    def top_value(self) -> np.float32:
        """What a block's largest magnitude is scaled to."""
        return np.float32(self.largest or largest_value(FORMATS[self.out_dtype]))

    def sides(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Of a block of this matrix."""
        return self.block[0] or max(shape[0], 1), self.block[1] or max(shape[1], 1)

    def extremes(self, x: Array) -> Array:
        """Each block's largest magnitude, within its floor and ceiling."""
        top = np.abs(x) if self.nan in ("spread", "x86") else np.where(np.isnan(x), _ZERO, np.abs(x))
        for axis, size in reversed([*enumerate(self.sides(x.shape))]):
            if size > 1:
                top = np.maximum.reduceat(top, np.arange(0, top.shape[axis], size), axis)
        top = np.clip(top, np.float32(self.floor), np.float32(self.ceiling or np.inf))
        return self._narrowed(np.where(np.isnan(top), np.float32(np.nan), top))

    def _narrowed(self, x: Array) -> Array:
        if not self.narrow_scale:
            return x
        if self.nan == "x86" and self.x_format != "f32" and np.isnan(x).any():
            raise InputError(
                "x has a NaN, and on a CPU its bits in a 16-bit scale depend on its place; "
                "for a GPU, set nan to spread"
            )
        return np.where(np.isnan(x), x, round_to(x, self.x_format).astype(np.float32))

    def factor(self, top: Array, f: Arithmetic) -> Array:
        """largest / top. With `power_of_two` it is rounded down, so that its scale goes up."""
        factor = f.div(self.top_value, top)
        if self.guard == "unit_scale":
            factor = np.where((top > 0) & np.isfinite(top), np.minimum(factor, _LARGEST_F32), _ONE)
        if self.power_of_two == "log2":
            return _by_logarithm(np.floor, factor)
        if self.power_of_two == "up":
            return np.where(np.isnan(factor), factor, (bits(factor) & ~np.uint32(_FRACTION)).view(np.float32))
        return factor

    def quotient(self, top: Array, f: Arithmetic) -> Array:
        """top / largest, with the tensor's scale if there is one."""
        is_product, given = self.scale_rule == "multiply", self.tensor_scale
        by = _ONE / self.top_value if is_product else self.top_value
        operation = f.mul if is_product else f.div
        if given is None:
            return operation(top, by)
        if self.tensor_rule in ("divides_scale", "multiplies_scale"):
            return (f.div if self.tensor_rule == "divides_scale" else f.mul)(operation(top, by), given)
        if self.tensor_rule == "divides_top":
            return f.div(top, f.mul(self.top_value, given))
        return f.mul(top, operation(given, by))

    def exponent_scale(self, top: Array) -> Array:
        """The MX rules, which work on the bits of top."""
        fmt = FORMATS[self.out_dtype]
        half_a_place = 1 << F32.fraction_bits - fmt.fraction_bits - 1
        added = {"mx_floor": 0, "mx_ceil": _FRACTION, "mx_even": half_a_place}[self.scale_rule]
        field = (bits(top).astype(np.int64) + added) >> F32.fraction_bits
        codes = np.clip(field - (np.frexp(self.top_value)[1] - 1), 0, E8M0.largest_code)
        return np.where(np.isnan(top), top, np.ldexp(_ONE, codes - E8M0.bias))

    def rounded_up(self, scale: Array) -> Array:
        if self.power_of_two == "log2":
            return _by_logarithm(np.ceil, scale)
        if self.power_of_two == "no":
            return scale
        power = round_toward(scale, E8M0, "rp", saturate=True).astype(np.float32)
        return np.where(np.isnan(scale), scale, power)

    def scales(self, top: Array, f: Arithmetic) -> Array:
        """In float32, before they are rounded to their format."""
        if self.scale_rule == "given":
            return np.full_like(top, self.tensor_scale)
        if self.scale_rule in OF_THE_EXPONENT:
            return self.exponent_scale(top)
        if self.scale_rule in OF_THE_FACTOR:
            factor = self.factor(top, f)
            return factor if self.scale_rule == "factor" else f.div(_ONE, factor)
        scale = self._narrowed(self.quotient(top, f))
        if self.guard == "unit_scale":
            scale = np.where(scale == 0, _ONE, scale)
        return self.rounded_up(np.where(scale < self.scale_floor, np.float32(self.scale_floor), scale))

    def divisors(self, scale: Array, f: Arithmetic) -> Array:
        """What a stored scale stands for, with the tensor's."""
        if self.guard == "normal_scale":  # the code is taken for a float32's exponent field
            return np.where(
                np.isnan(scale), np.float32(np.inf), np.maximum(scale, np.float32(SMALLEST_NORMAL))
            )
        if self.tensor_scale is None or self.scale_rule == "given":
            return scale
        if self.tensor_rule in ("divides_scale", "divides_top"):
            return f.mul(scale, self.tensor_scale)
        return f.mul(scale, f.div(_ONE, self.tensor_scale))

    def multipliers(self, top: Array, scale: Array, f: Arithmetic) -> Array:
        if self.apply == "factor":
            factor = self.factor(top, f)
        elif self.scale_rule != "given" and self.tensor_scale and self.tensor_rule == "divides_scale":
            factor = f.div(f.div(_ONE, self.tensor_scale), scale)
        else:
            factor = f.div(_ONE, self.divisors(scale, f))
        if self.guard == "finite_factor":
            return np.asarray(np.minimum(factor, _LARGEST_F32))
        if self.guard in ("zero_factor", "unit_factor"):
            least = 2.0**E8M0.min_exponent if self.scale_dtype == "e8m0" else 0
            return np.where(scale == least, np.float32(self.guard == "unit_factor"), factor)
        return factor

    def spread(self, by_block: Array, shape: tuple[int, ...]) -> Array:
        rows, cols = (np.arange(size) // side for size, side in zip(shape, self.sides(shape), strict=True))
        return by_block if by_block.size == 1 else by_block[rows][:, cols]

    def clamped(self, values: Array) -> Array:
        values = np.where(abs(values) > self.top_value, np.copysign(self.top_value, values), values)
        if self.nan in ("high", "low"):
            return np.where(
                np.isnan(values), self.top_value if self.nan == "high" else -self.top_value, values
            )
        return values

    def scaled(self, x: Array, form: Oracle) -> Quantized:
        """The outputs, before `out` is rounded to codes."""
        f = Arithmetic(form, self.division, self.nan)
        with np.errstate(all="ignore"):
            top = self.extremes(x)
            stored = f.narrow(self.scales(top, f), FORMATS[self.scale_dtype])
            scale = f.widen(stored)
            if self.apply == "divide":
                values = f.div(x, self.spread(self.divisors(scale, f), x.shape))
            else:
                values = f.mul(x, self.spread(self.multipliers(top, scale, f), x.shape))
            return Quantized(self.clamped(values), stored)

    def codes(self, values: Array, form: Oracle) -> Array:
        return Arithmetic(form, self.division, self.nan).narrow(values, FORMATS[self.out_dtype])

    def outline(self, x: Array) -> Outline:
        height, width = self.sides(x.shape[-2:] if x.ndim > 1 else (1, len(x)))
        down = [1] * (x.ndim - 1)
        if down and self.block[0]:
            down = [*x.shape[:-2], ceil_div(x.shape[-2], height)]
        return {
            "out": (x.shape, FORMATS[self.out_dtype].dtype),
            "out_scale": ((*down, ceil_div(x.shape[-1], width)), FORMATS[self.scale_dtype].dtype),
        }

    def run(self, x: Array, form: Oracle) -> Quantized:
        outputs = Quantized(*(np.zeros(*output) for output in self.outline(x).values()))
        if not x.size:
            return outputs
        x, codes, scales = (y.reshape(-1, y.shape[-1]) for y in (x, *outputs))
        height = self.sides(x.shape)[0]
        stride = height * max(_CHUNK_ELEMENTS // (height * x.shape[1]), 1)
        for row in range(0, len(x), stride):
            with np.errstate(invalid="ignore"):  # signalling NaNs
                values, scale = self.scaled(x[row : row + stride].astype(np.float32), form)
            scales[row // height :][: len(scale)] = scale
            codes[row : row + stride] = self.codes(values, form)
        return outputs


def _by_logarithm(whole: np.ufunc, x: Array) -> Array:
    """exp2(whole(log2 x)), where the logarithm is a float32: so a value just above 2^n counts as 2^n."""
    power = np.exp2(whole(np.log2(x, dtype=np.float64).astype(np.float32)), dtype=np.float64)
    return np.where(np.isnan(x), x, power.astype(np.float32))
