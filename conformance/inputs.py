"""Inputs for cases, from SHAKE-128 and exact arithmetic, so that no library's release can change them."""

import hashlib
from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.formats import F32, Array, Format

Shape = tuple[int, ...]

DATA = Path(__file__).parent / "data"
_CHUNK_ELEMENTS = 1 << 14


class Draws:
    """A stream of random arrays that depends on its seed alone."""

    def __init__(self, seed: object) -> None:
        self._seed, self._count = seed, 0

    def _words(self, shape: Shape, dtype: str) -> Array:
        self._count += 1
        size = prod(shape) * np.dtype(dtype).itemsize
        return np.frombuffer(
            hashlib.shake_128(f"{self._seed}/{self._count}".encode()).digest(size), dtype
        ).reshape(shape)

    def _chunks(self, x: Array) -> Iterator[tuple[Array, Array]]:
        """Parts of a flat array that fit the cache, with a new word for each element."""
        words = self._words(x.shape, "<u4")
        for start in range(0, len(x), _CHUNK_ELEMENTS):
            yield x[start : start + _CHUNK_ELEMENTS], words[start : start + _CHUNK_ELEMENTS]

    def integers(self, shape: Shape, low: int, high: int) -> Array:
        """From low to high, both included."""
        return low + self._words(shape, "<u4").astype(np.int64) % (high - low + 1)

    def bell(self, shape: Shape) -> Array:
        """Close to a standard normal: the sum of twelve uniform values."""
        return np.asarray((self._words((12, *shape), "u1").sum(axis=0, dtype=np.uint16) - 12 * 127.5) / 256)

    def fine_bell(self, shape: Shape) -> Array:
        """With every fraction bit in use. 16-bit steps add `bell` values exactly, which tests no rounding."""
        return np.asarray(self.bell(shape) * self.floats(shape, -1, 0))

    def floats(self, shape: Shape, low: int, high: int, fmt: Format = F32, signed: bool = True) -> Array:
        """Finite values with exponents from low to high. Below the format's range they are subnormal."""
        codes = np.empty(prod(shape), f"u{fmt.dtype.itemsize}")
        fields = np.clip(np.arange(low, high + 1) + fmt.bias, 0, fmt.largest_code >> fmt.fraction_bits)
        fields = (fields << fmt.fraction_bits).astype(codes.dtype)
        for part, words in self._chunks(codes):
            part[:] = fields.take(words - words // len(fields) * len(fields))  # `%` is not vectorised
        for part, words in self._chunks(codes):
            part[:] = np.minimum(part | words & 2**fmt.fraction_bits - 1, fmt.largest_code)
        for part, words in self._chunks(codes):
            part[:] = part | (words & int(signed)) * fmt.sign_bit
        return codes.reshape(shape).view(fmt.dtype)

    def sprinkle(self, x: Array, values: ArrayLike, one_in: int) -> Array:
        """A copy of x in which about one element in so many is one of `values`."""
        choices, x = np.asarray(values).astype(x.dtype).reshape(-1), x.copy()
        chosen = self.integers(x.shape, 1, one_in) == 1
        x[chosen] = choices[self.integers(x.shape, 0, len(choices) - 1)][chosen]
        return x


def special_values(fmt: Format) -> Array:
    """Zero, the smallest and largest finite values, and infinity and NaN if any; then their negatives."""
    codes = [0, 1, fmt.largest_code, *(code for code in (fmt.infinity_code, fmt.nan_code) if code)]
    return np.array([*codes, *(code | fmt.sign_bit for code in codes)], f"u{fmt.dtype.itemsize}").view(
        fmt.dtype
    )
