"""Grids laid out as rectangles and text, in pixels. SVG and PNG are two ways to write the result down."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from math import ceil, gcd
from typing import Literal, NamedTuple

from zeroulp.reports.layouts.grid import Box, Grid, span
from zeroulp.reports.palette import COLOURS, EMPTY, FAINT_INK, INK, PAPER
from zeroulp.reports.text import printable

_MARGIN, _LEFT, _RIGHT = 14, 50, 78
_NARROW, _ROOMY, _WIDEST = 640, 1120, 1300
_LABEL_SIZE, _TICK_SIZE, _NOTE_SIZE, _TITLE_SIZE = 11, 10, 13, 18


class Rectangle(NamedTuple):
    x: int
    width: int
    height: int
    fill: str


class Text(NamedTuple):
    x: int
    text: str
    size: int
    fill: str = INK
    anchor: Literal["start", "middle", "end"] = "start"


class Band(NamedTuple):
    """Where some columns of a grid are drawn. A wide grid is cut into several bands."""

    grid: int
    x: int
    y: int
    cell_width: int
    cell_height: int
    first_column: int
    columns: int


@dataclass
class Scene:
    """Shapes are kept by their y, a top edge or a baseline, since many rows of a layout look alike."""

    title: str
    width: int = 0
    height: int = _MARGIN
    rectangles: dict[int, list[Rectangle]] = field(default_factory=dict)
    texts: dict[int, list[Text]] = field(default_factory=dict)
    bands: list[Band] = field(default_factory=list)

    def fill(self, y: int, rectangle: Rectangle) -> None:
        self.rectangles.setdefault(y, []).append(rectangle)

    def write(self, y: int, text: Text) -> None:
        self.texts.setdefault(y, []).append(text)

    def paragraph(self, words: str, size: int = _NOTE_SIZE, fill: str = INK) -> None:
        for line in textwrap.wrap(printable(words), int((self.width - 2 * _MARGIN) / (0.56 * size))):
            self.height += size + 5
            self.write(self.height - 4, Text(_MARGIN, line, size, fill))


class _Lettering(NamedTuple):
    """The text of each box, the pixels that a cell then needs, and a key to them."""

    texts: list[str]
    cell_width: int
    key: str
    marked: set[int]


def compose(title: str, notes: Sequence[str], grids: Sequence[Grid], mark: tuple[int, ...]) -> Scene:
    """One picture, with its text."""
    letterings, room = _measure(grids, mark)
    scene = Scene(printable(title), _LEFT + room + _RIGHT)
    scene.paragraph(title, _TITLE_SIZE)
    for note in notes:
        scene.paragraph(note)
    for number, (grid, lettering) in enumerate(zip(grids, letterings, strict=True)):
        scene.height += 12
        scene.paragraph(f"{grid.caption} {lettering.key}".strip(), fill=FAINT_INK)
        _draw_grid(scene, number, grid, lettering)
    scene.height += _MARGIN
    return scene


def figures(grids: Sequence[Grid], mark: tuple[int, ...]) -> list[Scene]:
    """A picture of each grid alone, with its caption as the title, for a page that sets the text itself."""
    (letterings, room), scenes = _measure(grids, mark), []
    for number, (grid, lettering) in enumerate(zip(grids, letterings, strict=True)):
        scenes.append(Scene(printable(f"{grid.caption} {lettering.key}".strip()), _LEFT + room + _RIGHT, 0))
        _draw_grid(scenes[-1], number, grid, lettering)
    return scenes


def _measure(grids: Sequence[Grid], mark: tuple[int, ...]) -> tuple[list[_Lettering], int]:
    """Each grid's lettering, and the pixels across that the widest needs."""
    letterings = [_letter(grid, () if number else mark) for number, grid in enumerate(grids)]
    widths = (_band_columns(grid, fit) * fit.cell_width for grid, fit in zip(grids, letterings, strict=True))
    return letterings, max(_NARROW, *widths)


