"""A matrix kernel that finds its scales by its place in the launch, and not by the tile that it computes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay, Window, spread, unchanged
from zeroulp.conformance.families.matmul.subject import Multiplying, gathered
from zeroulp.simulator.formats import Array, widen
from zeroulp.simulator.matrices import ceil_div

_HEIGHTS, _WIDTHS, _BANDS = (128, 64, 256, 32, 16), (128, 64, 256, 96, 32, 16), (8, 4, 2, 16)
_SIDES = {"ab": "A's and B's", "a": "A's", "b": "B's"}
_SCREENED, _MOST_REPLAYED = 48, 8


class _Launch(NamedTuple):
    height: int
    width: int
    order: Literal["rows", "columns", "grid"]
    """Bands of tile rows, as with Triton's GROUP_M; bands of tile columns; or CUTLASS's swizzled grid."""
    band: int
    by_rows: bool = True
    """How a block's number is taken apart to find its scales."""

    def scale_tile(self, i: Array, j: Array, down: int, across: int) -> tuple[Array, Array]:
        """For the block that computes tile (i, j), of so many."""
        if self.order == "grid":
            return i * self.band + j % self.band, j // self.band
        banded, other, count, length = (i, j, down, across) if self.order == "rows" else (j, i, across, down)
        first = banded - banded % self.band
        number = first * length + other * np.minimum(count - first, self.band) + banded - first
        return (number // across, number % across) if self.by_rows else (number % down, number // down)

    def scale_places(self, rows: Array, cols: Array, m: int, n: int) -> tuple[Array, Array]:
        """The row and the column whose scales each output gets. They wrap round, as kernels' offsets do."""
        tiles = ceil_div(m, self.height), ceil_div(n, self.width)
        i, j = self.scale_tile(rows // self.height, cols // self.width, *tiles)
        return (i * self.height + rows % self.height) % m, (j * self.width + cols % self.width) % n

    @property
    def words(self) -> str:
        tiles = f"tiles of {self.height}×{self.width}"
        if self.order == "grid":
            return f"the block's index, though the grid of {tiles} is swizzled by {self.band}"
        bands = f"in bands of {self.band} {self.order}" if self.band > 1 else f"along the {self.order}"
        counted = "row by row" if self.by_rows else "column by column"
        return f"launch order, {counted}, though the {tiles} run {bands}"


def _launches(m: int, n: int) -> Iterator[_Launch]:
    for height, width in product(_HEIGHTS, _WIDTHS):
        if height < m and width < n:
            yield _Launch(height, width, "columns", 1)
            yield _Launch(height, width, "rows", 1, by_rows=False)
            for band in _BANDS:
                yield _Launch(height, width, "grid", band)
                for by_rows in (True, False):
                    yield _Launch(height, width, "rows", band, by_rows)
                    yield _Launch(height, width, "columns", band, by_rows)


def _scales(r: Replay, side: str, places: Array) -> Array:
    stored = r.whole[f"scale_{side}"]
    return np.asarray(stored[r.steps.scale_rows(f"scale_{side}", places, stored)])


def _runs(indices: Array, size: int) -> list[Array]:
    return np.split(indices, np.flatnonzero(np.diff(indices // size)) + 1)


def _by_launch(launch: _Launch, sides: str, r: Replay) -> Replay:
    m, n = len(r.whole["a"]), len(r.whole["b"])

    def tile(now: Replay, rows: Array, cols: Array) -> Array:
        places = {
            "a": launch.scale_places(rows, cols[:1], m, n)[0],
            "b": launch.scale_places(rows[:1], cols, m, n)[1],
        }
        part = gathered(replace(now, rows=rows, cols=cols), now.whole)
        part = part.put(**{f"scale_{side}": _scales(now, side, places[side]) for side in sides})
        return r.finish(part, np.asarray(r.compute(part)))

    def compute(now: Replay) -> Array:
        across = _runs(now.cols, launch.width)
        return np.block(
            [[tile(now, rows, cols) for cols in across] for rows in _runs(now.rows, launch.height)]
        )

    return replace(r, compute=compute, finish=unchanged)


def _likeliest(subject: Multiplying) -> list[tuple[_Launch, str]]:
    """There are thousands, so they are first tried on a few errors in float64."""
    window: Window = subject.around_mismatches(16, 16, subject.parts[subject.focus].rows)
    (r,), wrong = subject.replays(window), window.of(subject.wrong)
    i, j = np.divmod(spread(np.flatnonzero(wrong), _SCREENED), wrong.shape[1])
    errors = (widen(window.of(subject.got["out"])) - widen(window.of(subject.want["out"])))[i, j]
    starts = np.arange(0, subject.k, subject.steps.scale_depth or subject.k)
    sums = (
        np.add.reduceat(widen(r.tensors["a"][i]) * widen(r.tensors["b"][j]), starts, axis=1) * r.steps.alpha
    )
    rows, cols, m, n = r.rows[i], r.cols[j], len(r.whole["a"]), len(r.whole["b"])
    u, v = widen(_scales(r, "a", rows)), widen(_scales(r, "b", cols))
    misses = {}
    for launch in _launches(m, n):
        moved_rows, moved_cols = launch.scale_places(rows, cols, m, n)
        x, y = widen(_scales(r, "a", moved_rows)), widen(_scales(r, "b", moved_cols))
        for sides, scales in zip(_SIDES, (x * y, x * v, u * y), strict=True):
            near = np.abs((sums * (scales - u * v)).sum(axis=1) - errors) < np.abs(errors) / 4
            if near.mean() > 0.5:
                misses[launch, sides] = np.count_nonzero(~near)
    return sorted(misses, key=misses.__getitem__)[:_MOST_REPLAYED]


def _of_busy_groups(r: Replay) -> Replay:
    rank = sum(bool(part.rows) for part in r.parts[: r.index])
    return gathered(r, {"scale_b": r.parts[rank].tensors["scale_b"]})


def launch_faults(subject: Multiplying) -> Iterator[Hypothesis]:
    if not subject.steps.scaling:
        return
    for launch, sides in _likeliest(subject):
        text = f"{_SIDES[sides]} scales are taken by {launch.words}"
        yield Hypothesis("scale_index", text, partial(_by_launch, launch, sides), fitted_values=2)
    if not all(part.rows for part in subject.parts):
        text = "the groups take B's scales by launch order, in which the empty ones do not count"
        yield Hypothesis("scale_index", text, _of_busy_groups)
