"""Number formats as records, and the one routine that rounds to all of them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode

Array: TypeAlias = NDArray[Any]
FormatName = Literal[
    "f32", "f16", "bf16", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m3", "e3m2", "e2m1", "e8m0", "u8", "u4"
]
Direction = Literal["rn", "rna", "rz", "rm", "rp"]
"""As in PTX: to the nearest, with ties to even or away from zero; toward zero; down; up."""
NibbleOrder = Literal["low_first", "high_first", "halves", "interleaved"]

_CHUNK_ELEMENTS = 1 << 15  # keeps the temporaries of `round_to` in cache


@dataclass(frozen=True)
class Format:
    """A binary format. An unsigned integer is one with no exponent bits, whose values are all subnormal."""

    name: str
    dtype: np.dtype[Any]
    exponent_bits: int
    fraction_bits: int
    bias: int
    largest_code: int
    infinity_code: int | None = None
    nan_code: int | None = None
    """The NaN that conversions give: NVIDIA's, where the format has several."""
    signed: bool = True
    has_zero: bool = True

    @property
    def sign_bit(self) -> int:
        return self.signed << (self.exponent_bits + self.fraction_bits)

    @property
    def width_bits(self) -> int:
        return self.signed + self.exponent_bits + self.fraction_bits

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value, which subnormals share."""
        return self.has_zero - self.bias


F32 = Format("f32", np.dtype(np.float32), 8, 23, 127, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF)
F16 = Format("f16", np.dtype(np.float16), 5, 10, 15, 0x7BFF, 0x7C00, 0x7FFF)
BF16 = Format("bf16", np.dtype(ml_dtypes.bfloat16), 8, 7, 127, 0x7F7F, 0x7F80, 0x7FFF)
E4M3 = Format("e4m3", np.dtype(ml_dtypes.float8_e4m3fn), 4, 3, 7, 0x7E, nan_code=0x7F)
E5M2 = Format("e5m2", np.dtype(ml_dtypes.float8_e5m2), 5, 2, 15, 0x7B, 0x7C, 0x7F)
E4M3FNUZ = Format("e4m3fnuz", np.dtype(ml_dtypes.float8_e4m3fnuz), 4, 3, 8, 0x7F, nan_code=0x80)
E5M2FNUZ = Format("e5m2fnuz", np.dtype(ml_dtypes.float8_e5m2fnuz), 5, 2, 16, 0x7F, nan_code=0x80)
E2M3 = Format("e2m3", np.dtype(ml_dtypes.float6_e2m3fn), 2, 3, 1, 0x1F)
E3M2 = Format("e3m2", np.dtype(ml_dtypes.float6_e3m2fn), 3, 2, 3, 0x1F)
E2M1 = Format("e2m1", np.dtype(ml_dtypes.float4_e2m1fn), 2, 1, 1, 0x7)
E8M0 = Format(
    "e8m0", np.dtype(ml_dtypes.float8_e8m0fnu), 8, 0, 127, 0xFE, nan_code=0xFF, signed=False, has_zero=False
)
U8 = Format("u8", np.dtype(np.uint8), 0, 8, -7, 0xFF, signed=False)
U4 = Format("u4", np.dtype(ml_dtypes.uint4), 0, 4, -3, 0xF, signed=False)
TF32 = replace(
    F32, name="tf32", fraction_bits=10, largest_code=0x3FBFF, infinity_code=0x3FC00, nan_code=0x3FFFF
)
"""No array has this format. Its codes are the upper 19 bits of a float32."""

FORMATS = {
    f.name: f for f in (F32, F16, BF16, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, E2M3, E3M2, E2M1, E8M0, U8, U4)
}
# Not float8_e4m3, which in ml_dtypes is another format. Nor fp8, fp6, fp4 or float: each names several.
_OTHER_NAMES = {
    F32: "fp32 torch.float",
    F16: "fp16 half",
    E4M3: "e4m3fn fp8_e4m3 fp8_e4m3fn fp8e4m3 f8_e4m3 fp8e4nv float8e4nv",
    E5M2: "fp8_e5m2 fp8e5m2 f8_e5m2 fp8e5 float8e5",
    E4M3FNUZ: "fp8_e4m3fnuz f8_e4m3fnuz fp8e4b8 float8e4b8",
    E5M2FNUZ: "fp8_e5m2fnuz f8_e5m2fnuz fp8e5b16 float8e5b16",
    E2M3: "e2m3fn fp6_e2m3 fp6e2m3 f6_e2m3",
    E3M2: "e3m2fn fp6_e3m2 fp6e3m2 f6_e3m2",
    E2M1: "e2m1fn fp4_e2m1 fp4e2m1",
    E8M0: "e8m0fnu ue8m0 f8_e8m0",
}
_BY_ANY_NAME = {
    name: fmt
    for fmt in FORMATS.values()
    for name in (fmt.name, fmt.dtype.name, *_OTHER_NAMES.get(fmt, "").split())
}
_LIBRARY = re.compile(r"\A(torch|np|numpy|cp|cupy|jnp|tl|ml_dtypes)\.")


def spelt_name(spec: object) -> str:
    """A name or a library's type as text in lower case, without the library's prefix."""
    name = (spec.__name__ if isinstance(spec, type) else str(spec)).strip().lower()
    return name if name in _BY_ANY_NAME else _LIBRARY.sub("", name)


def find_format(spec: object) -> Format | None:
    """The format that a name, a NumPy type or a PyTorch type stands for, if there is one."""
    return spec if isinstance(spec, Format) else _BY_ANY_NAME.get(spelt_name(spec))


def get_format(spec: object) -> Format:
    """As `find_format`, but an unknown format is an error."""
    found = find_format(spec)
    if found is None:
        raise InputError(f"unknown format {str(spec)!r}; use one of {', '.join(FORMATS)}")
    return found


def type_name(x: Array) -> str:
    """The name of an array's type, for messages."""
    return _name_of(x.dtype)


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    found = find_format(dtype)
    return found.name if found else str(dtype)


