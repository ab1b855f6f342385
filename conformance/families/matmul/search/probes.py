"""Inputs that tell recipes apart through a 16-bit output. Each is one row of a, against many rows of b."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from zeroulp.conformance.inputs import Draws
from zeroulp.simulator.formats import Array, Format, bits, round_to
from zeroulp.simulator.models.matmul.scales import Scaling
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.registry import MODELS
from zeroulp.simulator.models.storage import SCALINGS
from zeroulp.simulator.oracles import Oracle

COLUMNS = 128
Tensors = dict[str, Array]


def scale_shapes(scaling: Scaling, m: int, n: int, k: int) -> dict[str, tuple[int, ...]]:
    if scaling == "tensor":
        return {"scale_a": (1,), "scale_b": (1,)}
    return {name: SCALINGS[scaling].shape(name, rows, k) for name, rows in (("scale_a", m), ("scale_b", n))}


@dataclass(frozen=True)
class Probes:
    k: int
    a: Format
    b: Format
    scaling: Scaling | None
    draws: Draws

    def cancelling(self) -> Tensors:
        """Two large products that cancel, among small ones. What is left is mostly rounding.

        While a sum holds a large product it loses the last places of the small ones, so the result depends
        on where the chains between the two break, and on the order in which they are added.
        """
        draws, columns = self.draws, np.arange(COLUMNS)
        large = draws.integers((self.k,), 0, 3) == 0
        large[[0, -1]] = True
        a = np.where(large, 128.0, draws.floats((1, self.k), -6, -4).astype(np.float64))
        # From far below the last place of a float32 sum, to above that of an FP8 step.
        b = np.ldexp(draws.floats((COLUMNS, self.k), -1, 0), draws.integers((COLUMNS, 1), -8, 7)) * ~large
        places = np.flatnonzero(large)
        first, last = self._pairs(len(places))
        b[columns, places[first]] = draws.floats((COLUMNS,), 6, 7)
        b[columns, places[last]] = -b[columns, places[first]]
        return self._tensors(a, b, *draws.floats((2,), -1, 0, signed=False))

    def _pairs(self, count: int) -> tuple[Array, Array]:
        """At every distance, and often at an end of the range, where a chain or a split may be short."""
        draws, shape = self.draws, (COLUMNS,)
        distance = draws.integers(shape, 0, count - 1) >> draws.integers(shape, 0, count.bit_length()) * (
            draws.integers(shape, 0, 1)
        )
        distance = np.minimum(distance + 1, count - 1)
        first = np.clip(draws.integers(shape, -500, 1500), 0, 1000) * (count - 1 - distance) // 1000
        return first, first + distance

    def last_product(self, out: Format) -> Tensors:
        """A sum that is a tie of the output, and then one small product.

        Whether the last product has a chain of its own shows only in the way that the tie goes.
        """
        a, b = np.full((1, self.k + 2), 128.0), np.zeros((COLUMNS, self.k + 2))
        a[0, -1], b[:, -3], b[:, -1] = 2.0**-6, 128, self.draws.floats((COLUMNS,), -6, 4)
        b[:, -2] = np.resize([1, 3], COLUMNS) * 2.0 ** (6 - out.fraction_bits)
        return self._tensors(a[:, 2:], b[:, 2:], 1, 1)

    def ties(self, out: Format, form: Oracle) -> Iterator[Tensors]:
        """One product, scaled to so near a tie that one order of the scales alone rounds otherwise."""
        x, orders, count = np.float32(1.75 * 1.25), MODELS["gemm"].parameters["scale_order"].choices, (1024,)
        tie = 1 + (self.draws.integers(count, 0, 2**out.fraction_bits - 1) + 0.5) / 2**out.fraction_bits
        u = self.draws.floats(count, -1, 0, signed=False)
        v = (tie / x / u).astype(np.float32)
        results = [
            form.mul(*Gemm(scale_order=order).factors(np.full(count, x), (u, v), form)) for order in orders
        ]
        codes = bits(round_to(results, out))
        for own in codes:
            for i in np.flatnonzero((codes == own).sum(axis=0) == 1)[:1]:
                yield self._one_product(1.75, 1.25, u[i], v[i])

    def edges(self) -> Iterator[tuple[str, Tensors]]:
        if self.scaling:
            yield "a zero with a negative scale", self._one_product(0, 0, 1, -1)
            yield "a subnormal scale", self._one_product(1, 1, 2.0**-130, 2.0**127)
        elif self.a.exponent_bits == 8:
            # Negative, so that even f16 shows it: as -0, where a flushed sum is +0.
            yield "a subnormal sum", self._one_product(2.0**-65, -(2.0**-65), 1, 1)

    def random(self, m: int, n: int) -> Tensors:
        a, b = (
            round_to(self.draws.fine_bell((rows, self.k)), fmt) for rows, fmt in ((m, self.a), (n, self.b))
        )
        shapes = scale_shapes(self.scaling, m, n, self.k) if self.scaling else {}
        return {"a": a, "b": b} | {x: self.draws.floats(shapes[x], -3, -1, signed=False) for x in shapes}

    def _one_product(self, x: float, y: float, scale_a: float, scale_b: float) -> Tensors:
        first = np.arange(self.k)[None] == 0
        return self._tensors(first * x, first * y, scale_a, scale_b)

    def _tensors(self, a: Array, b: Array, *scales: float) -> Tensors:
        shapes = scale_shapes(self.scaling, len(a), len(b), self.k) if self.scaling else {}
        return {"a": round_to(a, self.a), "b": round_to(b, self.b)} | {
            name: np.full(shapes[name], scale, np.float32)
            for name, scale in zip(shapes, scales, strict=False)
        }
