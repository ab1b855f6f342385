"""The pictures of a result, each as PNG bytes. No name from a user's file is drawn in them."""

import io
from collections.abc import Callable, Mapping
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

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

_SERIES = list(zip(("#000000", BLUE, "#56b4e9", ORANGE, "#e69f00"), "osD^v", strict=True))
_EQUAL_BIN = -11  # apart from the others
_ERROR_TICKS = {_EQUAL_BIN: "0", -6: "1/64", -1: "½", 4: "16", 8: "256", 12: "4k", 16: "64k", 20: "1M"}
_BESIDE: dict[str, Any] = {"fontsize": 8, "frameon": False, "loc": "upper left", "bbox_to_anchor": (1, 1)}
_MOST_RINGS = 32
_MOST_TILE_LINES = 64  # along each axis


def canvas(width: float, height: float, left: float = 0.5, top: float = 0.08, right: float = 0.15) -> Axes:
    """Axes with fixed margins, in inches: automatic layout would take most of a report's time."""
    figure, bottom = Figure((width, height), dpi=130), 0.42
    size = 1 - (left + right) / width, 1 - (bottom + top) / height
    axes = figure.add_axes((left / width, bottom / height, *size))
    axes.tick_params(labelsize=8, length=2, pad=2)
    axes.xaxis.label.set_fontsize(8)
    axes.yaxis.label.set_fontsize(8)
    return axes


def _literal(label: object) -> str:
    """A label from results.json, which matplotlib must not read as mathematics."""
    return printable(label)[:24].replace("$", r"\$")


def png(axes: Axes) -> bytes:
    file, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(file, format="png", metadata={"Software": None})
    return file.getvalue()


def float64_error(profile: ErrorProfile) -> bytes:
    axes, share = canvas(3.6, 1.3), 100 / profile.sampled
    axes.spines[["top", "right"]].set_visible(False)
    low, high = ERROR_BINS
    counts = [profile.histogram.get(str(e), 0) * share for e in range(low, high + 1)]
    axes.stairs(counts, range(low, high + 2), fill=True, color=BLUE)
    axes.bar(_EQUAL_BIN, profile.equal * share, 1, color=GREY)
    axes.axvline(-1, color=ORANGE, linewidth=0.8, linestyle="--")
    axes.set_xticks([*_ERROR_TICKS, high], [*_ERROR_TICKS.values(), "≥16M"])
    axes.set_xlim(low - 4.5, high + 2)
    axes.set(xlabel="error against float64, in ULPs", ylabel="% of outputs")
    axes.yaxis.set_major_locator(MaxNLocator(3))
    return png(axes)


