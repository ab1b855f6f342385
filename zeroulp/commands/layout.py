"""`zeroulp layout`: the list of layouts, or one of them as a table, a picture or an answer."""

import re
from pathlib import Path
from typing import Any

from zeroulp.commands import Outcome
from zeroulp.commands.settings import parse_settings
from zeroulp.conformance.files import require_replaceable
from zeroulp.reports.layouts import catalogue, table
from zeroulp.reports.layouts.picture import Picture
from zeroulp.reports.text import printable
from zeroulp.simulator.errors import InputError

_NUMBERS = re.compile(r"\s*-?\d{1,12}\s*(,\s*-?\d{1,12}\s*)*")


def layout(
    name: str | None,
    out: Path | None,
    at: str | None,
    thread: str | None,
    settings: list[str],
    force: bool,
    *,
    quiet: bool,
) -> Outcome:
    if name is None:
        if out or settings or at is not None or thread is not None:
            raise InputError("give a layout's name; `zeroulp layout` alone lists them")
        return _list(quiet)
    if out:
        require_replaceable(out, "layout", force)
    picture, answers = catalogue.layout(name, **parse_settings(None, settings)), {}
    holder = () if thread is None else _numbers("--thread", thread)
    if at is not None:
        answers["at"] = picture.at(*_numbers("--at", at))
    if holder:
        answers["thread"] = picture.held_by(*holder)
    if out:
        picture.save(out, mark=holder)
    if not quiet:
        lines = [table.answer(picture.grids[0], entries) for entries in answers.values()]
        if out:
            lines.append(f"Wrote {printable(out)}")
        print("\n".join(lines) or picture)
    content: dict[str, Any] = answers or {"table": picture.grids[0].columns}
    return 0, {**_document(picture), "file": out and str(out), **content}


def _list(quiet: bool) -> Outcome:
    items = catalogue.catalogue().values()
    if not quiet:
        from zeroulp.reports import terminal  # Rich is slow to import, and pictures do without it

        terminal.print_table([(item.name, item.about) for item in items])
    return 0, {"layouts": [{"name": x.name, "about": x.about, "settings": x.settings} for x in items]}


def _numbers(option: str, text: str) -> tuple[int, ...]:
    if not _NUMBERS.fullmatch(text):
        raise InputError(f"{option} is {text!r:.60}, but must be whole numbers with commas between them")
    return tuple(map(int, text.split(",")))


def _document(picture: Picture) -> dict[str, Any]:
    grid, load = picture.grids[0], picture.conflicts
    return {
        "name": picture.name,
        "notes": picture.notes,
        "axes": dict(grid.axes),
        "holder": dict(grid.holder),
        "cell": grid.cell,
        "conflicts": load and {"ways": load.ways, "phases": load.phases, "cycles": load.cycles},
    }
