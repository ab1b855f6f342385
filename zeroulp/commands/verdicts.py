"""How a command that compares ends: its summary, report and exit code."""

from zeroulp.commands import Outcome
from zeroulp.conformance.families.matmul.studies import studies_for
from zeroulp.conformance.results import Result, to_document
from zeroulp.reports import terminal
from zeroulp.reports.folder import ReportFolder
from zeroulp.reports.text import count, printable
from zeroulp.simulator.oracles import get_oracle


def flags(**options: object) -> list[object]:
    """For the command that repeats a failure: the options that are not at their defaults."""
    given = {name: value for name, value in options.items() if value not in (None, "auto")}
    return [word for name, value in given.items() for word in (f"--{name}", value)]


def conclude(results: list[Result], notes: list[str], folder: ReportFolder | None, quiet: bool) -> Outcome:
    if on_gpu := sum(result.oracle == "gpu" for result in results):
        notes = [f"The oracle ran on the GPU for {count(on_gpu, 'case')}.", *notes]
    document = to_document(results, notes, studies_for(results, get_oracle()) if folder else None)
    if not quiet:
        terminal.print_summary(document)
    if folder:
        page = folder.write(document)
        if not quiet:
            print(f"Report: {printable(page)}")
    statuses = {result.status for result in results}
    return 1 if "differs" in statuses else 0 if statuses == {"exact"} else 3, document
