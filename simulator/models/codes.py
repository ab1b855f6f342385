"""One tensor's true type, from integer codes, void elements, packed nibbles or widened values."""

from typing import Any

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import (
    E2M1,
    F32,
    Array,
    NibbleOrder,
    bits,
    find_format,
    get_format,
    type_name,
    unpack_nibbles,
)

E2M1_PAIR = np.dtype([("e2m1_pair", np.uint8)])
"""PyTorch's float4_e2m1fn_x2 and safetensors' F4: two codes a byte, the first in the low nibble."""

_FIRST_LOOK, _CHUNK_ELEMENTS = 1 << 10, 1 << 20


def dtype_of(format_name: str) -> np.dtype[Any]:
    return np.dtype(np.int8) if format_name == "int8" else get_format(format_name).dtype


def is_nibbles(format_name: str) -> bool:
    fmt = find_format(format_name)
    return fmt is not None and fmt.width_bits == 4


def is_fp6(format_name: str) -> bool:
    fmt = find_format(format_name)
    return fmt is not None and fmt.width_bits == 6


def is_under_a_byte(format_name: str) -> bool:
    """Then files and PyTorch hold a code in the low bits of a byte, unless it is packed."""
    return is_nibbles(format_name) or is_fp6(format_name)


def exceeds_fp6(x: Array) -> bool:
    """Some byte is no 6-bit code."""
    return x.itemsize == 1 and bool(bits(x).max(initial=0) > 63)


def stored_name(x: Array) -> str:
    if x.dtype == E2M1_PAIR:
        return E2M1.name
    return f"untyped ({x.dtype.str[1:]})" if x.dtype.type is np.void else type_name(x)


def is_codes(x: Array) -> bool:
    return x.dtype.kind in "iu" or (x.dtype.type is np.void and x.dtype.names is None)


def is_widened(x: Array, format_name: str) -> bool:
    if x.dtype.kind in "iu":  # narrower integers may hold the codes of a float
        return x.itemsize >= 4 and format_name in ("int8", "u8", "u4")
    floats = type_name(x) in ("float64", "f32", "f16", "bf16")
    return floats and x.itemsize > dtype_of(format_name).itemsize


def could_be(x: Array, format_name: str) -> bool:
    if is_widened(x, format_name):
        return _first_misfit(x, format_name) is None
    return stored_name(x) == format_name or (is_codes(x) and x.itemsize == dtype_of(format_name).itemsize)


def is_packed(x: Array, order: NibbleOrder | None) -> bool:
    """For bytes that stand for a 4-bit format."""
    said = x.dtype == E2M1_PAIR or (order is not None and is_codes(x))
    return said or (x.itemsize == 1 and bool(bits(x).max(initial=0) > 15))


def as_format(
    name: str, x: Array, format_name: str, order: NibbleOrder | None = None, axis: int = -1
) -> Array:
    """With an `order`, bytes hold two 4-bit codes each, along `axis`."""
    dtype = dtype_of(format_name)
    if is_widened(x, format_name):
        if (index := _first_misfit(x, format_name)) is not None:
            raise InputError(
                f"{name}{index} is {float(x[tuple(index)])!r}, which {format_name} cannot hold; "
                f"give the values that the kernel had, or name another format with {name}_dtype"
            )
        return _narrowed(x, format_name)
    if not could_be(x, format_name):
        raise InputError(
            f"{name} is {stored_name(x)}, but must be {format_name}, "
            f"or {8 * dtype.itemsize}-bit integers that hold its codes"
        )
    if is_fp6(format_name) and exceeds_fp6(x):
        raise InputError(
            f"{name} holds codes too large for {format_name}; give one in the low 6 bits of each byte, "
            "or whole rows packed four in three bytes"
        )
    if not (is_nibbles(format_name) and is_packed(x, order)):
        return x if x.dtype == dtype else x.view(dtype)
    if not x.ndim or (order is None and x.dtype != E2M1_PAIR):
        raise InputError(
            f"{name} holds codes too large for {format_name}; if they are packed two a byte, "
            "set nibble_order to low_first, high_first, halves or interleaved"
        )
    return unpack_nibbles(bits(x).swapaxes(axis, -1), format_name, order or "low_first").swapaxes(axis, -1)


def _narrowed(x: Array, format_name: str) -> Array:
    """Right for the values that the format holds. A NaN keeps its sign, and in 16 bits its payload."""
    with np.errstate(all="ignore"):
        wide = x.astype(np.float32, copy=False)
        narrow = wide.astype(dtype_of(format_name))
    fmt, nan = find_format(format_name), np.isnan(wide)
    if fmt and fmt.nan_code and fmt is not F32 and nan.any():
        codes = bits(wide)[nan]
        payload = (codes & 0x7FFFFF) >> (F32.fraction_bits - fmt.fraction_bits)
        magnitude = (fmt.largest_code + 1) | payload if fmt.width_bits == 16 else fmt.nan_code
        bits(narrow)[nan] = (codes >> 31) * fmt.sign_bit | magnitude
    return narrow


def _first_misfit(x: Array, format_name: str) -> list[int] | None:
    """The index of the first value that narrowing would change."""
    starts = [0, *range(_FIRST_LOOK, x.size, _CHUNK_ELEMENTS)]
    for start, stop in zip(starts, [*starts[1:], x.size], strict=True):
        part = x.reshape(-1)[start:stop] if x.flags.c_contiguous else x.flat[start:stop]
        with np.errstate(all="ignore"):
            given, kept = part.astype(np.float64), _narrowed(part, format_name).astype(np.float64)
        if (changed := (given != kept) & ~(np.isnan(given) & np.isnan(kept))).any():
            return [int(i) for i in np.unravel_index(start + changed.argmax(), x.shape)]
    return None
