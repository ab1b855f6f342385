"""Linear layouts: each bit of a holder's coordinate has a vector, and an element is the XOR of those."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array

Vector = tuple[int, ...]


def bits_of(size: int) -> int:
    if size < 1 or size & size - 1:
        raise InputError(f"Triton's sizes are powers of two, and {size} is none")
    return size.bit_length() - 1


def check_order(order: Sequence[int], rank: int) -> None:
    if sorted(order) != list(range(rank)):
        raise InputError(f"an order is {list(order)!r:.60}, but must name each of the {rank} dimensions once")


def extent_of(vectors: Sequence[Sequence[int]]) -> list[int]:
    """The least tensor that holds what the vectors reach."""
    if len({len(vector) for vector in vectors}) != 1 or not 0 < len(vectors[0]) <= 8:
        raise InputError("a linear layout needs bases, all of one length from 1 to 8")
    return [1 << reduce(or_, column).bit_length() for column in zip(*vectors, strict=True)]


class Bases:
    """A linear layout that is built from its fastest digit outwards."""

    def __init__(self, rank: int, *holder: str) -> None:
        self.vectors: dict[str, list[Vector]] = {name: [] for name in holder}
        """For each coordinate, from its lowest bit up."""
        self.extent = [1] * rank

    def step(self, name: str, dim: int, size: int) -> None:
        """The coordinate's next digit repeats all that came before, `size` times along `dim`."""
        for _ in range(bits_of(size)):
            self.vectors[name].append(tuple(x * (d == dim) for d, x in enumerate(self.extent)))
            self.extent[dim] *= 2

    def share(self, name: str, size: int) -> None:
        """The coordinate's next digit moves nothing, so its holders have copies."""
        self.vectors[name] += [(0,) * len(self.extent)] * bits_of(size)

    def extend(self, name: str, vectors: Iterable[Sequence[int]]) -> None:
        for vector in vectors:
            if len(vector) != len(self.extent):
                raise InputError(f"the basis {list(vector)!r:.60} must have {len(self.extent)} numbers")
            self.vectors[name].append(tuple(vector))
            self.extent = [
                max(size, 1 << x.bit_length()) for size, x in zip(self.extent, vector, strict=True)
            ]

    def fit(self, shape: Sequence[int], name: str, order: Iterable[int]) -> None:
        """Repeat along each dimension that is too short, and wrap round each that is too long."""
        for dim in order:
            self.step(name, dim, max(shape[dim] // self.extent[dim], 1))
        for vectors in self.vectors.values():
            vectors[:] = [tuple(x % size for x, size in zip(v, shape, strict=True)) for v in vectors]
        self.extent = list(shape)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: 1 << len(vectors) for name, vectors in self.vectors.items()}

    def elements(self, name: str) -> Array:
        """[value of the coordinate, dimension], with the other coordinates at 0."""
        table = np.zeros((1, len(self.extent)), np.int64)
        for vector in self.vectors[name]:
            table = np.concatenate([table, table ^ vector])
        return table
