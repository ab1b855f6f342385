"""Where a case's outputs come from: the GPU in this machine, a library on it, or a recording."""

import json
import re
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np

from zeroulp.conformance.files import write_atomically
from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.digests import case_digests, tensors_digest
from zeroulp.conformance.observe.harness import Harness
from zeroulp.conformance.observe.host import from_numpy, to_numpy
from zeroulp.conformance.observe.libraries import watching
from zeroulp.conformance.observe.libraries.calls import LibraryCall
from zeroulp.conformance.results import Cause, Source, Status
from zeroulp.conformance.tensor_files import open_tensors, write_tensors
from zeroulp.device.compiler import Kernel, compiler_version
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import driver_version, find_gpu, require_hopper
from zeroulp.device.runtime import for_gpu
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import bits
from zeroulp.simulator.models.registry import get_model

SHIPPED_RECORDINGS = Path(__file__).parents[1] / "recorded"
RECORDING_FORMAT = 1
_POISONS = (0xA5, 0x5A)  # an element that nothing wrote cannot be right under both


@dataclass(frozen=True)
class Observation:
    outputs: Tensors
    origin: dict[str, str]
    faults: list[Cause]
    """What went wrong that the outputs do not show."""
    params: dict[str, Any] = field(default_factory=dict)
    """What a library chose for itself, as parameters of the model."""


class NoObservation(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class Device(Protocol):
    source: ClassVar[Source]

    def observe(self, case: Case, inputs: Tensors) -> Observation: ...


class LiveGpu:
    """Launches each case twice, on outputs poisoned in two ways. With `store`, records what it sees."""

    source: ClassVar[Source] = "gpu"

    def __init__(self, store: "Recordings | None" = None) -> None:
        self._gpu, self._store = find_gpu(), store
        self._origin = {"gpu": self._gpu.name, "driver": driver_version(), "compiler": compiler_version()}

    def why_not(self) -> str | None:
        """Some kernels run on other GPUs too, but the oracle knows only Hopper's arithmetic."""
        try:
            require_hopper(self._gpu)
        except DeviceUnavailable as error:
            return str(error)
        return None

    def observe(self, case: Case, inputs: Tensors) -> Observation:
        assert isinstance(case.kernel, Kernel)
        if reason := self.why_not():
            raise NoObservation("not run", reason)
        (outputs, damaged), (again, damaged_again) = (
            self._launch(case, inputs, poison) for poison in _POISONS
        )
        faults = [
            Cause("guard", f"the kernel wrote outside {name}", True)
            for name in sorted({*damaged, *damaged_again})
        ]
        for name in outputs:
            if count := np.count_nonzero(bits(outputs[name]) != bits(again[name])):
                text = f"{count} elements of {name} differ between two launches: unwritten, or a race"
                faults.append(Cause("unrepeatable", text, True))
        observation = Observation(outputs, self._origin, faults)
        if self._store:
            self._store.save(case, inputs, observation, for_gpu(case.kernel, self._gpu).flags)
        return observation

    @staticmethod
    def _launch(case: Case, inputs: Tensors, poison: int) -> tuple[Tensors, list[str]]:
        harness = Harness(poison)
        try:
            case.launch(harness, inputs)
            return harness.collect()
        except (RuntimeError, MemoryError) as error:  # CuPy's and CUDA's errors
            raise NoObservation("error", f"the launch failed: {error}") from error


@dataclass(frozen=True)
class LiveLibrary:
    """Calls PyTorch or Triton, which need no CuPy. With `store`, records what it sees."""

    store: "Recordings | None" = None
    source: ClassVar[Source] = "gpu"

    @staticmethod
    def why_not(trial: LibraryCall) -> str | None:
        try:
            watching.origin(trial)
        except DeviceUnavailable as error:
            return str(error)
        return None

    def observe(self, case: Case, inputs: Tensors) -> Observation:
        assert isinstance(case.kernel, LibraryCall)
        if reason := self.why_not(case.kernel):
            raise NoObservation("not run", reason)
        try:
            run = watching.watch(case.kernel, {name: from_numpy(x, "torch") for name, x in inputs.items()})
        except Exception as error:  # Triton's errors have no narrower base
            raise NoObservation("error", f"the library refused the call: {error!s:.300}") from error
        origin = watching.origin(case.kernel) | {"kernels": run.kernels}
        observation = Observation(
            {"out": np.ascontiguousarray(to_numpy("out", run.out))}, origin, [], run.params
        )
        if self.store:
            self.store.save(case, inputs, observation, ())
        return observation


@dataclass(frozen=True)
class Recordings:
    """A folder: SUITE/CASE.json for each case, and outputs/DIGEST.safetensors for each distinct result."""

    folder: Path = SHIPPED_RECORDINGS
    source: ClassVar[Source] = "recorded"

    def _entry(self, case: Case) -> Path:
        return self.folder / f"{case.name}.json"

    def _outputs(self, digest: str) -> Path:
        return self.folder / "outputs" / f"{digest}.safetensors"

    def observe(self, case: Case, inputs: Tensors) -> Observation:
        path, again = self._entry(case), f"on a GPU, run: zeroulp record -k {case.name}"
        if not path.exists():
            raise NoObservation("not run", f"there is no recording; {again}")
        try:
            entry = json.loads(path.read_bytes())
            if entry["format"] != RECORDING_FORMAT:
                raise NoObservation("error", f"{path} has format {entry['format']!r:.20}; update zeroulp")
            current = case_digests(case, inputs)
            if changed := [part for part in current if entry["digests"][part] != current[part]]:
                raise NoObservation("stale", f"changed since the recording: {', '.join(changed)}; {again}")
            file = open_tensors(self._outputs(entry["outputs"]))
            outputs = {name: file.read(name) for name in file.entries}
            if tensors_digest(outputs) != entry["outputs"]:
                raise InputError("its outputs are not the ones recorded")
            origin = {str(key): str(value) for key, value in entry["origin"].items()}
            params = {
                name: get_model(case.model).parameters[name].check(value)
                for name, value in entry.get("params", {}).items()
            }
            return Observation(outputs, origin, [Cause(**fault) for fault in entry["faults"]], params)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise NoObservation("error", f"the recording {path} is damaged ({error}); {again}") from error

    def save(self, case: Case, inputs: Tensors, observation: Observation, flags: tuple[str, ...]) -> None:
        digest = tensors_digest(observation.outputs)
        write_tensors(self._outputs(digest), observation.outputs)
        entry = {
            "format": RECORDING_FORMAT,
            "origin": {**observation.origin, "date": datetime.now(UTC).date().isoformat()},
            "flags": " ".join(flags),
            "digests": case_digests(case, inputs),
            "outputs": digest,
            "faults": [asdict(fault) for fault in observation.faults],
            **({"params": observation.params} if observation.params else {}),
        }
        write_atomically(self._entry(case), json.dumps(entry, indent=1) + "\n")

    def drop_unused_outputs(self) -> None:
        entries = (path.read_bytes() for path in self.folder.glob("*/*.json"))
        used = {digest.decode() for entry in entries for digest in re.findall(rb"[0-9a-f]{64}", entry)}
        for path in self.folder.glob("outputs/*.safetensors"):
            if re.fullmatch("[0-9a-f]{64}", path.stem) and path.stem not in used:
                path.unlink()