def error_budget(budget: ErrorBudget) -> bytes:
    parts = {
        "quantisation": (budget.quantisation, GREY),
        "accumulation": (budget.accumulation, BLUE),
        "output rounding": (budget.output_rounding, BLUE),
    }
    if budget.excess:
        parts["kernel's excess"] = budget.excess, ORANGE
    # The bars are drawn as exponents, since a logarithmic axis takes several times as long.
    exponents = [np.log10(value) for value, _ in parts.values() if value]
    low, high = int(np.floor(min([-8, *exponents]) - 0.5)), max([-1, *exponents])
    axes = canvas(3.6, 1.3, left=1.05)
    axes.spines[["top", "right"]].set_visible(False)
    for row, (name, (value, colour)) in enumerate(parts.items()):
        estimate = bool(value) and name == "quantisation" and budget.estimated
        end = np.log10(value) if value else low
        style: Any = {"fill": False, "hatch": "////"} if estimate else {}
        axes.barh(row, end - low, 0.7, left=low, color=colour, edgecolor=colour, linewidth=0.5, **style)
        label = "none" if not value else f"≈{value:.0e} (estimate)" if estimate else f"{value:.1e}"
        axes.annotate(label, (end, row), (3, 0), textcoords="offset points", va="center", fontsize=8)
    ticks = range(int(high), low - 1, -max(int(high - low) // 2, 1))
    axes.set_xticks(ticks, [f"1e{exponent}" for exponent in ticks])
    axes.set_yticks(range(len(parts)), list(parts))
    axes.set(xlim=(low, high + (high - low) * 0.75), ylim=(len(parts) - 0.4, -0.6))
    axes.set_xlabel("relative RMS error (log scale)")
    return png(axes)


def mismatch_map(where: MismatchMap) -> bytes:
    """A cell has its full colour if one element in it differs, and a ring if it stands alone."""
    (rows, columns), (height, width) = where.shape, where.cell
    heights = np.diff([*range(0, rows, height), rows]).astype(float)
    widths = np.diff([*range(0, columns, width), columns]).astype(float)
    hit, counts = np.array(where.cells), np.zeros((len(heights), len(widths)))
    counts[hit[:, 0], hit[:, 1]] = hit[:, 2]
    shade = (counts > 0).astype(int) + (2 * counts > np.outer(heights, widths))
    palette = np.array([to_rgb(colour) for colour in ("#f5f5f5", BLUE, ORANGE)])

    axes = canvas(3.6, 3.4, left=0.6, top=0.3)
    extent = (-0.5, len(widths) * width - 0.5, len(heights) * height - 0.5, -0.5)
    axes.imshow(palette[shade], extent=extent, aspect="auto", interpolation="nearest", zorder=1)
    axes.spines[:].set_position(("outward", 2))  # or they would cover the cells at the edges
    around = np.lib.stride_tricks.sliding_window_view(np.pad(shade > 0, 2), (5, 5)).sum(axis=(2, 3))
    i, j = np.nonzero((shade > 0) & (around <= 2))
    if len(i) <= _MOST_RINGS:
        centres = j * float(width) + widths[j] / 2 - 0.5, i * float(height) + heights[i] / 2 - 0.5
        axes.scatter(*centres, s=110, facecolors="none", edgecolors="black", clip_on=False, zorder=3)
        axes.scatter(*centres, s=12, c=palette[shade[i, j]], marker="s", lw=0, clip_on=False, zorder=3)
    if where.tile:
        _tile_lines(axes.yaxis, axes.axhline, "row", rows, where.tile[0])
        _tile_lines(axes.xaxis, axes.axvline, "column", columns, where.tile[1])
    else:
        axes.set(xlabel="column", ylabel="row")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    keys = (
        {"some of a cell differs": BLUE, "most of it": ORANGE} if height * width > 1 else {"differs": ORANGE}
    )
    handles = [Patch(color=colour, label=label) for label, colour in keys.items()]
    place: Any = {"loc": "lower left", "bbox_to_anchor": (0, 1.01), "borderaxespad": 0, "ncols": 2}
    axes.legend(handles=handles, fontsize=8, frameon=False, handlelength=0.8, **place)
    return png(axes)


def _tile_lines(axis: Axis, draw_line: Callable[..., object], noun: str, size: int, length: int) -> None:
    tiles = -(-size // (length * _MOST_TILE_LINES))
    edges = range(0, size, length * tiles)
    for edge in edges[1:]:
        draw_line(edge - 0.5, color="black", alpha=0.35 if len(edges) <= 16 else 0.15, lw=0.5, zorder=2)
    axis.set_ticks(edges[:: -(-len(edges) // 4)] if len(edges) > 1 else [0, size - 1])
    every = f"a line every {tiles} tiles" if tiles > 1 else "tiles"
    axis.set_label_text(f"{noun} ({every} of {length})")


def ulp_histogram(histogram: Mapping[str, int]) -> bytes:
    axes, counts = canvas(3.6, 3.4, left=0.75), [float(count) for count in histogram.values()]
    axes.spines[["top", "right"]].set_visible(False)
    apart = np.isin(list(histogram), list(SPECIAL_LABELS.values()))
    rows = np.arange(len(counts)) + np.cumsum(np.diff(apart, prepend=apart[:1])) * 0.6
    bars = axes.barh(rows, counts, color=np.where(apart, GREY, ORANGE).tolist())
    axes.bar_label(bars, [f"{count:,.0f}" if count else "" for count in counts], fontsize=8, padding=2)
    axes.set_yticks(rows, [_literal(label) for label in histogram])
    axes.invert_yaxis()
    axes.set(xlim=(0, max([1, *counts]) * 1.35), xlabel="differing elements", ylabel="ULPs from the oracle")
    axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return png(axes)


def promotion_error(curves: list[Curve]) -> bytes:
    return _error_against_k(curves, "e4m3 by promotion interval, from the oracle", "promote\nevery")


def split_error(curves: list[Curve]) -> bytes:
    return _error_against_k(curves, "f16 by split count, from the oracle", "splits")


def _error_against_k(curves: list[Curve], title: str, parameter: str) -> bytes:
    axes = canvas(3.9, 3.0, left=0.62, top=0.3, right=0.85)
    for curve, (colour, marker) in zip(curves, cycle(_SERIES)):
        label = str(curve.value or "never")
        axes.loglog(curve.k, curve.error, color=colour, marker=marker, ms=4, lw=1.2, label=label)
    _finish_study(axes, curves[0].k, "K")
    axes.set_title(title, fontsize=9, loc="left")
    axes.legend(title=parameter, title_fontsize=8, **_BESIDE)
    return png(axes)


def _finish_study(axes: Axes, ticks: list[int], xlabel: str) -> None:
    axes.set_xticks(ticks, map(str, ticks))
    axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axes.set(xlabel=xlabel, ylabel="relative RMS error against float64")
    axes.grid(color="#e5e5e5")


def attention_error(rows: list[CacheError]) -> bytes:
    """Solid lines are what quantisation costs, and dashed ones what the arithmetic costs."""
    axes = canvas(6.4, 3.4, left=0.7, top=0.3, right=1.75)
    for row, (colour, marker) in zip(rows, cycle(_SERIES)):
        style: dict[str, Any] = {"color": colour, "marker": marker, "ms": 4, "lw": 1.2}
        name = _literal(row.kv_format)
        if any(row.quantisation):  # a 16-bit cache is not quantised
            axes.loglog(row.lengths, row.quantisation, "-", label=f"{name}: quantisation", **style)
        if any(row.arithmetic):
            axes.loglog(row.lengths, row.arithmetic, "--", mfc="white", label=f"{name}: arithmetic", **style)
    _finish_study(axes, rows[0].lengths, "tokens")
    axes.set_title("Attention by cache format, from the oracle", fontsize=9, loc="left")
    axes.legend(handlelength=3, **_BESIDE)
    return png(axes)
