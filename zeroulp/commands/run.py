"""`zeroulp run`: our kernels against the oracle."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from zeroulp.commands import Outcome
from zeroulp.commands.verdicts import conclude, flags
from zeroulp.conformance.gpu_oracle import choose_oracle
from zeroulp.conformance.observe.cases import Case, select
from zeroulp.conformance.results import Result
from zeroulp.conformance.suites import all_cases
from zeroulp.conformance.suites.runner import Keep, Runner
from zeroulp.reports import terminal
from zeroulp.reports.folder import ReportFolder
from zeroulp.reports.text import shell_command


def run(
    keyword: str | None, device: str, out: Path, recordings: Path | None, oracle: str, *, quiet: bool
) -> Outcome:
    cases, runner = select(all_cases(), keyword), Runner(device, choose_oracle(oracle), recordings)
    folder = ReportFolder(out)
    # A folder of its own, or repeating one failure would replace the report on all the others.
    again = out if out.name == "repeat" else out / "repeat"
    options = flags(recordings=recordings, oracle=oracle, out=again)
    return conclude(run_cases(runner, cases, quiet, options, folder.keep), runner.notes, folder, quiet)


def run_cases(
    runner: Runner, cases: list[Case], quiet: bool, options: list[object], keep: Keep | None = None
) -> list[Result]:
    """`options` go into the command that repeats a failure."""
    results = []
    with terminal.progress() as show:
        for done, case in enumerate(cases):
            show(case.name, done / len(cases))
            result = runner.run(case, keep)
            if result.status != "exact":
                words = "zeroulp", "run", "-k", _only(case.name.lower()), "--device", result.device, *options
                result = replace(result, command=shell_command(*words))
                if not quiet:
                    terminal.print_result(result)
            results.append(result)
    return results


def _only(name: str) -> str:
    """An expression for -k that matches no other case."""
    return " and not ".join([name, *(other for other in _names() if name in other and other != name)])


@cache
def _names() -> list[str]:
    return [case.name.lower() for case in all_cases()]
