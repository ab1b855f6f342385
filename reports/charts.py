"""The page's plots, as inline SVG. Hundreds must be small and quick, so they do without matplotlib.

The page's style sheet gives their font and the classes' meaning. Every label is escaped here.
"""

import html
import io
import math
from collections.abc import Callable, Iterable, Mapping

from PIL import Image

from zeroulp.conformance.results import ERROR_BINS, ErrorBudget, ErrorProfile, MismatchMap
from zeroulp.reports import plot_data
from zeroulp.reports.palette import BLUE, GREY, ORANGE
from zeroulp.reports.plot_data import Bar, Line, Study
from zeroulp.reports.templating import data_url

_WIDTH = 340  # what a phone has room for, so that the text keeps its size there
_RIGHT = _WIDTH - 12
_MARGIN_BELOW = 32
_ROW = 18
_MARKERS = {
    "o": "m-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0",
    "s": "m-3-3h6v6h-6z",
    "D": "m0-4l4 4-4 4-4-4z",
    "^": "m0-4l4 7h-8z",
    "v": "m0 4l4-7h-8z",
}

Scale = Callable[[float], float]


def float64_error(profile: ErrorProfile) -> str:
    shares, left, top, bottom = plot_data.error_percentages(profile), 40, 8, 80
    most = max(10, 10 * math.ceil(max(shares.values()) / 10))
    x, y = _scale(plot_data.EQUAL_BIN - 1, ERROR_BINS[1] + 1, left, _RIGHT), _scale(0, most, bottom, top)

    def columns(bins: Iterable[int]) -> str:
        # One output in 65,536 still gets a column that can be seen.
        tops = {e: min(y(shares[e]), bottom - 1.5) for e in bins if shares[e]}
        return "".join(f"M{x(e):g} {bottom}V{end:g}h8V{bottom}" for e, end in tops.items())

    parts = [
        f'<path fill="{GREY}" d="{columns([plot_data.EQUAL_BIN])}"/>',
        f'<path fill="{BLUE}" d="{columns(range(ERROR_BINS[0], ERROR_BINS[1] + 1))}"/>',
        f'<path class="dashed" stroke="{ORANGE}" d="M{x(plot_data.HALF_ULP_BIN):g} {top}V{bottom}"/>',
        _x_axis(
            left,
            bottom,
            {x(e): s for e, s in plot_data.ERROR_TICKS.items()},
            "error against float64, in ULPs",
        ),
        _y_axis(left, top, bottom, {y(0): "0", y(most): str(most)}, "% of outputs"),
    ]
    return _svg(bottom + _MARGIN_BELOW, "Histogram of the error against float64", parts)


def error_budget(budget: ErrorBudget) -> str:
    bars, ticks, limits = plot_data.budget_bars(budget)
    label = "The error by its source: " + ", ".join(f"{bar.name} {bar.label}" for bar in bars)
    return _bars(bars, limits, {e: f"1e{e}" for e in ticks}, "relative RMS error (log scale)", "", label)


def ulp_histogram(histogram: Mapping[str, int]) -> str:
    bars = plot_data.ulp_bars(histogram)
    limits = 0, 1.4 * max([1, *(bar.end for bar in bars)])
    label = "Histogram of the distances in ULPs"
    return _bars(bars, limits, {}, "differing elements", "ULPs from the oracle", label)


def _bars(
    bars: list[Bar],
    limits: tuple[float, float],
    ticks: Mapping[int, str],
    x_label: str,
    y_label: str,
    label: str,
) -> str:
    left, bottom = (66 if y_label else 92), max(80, 4 + _ROW * len(bars))
    x, parts, names = _scale(*limits, left, _RIGHT), [], {}
    for row, bar in enumerate(bars):
        middle = round(2 + (row + 0.5) * (bottom - 4) / len(bars))
        names[float(middle)] = bar.name
        if bar.end > limits[0]:
            paint = f'class="dashed" stroke="{bar.colour}"' if bar.is_estimate else f'fill="{bar.colour}"'
            parts.append(f'<path {paint} d="M{left} {middle - 7}H{max(x(bar.end), left + 2):g}v14H{left}"/>')
        if bar.label:
            parts.append(_text(x(bar.end) + 4, middle + 4, bar.label))
    parts.append(_x_axis(left, bottom, {x(at): text for at, text in ticks.items()}, x_label))
    return _svg(bottom + _MARGIN_BELOW, label, [*parts, _y_axis(left, 2, bottom, names, y_label)])


