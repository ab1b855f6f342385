"""What a user's kernel gave on a GPU: one safetensors file, with all else in its metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from zeroulp.conformance.cases import Tensors
from zeroulp.conformance.devices import NoObservation, Observation
from zeroulp.conformance.digests import tensors_digest
from zeroulp.conformance.results import Cause
from zeroulp.conformance.tensor_files import open_tensors, write_tensors
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import bits

KEY, FORMAT = "zeroulp_recording", 1
_AGAIN = "on a GPU, run pytest with --zeroulp-record, and commit the file"


def _codes_digest(outputs: Tensors) -> str:
    return tensors_digest({name: bits(x) for name, x in outputs.items()})


def save_recording(path: Path, digests: Mapping[str, str], seen: Observation) -> None:
    entry = {
        "format": FORMAT,
        "origin": {**seen.origin, "date": datetime.now(UTC).date().isoformat()},
        "digests": digests,
        "outputs": _codes_digest(seen.outputs),
        "faults": [asdict(fault) for fault in seen.faults],
    }
    write_tensors(path, seen.outputs, {KEY: json.dumps(entry)})


def load_recording(path: Path, digests: Mapping[str, str]) -> Observation:
    if not path.exists():
        raise NoObservation("not run", f"no kernel ran, and there is no recording {path}; {_AGAIN}")
    try:
        file = open_tensors(path)
        entry = json.loads(file.metadata[KEY])
        if entry["format"] != FORMAT:
            raise NoObservation("error", f"{path} has format {entry['format']!r:.20}; update zeroulp")
        if changed := sorted({part for part, _ in entry["digests"].items() ^ digests.items()}):
            raise NoObservation("stale", f"changed since the recording: {', '.join(changed)}; {_AGAIN}")
        outputs = {name: file.read(name) for name in file.entries}
        if "out" not in outputs or _codes_digest(outputs) != entry["outputs"]:
            raise InputError("its outputs are not the ones recorded")
        origin = {str(key): str(value) for key, value in entry["origin"].items()}
        return Observation(outputs, origin, [Cause(**fault) for fault in entry["faults"]])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise NoObservation("error", f"the recording {path} is damaged ({error}); {_AGAIN}") from error
