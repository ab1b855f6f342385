"""Random operands of tens of megabytes, which would else take a quarter of a run's time.

`Draws` itself is part of the recordings' digests, since a launch function uses it.
"""

from collections.abc import Iterator
from math import prod

import numpy as np

from zeroulp.conformance.inputs import Draws, Shape
from zeroulp.simulator.formats import F32, Array, Format

_CHUNK_ELEMENTS = 1 << 14


class BulkDraws(Draws):
    """The same stream as `Draws`, with no large temporary arrays."""

    def floats(self, shape: Shape, low: int, high: int, fmt: Format = F32, signed: bool = True) -> Array:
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

    def _chunks(self, x: Array) -> Iterator[tuple[Array, Array]]:
        """Parts of a flat array that fit the cache, with a new word for each element."""
        words = self._words(x.shape, "<u4")
        for start in range(0, len(x), _CHUNK_ELEMENTS):
            yield x[start : start + _CHUNK_ELEMENTS], words[start : start + _CHUNK_ELEMENTS]
