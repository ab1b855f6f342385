"""`zeroulp report`: the report again, from results.json alone."""

import os
from pathlib import Path

from zeroulp.commands import Outcome
from zeroulp.conformance.results_file import read_results
from zeroulp.reports import terminal
from zeroulp.reports.folder import ReportFolder, redraw
from zeroulp.reports.ownership import withdraw
from zeroulp.reports.text import printable


def report(results: Path, out: Path | None, plots: bool, *, quiet: bool) -> Outcome:
    file = results / "results.json" if os.path.isdir(results) else results
    if out is None or os.path.realpath(out) == os.path.realpath(file.parent):
        document = read_results(file)[1]
        page = redraw(out or file.parent, document, plots)
    else:
        try:
            content, document = read_results(file)
        finally:  # not sooner, as the file may be a link into that folder
            withdraw(out)
        page = ReportFolder(out, plots).copy(document, content, file.parent)
    if not quiet:
        terminal.print_summary(document)
        print(f"Report: {printable(page)}")
    return 0, {"page": str(page)}
