"""One layout, ready to be printed, asked, shown in a notebook or saved."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from zeroulp.conformance.files import signed, write_atomically
from zeroulp.reports.layouts import images, table
from zeroulp.reports.layouts.grid import Entry, Grid
from zeroulp.reports.layouts.scene import Scene, compose, figures
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.layouts.banks import BankConflicts


@dataclass(frozen=True, eq=False, repr=False)
class Picture:
    """Questions go to the first grid. Any others show the same data from another side."""

    name: str
    notes: list[str]
    grids: list[Grid]
    conflicts: BankConflicts | None = None

    def at(self, *index: int) -> list[Entry]:
        """Every holder of the element at (row, column). A single row needs only the column."""
        if len(index) == 1 and self.grids[0].axes[0][1] == 1:
            index = 0, *index
        return self.grids[0].entries(self.grids[0].at(index))

    def held_by(self, *holder: int) -> list[Entry]:
        """All that a holder, such as (warp, lane), has."""
        return self.grids[0].entries(self.grids[0].held_by(holder))

    def save(self, path: str | os.PathLike[str], *, mark: tuple[int, ...] = ()) -> None:
        """Write SVG, PNG or HTML, as the suffix says. The cells of the holder `mark` are drawn dark."""
        file = Path(path)
        match file.suffix.lower():
            case ".svg":
                content: bytes | str = images.svg(self._scene(mark))
            case ".png":
                content = images.png(self._scene(mark))
            case ".html":
                content = images.html(self.name, self.notes, figures(self.grids, mark), self.grids)
            case _:
                raise InputError(f"cannot tell what to write to {file}; end its name in .svg, .png or .html")
        write_atomically(file, signed(content, "layout"))

    def noting(self, *notes: str) -> "Picture":
        return replace(self, notes=[*self.notes, *notes])

    def _scene(self, mark: tuple[int, ...] = ()) -> Scene:
        return compose(self.name, self.notes, self.grids, mark)

    def _repr_svg_(self) -> str:
        return images.svg(self._scene())

    def __repr__(self) -> str:
        return table.overview(self.name, self.notes, self.grids[0])
