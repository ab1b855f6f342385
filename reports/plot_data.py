"""What each plot of a result shows, whether it is drawn as SVG for the page or as a PNG file."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from zeroulp.conformance.results import (
    ERROR_BINS,
    SPECIAL_LABELS,
    CacheError,
    Curve,
    ErrorBudget,
    ErrorProfile,
    MismatchMap,
)
from zeroulp.reports.palette import BLUE, GREY, ORANGE
from zeroulp.reports.text import printable

EQUAL_BIN = -11  # apart from the others
HALF_ULP_BIN = -1
ERROR_TICKS = {EQUAL_BIN: "0", -6: "1/64", HALF_ULP_BIN: "½", 4: "16", 8: "256", 12: "4k", 16: "64k"}
ERROR_TICKS[ERROR_BINS[1]] = "≥16M"
SHADES = ("#f5f5f5", BLUE, ORANGE)
"""For a cell of a map in which nothing differs, some of it, and most of it."""
_SERIES = (("#000000", "o"), (BLUE, "s"), ("#56b4e9", "D"), (ORANGE, "^"), ("#e69f00", "v"))
_MOST_RINGS = 32
_MOST_TILE_LINES = 64  # along each axis
_LABEL_LENGTH = 24


class Bar(NamedTuple):
    name: str
    end: float
    label: str
    colour: str
    is_estimate: bool = False


class Line(NamedTuple):
    label: str
    points: list[tuple[int, float]]
    colour: str
    marker: str
    """As matplotlib names it."""
    is_dashed: bool = False


class Study(NamedTuple):
    """Lines of relative RMS error, on two logarithmic axes."""

    title: str
    x_label: str
    legend: str
    lines: list[Line]

    @property
    def ticks(self) -> list[int]:
        return sorted({x for line in self.lines for x, _ in line.points})


def error_percentages(profile: ErrorProfile) -> dict[int, float]:
    """The share of the outputs in each bin of the error against float64."""
    counts = {e: profile.histogram.get(str(e), 0) for e in range(ERROR_BINS[0], ERROR_BINS[1] + 1)}
    return {e: 100 * count / profile.sampled for e, count in {EQUAL_BIN: profile.equal, **counts}.items()}


def budget_bars(budget: ErrorBudget) -> tuple[list[Bar], list[int], tuple[int, float]]:
    """The bars, the ticks and the limits of the axis. All are in decimal exponents."""
    parts = [
        ("quantisation", budget.quantisation, GREY, budget.estimated),
        ("accumulation", budget.accumulation, BLUE, False),
        ("output rounding", budget.output_rounding, BLUE, False),
        *([("kernel's excess", budget.excess, ORANGE, False)] if budget.excess else []),
    ]
    exponents = [math.log10(value) for _, value, _, _ in parts if value]
    low, high = math.floor(min([-8, *exponents]) - 0.5), max([-1, *exponents])
    bars = []
    for name, value, colour, is_estimate in parts:
        if value:
            label = f"≈{value:.0e} (estimate)" if is_estimate else f"{value:.1e}"
            bars.append(Bar(name, math.log10(value), label, colour, is_estimate))
        else:
            bars.append(Bar(name, low, "none", colour))
    ticks = [*range(int(high), low - 1, -max(int(high - low) // 2, 1))]
    return bars, ticks, (low, high + (high - low) * 0.75)  # with room for the labels


def ulp_bars(histogram: Mapping[str, int]) -> list[Bar]:
    """Mismatches that have no distance are grey."""
    bars = []
    for name, count in histogram.items():
        colour = GREY if name in SPECIAL_LABELS.values() else ORANGE
        bars.append(Bar(printable(name)[:_LABEL_LENGTH], float(count), f"{count:,}" if count else "", colour))
    return bars


def map_shades(where: MismatchMap) -> np.ndarray:
    """Each cell's index into `SHADES`. One differing element is enough to colour it."""
    heights, widths = (
        np.diff([*range(0, size, step), size]).astype(float)
        for size, step in zip(where.shape, where.cell, strict=True)
    )
    hit, counts = np.array(where.cells), np.zeros((len(heights), len(widths)))
    counts[hit[:, 0], hit[:, 1]] = hit[:, 2]
    shades: np.ndarray = (counts > 0).astype(np.uint8) + (2 * counts > np.outer(heights, widths))
    return shades


def lone_cells(where: MismatchMap, shades: np.ndarray) -> list[tuple[float, float, str]]:
    """The centres, in elements, and the colours of cells that could be overlooked. None if they are many."""
    around = np.lib.stride_tricks.sliding_window_view(np.pad(shades > 0, 2), (5, 5)).sum(axis=(2, 3))
    lone = np.argwhere((shades > 0) & (around <= 2)).tolist()

    def centre(axis: int, index: int) -> float:
        start = index * where.cell[axis]
        return (start + min(start + where.cell[axis], where.shape[axis])) / 2

    if len(lone) > _MOST_RINGS:
        return []
    return [(centre(0, i), centre(1, j), SHADES[shades[i, j]]) for i, j in lone]


def map_axis(where: MismatchMap, axis: int) -> tuple[str, range, list[int]]:
    """The label of an axis, the edges of tiles that get a line, and the ticks."""
    noun, size = ("row", "column")[axis], where.shape[axis]
    if not where.tile:
        return noun, range(0), [*range(0, size, 1 << ((size - 1) // 4).bit_length())]
    length = where.tile[axis]
    tiles = -(-size // (length * _MOST_TILE_LINES))
    edges = range(0, size, length * tiles)
    ticks = [*edges[:: -(-len(edges) // 4)]] if len(edges) > 1 else [0, size - 1]
    every = f"a line every {tiles} tiles" if tiles > 1 else "tiles"
    return f"{noun} ({every} of {length})", edges[1:], ticks


def map_legend(where: MismatchMap) -> dict[str, str]:
    if where.cell == [1, 1]:
        return {"differs": ORANGE}
    return {"some of a cell differs": BLUE, "most of it": ORANGE}


def promotion_study(curves: list[Curve]) -> Study:
    return Study("e4m3 by promotion interval, from the oracle", "K", "promote every", _against_k(curves))


def split_study(curves: list[Curve]) -> Study:
    return Study("f16 by split count, from the oracle", "K", "splits", _against_k(curves))


def _against_k(curves: list[Curve]) -> list[Line]:
    return [
        Line(str(curve.value or "never"), _drawable(curve.k, curve.error), *_SERIES[i % len(_SERIES)])
        for i, curve in enumerate(curves)
    ]


def attention_study(rows: list[CacheError]) -> Study:
    """Solid lines are what quantisation costs, and dashed ones what the arithmetic costs."""
    lines = []
    for i, row in enumerate(rows):
        name, (colour, marker) = printable(row.kv_format)[:_LABEL_LENGTH], _SERIES[i % len(_SERIES)]
        lines += [
            Line(f"{name}: quantisation", _drawable(row.lengths, row.quantisation), colour, marker),
            Line(f"{name}: arithmetic", _drawable(row.lengths, row.arithmetic), colour, marker, True),
        ]
    drawn = [line for line in lines if line.points]  # a 16-bit cache is not quantised
    return Study("Attention by cache format, from the oracle", "tokens", "", drawn)


def _drawable(sizes: list[int], errors: list[float]) -> list[tuple[int, float]]:
    """The points that have a place on logarithmic axes."""
    return [(size, error) for size, error in zip(sizes, errors, strict=True) if size and error]
