"""The Numba forms of `float32.fma` and `half.fma16`. Tests hold them to the definitions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.fast import compiled, fused
from zeroulp.simulator.formats import Array, Format

_BLOCK = 2048  # elements of a broadcast operand that are spread out at a time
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


def _elementwise(loop: Callable[..., None], a: ArrayLike, b: ArrayLike, c: ArrayLike, option: Any) -> Array:
    operands = [np.asarray(x, np.float32) for x in (a, b, c)]
    shape = np.broadcast(*operands).shape
    out = np.empty(shape, np.float32)
    if out.size:
        if len(shape) > 2:
            operands = [
                np.broadcast_to(x, shape if x.ndim else (1, 1)).reshape(-1, shape[-1] if x.ndim else 1)
                for x in operands
            ]
        x, y, z = (np.array(x, copy=None if x.flags.carray else True, order="C", ndmin=2) for x in operands)
        loop(x, y, z, option, out.reshape(-1, shape[-1] if shape else 1))
    return out


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike, *, ftz: bool = False) -> Array:
    """The fast form of `float32.fma`."""
    return _elementwise(_fma, a, b, c, ftz)


def fma16(a: ArrayLike, b: ArrayLike, c: ArrayLike, fmt: Format) -> Array:
    """The fast form of `half.fma16`."""
    largest = (2 - 2.0**-fmt.fraction_bits) * 2.0**fmt.bias
    return _elementwise(_fma16, a, b, c, (fmt.fraction_bits, fmt.min_exponent, largest))
