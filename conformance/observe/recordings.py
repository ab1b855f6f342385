"""Observations on disk, which stand in for a GPU until anything that decides their bits changes."""

import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar

from zeroulp.conformance.dumps.readers.tensor_files import open_tensors, write_tensors
from zeroulp.conformance.files import write_atomically
from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.digests import case_digests, tensors_digest
from zeroulp.conformance.observe.observations import NoObservation, Observation
from zeroulp.conformance.results import Cause, Source
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import bits
from zeroulp.simulator.models.parameters import Parameter
from zeroulp.simulator.models.registry import get_model

SHIPPED_RECORDINGS = Path(__file__).parents[1] / "recorded"
_METADATA_KEY = "zeroulp_recording"

Entry = dict[str, Any]
"""All of a recording but its outputs, as JSON."""


@dataclass(frozen=True)
class Recording:
    """One observation. `path` is a safetensors file of the outputs, with the entry in its metadata.

    With `outputs_folder`, `path` is the entry alone, and recordings with equal outputs share a file there.
    """

    path: Path
    formats: Sequence[int]
    """Those that are read. The last is written."""
    how_to_record: str
    outputs_folder: Path | None = None

    def save(self, seen: Observation, watched: Entry) -> None:
        """`watched` is what a later `load` needs to tell whether the case has changed."""
        entry = {
            "format": self.formats[-1],
            "origin": {**seen.origin, "date": datetime.now(UTC).date().isoformat()},
            **watched,
            "outputs": self._digest(seen.outputs),
            "faults": [asdict(defect) for defect in seen.defects],
        }
        if seen.params:
            entry["params"] = seen.params
        if self.outputs_folder:
            write_tensors(self._outputs_path(entry), seen.outputs)
            write_atomically(self.path, json.dumps(entry, indent=1) + "\n")
        else:
            write_tensors(self.path, seen.outputs, {_METADATA_KEY: json.dumps(entry)})

    def load(
        self, inputs: Tensors, changes: Callable[[Entry], list[str]], parameters: Mapping[str, Parameter]
    ) -> Observation:
        """`changes` names what is no longer as an entry has it. A library may have chosen `parameters`."""
        path, again = self.path, self.how_to_record
        if not path.exists():
            raise NoObservation("not run", f"no kernel ran, and there is no recording {path}; {again}")
        try:
            text = path.read_bytes() if self.outputs_folder else open_tensors(path).metadata[_METADATA_KEY]
            entry = json.loads(text)
            if entry["format"] not in self.formats:
                raise NoObservation("error", f"{path} has format {entry['format']!r:.20}; update zeroulp")
            if changed := changes(entry):
                raise NoObservation("stale", f"changed since the recording: {', '.join(changed)}; {again}")
            file = open_tensors(self._outputs_path(entry))
            outputs = {name: file.read(name) for name in file.entries}
            if self._digest(outputs) != entry["outputs"]:
                raise InputError("its outputs are not the ones recorded")
            origin = {str(key): str(value) for key, value in entry["origin"].items()}
            params = {name: parameters[name].check(value) for name, value in entry.get("params", {}).items()}
            return Observation(inputs, outputs, origin, [Cause(**x) for x in entry["faults"]], params)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise NoObservation("error", f"the recording {path} is damaged ({error}); {again}") from error

    def _outputs_path(self, entry: Entry) -> Path:
        return self.outputs_folder / f"{entry['outputs']}.safetensors" if self.outputs_folder else self.path

    def _digest(self, outputs: Tensors) -> str:
        """A shared file is named after its outputs' types and bits. In a single file only the bits count."""
        return tensors_digest(outputs if self.outputs_folder else {k: bits(x) for k, x in outputs.items()})


@dataclass(frozen=True)
class Recordings:
    """The recordings of our cases: a folder with SUITE/CASE.json, and outputs/DIGEST.safetensors."""

    folder: Path = SHIPPED_RECORDINGS
    command: str = ""
    """That which makes them, if it is not `zeroulp record`."""
    source: ClassVar[Source] = "recorded"

    def _recording(self, case: Case) -> Recording:
        where = [] if self.folder == SHIPPED_RECORDINGS else ["--recordings", str(self.folder)]
        command = self.command or shlex.join(["zeroulp", "record", "-k", case.name, *where])
        how_to_record = f"on a GPU, run: {command}"
        return Recording(self.folder / f"{case.name}.json", (1,), how_to_record, self.folder / "outputs")

    def observe(self, case: Case) -> Observation:
        inputs = case.inputs()

        def changes(entry: Entry) -> list[str]:
            return [part for part, now in case_digests(case, inputs).items() if entry["digests"][part] != now]

        parameters = get_model(case.model).parameters if case.problem else {}
        return self._recording(case).load(inputs, changes, parameters)

    def save(self, case: Case, seen: Observation) -> None:
        watched = {"flags": " ".join(seen.flags), "digests": case_digests(case, seen.inputs)}
        self._recording(case).save(seen, watched)

    def drop_unused_outputs(self) -> None:
        entries = (path.read_bytes() for path in self.folder.glob("*/*.json"))
        used = {digest.decode() for entry in entries for digest in re.findall(rb"[0-9a-f]{64}", entry)}
        for path in self.folder.glob("outputs/*.safetensors"):
            if re.fullmatch("[0-9a-f]{64}", path.stem) and path.stem not in used:
                path.unlink()
