"""LMDeploy's KV-cache quantiser and dequantiser, with a scale and a zero for each token and head.

u8 and u4 are measured. The original does not compile with e4m3 and e2m1, so their arithmetic is ours:
the same, but with the zero at the middle of the row's range, since their codes are signed.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Unpack, get_args

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import FORMATS, Array, Format, bits, get_format, round_to, type_name, widen
from zeroulp.simulator.matrices import require_format, require_shape, shape_text
from zeroulp.simulator.models.blockwise import Blockwise
from zeroulp.simulator.models.codes import as_format
from zeroulp.simulator.models.coverage import HOPPERS_SFU
from zeroulp.simulator.models.model import Model, Outline
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.models.plans import OracleOption, planner, runs_plan
from zeroulp.simulator.models.storage import HALVES, Storage
from zeroulp.simulator.oracles import Oracle, get_oracle

CodeFormat = Literal["u8", "u4", "e4m3", "e2m1"]
_SPAN = {"u8": 255, "u4": 15, "e4m3": 896, "e2m1": 12}  # from the lowest code's value to the highest's
_CHUNK_ELEMENTS = 1 << 18


class QuantizedKv(NamedTuple):
    out: Array
    out_scale: Array
    out_zero: Array


@dataclass(frozen=True)
class KvSteps:
    fmt: Format
    code_format: Format
    span: int

    def extremes(self, x: Array) -> tuple[Array, Array]:
        return _lowest(x), -_lowest(-x)

    def normalised(self, x: Array, scale: Array, zero: Array, form: Oracle) -> Array:
        inverse = round_to(form.sfu("rcp.approx.ftz", scale.astype(np.float32)), self.fmt)
        y = form.fma16(form.fma16(zero[..., None], -1.0, x, self.fmt), inverse[..., None], -0.0, self.fmt)
        return np.where(np.isnan(y), 0, y)

    def scaled(self, x: Array, form: Oracle) -> QuantizedKv:
        """The outputs for float32 x, before `out` is rounded to codes."""
        low, high = self.extremes(x)
        scale = round_to(form.mul(form.add(high, -low, ftz=True), 1 / self.span, ftz=True), self.fmt)
        zero = form.fma(high, 0.5, form.mul(low, 0.5, ftz=True), ftz=True) if self.code_format.signed else low
        zero = round_to(zero, self.fmt)
        return QuantizedKv(self.normalised(x, scale, zero, form), scale, zero)

    def outline(self, x: Array) -> Outline:
        by_row = x.shape[:2], x.dtype
        return {"out": (x.shape, self.code_format.dtype), "out_scale": by_row, "out_zero": by_row}

    def run(self, x: Array, form: Oracle) -> QuantizedKv:
        codes, scales, zeros = (np.empty(*output) for output in self.outline(x).values())
        stride = max(_CHUNK_ELEMENTS // max(x.shape[1] * x.shape[2], 1), 1)
        for start in range(0, len(x), stride):
            tokens = slice(start, start + stride)
            values, scales[tokens], zeros[tokens] = self.scaled(x[tokens].astype(np.float32), form)
            codes[tokens] = form.round_to(values, self.code_format, saturate=True)
        return QuantizedKv(codes, scales, zeros)


@runs_plan(HOPPERS_SFU)
def lmdeploy_quantize_kv(
    x: Array, *, kv_format: CodeFormat, arch: str = "hopper", **_: Unpack[OracleOption]
) -> Blockwise[QuantizedKv]:
    """Codes for f16 or bf16 x [tokens, H, D], and a scale and zero of its type for each row of D.

    In f16 a scale of 2^-16 or less has no finite reciprocal, and the row collapses to its extreme codes.
    """
    require_format("x", x, "f16", "bf16")
    if x.ndim != 3 or not x.shape[2]:
        raise InputError(f"x is {shape_text(x)}, but must be [tokens, heads, D]")
    steps = KvSteps(get_format(x.dtype), FORMATS[kv_format], _SPAN[kv_format])
    return Blockwise(steps, x, (1, 1, x.shape[2]))


def _lowest(x: Array) -> Array:
    """Each row's minimum, passing over NaN, with -0 below +0."""
    low = np.fmin.reduce(x, axis=-1)
    has_minus_zero = (bits(x) == 0x80000000).any(axis=-1)
    return np.where(low == 0, np.where(has_minus_zero, np.float32(-0.0), np.float32(0)), low)


def typed_codes(
    names: tuple[str, str, str], codes: Array, scale: Array, zero: Array, kv_format: str, fmt: Format
) -> Array:
    """The codes with their true type, once they and their scales and zeros are checked."""
    for name, x in zip(names[1:], (scale, zero), strict=True):
        require_format(name, x, fmt.name)
        require_shape(name, x, codes.shape[:-1])
    return as_format(names[0], codes, kv_format)


def restore(codes: Array, scale: Array, zero: Array, form: Oracle) -> Array:
    """code·scale + zero, fused and rounded to the scale's type, as float32."""
    rows = codes.reshape(-1, codes.shape[-1]), scale.reshape(-1, 1), zero.reshape(-1, 1)
    return form.fma16(*rows, get_format(scale.dtype)).reshape(codes.shape)


@checked(HOPPERS_SFU)
def dequantize_kv(
    codes: Array, scale: Array, zero: Array, *, kv_format: CodeFormat, oracle: str | Oracle = "auto"
) -> Array:
    """The values that attention reads from a quantised cache, in the type of `scale`."""
    require_format("scale", scale, "f16", "bf16")
    fmt = get_format(scale.dtype)
    codes = typed_codes(("codes", "scale", "zero"), codes, scale, zero, kv_format, fmt)
    return round_to(restore(codes, scale, zero, get_oracle(oracle)), fmt)


def lmdeploy_quantize_kv_float64(x: Array, *, kv_format: CodeFormat, **_: Any) -> Array:
    values = widen(x)
    low, high = values.min(axis=-1, keepdims=True), values.max(axis=-1, keepdims=True)
    with np.errstate(all="ignore"):
        zero = (low + high) / 2 if FORMATS[kv_format].signed else low
        return np.asarray((values - zero) * _SPAN[kv_format] / (high - low))


def _hazards(x: Array, *, predicted: dict[str, Array], **_: Any) -> list[str]:
    return collapse_warnings("x", predicted["out"], predicted["out_scale"]) if type_name(x) == "f16" else []


def collapse_warnings(name: str, codes: Array, scale: Array) -> list[str]:
    """A constant row has a scale of 0 too, but all its codes are 0 and it comes back exactly."""
    if count := np.count_nonzero(bits(codes)[np.abs(scale) <= 2.0**-16].any(axis=-1)):
        return [
            f"warning: {count} rows of {name} are too narrow for an f16 scale, "
            "and collapse to the extreme codes; use bf16"
        ]
    return []


MODEL = Model(
    "lmdeploy.quantize_kv",
    lmdeploy_quantize_kv,
    lmdeploy_quantize_kv_float64,
    ("out", "out_scale", "out_zero"),
    hazards=_hazards,
    storage=Storage({"x": HALVES}, {"x": 3}),
    family="quantise_kv",
    plan=planner(lmdeploy_quantize_kv),
    searched={"kv_format": get_args(CodeFormat)},
)
