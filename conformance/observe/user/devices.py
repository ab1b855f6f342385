"""What a user's kernel gave on a GPU: one safetensors file, with all else in its metadata."""

import json
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from zeroulp.conformance.observe.cases import Tensors
from zeroulp.conformance.observe.devices import NoObservation, Observation
from zeroulp.conformance.observe.digests import tensors_digest
from zeroulp.conformance.observe.user.cases import UserCase
from zeroulp.conformance.observe.user.freshness import changed_files, changed_in_format_1, stored_files
from zeroulp.conformance.observe.user.tracing import Launch
from zeroulp.conformance.results import Cause
from zeroulp.conformance.tensor_files import open_tensors, write_tensors
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import bits

KEY, FORMAT = "zeroulp_recording", 2
_AGAIN = "on a GPU, run pytest with --zeroulp-record, and commit the file"


def _codes_digest(outputs: Tensors) -> str:
    return tensors_digest({name: bits(x) for name, x in outputs.items()})


def save_recording(path: Path, case: UserCase, launch: Launch, seen: Observation) -> None:
    """Write a recording, or raise `InputError` if the kernel's files cannot be known."""
    entry = {
        "format": FORMAT,
        "origin": {**seen.origin, "date": datetime.now(UTC).date().isoformat()},
        "digests": case.digests,
        "files": stored_files(case, case.traced_sources(launch)),
        "outputs": _codes_digest(seen.outputs),
        "faults": [asdict(fault) for fault in seen.faults],
    }
    write_tensors(path, seen.outputs, {KEY: json.dumps(entry)})


def _changes(case: UserCase, entry: dict[str, Any]) -> set[str]:
    """Name what is no longer as it was recorded."""
    changed = {part for part, digest in case.digests.items() if entry["digests"][part] != digest}
    try:
        if entry["format"] == FORMAT:
            return changed | changed_files(case, entry["files"])
        files = {label: x for label, x in entry["digests"].items() if label not in case.digests}
        return changed | changed_in_format_1(case, files)
    except InputError as error:  # the fault is a source's, not the recording's
        raise NoObservation("error", str(error)) from None


def load_recording(path: Path, case: UserCase) -> Observation:
    if not path.exists():
        raise NoObservation("not run", f"no kernel ran, and there is no recording {path}; {_AGAIN}")
    try:
        file = open_tensors(path)
        entry = json.loads(file.metadata[KEY])
        if entry["format"] not in (1, FORMAT):
            raise NoObservation("error", f"{path} has format {entry['format']!r:.20}; update zeroulp")
        if changed := sorted(_changes(case, entry)):
            raise NoObservation("stale", f"changed since the recording: {', '.join(changed)}; {_AGAIN}")
        outputs = {name: file.read(name) for name in file.entries}
        if "out" not in outputs or _codes_digest(outputs) != entry["outputs"]:
            raise InputError("its outputs are not the ones recorded")
        origin = {str(key): str(value) for key, value in entry["origin"].items()}
        return Observation(outputs, origin, [Cause(**fault) for fault in entry["faults"]])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise NoObservation("error", f"the recording {path} is damaged ({error}); {_AGAIN}") from error
