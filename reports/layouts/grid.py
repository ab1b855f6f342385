"""What a picture shows, before any drawing: who holds each cell of a matrix."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.core import Axes

MAX_ENTRIES = 1 << 16
Entry = dict[str, int]


def check_size(*sizes: int) -> None:
    if not 0 < prod(sizes) <= MAX_ENTRIES:
        raise InputError(f"a picture has 1 to {MAX_ENTRIES:,} entries; choose sizes that give so many")


def span(values: Iterable[int]) -> str:
    """Whole numbers as ranges: 0–3,8."""
    distinct = set(values)
    starts = sorted(value for value in distinct if value - 1 not in distinct)
    ends = sorted(value for value in distinct if value + 1 not in distinct)
    return ",".join(f"{a}" if a == b else f"{a}–{b}" for a, b in zip(starts, ends, strict=True))


class Box(NamedTuple):
    """Neighbouring cells of one row that are drawn as one."""

    row: int
    column: int
    width: int
    entries: list[int]


@dataclass(frozen=True, eq=False)
class Grid:
    """A table with an entry for each pair of a cell and a holder. A cell may have any number of holders."""

    axes: Axes
    """Down, then across."""
    holder: Axes
    values: Mapping[str, Array]
    """The table's columns: both axes, the holder's coordinates, and any other facts."""
    thread: tuple[str, ...]
    """The leading coordinates of the holder that say who it is. The others say where it keeps the cell."""
    label: tuple[str, ...]
    detail: tuple[str, ...]
    colour: Array
    legend: str
    """What the colours count."""
    caption: str = ""
    cell: tuple[int, int] = (1, 1)
    """How far a cell reaches along each axis. Entries give its first row and column."""
    together: Array | None = None
    """Neighbours share a box where this is equal. By default, where their labels are."""

    def __post_init__(self) -> None:
        check_size(len(self.colour))
        check_size(*self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size // step for (_, size), step in zip(self.axes, self.cell, strict=True))

    @cached_property
    def columns(self) -> dict[str, list[int]]:
        return {name: values.tolist() for name, values in self.values.items()}

    def entries(self, which: Iterable[int]) -> list[Entry]:
        return [{name: values[i] for name, values in self.columns.items()} for i in which]

    def at(self, index: Sequence[int]) -> Array:
        """The numbers of the entries at one element."""
        _check(index, self.axes, len(self.axes), "an element")
        return self._where(self.axes, [i // step * step for i, step in zip(index, self.cell, strict=True)])

    def held_by(self, holder: Sequence[int]) -> Array:
        """The numbers of the entries of a holder, of whose coordinates the last ones may be left out."""
        _check(holder, self.holder, 1, "a holder")
        return self._where(self.holder, holder)

    def _where(self, axes: Axes, wanted: Sequence[int]) -> Array:
        equal = [self.values[name] == value for (name, _), value in zip(axes, wanted, strict=False)]
        return np.flatnonzero(np.all(equal, axis=0))

    def spans(self, box: Box, names: Sequence[str]) -> list[str]:
        return [span(map(self.columns[name].__getitem__, box.entries)) for name in names]

    @cached_property
    def boxes(self) -> list[Box]:
        """In reading order."""
        down = self.values[self.axes[0][0]] // self.cell[0]
        across = self.values[self.axes[1][0]] // self.cell[1]
        cells: dict[tuple[int, int], list[int]] = {}
        for entry, place in enumerate(zip(down.tolist(), across.tolist(), strict=True)):
            cells.setdefault(place, []).append(entry)
        alike = [self.values[name] for name in self.label] if self.together is None else [self.together]
        keys = list(zip(*(values.tolist() for values in (self.colour, *alike)), strict=True))

        boxes: list[Box] = []
        continuation = None
        for (row, column), entries in sorted(cells.items()):
            key = {keys[entry] for entry in entries}
            if (row, column, key) == continuation:
                boxes[-1].entries.extend(entries)
                boxes[-1] = boxes[-1]._replace(width=boxes[-1].width + 1)
            else:
                boxes.append(Box(row, column, 1, entries))
            continuation = row, column + 1, key
        return boxes


def _check(given: Sequence[int], axes: Axes, fewest: int, what: str) -> None:
    if not fewest <= len(given) <= len(axes) or not all(
        isinstance(value, int | np.integer) and 0 <= value < size
        for value, (_, size) in zip(given, axes, strict=False)
    ):
        rule = ", ".join(f"{name} (0 to {size - 1})" for name, size in axes)
        raise InputError(f"{what} is given as {rule}; got {','.join(map(str, given)):.60}")
