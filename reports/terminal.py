"""Results and progress on a terminal. Text is printed as it is, never read as markup."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from zeroulp.conformance.results import Document, Result
from zeroulp.reports.text import aligned, count, describe, mismatch_count, printable, provenance, verdict

_STYLES = {"exact": "green", "differs": "bold red"}
_VALUES_SHOWN = 4
_INDENT = " " * 10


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


class ResultPrinter:
    """Prints results in turn. A remark is numbered and said once, and later results refer to its number."""

    def __init__(self) -> None:
        self._remarks: dict[str, int] = {}
        self._announced: Result | None = None

    def announce(self, verdict: Result) -> None:
        """Print that bits differ, ahead of the diagnosis."""
        self._announced = verdict
        _print_heading(verdict)
        _print(_INDENT + mismatch_count(verdict))

    def print(self, result: Result) -> None:
        lines = [] if result.status == "exact" else describe(result, _VALUES_SHOWN)
        remarks = [printable(note) for note in result.notes]
        if result.status == "not run":  # mostly for a reason that many share
            remarks.insert(0, lines.pop(0))
        seen = ", ".join(f"[{self._remarks[text]}]" for text in remarks if text in self._remarks)
        if self._announced and self._announced.name == result.name:
            lines = [line for line in lines if line != mismatch_count(self._announced)]
            lines += [f"see {seen}"] if seen else []
        else:
            _print_heading(result, f"  see {seen}" if seen else "")
        self._announced = None
        for text in remarks:
            if text not in self._remarks:
                self._remarks[text] = len(self._remarks) + 1
                lines.append(f"[{len(self._remarks)}] {text}")
        for line in lines:
            _print(_INDENT + line)


def _print_heading(result: Result, ending: str = "") -> None:
    status = result.status
    size = f"  ({count(result.elements, 'element')})" if status == "exact" else ""
    _print((f"{status:8}", _STYLES.get(status, "yellow")), printable(result.name) + size + ending)


def log_progress(line: str) -> None:
    """A log's stand-in for the progress bar. A terminal gets nothing."""
    if not sys.stdout.isatty():
        _print(line)


def print_suite(name: str, results: Sequence[Result]) -> None:
    statuses = Counter(result.status for result in results)
    log_progress(f"{name}: {', '.join(f'{number} {status}' for status, number in statuses.items())}")


def print_summary(document: Document) -> None:
    results = document.results
    passed = all(result.has_passed for result in results)
    _print((verdict(results), "bold green" if passed else "bold red"))
    for line in [*provenance(results), *map(printable, document.notes)]:
        _print(line)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    for line in aligned([[printable(cell) for cell in row] for row in rows]):
        _print(line)
