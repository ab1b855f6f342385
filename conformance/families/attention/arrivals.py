"""Warps that add their sums of weights atomically, in an order that changes from run to run."""

from collections.abc import Callable
from functools import reduce
from itertools import permutations

import numpy as np

from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.models.attention.flash_steps import Flash

_MOST_TOTALS = 64


def possible_outputs(steps: Flash, q: Array, k: Array, v: Array, limits: Array) -> Array:
    """[total, query, dimension]: for each float32 total from the least that any order gives to the greatest.

    Every operation on the sums is monotonic, so the extreme order in each block gives the extreme total.
    """
    (output, least), (_, most) = (_with_extreme(x, steps, q, k, v, limits) for x in (np.minimum, np.maximum))
    spread = np.where(least < most, bits(most) - bits(least), 0).clip(max=_MOST_TOTALS)
    totals = (bits(least) + np.minimum(step, spread) for step in range(int(spread.max(initial=0)) + 1))
    return np.stack([steps.normalised(output, x.astype(np.uint32).view(np.float32)) for x in totals])


def _with_extreme(extreme: np.ufunc, steps: Flash, *tensors: Array) -> tuple[Array, Array]:
    """The weighted values and their total, before the last division."""
    seen: list[tuple[Array, Array]] = []

    class Extreme(Flash):
        def add_warps(self, sums: Array) -> Array:
            orders = (list(order) for order in permutations(range(len(sums))) if order[0] < order[1])
            return reduce(extreme, (Flash.add_warps(self, sums[order]) for order in orders))

        def normalised(self, output: Array, total: Array) -> Array:
            seen.append((output, total))
            return output

    Extreme(**vars(steps)).run(*tensors)
    return seen[-1]


def nearest_to(got: Array, possible: Array, store: Callable[[Array], Array]) -> Array:
    """For each query, the possible output that has the most of the bits of `got` once it is stored."""
    agreeing = (bits(store(possible)) == bits(got)).sum(axis=2)
    return np.asarray(possible[agreeing.argmax(axis=0), np.arange(len(got))])
