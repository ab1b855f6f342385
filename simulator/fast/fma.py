"""The Numba forms of `float32.fma` and `half.fma16`. Tests hold them to the definitions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.fast import lanes as v
from zeroulp.simulator.fast.common import compiled, fused
from zeroulp.simulator.fast.lanes import LANES
from zeroulp.simulator.formats import Array, Format

_BLOCK = 2048  # elements of a broadcast operand that are spread out at a time
_FEWEST_PLAIN = 1 << 14  # with fewer elements, `_plain_fma` would not repay its loading
_NAN_BITS = 0x7FFFFFFF


@compiled
def _flushed(x: Any, flush: bool) -> Any:
    return np.copysign(np.float32(0), x) if flush else x


@compiled
def _spread(x: Array, first: int, rows: int, width: int, room: Array) -> Array:
    """Some rows of x as it broadcasts, end to end. `room` keeps them from the last call if they repeat."""
    if len(x) > 1 and x.shape[1] == width:
        return np.asarray(x.reshape(-1)[first * width :])
    if len(x) > 1 or first == 0:
        for i in range(rows):
            row, start = min(first + i, len(x) - 1), np.uint32(i * width)
            if x.shape[1] == width:
                for j in range(np.uint32(width)):
                    room[start + j] = x[row, j]
            else:
                value = x[row, 0]
                for j in range(np.uint32(width)):
                    room[start + j] = value
    return room


@compiled
def _lanes_at(x: Array, i: int, j: int) -> Any:
    height, width = x.shape
    row = min(i, height - 1)
    return v.load(x, row * width + j) if width > 1 else v.spread(x[row, 0])


@compiled
def _smallness(x: Any) -> Any:
    """An integer that grows as |x| falls. From 2^-126 down it is at least infinity's code, but not at 0."""
    return v.minus(-1 << 31, v.mask(v.bitcast(x, np.int32), 0x7FFFFFFF))


@compiled
def _plain_fma(a: Array, b: Array, c: Array, out: Array) -> bool:
    """The CPU's own result. Returns whether that is the GPU's: nothing was there to flush, and no NaN."""
    (height, width), worst = out.shape, v.spread(np.int32(0))
    for i in range(height):
        for j in range(0, width, LANES):
            x, y, z = _lanes_at(a, i, j), _lanes_at(b, i, j), _lanes_at(c, i, j)
            result = v.fma(x, y, z)
            v.store(out, i * width + j, result)
            tiny = v.maximum(
                v.maximum(_smallness(x), _smallness(y)), v.maximum(_smallness(z), _smallness(result))
            )
            worst = v.maximum(worst, v.maximum(tiny, v.mask(v.bitcast(result, np.int32), 0x7FFFFFFF)))
    return not v.any_above(worst, 0x7F7FFFFF)


@compiled
def _fma(a: Array, b: Array, c: Array, ftz: bool, out: Array) -> None:
    height, width = out.shape
    group = min(max(_BLOCK // width, 1), height)
    room, normal = np.empty((3, group * width), np.float32), np.float32(2.0**-126 if ftz else 0.0)
    for first in range(0, height, group):
        rows = min(group, height - first)
        xs, ys = _spread(a, first, rows, width, room[0]), _spread(b, first, rows, width, room[1])
        zs, codes = (
            _spread(c, first, rows, width, room[2]),
            out[first : first + rows].reshape(-1).view(np.uint32),
        )
        for j in range(len(codes)):
            x = _flushed(xs[j], abs(xs[j]) < normal)
            y = _flushed(ys[j], abs(ys[j]) < normal)
            z = _flushed(zs[j], abs(zs[j]) < normal)
            # Doubled, a result just below 2^-126 keeps all 24 bits, as the flush rule asks.
            result = np.float32(_flushed(fused(x, y, z), abs(fused(x + x, y, z + z)) < normal + normal))
            codes[j] = _NAN_BITS if np.isnan(result) else result.view(np.uint32)


@compiled
def _fma16(a: Array, b: Array, c: Array, fmt: tuple[int, int, float], out: Array) -> None:
    (height, width), (fraction_bits, min_exponent, largest) = out.shape, fmt
    group = min(max(_BLOCK // width, 1), height)
    room = np.empty((3, group * width), np.float32)
    for first in range(0, height, group):
        rows = min(group, height - first)
        xs, ys = _spread(a, first, rows, width, room[0]), _spread(b, first, rows, width, room[1])
        zs, codes = (
            _spread(c, first, rows, width, room[2]),
            out[first : first + rows].reshape(-1).view(np.uint32),
        )
        for j in range(len(codes)):
            product, z = np.float64(xs[j]) * np.float64(ys[j]), np.float64(zs[j])
            total = np.float64(product + z)
            error = (product - (total - (total - product))) + (z - (total - product))
            # Rounding to odd: step toward zero if the exact sum lies that way, then set the last bit.
            odd = (total.view(np.int64) - (error * total < 0)) | (abs(error) > 0)
            exponent: Any = min(max((odd >> 52 & 0x7FF) - 1023, min_exponent), 200)
            # Beside this power of two, float64 steps as the format does.
            magic = np.int64(exponent - fraction_bits + 1075 << 52).view(np.float64)
            magnitude = (abs(np.int64(odd).view(np.float64)) + magic) - magic
            result = np.float32(np.copysign(np.inf if magnitude > largest else magnitude, total))
            codes[j] = _NAN_BITS if np.isnan(total) else result.view(np.uint32)


def _as_rows(x: Array, shape: tuple[int, ...]) -> Array:
    """A matrix that broadcasts as x does, once all axes of the shape but its last are one."""
    width = x.shape[-1] if x.ndim else 1
    if x.size != width and x.shape[:-1] != shape[:-1]:
        rows = np.empty((*shape[:-1], width), x.dtype)
        rows[...] = x
        x = rows
    return x.reshape(-1, width)


def _elementwise(loop: Callable[..., None], a: ArrayLike, b: ArrayLike, c: ArrayLike, option: Any) -> Array:
    operands = [np.asarray(x, np.float32) for x in (a, b, c)]
    shape = np.broadcast(*operands).shape
    out = np.empty(shape, np.float32)
    if out.size:
        if len(shape) > 2:
            operands = [_as_rows(x, shape) for x in operands]
        x, y, z = (np.array(x, copy=None if x.flags.carray else True, order="C", ndmin=2) for x in operands)
        loop(x, y, z, option, out.reshape(-1, shape[-1] if shape else 1))
    return out


def _quickest_fma(a: Array, b: Array, c: Array, ftz: bool, out: Array) -> None:
    if out.size < _FEWEST_PLAIN or out.shape[1] % LANES or not _plain_fma(a, b, c, out):
        _fma(a, b, c, ftz, out)


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike, *, ftz: bool = False) -> Array:
    """The fast form of `float32.fma`."""
    return _elementwise(_quickest_fma, a, b, c, ftz)


def fma16(a: ArrayLike, b: ArrayLike, c: ArrayLike, fmt: Format) -> Array:
    """The fast form of `half.fma16`."""
    largest = (2 - 2.0**-fmt.fraction_bits) * 2.0**fmt.bias
    return _elementwise(_fma16, a, b, c, (fmt.fraction_bits, fmt.min_exponent, largest))
