"""The plots of a result as PNG files. No name from a user's file is drawn in them."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from zeroulp.conformance.results import ERROR_BINS, CacheError, Curve, ErrorBudget, ErrorProfile, MismatchMap
from zeroulp.reports import plot_data
from zeroulp.reports.palette import BLUE, GREY, ORANGE

_BESIDE: dict[str, Any] = {"fontsize": 8, "frameon": False, "loc": "upper left", "bbox_to_anchor": (1, 1)}


def canvas(width: float, height: float, left: float = 0.5, top: float = 0.08, right: float = 0.15) -> Axes:
    """Axes with fixed margins, in inches: automatic layout would take most of a report's time."""
    figure, bottom = Figure((width, height), dpi=130), 0.42
    size = 1 - (left + right) / width, 1 - (bottom + top) / height
    axes = figure.add_axes((left / width, bottom / height, *size))
    axes.tick_params(labelsize=8, length=2, pad=2)
    axes.xaxis.label.set_fontsize(8)
    axes.yaxis.label.set_fontsize(8)
    return axes


def _literal(label: str) -> str:
    """A label from results.json, which matplotlib must not read as mathematics."""
    return label.replace("$", r"\$")


def png(axes: Axes) -> bytes:
    file, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(file, format="png", metadata={"Software": None})
    return file.getvalue()


def float64_error(profile: ErrorProfile) -> bytes:
    axes, shares = canvas(3.6, 1.3), plot_data.error_percentages(profile)
    axes.spines[["top", "right"]].set_visible(False)
    low, high = ERROR_BINS
    axes.stairs([shares[e] for e in range(low, high + 1)], range(low, high + 2), fill=True, color=BLUE)
    axes.bar(plot_data.EQUAL_BIN, shares[plot_data.EQUAL_BIN], 1, color=GREY)
    axes.axvline(plot_data.HALF_ULP_BIN, color=ORANGE, linewidth=0.8, linestyle="--")
    axes.set_xticks([*plot_data.ERROR_TICKS], [*plot_data.ERROR_TICKS.values()])
    axes.set_xlim(low - 4.5, high + 2)
    axes.set(xlabel="error against float64, in ULPs", ylabel="% of outputs")
    axes.yaxis.set_major_locator(MaxNLocator(3))
    return png(axes)


def error_budget(budget: ErrorBudget) -> bytes:
    # The bars are drawn as exponents, since a logarithmic axis takes several times as long.
    bars, ticks, (low, high) = plot_data.budget_bars(budget)
    axes = canvas(3.6, 1.3, left=1.05)
    axes.spines[["top", "right"]].set_visible(False)
    for row, (_, end, label, colour, is_estimate) in enumerate(bars):
        style: Any = {"fill": False, "hatch": "////"} if is_estimate else {}
        axes.barh(row, end - low, 0.7, left=low, color=colour, edgecolor=colour, linewidth=0.5, **style)
        axes.annotate(label, (end, row), (3, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set_xticks(ticks, [f"1e{exponent}" for exponent in ticks])
    axes.set_yticks(range(len(bars)), [bar.name for bar in bars])
    axes.set(xlim=(low, high), ylim=(len(bars) - 0.4, -0.6))
    axes.set_xlabel("relative RMS error (log scale)")
    return png(axes)


def mismatch_map(where: MismatchMap) -> bytes:
    """A cell has its full colour if one element in it differs, and a ring if it stands alone."""
    (rows, columns), (height, width), shades = where.shape, where.cell, plot_data.map_shades(where)
    palette = np.array([to_rgb(colour) for colour in plot_data.SHADES])
    axes = canvas(3.6, 3.4, left=0.6, top=0.3)
    extent = (-0.5, shades.shape[1] * width - 0.5, shades.shape[0] * height - 0.5, -0.5)
    axes.imshow(palette[shades], extent=extent, aspect="auto", interpolation="nearest", zorder=1)
    axes.spines[:].set_position(("outward", 2))  # or they would cover the cells at the edges
    if lone := plot_data.lone_cells(where, shades):
        y, x, colours = zip(*lone, strict=True)
        centres = np.array(x) - 0.5, np.array(y) - 0.5
        axes.scatter(*centres, s=110, facecolors="none", edgecolors="black", clip_on=False, zorder=3)
        axes.scatter(*centres, s=12, c=colours, marker="s", lw=0, clip_on=False, zorder=3)
    for index, (axis, draw_line) in enumerate([(axes.yaxis, axes.axhline), (axes.xaxis, axes.axvline)]):
        label, edges, ticks = plot_data.map_axis(where, index)
        for edge in edges:
            draw_line(edge - 0.5, color="black", alpha=0.35 if len(edges) < 16 else 0.15, lw=0.5, zorder=2)
        axis.set_ticks(ticks)
        axis.set_label_text(label)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    handles = [Patch(color=colour, label=label) for label, colour in plot_data.map_legend(where).items()]
    place: Any = {"loc": "lower left", "bbox_to_anchor": (0, 1.01), "borderaxespad": 0, "ncols": 2}
    axes.legend(handles=handles, fontsize=8, frameon=False, handlelength=0.8, **place)
    return png(axes)


def ulp_histogram(histogram: Mapping[str, int]) -> bytes:
    axes, bars = canvas(3.6, 3.4, left=0.75), plot_data.ulp_bars(histogram)
    axes.spines[["top", "right"]].set_visible(False)
    counts, apart = [bar.end for bar in bars], np.array([bar.colour == GREY for bar in bars])
    rows = np.arange(len(bars)) + np.cumsum(np.diff(apart, prepend=apart[:1])) * 0.6
    drawn = axes.barh(rows, counts, color=[bar.colour for bar in bars])
    axes.bar_label(drawn, [bar.label for bar in bars], fontsize=8, padding=2)
    axes.set_yticks(rows, [_literal(bar.name) for bar in bars])
    axes.invert_yaxis()
    axes.set(xlim=(0, max([1, *counts]) * 1.35), xlabel="differing elements", ylabel="ULPs from the oracle")
    axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return png(axes)


def promotion_error(curves: list[Curve]) -> bytes:
    return _study(canvas(3.9, 3.0, left=0.62, top=0.3, right=0.85), plot_data.promotion_study(curves))


def split_error(curves: list[Curve]) -> bytes:
    return _study(canvas(3.9, 3.0, left=0.62, top=0.3, right=0.85), plot_data.split_study(curves))


def attention_error(rows: list[CacheError]) -> bytes:
    return _study(canvas(6.4, 3.4, left=0.7, top=0.3, right=1.75), plot_data.attention_study(rows))


def _study(axes: Axes, study: plot_data.Study) -> bytes:
    for line in study.lines:
        style: dict[str, Any] = {"color": line.colour, "marker": line.marker, "ms": 4, "lw": 1.2}
        if line.is_dashed:
            style |= {"linestyle": "--", "mfc": "white"}
        axes.loglog(*zip(*line.points, strict=True), label=_literal(line.label), **style)
    axes.set_xticks(study.ticks, map(str, study.ticks))
    axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axes.set(xlabel=study.x_label, ylabel="relative RMS error against float64")
    axes.grid(color="#e5e5e5")
    axes.set_title(study.title, fontsize=9, loc="left")
    length = 2 if study.legend else 3  # long enough to show dashes
    axes.legend(title=study.legend.replace(" ", "\n"), title_fontsize=8, handlelength=length, **_BESIDE)
    return png(axes)
