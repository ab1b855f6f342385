"""The pictures of a result, each as PNG bytes."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_BLUE, _ORANGE, _GREY = "#0072b2", "#d55e00", "#666666"  # told apart under every common colour blindness
_LOWEST_BIN, _HIGHEST_BIN = -8, 24


def _canvas(
    width: float,
    height: float,
    left: float = 0.5,
    bottom: float = 0.42,
    top: float = 0.08,
    right: float = 0.15,
) -> Axes:
    """Margins are fixed, in inches: automatic layout would take most of a report's time."""
    figure = Figure((width, height), dpi=130)
    axes = figure.add_axes(
        (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height)
    )
    axes.tick_params(labelsize=8, length=2, pad=2)
    axes.xaxis.label.set_fontsize(8)
    axes.yaxis.label.set_fontsize(8)
    return axes


def _png(axes: Axes) -> bytes:
    file, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(file, format="png", metadata={"Software": None})
    return file.getvalue()


def float64_error(profile: Mapping[str, Any]) -> bytes:
    axes, share = _canvas(3.6, 1.3), 100 / profile["sampled"]
    axes.spines[["top", "right"]].set_visible(False)
    counts = [profile["histogram"].get(str(e), 0) * share for e in range(_LOWEST_BIN, _HIGHEST_BIN + 1)]
    axes.stairs(counts, range(_LOWEST_BIN, _HIGHEST_BIN + 2), fill=True, color=_BLUE)
    axes.bar(_LOWEST_BIN - 3, profile["equal"] * share, 1, color=_GREY)
    axes.axvline(-1, color=_ORANGE, linewidth=0.8, linestyle="--")
    axes.set_xticks(
        [_LOWEST_BIN - 3, -6, -1, 4, 8, 12, 16, 20, 24],
        ["0", "1/64", "½", "16", "256", "4k", "64k", "1M", "≥16M"],
    )
    axes.set(
        xlim=(_LOWEST_BIN - 4.5, _HIGHEST_BIN + 2),
        xlabel="error against float64, in ULPs",
        ylabel="% of outputs",
    )
    axes.yaxis.set_major_locator(MaxNLocator(3))
    return _png(axes)


def mismatch_map(where: Mapping[str, Any]) -> bytes:
    (rows, columns), (height, width) = where["shape"], where["cell"]
    hit = np.array(where["cells"])
    grid = np.zeros((-(-rows // height), -(-columns // width)))
    grid[hit[:, 0], hit[:, 1]] = 1
    axes = _canvas(3.6, 3.0, left=0.6)
    colours = np.where(grid[..., None] > 0, (0.84, 0.37, 0.0), (0.94, 0.94, 0.94))
    extent = (-0.5, grid.shape[1] * width - 0.5, grid.shape[0] * height - 0.5, -0.5)
    axes.imshow(colours, extent=extent, aspect="auto", interpolation="nearest")
    if len(hit) <= 32:  # a lone cell is a few pixels, and easy to miss
        centres = (hit[:, 1] + 0.5) * width - 0.5, (hit[:, 0] + 0.5) * height - 0.5
        axes.scatter(*centres, s=70, facecolors="none", edgecolors=_ORANGE, clip_on=False)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), xlabel="column", ylabel="row")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return _png(axes)


def ulp_histogram(histogram: Mapping[str, int]) -> bytes:
    axes = _canvas(3.6, 3.0, left=0.75)
    axes.spines[["top", "right"]].set_visible(False)
    bars = axes.barh(list(histogram), list(histogram.values()), color=_ORANGE)
    axes.bar_label(
        bars, [f"{count:,}" if count else "" for count in histogram.values()], fontsize=8, padding=2
    )
    axes.invert_yaxis()
    axes.set(
        xlim=(0, max(histogram.values()) * 1.3), xlabel="differing elements", ylabel="ULPs from the oracle"
    )
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    return _png(axes)


def attention_error(rows: list[Mapping[str, Any]]) -> bytes:
    """Solid lines are what quantisation costs, and dashed ones what the arithmetic costs."""
    axes = _canvas(6.4, 3.4, left=0.7, top=0.15, right=1.75)
    styles = zip(("#000000", _BLUE, "#56b4e9", _ORANGE, "#e69f00"), "osD^v", strict=True)
    for row, (colour, marker) in zip(rows, styles, strict=True):
        for part, line in (("quantisation", "-"), ("arithmetic", "--")):
            if any(row[part]):  # a 16-bit cache is not quantised
                label, face = f"{row['kv_format']}: {part}", colour if line == "-" else "white"
                axes.loglog(
                    row["lengths"],
                    row[part],
                    line,
                    color=colour,
                    marker=marker,
                    ms=4,
                    mfc=face,
                    lw=1.2,
                    label=label,
                )
    axes.set_xticks(rows[0]["lengths"], map(str, rows[0]["lengths"]))
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.set(xlabel="tokens", ylabel="relative RMS error against float64")
    axes.grid(color="#e5e5e5")
    axes.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1), handlelength=3)
    return _png(axes)
