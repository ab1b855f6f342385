"""`zeroulp run`: our kernels against the oracle."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from zeroulp.commands import Outcome
from zeroulp.commands.verdicts import conclude
from zeroulp.conformance.cases import select
from zeroulp.conformance.files import make_folder
from zeroulp.conformance.results import Result
from zeroulp.conformance.runner import Runner
from zeroulp.conformance.suites import all_cases
from zeroulp.reports import terminal
from zeroulp.simulator.oracles import get_oracle


def run(
    keyword: str | None, device: str, out: Path, recordings: Path | None, oracle: str, *, quiet: bool
) -> Outcome:
    cases, runner = select(all_cases(), keyword), Runner(device, get_oracle(oracle), recordings)
    make_folder(out)
    return conclude(run_cases(runner, cases, quiet), runner.notes, out, quiet)


def run_cases(runner: Runner, cases: list[Any], quiet: bool) -> list[Result]:
    results = []
    with terminal.progress() as show:
        for done, case in enumerate(cases):
            show(case.name, done / len(cases))
            results.append(runner.run(case))
            if not quiet and results[-1].status != "exact":
                terminal.print_result(asdict(results[-1]))
    return results