def bits(x: Array) -> Array:
    """An array's codes, as a view of unsigned integers."""
    return x.view(f"u{x.dtype.itemsize}")


def largest_value(fmt: Format) -> float:
    return float(np.array(fmt.largest_code, f"u{fmt.dtype.itemsize}").view(fmt.dtype))


def widen(x: ArrayLike) -> Array:
    """The values as float64. Exact: integers that float64 would round are refused."""
    x = np.asarray(x)
    if x.dtype.kind in "iu" and x.size and max(-int(x.min()), int(x.max())) > 1 << 53:
        raise InputError("integers above 2^53 would be rounded twice; convert them to floats yourself")
    if not np.can_cast(x.dtype, np.float64):
        raise InputError(f"values of type {x.dtype} cannot be widened exactly; pass real numbers")
    if x.itemsize == 1 and x.ndim and find_format(x.dtype):  # a table is thrice as quick as ml_dtypes
        return np.asarray(_values_of_bytes(x.dtype)[x.view(np.uint8)])
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return x.astype(np.float64)


@cache
@in_default_mode
def _values_of_bytes(dtype: np.dtype[Any]) -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float64)


def exponents(values: Array, fmt: Format) -> Array:
    """floor(log2 |value|) of float64 values, but at least the format's smallest normal exponent."""
    return np.asarray(np.frexp(np.fmax(np.abs(values), 2.0**fmt.min_exponent))[1] - 1)


@in_default_mode
def round_to(x: ArrayLike, fmt: Format | str, *, saturate: bool = False) -> Array:
    """Round once to the nearest value of a format, ties to even.

    Beyond the largest finite value, infinity included, `saturate` gives that value; otherwise the result is
    infinity, or NaN where the format has no infinity. FP6, FP4, u8 and u4 have neither, and always saturate.

    NaN gives the format's `nan_code` whatever its sign; in FP6 and FP4 the largest value, and in u8 and u4 0.
    Zero keeps its sign, but for the fnuz formats, which have only +0. e8m0 has no zero and no sign:
    negative values give NaN, and so does zero unless `saturate` lifts it to 2^-127. Its ties go up.
    """
    return _rounded(np.asarray(x), get_format(fmt), saturate, lambda part: _WHOLE["rn"])


