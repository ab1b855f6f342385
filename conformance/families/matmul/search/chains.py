"""Many ways of cutting K at once, on a few outputs. Ways that start a chain at the same place share it."""

from collections.abc import Callable, Iterator

import numpy as np

from zeroulp.conformance.diagnosis.replay import Window, spread
from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.formats import Array, bits, type_name
from zeroulp.simulator.models.matrices import narrow
from zeroulp.simulator.oracles import Oracle

_SCREEN_ELEMENTS = 1 << 19  # recipes times outputs
_LEAST_OUTPUTS, _MOST_OUTPUTS = 128, 2048


def walk(
    a: Array, b: Array, core: TensorCore, count: int, next_break: Callable[[Array, int], Array], form: Oracle
) -> Iterator[tuple[Array, int, Array]]:
    """For each place in K where chains end: which of the `count` ways end one, the place, and their chains.

    `next_break(ways, place)` says where the chains that those ways start at a place end.
    """
    k, place = a.shape[1], 0
    starts, stops = np.zeros(count, np.intp), np.minimum(next_break(np.arange(count), 0), k)
    live, sums = np.zeros(1, np.intp), np.zeros((1, len(a), len(b)), np.float32)
    while place < k:
        part = slice(place, place := int(stops.min()))
        stacked = np.tile(a[:, part], (len(live), 1))
        sums = form.chain(stacked, b[:, part], sums.reshape(-1, len(b)), core).reshape(sums.shape)
        ways = np.flatnonzero(stops == place)
        yield ways, place, sums[np.searchsorted(live, starts[ways])]
        starts[ways], stops[ways] = place, np.minimum(next_break(ways, place), k)
        in_use = np.bincount(starts // core.products)[live // core.products] > 0
        live, sums = np.append(live[in_use], place), np.concatenate([sums[in_use], np.zeros_like(sums[:1])])


def window_on(wrong: Array, recipes: int) -> Window:
    """Rows and columns that hold many of the marked outputs. The more recipes, the fewer outputs."""
    size = min(max(_SCREEN_ELEMENTS // recipes, _LEAST_OUTPUTS), _MOST_OUTPUTS)
    height = min(max(int(size**0.5 * 0.75), size // wrong.shape[1]), len(wrong))
    rows = np.sort(np.argsort(-wrong.sum(axis=1), kind="stable")[:height])
    marked = np.flatnonzero(wrong[rows].any(axis=0))
    cols = spread(marked, size // height)
    others = np.setdiff1d(np.arange(wrong.shape[1]), cols)
    return Window(rows, np.union1d(cols, spread(others, size // height - len(cols))))


def agree(values: Array, out: Array, window: Window) -> Array:
    """Which of the float32 values [ways, rows, columns] are stored as that window of `out`."""
    return np.asarray((bits(narrow(values, type_name(out))) == window.of(bits(out))).all(axis=(1, 2)))


def added(x: Array, y: Array, ftz: bool, form: Oracle) -> Array:
    return form.add(x.reshape(len(x), -1), y.reshape(len(y), -1), ftz=ftz).reshape(x.shape)
