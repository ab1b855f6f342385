"""`cvt`: between integers and floats of every width."""

from dataclasses import replace

from zeroulp.simulator.formats import F16, FORMATS, TF32, Format
from zeroulp.simulator.ptx.forms import FLOATS, INTEGERS, TYPES, Definition, Form
from zeroulp.simulator.ptx.jit.values import (
    F32,
    F64,
    S32,
    S64,
    U8,
    U16,
    U32,
    U64,
    Type,
    Value,
    clip,
    constant,
    intrinsic,
    maximum,
    select,
)
from zeroulp.simulator.ptx.operands import FormError
from zeroulp.simulator.ptx.rounding import (
    MODES,
    FloatType,
    flushed,
    is_nan,
    narrowed,
    rounded,
    saturated,
    to_odd_f32,
    widened,
    with_gpu_nan,
)

_WHOLE_NUMBERS = ("u8", "s8", *INTEGERS)
_TO_WHOLE = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_FP8_PAIRS = ("e4m3x2", "e5m2x2")
_F64 = replace(FORMATS["f32"], name="f64", exponent_bits=11, fraction_bits=52)
"""Only for the widths of its fields."""


def _as_f32(x: Value) -> Value:
    return _from_u64(x, F32) if x.type == U64 else x.to(F32)


def _as_f64(x: Value) -> Value:
    return _from_u64(x, F64) if x.type == U64 else x.to(F64)


def _from_u64(x: Value, type: Type) -> Value:
    """With one rounding, in any mode: the lowest bit stands for all that the halving drops."""
    is_large = x.view(S64) < 0
    half = select(is_large, x >> 1 | x & 1, x).view(S64).to(type)
    return abs(select(is_large, half + half, half))  # LLVM's own steps would give -0 when rounding down


def _between_integers(form: Form, target: Type, source: Type) -> None:
    if form.flag("sat"):
        bounds = max(target.least, source.least), min(target.greatest, source.greatest)
        form.apply(lambda x: clip(x, *bounds).to(target), source)
    else:
        form.apply(lambda x: x.to(target), source)


def _from_integer(form: Form, target: FloatType, source: Type) -> None:
    mode, saturates = form.choice(MODES), form.flag("sat")
    form.ignore("ftz")

    def result(x: Value) -> Value:
        x = x if source.bits == 64 else x.to(S64 if source == U32 else S32)
        if not target.half:
            y = rounded(mode, _as_f32 if target.held == F32 else _as_f64, target.held, x)
            return saturated(y) if saturates else y
        if source.bits == 64:  # a large value keeps a sticky bit for its lowest twelve, and then is exact
            sticky = x & ~0xFFF | (x & 0xFFF != 0).to(x.type) << 11
            x = select((x >> 52 == 0) | (x >> 52 == -1), x, sticky)
        y = to_odd_f32(_as_f64(x))
        return narrowed(saturated(y) if saturates else y, target.half, mode)

    form.apply(result, source)


def _to_integer(form: Form, target: Type, source: FloatType) -> None:
    """It saturates. NaN gives 0, but only the top bit where either type has 64 bits."""
    to_whole, ftz = _TO_WHOLE[form.choice(_TO_WHOLE)], form.flag("ftz")
    form.ignore("sat")

    def result(held: Value) -> Value:
        x = intrinsic(to_whole, source.values(held, ftz=ftz and not source.half))
        too_large = x >= float(target.greatest + 1)
        fitting = select(too_large, 0, maximum(x, float(target.least))).to(target)
        of_nan = 1 << target.bits - 1 if 64 in (target.bits, source.held.bits) else 0
        return select(is_nan(x), of_nan, select(too_large, target.greatest, fitting))

    form.apply(result, source.held)


def _nan_as(code: Value, source: Format, target: Format) -> Value:
    """To or from float64 a NaN keeps its sign and the top of its fraction, and is made quiet."""
    code = code.to(U64)
    fraction = code << 64 - source.fraction_bits >> 64 - target.fraction_bits
    quiet = (1 << target.exponent_bits + 1) - 1 << target.fraction_bits - 1
    return code >> source.width_bits - 1 << target.width_bits - 1 | quiet | fraction


