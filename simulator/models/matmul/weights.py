"""Weights of 4 bits, which a kernel turns into 16-bit values before its tensor core gets them."""

import hashlib
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import E2M1, U4, Array, Format, bits, get_format, round_to, type_name, widen
from zeroulp.simulator.matrices import as_float32, ceil_div, product_shape, require_format, shape_text
from zeroulp.simulator.models.storage import HALVES, SYMMETRIC_ZERO

_CHUNK_ELEMENTS = 1 << 20
_IN_USE: WeakValueDictionary[object, Array] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Weights:
    codes: Array
    """[N, K]."""
    scales: Array
    """[N, G], as float32. So are the zeros."""
    zeros: Array
    groups: Array
    """The group of each k."""
    fmt: Format

    def weight(self, code: Array, zero: Array, scale: Array) -> Array:
        """From float64 values. The difference and the product are exact, so it is rounded once."""
        return round_to((code - zero) * scale, self.fmt)

    def values(self) -> Array:
        """Each group has only 16 weights, so the codes look them up."""
        every_code = widen(np.arange(16, dtype=np.uint8).view(self.codes.dtype))
        out = np.empty(self.codes.shape, self.fmt.dtype)
        stride = max(_CHUNK_ELEMENTS // max(out.shape[1], 1), 1)
        for start in range(0, len(out), stride):
            rows = slice(start, start + stride)
            with np.errstate(invalid="ignore"):
                tables = self.weight(
                    every_code, *(widen(x[rows, :, None]) for x in (self.zeros, self.scales))
                )
            places = 16 * self.groups + bits(self.codes[rows])
            bits(out)[rows] = np.take_along_axis(bits(tables).reshape(len(tables), -1), places, axis=1)
        return out

    def shared_values(self) -> Array:
        """`values`, read-only, and made once for all the plans that hold equal weights at the same time."""
        key = self.fmt, *map(_contents, (self.codes, self.scales, self.zeros, self.groups))
        if (values := _IN_USE.get(key)) is None:
            values = self.values()
            values.flags.writeable = False
            _IN_USE[key] = values
        return values


def _contents(x: Array) -> object:
    """Not its identity, since a caller may write to an array between two checks."""
    in_memory_order = np.ascontiguousarray(x.T if x.flags.f_contiguous else x)
    return x.dtype, x.shape, x.flags.f_contiguous, hashlib.sha256(bits(in_memory_order).data).digest()


def weights_of(
    a: Array,
    b: Array,
    scale_b: ArrayLike | None,
    zero_b: Array | None,
    g_idx: Array | None,
    block: tuple[int, int] | None,
) -> Weights:
    _, n, k = product_shape(a, b)
    require_format("a", a, *HALVES)
    require_format("b", b, U4.name, E2M1.name)
    if scale_b is None:
        raise InputError(f"b is {type_name(b)} and a is {type_name(a)}, so the weights need scale_b")
    scales = as_float32("scale_b", scale_b)
    scales = scales[:, None] if scales.shape == (n,) else scales
    if scales.ndim != 2 or len(scales) != n or not 0 < scales.shape[1] <= max(k, 1):
        raise InputError(f"scale_b is {shape_text(scales)}, but must be [{n}, G] for G groups of K")
    groups = _groups(k, scales.shape[1], g_idx, block)
    return Weights(b, scales, _zeros(zero_b, b, scales.shape), groups, get_format(a.dtype))


def _whole_numbers(name: str, x: Array, most: int) -> Array:
    values = widen(x)
    if not np.isin(values, np.arange(most + 1)).all():
        raise InputError(f"{name} must hold whole numbers from 0 to {most}")
    return values


def _zeros(zero_b: Array | None, b: Array, shape: tuple[int, ...]) -> Array:
    if zero_b is None:
        return np.full(shape, SYMMETRIC_ZERO if b.dtype == U4.dtype else 0, np.float32)
    if b.dtype != U4.dtype:
        raise InputError(f"b is {type_name(b)}, whose codes are signed; leave zero_b out")
    if (zeros := np.asarray(zero_b)).shape not in (shape, shape[:1] if shape[1] == 1 else shape):
        raise InputError(f"zero_b is {shape_text(zeros)}, but must be {list(shape)}, as scale_b is")
    # GPTQ's first format stores one less, so its 15 is 16.
    return _whole_numbers("zero_b", zeros, 16).astype(np.float32).reshape(shape)


def _groups(k: int, count: int, g_idx: Array | None, block: tuple[int, int] | None) -> Array:
    """A power of two comes before an even share: 192 in two groups are 128 and 64."""
    if g_idx is not None:
        if (g_idx := np.asarray(g_idx)).shape != (k,):
            raise InputError(f"g_idx is {shape_text(g_idx)}, but must be [{k}]: the group of each k")
        return _whole_numbers("g_idx", g_idx, count - 1).astype(np.intp)
    sizes = [block[1]] if block else [1 << (ceil_div(k, count) - 1).bit_length(), k // count]
    size = next((x for x in sizes if x > 0 and max(ceil_div(k, x), 1) == count), None)
    if size is None or (block and block[0] != 1):
        raise InputError(f"scale_b has {count} groups for K = {k}; set block to 1x and the length of a group")
    return np.arange(k) // size
