"""Threads or blocks that share a split of K between them, and the order in which their sums meet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import ceil_div

Add = Callable[[Array, Array], Array]
Fold = Literal["in_order", "halves", "buffers", "tree"]


@dataclass(frozen=True)
class Lanes:
    count: int = 1
    run: int = 1
    """The lanes take so many values of k at a time."""
    fold: Fold = "in_order"
    in_turn: bool = True
    """Otherwise each takes an unbroken share of the runs."""

    def chains(self, spans: Sequence[slice]) -> list[Array]:
        """Lane by lane, its values of k in each of a split's spans."""
        first, by_span = spans[0].start, []
        shares = np.arange(1, self.count) * ceil_div(spans[-1].stop - first, self.run) // self.count
        for span in spans:
            ks = np.arange(span.start, span.stop)
            runs = (ks - first) // self.run
            owners = runs % self.count if self.in_turn else np.searchsorted(shares, runs, side="right")
            ends = np.bincount(owners, minlength=self.count).cumsum()
            by_span.append(np.split(ks[np.argsort(owners, kind="stable")], ends[:-1]))
        return [ks for of_lane in zip(*by_span, strict=True) for ks in of_lane]

    def total(self, sums: Sequence[Array], add: Add) -> Array:
        return _FOLDS[self.fold](sums, add)


def _in_order(sums: Sequence[Array], add: Add) -> Array:
    return reduce(add, sums)


def _halves(sums: Sequence[Array], add: Add) -> Array:
    """The upper half is added to the lower, until one is left."""
    while half := len(sums) // 2:
        sums = [*map(add, sums[:half], sums[half:])]
    return sums[0]


def _buffers(sums: Sequence[Array], add: Add) -> Array:
    """All but the last add into half as many buffers, in turn. The last then adds the buffers to its own."""
    (*others, last), count = sums, ceil_div(len(sums), 2)
    return reduce(add, (reduce(add, others[i::count]) for i in range(min(count, len(others)))), last)


def _tree(sums: Sequence[Array], add: Add) -> Array:
    half = len(sums) // 2
    return add(_tree(sums[:half], add), _tree(sums[half:], add)) if half else sums[0]


_FOLDS = {"tree": _tree, "in_order": _in_order, "halves": _halves, "buffers": _buffers}
