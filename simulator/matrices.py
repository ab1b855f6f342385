"""Checks that the matrix models share: shapes, scales, groups and the choice of rows and columns."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import FORMATS, Array, find_format, round_to, type_name, widen

Selection: TypeAlias = int | slice | Sequence[int] | Array | None

MAX_OUTPUT_ELEMENTS = 1 << 32
MAX_AXIS = 1 << 28
SCALE_BLOCK = 128


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def shape_text(x: Array) -> str:
    return str(list(x.shape))


def product_shape(a: Array, b: Array) -> tuple[int, int, int]:
    """M, N and K of a·bᵀ."""
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        hint = (
            "; if b is [K, N], transpose it, or for a model set b_layout to kn"
            if a.shape[1:] == b.shape[:1]
            else ""
        )
        raise InputError(
            f"a is {shape_text(a)} and b is {shape_text(b)}, but must be [M, K] and [N, K] with one K{hint}"
        )
    if max(*a.shape, *b.shape) > MAX_AXIS:
        raise InputError(f"a is {shape_text(a)} and b is {shape_text(b)}, but the limit of an axis is 2^28")
    return a.shape[0], b.shape[0], a.shape[1]


def require_shape(name: str, x: Array, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise InputError(f"{name} is {shape_text(x)}, but must be {list(shape)}")


def narrow(x: Array, out_dtype: str, rounding: Callable[..., Array] = round_to) -> Array:
    """Float32 results as a kernel stores them. FP8 saturates, and float32 passes untouched."""
    return x if out_dtype == "f32" else rounding(x, out_dtype, saturate=FORMATS[out_dtype].width_bits == 8)


def require_format(name: str, x: Array, *formats: str) -> None:
    if type_name(x) not in formats:
        codes = x.dtype.kind in "iu"
        hint = f"; for integer codes, name their format with {name}_dtype" if codes else ""
        raise InputError(f"{name} is {type_name(x)}, but must be {' or '.join(formats)}{hint}")


def as_float32(name: str, x: ArrayLike) -> Array:
    """Scales as float32. A Python number is rounded as a launch would round it; an array must fit exactly."""
    if type(x) in (int, float):
        return np.asarray(x, np.float32)
    x = np.asarray(x)
    if x.dtype == np.float32:
        return x
    if x.dtype.kind in "iub" or not (x.dtype.kind == "f" or find_format(x.dtype)):
        raise InputError(f"{name} is {type_name(x)}, but must be f32; view or convert it first")
    with np.errstate(over="ignore", invalid="ignore"):  # invalid: signalling NaNs
        narrow = widen(x).astype(np.float32)
    if not np.array_equal(narrow, widen(x), equal_nan=True):
        raise InputError(f"{name} holds values that f32 cannot; pass the f32 values that the kernel read")
    return narrow


def select(name: str, chosen: Selection, size: int) -> Array:
    """The indices that `rows` or `cols` stands for. Negative ones count from the end."""
    if chosen is None or isinstance(chosen, slice):
        return np.arange(size)[chosen or slice(None)]
    index = np.atleast_1d(np.asarray(chosen))
    if index.ndim != 1 or (index.size and index.dtype.kind not in "iu"):
        raise InputError(f"{name} must be a slice or a list of whole numbers")
    outside = index[(index < -size) | (index >= size)]
    if outside.size:
        raise InputError(f"{name} holds {outside[0]}, but the output has {name} 0 to {size - 1}")
    return np.arange(size)[index.astype(np.intp)]


def new_output(rows: int, cols: int, dtype: np.dtype[Any]) -> Array:
    if rows * cols > MAX_OUTPUT_ELEMENTS or rows * cols * dtype.itemsize > memory_bytes():
        raise InputError(
            f"an output of {rows} × {cols} is too large (the limits are 2^32 elements and this machine's "
            "memory); ask for chosen rows and columns"
        )
    return np.empty((rows, cols), dtype)


def memory_bytes() -> float:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # Windows
        return float("inf")


def group_bounds(offsets: ArrayLike, groups: int, m: int) -> Array:
    """Checked offsets: group g owns rows offsets[g] to offsets[g + 1] - 1."""
    offsets = np.asarray(offsets)
    if offsets.dtype.kind not in "iu" or offsets.shape != (groups + 1,):
        raise InputError(
            f"offsets is {type_name(offsets)} {shape_text(offsets)}, "
            f"but {groups} groups need {groups + 1} integers, from 0 to M"
        )
    offsets = offsets.astype(np.int64)
    if offsets[0] != 0 or offsets[-1] != m:
        raise InputError(f"offsets run from {offsets[0]} to {offsets[-1]}, but must run from 0 to M = {m}")
    if (falls := np.flatnonzero(np.diff(offsets) < 0)).size:
        at = falls[0]
        raise InputError(f"offsets fall from {offsets[at]} to {offsets[at + 1]}; they must never decrease")
    return offsets
