"""How K is cut into splits, and each split into chains."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import ceil_div

Ks = slice | Array
"""The values of k that one chain takes."""


class Cut(NamedTuple):
    """Where splits and chains end. With arrays for its fields and places, it describes many cuts at once."""

    k: Any
    chain_length: Any
    split_length: Any
    longer_from: Any = 0
    longer_by: Any = 0
    """Splits that start at `longer_from` or later are so much longer."""

    @classmethod
    def by_tiles(cls, k: int, chain_length: int, tile_k: int, splits: int) -> "Cut":
        """Splits get whole tiles, the last ones one more each."""
        tiles = max(ceil_div(k, tile_k), 1)
        splits = min(splits, tiles)
        each, longer = divmod(tiles, splits)
        return cls(k, chain_length, each * tile_k, (splits - longer) * each * tile_k, tile_k)

    def split_end(self, place: Any) -> Any:
        """Of the split that holds this k."""
        is_longer = place >= self.longer_from
        length = self.split_length + self.longer_by * is_longer
        return np.minimum(place + length - (place - self.longer_from * is_longer) % length, self.k)

    def chain_end(self, place: Any) -> Any:
        """Of the chain that starts here."""
        return np.minimum(place + self.chain_length, self.split_end(place))

    def spans(self) -> Iterator[slice]:
        """Of each chain, in order."""
        place = 0
        while place < self.k:
            yield slice(place, place := int(self.chain_end(place)))

    def keeps_within(self, depth: int) -> bool:
        """Whether no chain spans two blocks of so many values."""
        if not any(x % self.chain_length for x in (depth, self.split_length, self.longer_by)):
            return True
        return all(span.start // depth == (span.stop - 1) // depth for span in self.spans())


@lru_cache(maxsize=64)
def chains_of(cut: Cut) -> list[list[slice]]:
    """For each split, the range of each of its chains. A K of 0 has one split, with none."""
    splits = groupby(cut.spans(), lambda span: cut.split_end(span.start))
    return [list(spans) for _, spans in splits] or [[]]


def k_groups_of(span: slice, tile_k: int, k_groups: int) -> list[Ks]:
    """Group g owns part g of every tile."""
    ks = np.arange(span.start, span.stop)
    return [ks[ks % tile_k // (tile_k // k_groups) == group] for group in range(k_groups)]


def along(x: Array, ks: Ks) -> Array:
    return x[:, ks] if isinstance(ks, slice) else x.take(ks, 1)