def _draw_grid(scene: Scene, number: int, grid: Grid, lettering: _Lettering) -> None:
    _draw_legend(scene, grid)
    columns, room = _band_columns(grid, lettering), scene.width - _LEFT - _RIGHT
    width, height = max(lettering.cell_width, min(room // columns, 160 * grid.cell[1])), _row_height(grid)
    for first in range(0, grid.shape[1], columns):
        count = min(columns, grid.shape[1] - first)
        scene.bands.append(Band(number, _LEFT, scene.height + 20, width, height, first, count))
        _draw_band(scene, grid, lettering, scene.bands[-1])
        scene.height += 24 + grid.shape[0] * height


def _row_height(grid: Grid) -> int:
    if grid.cell[0] > 1:  # one row stands for many
        return 60
    if grid.shape[0] > 32:
        return 15
    return 19 if grid.shape[0] > 2 else 28


def _band_columns(grid: Grid, lettering: _Lettering) -> int:
    columns = grid.shape[1]
    while columns > 1 and columns * lettering.cell_width > _WIDEST:
        columns = ceil(columns / 2)
    return columns


def _pixels(text: str, size: int) -> float:
    """Digits of the widest likely font are 0.64 em. Letters and spaces are narrower on average."""
    return size * (0.55 * len(text) + 0.09 * sum(map(str.isdigit, text)))


def _letter(grid: Grid, mark: tuple[int, ...]) -> _Lettering:
    """As much as fits: numbers with their names, numbers alone, or the detail of one marked thread only."""
    boxes, names = grid.boxes, grid.label + grid.detail
    spans = [tuple(grid.spans(box, names)) for box in boxes]

    def cell_width(texts: list[str]) -> int:
        distinct = {(text, box.width) for text, box in zip(texts, boxes, strict=True)}
        return max(ceil(_box_pixels(text) / width) for text, width in distinct)

    words = {values: _named(names, values) for values in set(spans)}
    texts, key, crowded = [words[values] for values in spans], "", False
    if cell_width(texts) * grid.shape[1] > _ROOMY:
        texts, key = [":".join(values) for values in spans], f"Each box shows {':'.join(names)}."
        crowded = bool(grid.detail) and cell_width(texts) * grid.shape[1] > _WIDEST
    if crowded:
        texts = [":".join(values[: len(grid.label)]) for values in spans]
        key = f"Each box shows {':'.join(grid.label)}."
    detail_in_marks = crowded and grid.together is None
    if detail_in_marks and not mark:
        mark = tuple(grid.columns[name][0] for name in grid.thread)

    held = set(grid.held_by(mark).tolist()) if mark else set()
    marked = {number for number, box in enumerate(boxes) if not held.isdisjoint(box.entries)}
    if mark:
        key += f" Dark: {_named([name for name, _ in grid.holder], mark)}"
        key += f", whose boxes show their first {':'.join(grid.detail)}." if detail_in_marks else "."
    if detail_in_marks:
        for number in marked:
            first = min(held.intersection(boxes[number].entries))
            texts[number] = ":".join(str(grid.columns[name][first]) for name in grid.detail)
    return _Lettering(texts, cell_width(texts), key.strip(), marked)


def _box_font(text: str) -> int:
    """Smaller for three digits, so that they fit in the box of two."""
    return _LABEL_SIZE - 2 if text.isdigit() and len(text) == 3 else _LABEL_SIZE


def _box_pixels(text: str) -> float:
    return 20 if text.isdigit() and len(text) <= 3 else _pixels(text, _LABEL_SIZE) + 9


def _named(names: Sequence[str], values: Sequence[object]) -> str:
    return printable(", ".join(f"{name} {value}" for name, value in zip(names, values, strict=False)))


def _colour(grid: Grid, box: Box) -> int:
    return int(grid.colour[box.entries[0]])


def _draw_legend(scene: Scene, grid: Grid) -> None:
    numbers, x = sorted({_colour(grid, box) for box in grid.boxes}), _LEFT
    scene.height += 20
    for text, number in [(grid.legend, None), *((str(n), n) for n in numbers[: len(COLOURS)])]:
        width = ceil(_pixels(printable(text), _LABEL_SIZE)) + 18
        if number is not None:
            scene.fill(scene.height - 16, Rectangle(x, width - 2, 16, COLOURS[number % len(COLOURS)]))
        scene.write(scene.height - 4, Text(x + width // 2 - 1, printable(text), _LABEL_SIZE, anchor="middle"))
        x += width
    if len(numbers) > len(COLOURS):
        scene.write(scene.height - 4, Text(x + 4, f"and so on, repeating, to {numbers[-1]}", _LABEL_SIZE))
    axes = f"{grid.axes[0][0]} ↓   {grid.axes[1][0]} →"
    scene.write(scene.height - 4, Text(scene.width - _RIGHT, printable(axes), _LABEL_SIZE, FAINT_INK, "end"))


def _draw_band(scene: Scene, grid: Grid, lettering: _Lettering, band: Band) -> None:
    baseline = band.cell_height // 2 + 4
    _draw_ticks(scene, grid, band, baseline)
    for row in range(grid.shape[0]):
        whole = Rectangle(band.x, band.columns * band.cell_width - 1, band.cell_height - 1, EMPTY)
        scene.fill(band.y + row * band.cell_height, whole)
    colours: list[set[int]] = [set() for _ in range(grid.shape[0])]
    for number, (box, text) in enumerate(zip(grid.boxes, lettering.texts, strict=True)):
        start = max(box.column - band.first_column, 0)
        cells = min(box.column + box.width - band.first_column, band.columns) - start
        if cells <= 0:
            continue
        x, y = band.x + start * band.cell_width, band.y + box.row * band.cell_height
        width, colour = cells * band.cell_width - 1, _colour(grid, box)
        colours[box.row].add(colour)
        fill, ink = (INK, PAPER) if number in lettering.marked else (COLOURS[colour % len(COLOURS)], INK)
        scene.fill(y, Rectangle(x, width, band.cell_height - 1, fill))
        scene.write(y + baseline, Text(x + width // 2, text, _box_font(text), ink, "middle"))
    if all(len(row) == 1 for row in colours):
        _name_rows(scene, grid.legend, [min(row) for row in colours], band)


def _draw_ticks(scene: Scene, grid: Grid, band: Band, baseline: int) -> None:
    step = gcd(*(box.column for box in grid.boxes)) or band.columns
    while step * band.cell_width < _pixels(_tick(grid.shape[1], grid.cell[1]), _TICK_SIZE) + 6:
        step *= 2
    for column in range(0, band.columns, step):
        number = _tick(band.first_column + column, grid.cell[1])
        scene.write(band.y - 5, Text(band.x + column * band.cell_width + 1, number, _TICK_SIZE, FAINT_INK))
    for row in range(grid.shape[0]):
        number = _tick(row, grid.cell[0])
        y = band.y + row * band.cell_height + baseline
        scene.write(y - 1, Text(band.x - 6, number, _TICK_SIZE, FAINT_INK, "end"))


def _tick(cell: int, reach: int) -> str:
    return span(range(cell * reach, (cell + 1) * reach))


def _name_rows(scene: Scene, legend: str, colours: list[int], band: Band) -> None:
    """Where whole rows share a colour, the margin says in words what it stands for."""
    x, y = band.x + band.columns * band.cell_width + 4, band.y
    for colour, rows in groupby(colours):
        height = len(list(rows)) * band.cell_height
        scene.fill(y + 1, Rectangle(x, 2, height - 3, FAINT_INK))
        scene.write(y + height // 2 + 3, Text(x + 6, printable(f"{legend:.8} {colour}"), _LABEL_SIZE))
        y += height
