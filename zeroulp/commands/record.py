"""`zeroulp record`: a live run whose outputs are stored."""

from pathlib import Path

from zeroulp.commands import Outcome
from zeroulp.commands.run import run_cases
from zeroulp.commands.verdicts import conclude, flags
from zeroulp.conformance.gpu_oracle import choose_oracle
from zeroulp.conformance.observe.cases import select
from zeroulp.conformance.observe.devices import DeviceChoice
from zeroulp.conformance.suites import all_cases


def record(keyword: str | None, recordings: Path | None, oracle: str, *, quiet: bool) -> Outcome:
    cases, form = select(all_cases(), keyword), choose_oracle(oracle)
    devices = DeviceChoice("gpu", recordings, record=True)
    results = run_cases(cases, devices, form, quiet, flags(oracle=oracle))
    devices.recordings.drop_unused_outputs()
    return conclude(results, [f"Recordings are in {devices.recordings.folder}"], None, quiet)
