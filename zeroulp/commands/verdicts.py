"""How a command that compares ends: its summary, report and exit code."""

from pathlib import Path

from zeroulp.commands import Outcome
from zeroulp.conformance.results import Result, to_document
from zeroulp.conformance.studies import studies_for
from zeroulp.reports import terminal
from zeroulp.reports.text import printable
from zeroulp.simulator.oracles import get_oracle


def conclude(results: list[Result], notes: list[str], out: Path | None, quiet: bool) -> Outcome:
    document, statuses = to_document(results, notes), {result.status for result in results}
    document["studies"] = studies_for(results, get_oracle()) if out else {}
    if not quiet:
        terminal.print_summary(document)
    if out:
        from zeroulp.reports.folder import write_report  # matplotlib is slow to import

        page = write_report(out, document)
        if not quiet:
            print(f"Report: {printable(page)}")
    return 1 if "differs" in statuses else 0 if statuses == {"exact"} else 3, document
