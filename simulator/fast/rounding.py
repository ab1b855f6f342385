"""The Numba form of `formats.round_to`. Tests hold it to the definition."""

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator import formats
from zeroulp.simulator.fast.common import compiled
from zeroulp.simulator.formats import E8M0, F32, Array, Format, bits, find_format, get_format

FEWEST_ELEMENTS = 1 << 15
"""The definition rounds fewer in under a millisecond, so loading the compiled loop would not pay."""


@compiled
def _nearest_codes(x: Array, layout: tuple[int, int, int], limits: tuple[int, int, int], out: Array) -> None:
    """Integers throughout, and narrowed at each step, so that a vector holds as many as it can."""
    fraction_bits, least_field, sign_bit = layout
    largest, overflow, nan = limits
    dropped, has_minus_zero = np.int32(23 - fraction_bits), nan != sign_bit
    for j in range(len(x)):
        magnitude = np.int32(x[j] & 0x7FFFFFFF)
        field = max(np.int32(magnitude >> 23), np.int32(1))
        significand, above = np.uint32(magnitude - (field - 1 << 23)), np.int32(field - least_field)
        shift = min(np.int32(dropped - min(above, np.int32(0))), np.int32(25)) & 31
        odd = np.uint32(significand >> shift) & 1
        nearest = np.uint32(significand + (np.uint32((1 << shift) - 1) >> 1) + odd) >> shift
        # A carry runs on into the exponent field.
        code = np.int32((max(above, np.int32(0)) << (fraction_bits & 31)) + nearest)
        code = np.int32(overflow) if code > np.int32(largest) else code
        negative = np.int32(code | sign_bit if sign_bit and (has_minus_zero | (code != 0)) else 0)
        out[j] = np.int32(nan) if magnitude > 0x7F800000 else negative if x[j] < 0 else code


def round_to(x: ArrayLike, fmt: Format | str, *, saturate: bool = False) -> Array:
    """The fast form of `formats.round_to`, for values that float32 holds. It leaves the rest to that."""
    fmt, x = get_format(fmt), np.asarray(x)
    if x.size < FEWEST_ELEMENTS or not find_format(x.dtype) or fmt in (F32, E8M0):
        return formats.round_to(x, fmt, saturate=saturate)
    with np.errstate(invalid="ignore"):  # signalling NaNs
        source = np.require(x, np.float32, ["C", "A"]).reshape(-1).view(np.int32)
    source.flags.writeable = False  # or Numba would compile one loop for each kind of array
    overflow = None if saturate else fmt.infinity_code or fmt.nan_code
    nan = fmt.nan_code or (fmt.largest_code if fmt.signed else 0)
    layout = fmt.fraction_bits, fmt.min_exponent + 127, fmt.sign_bit
    out = np.empty(x.shape, fmt.dtype)
    _nearest_codes(source, layout, (fmt.largest_code, overflow or fmt.largest_code, nan), bits(out.ravel()))
    return out