@in_default_mode
def round_toward(x: ArrayLike, fmt: Format, direction: Direction, *, saturate: bool = False) -> Array:
    """As `round_to`, in any direction. A finite value that is rounded toward zero never overflows.

    Toward zero, down or up, e8m0 takes the magnitude and gives 2^-127 for zero, as `cvt` does.
    """
    if not fmt.has_zero and direction in ("rz", "rm", "rp"):
        x = np.maximum(np.abs(widen(x)), 2.0**fmt.min_exponent)
    return _rounded(np.asarray(x), fmt, saturate, lambda part: _WHOLE[direction])


@in_default_mode
def round_stochastically(x: Array, fmt: Format, random: Array, width_bits: int, *, saturate: bool) -> Array:
    """Each element's random number is added below the result's last bit, and the sum is cut toward zero."""

    def whole(numbers: Array, scaled: Array, negative: Array) -> Array:
        return np.asarray((np.ldexp(scaled, width_bits).astype(np.int64) + numbers) >> width_bits)

    numbers = random.reshape(-1)
    return _rounded(x, fmt, saturate, lambda part: partial(whole, numbers[part].astype(np.int64)))


_Whole = Callable[[Array, Array], Array]
"""Makes a whole number of a magnitude in units of the last place, given whether the value is negative."""
_WHOLE: dict[Direction, _Whole] = {
    "rn": lambda scaled, negative: np.rint(scaled),
    "rna": lambda scaled, negative: np.floor(scaled) + (scaled % 1 >= 0.5),
    "rz": lambda scaled, negative: np.floor(scaled),
    "rm": lambda scaled, negative: np.where(negative, np.ceil(scaled), np.floor(scaled)),
    "rp": lambda scaled, negative: np.where(negative, np.floor(scaled), np.ceil(scaled)),
}


def _rounded(x: Array, fmt: Format, saturate: bool, whole_for: Callable[[slice], _Whole]) -> Array:
    out = np.empty(x.shape, fmt.dtype)
    source, codes = x.reshape(-1), bits(out.reshape(-1))
    for start in range(0, x.size, _CHUNK_ELEMENTS):
        part = slice(start, start + _CHUNK_ELEMENTS)
        codes[part] = _codes(widen(source[part]), fmt, saturate, whole_for(part))
    return out


def _codes(x: Array, fmt: Format, saturate: bool, whole: _Whole) -> Array:
    magnitude = np.fmin(np.abs(x), 2.0**200)  # beyond every format, and finite
    exponent = exponents(magnitude, fmt)
    # The scaling is exact, so `whole` is the only rounding. A carry runs on into the exponent field.
    significand = whole(np.ldexp(magnitude, fmt.fraction_bits - exponent), np.signbit(x)).astype(np.int64)
    code = ((exponent - fmt.min_exponent).astype(np.int64) << fmt.fraction_bits) + significand
    if not fmt.has_zero:
        code = np.maximum(code - 1, 0)

    if (is_beyond := code > fmt.largest_code).any():
        overflow = None if saturate else fmt.infinity_code or fmt.nan_code
        stays_finite = np.isfinite(x) & (whole(np.full(x.shape, 1 - 2.0**-30), np.signbit(x)) == 0)
        code[is_beyond] = np.where(stays_finite, fmt.largest_code, overflow or fmt.largest_code)[is_beyond]

    if fmt.signed:
        negative = np.signbit(x) & ((code != 0) | (fmt.nan_code != fmt.sign_bit))
        code |= negative * fmt.sign_bit
    elif fmt.has_zero:
        code[x < 0] = 0
    else:
        code[x < 0 if saturate else x <= 0] = fmt.nan_code
    code[np.isnan(x)] = fmt.nan_code or (fmt.largest_code if fmt.signed else 0)
    return np.asarray(code)


