"""`zeroulp run`: our kernels against the oracle."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from zeroulp.commands import Outcome
from zeroulp.commands.verdicts import conclude, flags
from zeroulp.conformance.gpu_oracle import choose_oracle
from zeroulp.conformance.observe.cases import Case, select
from zeroulp.conformance.observe.devices import DeviceChoice
from zeroulp.conformance.results import Result
from zeroulp.conformance.suites import all_cases
from zeroulp.conformance.suites.runner import Keep, run_case
from zeroulp.reports import terminal
from zeroulp.reports.folder import ReportFolder
from zeroulp.reports.text import shell_command
from zeroulp.simulator.oracles import Oracle


def run(
    keyword: str | None,
    device: str,
    out: Path,
    plots: bool,
    recordings: Path | None,
    oracle: str,
    *,
    quiet: bool,
) -> Outcome:
    cases, form = select(all_cases(), keyword), choose_oracle(oracle)
    devices, folder = DeviceChoice(device, recordings), ReportFolder(out, plots)
    # A folder of its own, or repeating one failure would replace the report on all the others.
    again = out if out.name == "repeat" else out / "repeat"
    options = flags(recordings=recordings, oracle=oracle, out=again)
    return conclude(
        run_cases(cases, devices, form, quiet, options, folder.keep), devices.notes, folder, quiet, form
    )


def run_cases(
    cases: list[Case],
    devices: DeviceChoice,
    oracle: Oracle,
    quiet: bool,
    options: list[object],
    keep: Keep | None = None,
) -> list[Result]:
    """`options` go into the command that repeats a failure."""
    results = []
    with terminal.progress() as show:
        for done, case in enumerate(cases):
            show(case.name, done / len(cases))
            result = run_case(case, devices.for_case(case), oracle, keep)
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
