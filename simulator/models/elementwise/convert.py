"""Conversions between number formats."""

from dataclasses import dataclass, replace
from typing import Literal, Unpack

import numpy as np

from zeroulp.simulator.arithmetic.tensor_core import TF32_IGNORED_BITS
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import (
    F32,
    FORMATS,
    TF32,
    Array,
    Direction,
    Format,
    FormatName,
    bits,
    round_stochastically,
    round_toward,
    type_name,
    widen,
)
from zeroulp.simulator.matrices import shape_text
from zeroulp.simulator.models.blockwise import Blockwise
from zeroulp.simulator.models.coverage import ALL, Coverage
from zeroulp.simulator.models.model import Model, Outline
from zeroulp.simulator.models.plans import OracleOption, planner, runs_plan
from zeroulp.simulator.oracles import Oracle
from zeroulp.simulator.trace import Index, Trace

_ARCHITECTURES = Coverage(ALL, "the roundings are those that PTX defines, measured on H100")


@dataclass(frozen=True)
class Rounding:
    fmt: Format
    saturate: bool
    direction: Direction = "rn"

    def outline(self, x: Array) -> Outline:
        return {"out": (x.shape, self.fmt.dtype)}

    def run(self, x: Array, form: Oracle) -> Array:
        if self.fmt is TF32:
            return self._to_tf32(x)
        if self.direction == "rn":
            return form.round_to(x, self.fmt.name, saturate=self.saturate)
        return round_toward(x, self.fmt, self.direction, saturate=self.saturate)

    def _to_tf32(self, x: Array) -> Array:
        codes = bits(round_toward(x, TF32, self.direction, saturate=self.saturate))
        if self.direction == "rna":  # it is done in integers, which cut a NaN and step it down as infinity
            with np.errstate(all="ignore"):
                cut = (bits(x.astype(np.float32)) >> TF32_IGNORED_BITS) - np.uint32(self.saturate)
            codes = np.where(np.isnan(x), cut, codes)
        return np.asarray(codes << TF32_IGNORED_BITS).view(np.float32)


@dataclass(frozen=True)
class StochasticRounding:
    fmt: Format
    saturate: bool
    random: Array
    """A number for each element."""

    def outline(self, x: Array) -> Outline:
        return {"out": (x.shape, self.fmt.dtype)}

    def run(self, x: Array, form: Oracle) -> Array:
        return round_stochastically(x, self.fmt, self.random, _random_bits(self.fmt), saturate=self.saturate)


@dataclass(frozen=True)
class _Stochastic(Blockwise[Array]):
    """A traced element keeps its own random number."""

    steps: StochasticRounding

    def trace(self, index: Index) -> Trace:
        steps = replace(self.steps, random=np.asarray(self.steps.random[index]))
        return Blockwise(steps, self.x, self.block).trace(index)


def _random_bits(fmt: Format) -> int:
    return min(F32.fraction_bits - fmt.fraction_bits, 16)


def _reversed16(x: Array) -> Array:
    return np.asarray(sum((x >> bit & 1) << 15 - bit for bit in range(16)))


def _dealt_out(words: Array, fmt: Format) -> Array:
    """The numbers that `cvt.rs` makes of its words, for the elements of a register from the lowest up."""
    low, high = words & 0xFFFF, words >> 16
    if fmt.width_bits == 4:
        low, high = (high & 0xFF) << 8 | low & 0xFF, high & 0xFF00 | low >> 8
    each = (low, high) if fmt.width_bits == 16 else (low, _reversed16(low), high, _reversed16(high))
    return np.stack(each, axis=-1).reshape(*words.shape[:-1], -1) & (1 << _random_bits(fmt)) - 1


def _random_numbers(random: Array | None, x: Array, fmt: Format) -> Array:
    if not fmt.signed or fmt.dtype == np.float32:
        raise InputError(f"rounding=rs gives signed formats of 16 bits or fewer, but not {fmt.name}")
    width, share = _random_bits(fmt), 2 if fmt.width_bits == 16 else 4
    advice = f"give a number of {width} bits for each element of x, or a 32-bit word for each {share}"
    if random is None:
        raise InputError(f"rounding=rs needs the tensor random; {advice}")
    if (random := np.asarray(random)).dtype.kind in "iu":
        numbers = bits(random).astype(np.int64)
        if random.shape == x.shape and not (numbers >> width).any():
            return numbers
        if random.itemsize == 4 and random.ndim and (*random.shape[:-1], random.shape[-1] * share) == x.shape:
            return _dealt_out(numbers, fmt)
    raise InputError(f"random is {type_name(random)} {shape_text(random)}, and does not fit; {advice}")


@runs_plan(_ARCHITECTURES)
def convert(
    x: Array,
    random: Array | None = None,
    *,
    out_dtype: Literal[FormatName, "tf32"],
    rounding: Literal[Direction, "rs"] = "rn",
    saturate: bool | None = None,
    arch: str = "hopper",
    **_: Unpack[OracleOption],
) -> Blockwise[Array]:
    """Each value rounded once to another format, as by `cvt` where PTX has that.

    By default, as on the GPU, formats of 8 bits or fewer saturate and wider ones do not.
    """
    fmt, x = TF32 if out_dtype == TF32.name else FORMATS[out_dtype], np.asarray(x)
    if saturate is None:
        saturate = fmt.width_bits <= 8
    widen(x.flat[:1])  # refuses a type that holds no real numbers
    block = (1,) * x.ndim
    if rounding == "rs":
        return _Stochastic(StochasticRounding(fmt, saturate, _random_numbers(random, x, fmt)), x, block)
    if random is not None:
        raise InputError("random is for stochastic rounding; set rounding to rs, or leave it out")
    return Blockwise(Rounding(fmt, saturate, rounding), x, block)


def convert_float64(x: Array, **_: object) -> Array:
    return widen(x)


MODEL = Model(
    "convert",
    convert,
    convert_float64,
    family="conversion",
    plan=planner(convert),
    searched={"saturate": (False, True), "rounding": ("rn", "rz", "rp", "rm", "rna", "rs")},
)