def _nibble_sources(count: int, order: NibbleOrder) -> Array:
    """For each nibble in storage order, the low one of a byte first, the element that it holds."""
    index = np.arange(count)
    unit = 8 if order == "interleaved" else 2
    if count % unit:
        raise InputError(f"order {order!r} packs {unit} elements at a time, but the last axis has {count}")
    match order:
        case "low_first":
            return index
        case "high_first":
            return index ^ 1
        case "halves":
            return index.reshape(2, -1).T.ravel()
        case "interleaved":
            return index.reshape(-1, 4, 2).swapaxes(1, 2).ravel()
    raise InputError(f"unknown nibble order {order!r}; use low_first, high_first, halves or interleaved")


def pack_nibbles(x: Array, order: NibbleOrder) -> Array:
    """Pack 4-bit codes two to a byte along the last axis.

    `low_first` puts even elements in the low nibbles and `high_first` in the high ones. `halves` pairs
    element i (low) with i + n/2. `interleaved` stores each eight as 0, 2, 4, 6, 1, 3, 5, 7.
    """
    if x.dtype not in (E2M1.dtype, U4.dtype, U8.dtype) or bits(x).max(initial=0) > 15:
        raise InputError(f"only e2m1, u4 or u8 codes up to 15 can be packed; these are {type_name(x)}")
    nibbles = bits(x)[..., _nibble_sources(x.shape[-1], order)]
    return np.asarray(nibbles[..., 0::2] | nibbles[..., 1::2] << 4)


def unpack_nibbles(packed: Array, fmt: Format | str, order: NibbleOrder) -> Array:
    """The inverse of `pack_nibbles`: one element of `fmt` for each nibble."""
    fmt = get_format(fmt)
    if fmt.width_bits != 4 or packed.dtype != np.uint8:
        raise InputError(f"nibbles unpack from u8 to e2m1 or u4, not from {type_name(packed)} to {fmt.name}")
    codes = np.empty((*packed.shape[:-1], 2 * packed.shape[-1]), np.uint8)
    sources = _nibble_sources(codes.shape[-1], order)
    codes[..., sources[0::2]] = packed & 15
    codes[..., sources[1::2]] = packed >> 4
    return codes.view(fmt.dtype)


def pack_fp6(x: Array) -> Array:
    """Pack each four 6-bit codes of the last axis in three bytes: little-endian, with the first lowest."""
    if x.dtype not in (E2M3.dtype, E3M2.dtype, U8.dtype) or bits(x).max(initial=0) > 63:
        raise InputError(f"only e2m3, e3m2 or u8 codes up to 63 can be packed; these are {type_name(x)}")
    if not x.ndim or x.shape[-1] % 4:
        raise InputError(f"FP6 packs 4 elements of the last axis at a time, but the shape is {list(x.shape)}")
    a, b, c, d = (bits(x)[..., i::4] for i in range(4))
    packed = np.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], axis=-1)
    return packed.reshape(*x.shape[:-1], x.shape[-1] // 4 * 3)


def unpack_fp6(packed: Array, fmt: Format | str) -> Array:
    """The inverse of `pack_fp6`: four elements of `fmt` for each three bytes."""
    fmt = get_format(fmt)
    if fmt.width_bits != 6 or packed.dtype != np.uint8:
        raise InputError(f"FP6 unpacks from u8 to e2m3 or e3m2, not from {type_name(packed)} to {fmt.name}")
    if not packed.ndim or packed.shape[-1] % 3:
        raise InputError(
            f"packed FP6 has rows of a multiple of 3 bytes, but the shape is {list(packed.shape)}"
        )
    low, middle, high = (packed[..., i::3] for i in range(3))
    codes = np.stack([low, low >> 6 | middle << 2, middle >> 4 | high << 4, high >> 2], axis=-1) & 63
    return np.asarray(codes).reshape(*packed.shape[:-1], packed.shape[-1] // 3 * 4).view(fmt.dtype)
