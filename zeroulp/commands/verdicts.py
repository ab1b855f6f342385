"""How a command that compares ends: its summary, report and exit code."""

from zeroulp.commands import Outcome
from zeroulp.conformance.results import Document, Result, Studies, as_dict
from zeroulp.conformance.suites.studies import studies_for
from zeroulp.reports import terminal
from zeroulp.reports.folder import ReportFolder
from zeroulp.reports.text import count, printable
from zeroulp.simulator.oracles import Oracle, get_oracle


def flags(**options: object) -> list[object]:
    """For the command that repeats a failure: the options that are not at their defaults."""
    given = {name: value for name, value in options.items() if value not in (None, "auto")}
    return [word for name, value in given.items() for word in (f"--{name}", value)]


def conclude(
    results: list[Result],
    notes: list[str],
    folder: ReportFolder | None,
    quiet: bool,
    oracle: str | Oracle = "auto",
) -> Outcome:
    if on_gpu := sum(result.oracle == "gpu" for result in results):
        notes = [f"The oracle ran on the GPU for {count(on_gpu, 'case')}.", *notes]
    studies = studies_for(results, get_oracle(oracle)) if folder else Studies()
    document = Document(notes=notes, results=results, studies=studies)
    if not quiet:
        terminal.print_summary(document)
    if folder:
        page = folder.write(document)
        if not quiet:
            print(f"Report: {printable(page)}")
    statuses = {result.status for result in results}
    if "differs" in statuses:
        return 1, as_dict(document)
    return 0 if statuses == {"exact"} else 3, as_dict(document)
