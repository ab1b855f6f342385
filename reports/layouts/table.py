"""Layouts as text: the corner of a grid that fits a terminal, and answers to questions."""

import textwrap
from collections.abc import Sequence
from math import prod

from zeroulp.reports.layouts.grid import Entry, Grid, span
from zeroulp.reports.text import aligned, printable

_WIDTH, _ROWS = 110, 18


def overview(name: str, notes: Sequence[str], grid: Grid) -> str:
    (down, _), (across, _) = grid.axes
    names = [name for name, _ in grid.holder] if grid.together is None else [*grid.label, *grid.detail]
    boxes = [box for box in grid.boxes if box.row < _ROWS and box.column < 4 * _WIDTH]
    texts = {(box.row, box.column): ":".join(grid.spans(box, names)) for box in boxes}
    starts = sorted({box.column for box in boxes})
    height = min(grid.shape[0], _ROWS)

    rows = [["", *(str(column * grid.cell[1]) for column in starts)]]
    for row in range(height):
        rows.append([str(row * grid.cell[0]), *(texts.get((row, column), ".") for column in starts)])

    def corner(columns: int) -> list[str]:
        return aligned([row[:columns] for row in rows], str.rjust)

    shown = 2
    while shown <= len(starts) and max(map(len, corner(shown + 1))) <= _WIDTH:
        shown += 1

    key = f"{down} down, {across} across. Each entry is {':'.join(names)}."
    if height < grid.shape[0] or shown <= len(starts):
        key += f" This is a corner of {' × '.join(str(size) for _, size in grid.axes)}."
    text = [line for note in (*notes, key) for line in textwrap.wrap(note, _WIDTH)]
    return "\n".join(map(printable, [name, *text, "", *corner(shown)]))


def answer(grid: Grid, entries: Sequence[Entry]) -> str:
    """One line where the entries are every combination of some values, and otherwise a line for each."""
    if not entries:
        return "nothing"
    reach = {name: step for (name, _), step in zip(grid.axes, grid.cell, strict=True)}

    def words(name: str, values: set[int]) -> str:
        return span(value + i for value in values for i in range(reach.get(name, 1)))

    distinct = {name: {entry[name] for entry in entries} for name in entries[0]}
    phrases = {name: f"{name} {words(name, values)}" for name, values in distinct.items()}
    if prod(map(len, distinct.values())) == len(entries):
        return printable(", ".join(phrases.values()))
    varying = [name for name, values in distinct.items() if len(values) > 1]
    fixed = ", ".join(phrase for name, phrase in phrases.items() if name not in varying)
    rows = [varying, *([words(name, {entry[name]}) for name in varying] for entry in entries)]
    return "\n".join(printable(line) for line in [fixed, *aligned(rows, str.rjust)] if line)
