"""`zeroulp faults`: each planted fault against our comparison and against the tolerances in use."""

from dataclasses import replace
from pathlib import Path

from zeroulp.commands import Outcome, complain
from zeroulp.conformance.files import write_atomically
from zeroulp.conformance.observe.cases import select
from zeroulp.conformance.observe.devices import DeviceChoice
from zeroulp.conformance.observe.recordings import Recordings
from zeroulp.conformance.planted.planting import (
    all_planted,
    assess,
    controls,
    observe_cases,
    observe_live,
    observe_simulated,
)
from zeroulp.conformance.planted.tolerances import TOLERANCES
from zeroulp.conformance.results import Check, FaultMatrix, FaultResult, as_dict
from zeroulp.conformance.results_file import to_json
from zeroulp.reports import terminal
from zeroulp.reports.fault_matrix import fault_matrix, fault_table
from zeroulp.reports.folder import claim
from zeroulp.reports.ownership import FAULTS
from zeroulp.reports.text import printable, provenance, shell_command
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.oracles import get_oracle

_REASONS = {"survived": "no case provokes it; add one that does", "differs": "the unedited kernel is wrong"}


def faults(
    keyword: str | None, device: str, out: Path, recordings: Path | None, record: bool, *, quiet: bool
) -> Outcome:
    if record and device in ("recorded", "simulated"):
        raise InputError(f"--record needs the GPU; leave out --device {device}")
    chosen, oracle = select(all_planted(), keyword, "fault"), get_oracle()
    devices = DeviceChoice("gpu" if record else device, recordings, record)
    source = devices.for_case(chosen[0].cases[0]).source
    again = shell_command(
        "zeroulp", "faults", "--record", *(["--recordings", recordings] if recordings else [])
    )
    folder = Recordings(devices.recordings.folder / "faults", again)
    claim(out, FAULTS)
    planted, entries = [*controls(chosen), *chosen], []
    if source == "gpu":
        observations = observe_live(planted, folder if record else None, oracle.threads)
    elif source == "simulated":
        observations = (observe_simulated(one) for one in planted)
    else:
        observations = (observe_cases(one, folder) for one in planted)
    with terminal.progress() as show:
        for done, (one, seen) in enumerate(zip(planted, observations, strict=True)):
            show(one.name, done / len(planted))
            entries.append(assess(one, seen, source, oracle))
    if record:
        folder.drop_unused_outputs()
    matrix = FaultMatrix(
        notes=devices.notes,
        checks=[Check(check.name, check.project, check.rule) for check in TOLERANCES],
        faults=entries[-len(chosen) :],
        controls=[_as_control(entry) for entry in entries[: -len(chosen)]],
    )
    write_atomically(out / "faults.json", to_json(matrix))
    write_atomically(out / "faults.png", fault_matrix(matrix))
    if not quiet:
        _print(matrix, out)
    statuses = {entry.status for entry in matrix.faults + matrix.controls}
    if statuses & {"survived", "differs"}:
        return 1, as_dict(matrix)
    return 0 if statuses <= {"caught", "exact"} else 3, as_dict(matrix)


def _as_control(entry: FaultResult) -> FaultResult:
    return replace(entry, status={"survived": "exact", "caught": "differs"}.get(entry.status, entry.status))


def _print(matrix: FaultMatrix, out: Path) -> None:
    for table in fault_table(matrix):
        terminal.print_table(table)
        print()
    for entry in matrix.faults + matrix.controls:
        if entry.status not in ("caught", "exact"):
            complain(f"{entry.name}: {entry.status}: {entry.message or _REASONS[entry.status]}")
    named = [entry.named for entry in matrix.faults]
    caught = sum(entry.status == "caught" for entry in matrix.faults)
    proofs, hints = named.count("proved"), named.count("hint")
    print(f"{caught} of {len(named)} faults caught; {proofs} named with a proof, {hints} with a hint")
    for line in [*provenance(matrix.faults), *matrix.notes, f"Matrix: {out / 'faults.png'}"]:
        print(printable(line))
