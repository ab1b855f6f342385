"""Inputs of every PTX type, as integer codes. They depend on `random.Random` alone, so a seed lasts."""

import random
import re

import numpy as np

FLOAT_FIELDS = {
    "f64": (11, 52),
    "f32": (8, 23),
    "tf32": (8, 23),
    "f16": (5, 10),
    "bf16": (8, 7),
    "e4m3": (4, 3),
    "e5m2": (5, 2),
}
"""The bits of the exponent and of the fraction."""
ORDINARY, WILD, SPECIAL = range(3)


def width(type: str) -> int:
    if type.endswith("x2"):
        return 2 * width(type[:-2])
    return 1 + sum(FLOAT_FIELDS[type]) if type in FLOAT_FIELDS else int(re.sub(r"\D", "", type))


def below(rng: random.Random, limit: int, count: int) -> np.ndarray:
    words = np.frombuffer(rng.randbytes(8 * count), np.uint64)
    return words if limit == 1 << 64 else words % np.uint64(limit)


def float_code(type: str, exponent: int, fraction: float = 0.0, *, negative: bool = False) -> int:
    """Of ±(1 + fraction) × 2^exponent, in each half of a packed type."""
    if type.endswith("x2"):
        return float_code(type[:-2], exponent, fraction, negative=negative) * 0x10001
    exponent_bits, fraction_bits = FLOAT_FIELDS[type]
    field = negative << exponent_bits | exponent + (1 << exponent_bits - 1) - 1
    return field << fraction_bits | int(fraction * 2**fraction_bits)


def _special_floats(type: str) -> list[int]:
    exponent_bits, fraction_bits = FLOAT_FIELDS[type]
    least, one = 1 << fraction_bits, float_code(type, 0)
    infinity = (1 << exponent_bits) - 1 << fraction_bits
    tiny = [0, 0, 1, least // 2, least - 1, least, least + 1, 2 * least - 1]
    middle = [one - least, one - 2, one - 1, one, one + 1, one + least // 2, one + least]
    top = [infinity - least, infinity - 1, infinity, infinity]
    nans = [infinity + 1, infinity + least // 2, infinity + least // 2 + least // 4, infinity + least - 1]
    return [sign << width(type) - 1 | code for code in tiny + middle + top + nans for sign in (0, 1)]


def _special_integers(bits: int) -> list[int]:
    near_powers = [(1 << power) + step for power in (3, 4, 5, 6, 7, 8, 15, 16, 23, 24) for step in (-1, 0, 1)]
    ends = [0, 0, 0, 1, 2, -1, -1, -2, 1 << bits - 1, (1 << bits - 1) - 1, (1 << bits - 1) + 1]
    return [x % (1 << bits) for x in near_powers + 3 * ends]


def _with_ties(rng: random.Random, bits: int, count: int) -> np.ndarray:
    """Half of them end in a run of zeros or ones, which makes a tie or a near one when they are rounded."""
    low = (np.uint64(1) << below(rng, bits, count)) - np.uint64(1)
    x = below(rng, 1 << bits, count)
    return np.choose(below(rng, 4, count).astype(int), [x, x, x & ~low, x | low])


def codes(rng: random.Random, type: str, kinds: np.ndarray) -> np.ndarray:
    """One for each of `kinds`: `ORDINARY`, `WILD` or `SPECIAL`."""
    bits, count = width(type), len(kinds)
    if type.endswith("x2"):
        low, high = (codes(rng, type[:-2], kinds).astype(f"u{bits // 8}") for _ in range(2))
        return high << bits // 2 | low
    if type in FLOAT_FIELDS:
        exponent_bits, fraction_bits = FLOAT_FIELDS[type]
        bias, signs = (1 << exponent_bits - 1) - 1, below(rng, 2, count) << bits - 1
        ordinary = signs | bias - 2 + below(rng, 4, count) << fraction_bits
        ordinary |= below(rng, 1 << fraction_bits, count)
        reach = min(bias, 66)  # as far as the integers go
        anywhere, near = below(rng, 2 * bias + 1, count), bias - reach + below(rng, 2 * reach + 1, count)
        at_an_end = (2 * bias - 2 + below(rng, 6, count)) % (2 * bias + 1)
        fields = np.choose(below(rng, 4, count).astype(int), [anywhere, near, near, at_an_end])
        wild = signs | fields << fraction_bits | _with_ties(rng, fraction_bits, count)
        specials = _special_floats(type)
    else:
        ordinary = below(rng, 1 << bits, count)
        wild = _with_ties(rng, bits, count) >> below(rng, bits, count)
        wild = np.where(below(rng, 4, count) == 0, ~wild, wild)
        specials = _special_integers(bits)
    special = np.array(specials, np.uint64)[below(rng, len(specials), count)]
    return np.choose(kinds, [ordinary, wild, special]).astype(f"u{bits // 8}")
