"""`zeroulp faults`: each planted fault against our comparison and against the tolerances in use."""

import json
from pathlib import Path
from typing import Any

from zeroulp.commands import Outcome, complain
from zeroulp.conformance.files import write_atomically
from zeroulp.conformance.observe.cases import select
from zeroulp.conformance.observe.devices import Recordings
from zeroulp.conformance.planted.planting import (
    all_planted,
    assess,
    controls,
    live_sightings,
    recorded_sightings,
)
from zeroulp.conformance.planted.tolerances import TOLERANCES
from zeroulp.conformance.results import Result
from zeroulp.conformance.suites.runner import Runner
from zeroulp.reports import terminal
from zeroulp.reports.fault_matrix import fault_matrix, fault_table
from zeroulp.reports.folder import claim
from zeroulp.reports.ownership import FAULTS
from zeroulp.reports.text import printable, provenance
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.oracles import get_oracle


def faults(
    keyword: str | None, device: str, out: Path, recordings: Path | None, record: bool, *, quiet: bool
) -> Outcome:
    if record and device == "recorded":
        raise InputError("--record needs the GPU; leave out --device recorded")
    chosen, oracle = select(all_planted(), keyword, "fault"), get_oracle()
    runner = Runner("gpu" if record else device, oracle, recordings, record)
    source, folder = runner.device().source, Recordings(runner.recordings.folder / "faults")
    claim(out, FAULTS)
    planted, entries = [*controls(chosen), *chosen], []
    if source == "gpu":
        sightings = live_sightings(planted, folder if record else None, oracle.threads)
    else:
        sightings = recorded_sightings(planted, folder)
    with terminal.progress() as show:
        for done, (one, seen) in enumerate(zip(planted, sightings, strict=True)):
            show(one.name, done / len(planted))
            entries.append(assess(one, seen, source, oracle))
    if record:
        folder.drop_unused_outputs()
    document: dict[str, Any] = {
        "notes": runner.notes,
        "checks": [
            {"name": check.name, "project": check.project, "rule": check.rule} for check in TOLERANCES
        ],
        "faults": entries[-len(chosen) :],
        "controls": [_as_control(entry) for entry in entries[: -len(chosen)]],
    }
    write_atomically(out / "faults.json", json.dumps({"format": 1, **document}, indent=1) + "\n")
    write_atomically(out / "faults.png", fault_matrix(document))
    if not quiet:
        _print(document, out)
    statuses = {entry["status"] for entry in document["faults"] + document["controls"]}
    return 1 if statuses & {"survived", "differs"} else 0 if statuses <= {"caught", "exact"} else 3, document


def _as_control(entry: dict[str, Any]) -> dict[str, Any]:
    return entry | {
        "status": {"survived": "exact", "caught": "differs"}.get(entry["status"], entry["status"])
    }


def _print(document: dict[str, Any], out: Path) -> None:
    for table in fault_table(document):
        terminal.print_table(table)
        print()
    entries = document["faults"]
    for entry in entries + document["controls"]:
        if entry["status"] not in ("caught", "exact"):
            fix = "no case provokes it; add one that does" if entry["status"] == "survived" else ""
            why = entry["message"] or fix or "the unedited kernel is wrong"
            complain(f"{entry['name']}: {entry['status']}: {why}")
    named = [entry["named"] for entry in entries]
    caught = sum(entry["status"] == "caught" for entry in entries)
    proofs, hints = named.count("proved"), named.count("hint")
    print(f"{caught} of {len(entries)} faults caught; {proofs} named with a proof, {hints} with a hint")
    ran = [Result("", None, "differs", x["device"], origin=x["origin"]) for x in entries if x["origin"]]
    print(
        *provenance(ran),
        *map(printable, document["notes"]),
        f"Matrix: {printable(out / 'faults.png')}",
        sep="\n",
    )
