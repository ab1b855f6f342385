"""`zeroulp record`: a live run whose outputs are stored."""

from pathlib import Path

from zeroulp.commands import Outcome
from zeroulp.commands.run import run_cases
from zeroulp.commands.verdicts import conclude, flags
from zeroulp.conformance.gpu_oracle import choose_oracle
from zeroulp.conformance.observe.cases import select
from zeroulp.conformance.suites import all_cases
from zeroulp.conformance.suites.runner import Runner


def record(keyword: str | None, recordings: Path | None, oracle: str, *, quiet: bool) -> Outcome:
    cases, runner = (
        select(all_cases(), keyword),
        Runner("gpu", choose_oracle(oracle), recordings, record=True),
    )
    results = run_cases(runner, cases, quiet, flags(oracle=oracle))
    runner.recordings.drop_unused_outputs()
    return conclude(results, [f"Recordings are in {runner.recordings.folder}"], None, quiet)
