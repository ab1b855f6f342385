"""`zeroulp run`: our kernels against the oracle."""

import atexit
import gc
from dataclasses import replace
from functools import cache
from pathlib import Path

from zeroulp.commands import Outcome
from zeroulp.commands.verdicts import conclude, flags
from zeroulp.conformance.diagnosis.time_limit import Patience
from zeroulp.conformance.gpu_oracle import choose_oracle, insists_on_gpu
from zeroulp.conformance.observe.cases import Case, select
from zeroulp.conformance.observe.devices import DeviceChoice
from zeroulp.conformance.results import Result
from zeroulp.conformance.suites import all_cases
from zeroulp.conformance.suites.runner import Keep, run_case
from zeroulp.conformance.suites.studies import studies_of
from zeroulp.conformance.suites.workers import replaying, worker_count
from zeroulp.reports import terminal
from zeroulp.reports.folder import ReportFolder
from zeroulp.reports.text import shell_command
from zeroulp.simulator.oracles import Oracle, thread_count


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
    atexit.register(gc.freeze)  # Python would spend half a second on collecting Numba's objects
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
    suites: dict[str, list[Case]] = {}
    for case in cases:
        suites.setdefault(_suite(case), []).append(case)
    printer, chosen = terminal.ResultPrinter(), {case.name: devices.for_case(case) for case in cases}
    patience = Patience() if quiet else Patience(announce=printer.announce)
    # A GPU is used from this process alone, and the executor has threads of its own.
    is_replay = all(device is devices.recordings for device in chosen.values()) and not insists_on_gpu(oracle)
    workers = worker_count(len(cases), thread_count()) if is_replay else 0
    oracle = replace(oracle, threads=max(oracle.threads - workers, 1))
    results: dict[str, Result] = {}
    with (
        replaying(list(chosen), devices.recordings.folder, oracle.name, workers) as backlog,
        terminal.progress() as show,
    ):
        for case in cases:
            show(case.name, len(results) / len(cases))
            result = backlog.passed(case.name) or run_case(case, chosen[case.name], oracle, keep, patience)
            if result.status != "exact":
                words = "zeroulp", "run", "-k", _only(case.name.lower()), "--device", result.device
                result = replace(result, command=shell_command(*words, *options))
                if not quiet:
                    printer.print(result)
            results[case.name] = result
            suite = _suite(case)
            if case is suites[suite][-1] and not quiet:
                terminal.print_suite(suite, [results[member.name] for member in suites[suite]])
            if workers and len(results) == len(suites[_suite(cases[0])]):
                studies_of((each.model for each in cases), oracle)  # at the end, one core would do it alone
    return list(results.values())


def _suite(case: Case) -> str:
    return case.name.partition("/")[0]


def _only(name: str) -> str:
    """An expression for -k that matches no other case."""
    return " and not ".join([name, *(other for other in _names() if name in other and other != name)])


@cache
def _names() -> list[str]:
    return [case.name.lower() for case in all_cases()]