def _between_floats(form: Form, target_name: str, source_name: str) -> None:
    target, source = FloatType.named(target_name), FloatType.named(source_name)
    if target == source and not target.half and not form.modifiers:
        form.apply(lambda x: x, source.held)
        return
    mode, ftz, saturates = form.option((*MODES, *_TO_WHOLE), "rn"), form.flag("ftz"), form.flag("sat")
    is_relu, is_finite = (bool(target.half) and form.flag(name) for name in ("relu", "satfinite"))
    is_shift = (target_name, source_name, ftz, saturates) == ("f32", "bf16", False, False)

    def one(held: Value) -> Value:
        x = source.values(held, ftz=ftz and source.held == F32 and target.half != F16)
        x = intrinsic(_TO_WHOLE[mode], x) if mode in _TO_WHOLE else x
        x = select(is_nan(x), x, maximum(x, 0)) if is_relu else saturated(x) if saturates else x
        direction = mode if mode in MODES else "rn"
        if target.half:
            code = narrowed(to_odd_f32(x), target.half, direction, saturate=is_finite)
            return (
                select(is_nan(x), _nan_as(x.code, _F64, target.half).to(U32), code) if x.type == F64 else code
            )
        if target.held == F64 and source.half == F16:
            return select(is_nan(x), _nan_as(held, F16, _F64), x.to(F64).code)
        if target.held == F64:
            x = with_gpu_nan(x) if ftz else x
            return with_gpu_nan(x.to(F64), x.to(F64))
        y = rounded(direction, _as_f32, F32, x) if x.type == F64 else x
        y = flushed(y) if ftz else y
        return y if is_shift or x.type == F64 else with_gpu_nan(y)

    if target_name.endswith("x2"):
        form.apply(lambda high, low: one(high) << 16 | one(low), source.held, source.held)
    else:
        form.apply(one, source.held)


def _to_fp8(form: Form, name: str, source_name: str) -> None:
    form.choice(["rn"])
    form.choice(["satfinite"])
    fmt, is_relu = FORMATS[name.removesuffix("x2")], form.flag("relu")

    def codes(x: Value) -> Value:
        return narrowed(select(is_nan(x), x, maximum(x, 0)) if is_relu else x, fmt, saturate=True)

    if source_name == "f32":
        form.apply(lambda high, low: codes(high) << 8 | codes(low), F32, F32)
    else:
        form.apply(lambda pair: codes(widened(pair.view(U16), F16)).to(U8).view(U16), U32)


def _from_fp8(form: Form, name: str) -> None:
    form.choice(["rn"])
    fmt, is_relu = FORMATS[name.removesuffix("x2")], form.flag("relu")

    def result(pair: Value) -> Value:
        x = widened(pair.view(U8), fmt)
        return FloatType.named("f16x2").holding(select(is_nan(x), x, maximum(x, 0)) if is_relu else x)

    form.apply(result, U16)


def _to_tf32(form: Form) -> None:
    mode, is_relu, is_finite = form.choice(("rna", "rn", "rz")), form.flag("relu"), form.flag("satfinite")

    def result(x: Value) -> Value:
        x = select(is_nan(x), x, maximum(x, 0)) if is_relu else x
        code = narrowed(x, TF32, mode, saturate=is_finite) << 13
        # `rna` is done in integers, which cut a NaN, and with `satfinite` step it down as they do infinity.
        return select(is_nan(x), (x.code & -1 << 13) - (is_finite << 13), code) if mode == "rna" else code

    form.apply(result, F32)


def _convert(form: Form) -> None:
    target, source = form.choice(TYPES), form.choice(TYPES)
    scalars = [name for name in FLOATS if not name.endswith("x2")]
    if target in _WHOLE_NUMBERS and source in _WHOLE_NUMBERS:
        _between_integers(form, TYPES[target], TYPES[source])
    elif target in scalars and source in _WHOLE_NUMBERS:
        _from_integer(form, FloatType.named(target), TYPES[source])
    elif target in _WHOLE_NUMBERS and source in scalars:
        _to_integer(form, TYPES[target], FloatType.named(source))
    elif target in FLOATS and source in scalars:
        _between_floats(form, target, source)
    elif target in _FP8_PAIRS and source in ("f32", "f16x2"):
        _to_fp8(form, target, source)
    elif target == "f16x2" and source in _FP8_PAIRS:
        _from_fp8(form, source)
    elif (target, source) == ("tf32", "f32"):
        _to_tf32(form)
    else:
        raise FormError(f"there is no conversion from {source} to {target}")


def _pack(form: Form) -> None:
    form.choice(["sat"])
    name = form.choice([f"{kind}{bits}" for kind in "us" for bits in (2, 4, 8, 16)])
    field, source = Type("s" if name[0] == "s" else "u", int(name[1:])), form.type(["s32"])

    def result(high: Value, low: Value, rest: Value | None = None) -> Value:
        total = rest if rest is not None else constant(0, U32)
        for x in (high, low):
            total = total << field.bits | clip(x, field.least, field.greatest).code & (1 << field.bits) - 1
        return total

    form.apply(result, source, source, *([] if field.bits == 16 else [form.type(["b32"])]))


TABLE = [Definition("cvt", _convert), Definition("cvt.pack", _pack)]
