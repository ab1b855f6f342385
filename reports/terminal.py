"""Results and progress on a terminal. Text is printed as it is, never read as markup."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from zeroulp.conformance.results import Document, Result
from zeroulp.reports.text import aligned, count, describe, printable, provenance, verdict

_STYLES = {"exact": "green", "differs": "bold red"}
_VALUES_SHOWN = 4


def _print(*parts: str | tuple[str, str]) -> None:
    Console(soft_wrap=True, highlight=False).print(Text.assemble(*parts))


@contextmanager
def progress() -> Iterator[Callable[[str, float], None]]:
    """Gives a function that shows a label and the fraction done, if standard error is a terminal."""
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    shared_screen = sys.stdout.isatty()
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=shared_screen,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda label, fraction: bar.update(task, description=printable(label), completed=fraction)


def print_result(result: Result) -> None:
    status = result.status
    size = f"  ({count(result.elements, 'element')})" if status == "exact" else ""
    _print((f"{status:8}", _STYLES.get(status, "yellow")), printable(result.name) + size)
    details = [] if status == "exact" else describe(result, _VALUES_SHOWN)
    for line in [*details, *map(printable, result.notes)]:
        _print(f"          {line}")


def print_summary(document: Document) -> None:
    results = document.results
    passed = all(result.has_passed for result in results)
    _print((verdict(results), "bold green" if passed else "bold red"))
    for line in [*provenance(results), *map(printable, document.notes)]:
        _print(line)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    for line in aligned([[printable(cell) for cell in row] for row in rows]):
        _print(line)
