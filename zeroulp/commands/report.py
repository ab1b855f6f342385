"""`zeroulp report`: the report again, from results.json alone."""

import os
from pathlib import Path

from zeroulp.commands import Outcome
from zeroulp.conformance.results_file import read_results
from zeroulp.reports import terminal
from zeroulp.reports.folder import ReportFolder
from zeroulp.reports.text import printable


def report(results: Path, out: Path | None, *, quiet: bool) -> Outcome:
    file = results / "results.json" if os.path.isdir(results) else results
    content, document = read_results(file)
    page = ReportFolder(out or file.parent).redraw(document, content, file.parent)
    if not quiet:
        terminal.print_summary(document)
        print(f"Report: {printable(page)}")
    return 0, {"page": str(page)}