def mismatch_map(where: MismatchMap) -> str:
    """The cells are an image of one pixel each, which stays small even where they are noise."""
    shades, file = plot_data.map_shades(where), io.BytesIO()
    image = Image.fromarray(shades)
    image.putpalette(bytes.fromhex("".join(plot_data.SHADES).replace("#", "")))
    image.save(file, "PNG", bits=2)

    (rows, columns), left, top, bottom = where.shape, 66, 26, 282
    x, y = _scale(0, columns, left, _RIGHT), _scale(0, rows, top, bottom)
    covered = shades.shape[1] * where.cell[1] / columns, shades.shape[0] * where.cell[0] / rows
    parts = [  # the inner <svg> cuts off what the last cells have beyond the tensor
        f'<svg x="{left}" y="{top}" width="{_RIGHT - left}" height="{bottom - top}">'
        f'<image width="{covered[0]:.2%}" height="{covered[1]:.2%}" preserveAspectRatio="none" '
        f'href="{data_url(file.getvalue())}"/></svg>'
    ]
    (y_label, row_edges, row_ticks), (x_label, column_edges, column_ticks) = (
        plot_data.map_axis(where, axis) for axis in (0, 1)
    )
    lines = [f"M{left} {y(edge):g}H{_RIGHT}" for edge in row_edges]
    lines += [f"M{x(edge):g} {top}V{bottom}" for edge in column_edges]
    parts.append(f'<path class="grid" d="{"".join(lines)}"/>')
    for row, column, colour in plot_data.lone_cells(where, shades):
        parts.append(f'<circle class="axis" cx="{x(column):g}" cy="{y(row):g}" r="8"/>')
        parts.append(f'<path fill="{colour}" d="M{x(column):g} {y(row):g}m-2-2h4v4h-4z"/>')
    for i, (name, colour) in enumerate(plot_data.map_legend(where).items()):
        parts.append(f'<path fill="{colour}" d="M{left + 150 * i} 5h10v10h-10z"/>')
        parts.append(_text(left + 150 * i + 14, 14, name))
    parts.append(_x_axis(left, bottom + 2, {x(at + 0.5): str(at) for at in column_ticks}, x_label))
    parts.append(_y_axis(left - 2, top, bottom, {y(at + 0.5): str(at) for at in row_ticks}, y_label))
    return _svg(bottom + 2 + _MARGIN_BELOW, "Map of the mismatches", parts)


def study(data: Study, label: str) -> str:
    left, top, bottom = 52, 26, 226
    exponents = [math.log10(error) for line in data.lines for _, error in line.points] or [0]
    low, high = math.floor(min(exponents)), math.floor(max(exponents)) + 1
    sizes = {math.log10(size): str(size) for size in data.ticks}
    x = _scale(min(sizes, default=0) - 0.1, max(sizes, default=0) + 0.1, left, _RIGHT)
    y = _scale(low, high, bottom, top)
    decades = {y(e): f"1e{e}" for e in range(low, high + 1, 1 + (high - low) // 10)}
    grid = "".join(f"M{left} {at:g}H{_RIGHT}" for at in decades)
    parts = [_text(left, 14, data.title), f'<path class="grid" d="{grid}"/>']
    for line in data.lines:
        points = [(x(math.log10(size)), y(math.log10(error))) for size, error in line.points]
        parts.append(_line(line, points, points))
    parts.append(_x_axis(left, bottom, {x(at): text for at, text in sizes.items()}, data.x_label))
    parts.append(_y_axis(left, top, bottom, decades, "relative RMS error against float64"))

    below = bottom + _MARGIN_BELOW + 12
    if data.legend:
        parts.append(_text(10, below + 4, f"{data.legend}:"))
    start, across, step = (100, 3, 76) if data.legend else (10, 2, 165)
    for i, line in enumerate(data.lines):
        at, level = start + step * (i % across), below + _ROW * (i // across)
        parts.append(_line(line, [(at, level), (at + 26, level)], [(at + 13, level)]))
        parts.append(_text(at + 31, level + 4, line.label))
    return _svg(below + _ROW * math.ceil(len(data.lines) / across), label, parts)


def _line(line: Line, points: Iterable[tuple[float, float]], marked: Iterable[tuple[float, float]]) -> str:
    path = "L".join(f"{x:g} {y:g}" for x, y in points)
    marks = "".join(f"M{x:g} {y:g}{_MARKERS[line.marker]}" for x, y in marked)
    kind, fill = ("dashed", "#fff") if line.is_dashed else ("solid", line.colour)
    return (
        f'<g stroke="{line.colour}"><path class="{kind}" d="M{path}"/><path fill="{fill}" d="{marks}"/></g>'
    )


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    """From values to pixels, to a tenth of one."""
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)


def _x_axis(left: int, bottom: int, ticks: Mapping[float, str], label: str) -> str:
    marks = "".join(f"M{at:g} {bottom}v3" for at in ticks)
    texts = [_text(at, bottom + 14, text) for at, text in ticks.items()]
    texts.append(_text((left + _RIGHT) / 2, bottom + 28, label))
    return f'<path class="axis" d="M{left} {bottom}H{_RIGHT}{marks}"/><g class="middle">{"".join(texts)}</g>'


def _y_axis(left: int, top: int, bottom: int, ticks: Mapping[float, str], label: str) -> str:
    texts = "".join(_text(left - 4, at + 4, text) for at, text in ticks.items())
    axis = f'<path class="axis" d="M{left} {top}V{bottom}"/><g class="end">{texts}</g>'
    if not label:
        return axis
    return f'{axis}<g class="middle" transform="rotate(-90)">{_text(-(top + bottom) / 2, 11, label)}</g>'


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}">{html.escape(text)}</text>'


def _svg(height: int, label: str, parts: Iterable[str]) -> str:
    head = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{html.escape(label)}">'
    return f"{head}{''.join(parts)}</svg>"
