"""Where the outputs of a user's kernel come from: its launches, their recording, or a simulation."""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

from zeroulp.conformance.observe.observations import Device, NoObservation, Observation, unrepeatable
from zeroulp.conformance.observe.recordings import Entry, Recording
from zeroulp.conformance.observe.simulated.watching import watch_simulations
from zeroulp.conformance.observe.user.cases import UserCase
from zeroulp.conformance.observe.user.freshness import changed_files, changed_in_format_1, stored_files
from zeroulp.conformance.observe.user.tracing import TRACER
from zeroulp.conformance.results import Source
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import driver_version, find_gpu
from zeroulp.simulator.errors import InputError

_HOW_TO_RECORD = (
    "on a GPU, run pytest with --zeroulp-record, and commit the file; or pass --zeroulp-device simulated"
)
_NOT_LIVE = (
    "the kernel was simulated, which is neither a live run nor one to record; pass --zeroulp-device simulated"
)


def first_gpu() -> dict[str, str] | None:
    """The first visible GPU, as a result's `origin`."""
    try:
        gpu = find_gpu(0)
    except DeviceUnavailable:
        return None
    return {"gpu": gpu.name, "capability": "{}.{}".format(*gpu.capability), "driver": driver_version()}


def choose_device(choice: str, arrays: str, path: Path, record: bool) -> Device[UserCase]:
    """`choice` is gpu, recorded, simulated or auto. A live run needs a GPU, and the library of `arrays`."""
    if choice == "simulated":
        from zeroulp.conformance.observe.simulated.user_kernels import SimulatedKernel  # it is slow to load

        return SimulatedKernel()
    recording, gpu = Recording(path, (1, 2), _HOW_TO_RECORD), None if choice == "recorded" else first_gpu()
    if gpu and find_spec(arrays):
        return _LiveKernel(gpu, recording if record else None)
    if choice == "gpu":
        reason = f"{arrays} is not installed" if gpu else "CUDA finds no GPU; check nvidia-smi"
        raise NoObservation("not run", f"a live run was asked for, but {reason}")
    return _RecordedKernel(recording)


@dataclass(frozen=True)
class _LiveKernel:
    """Launches twice, on fresh copies of the inputs."""

    origin: dict[str, str]
    recording: Recording | None
    source: ClassVar[Source] = "gpu"

    def observe(self, case: UserCase) -> Observation:
        """To record, it raises `InputError` where the kernel's files cannot be known."""
        case.require_file()
        if not self.recording:
            return self._launch_twice(case)
        with TRACER.launching() as launch:
            seen = self._launch_twice(case)
        files = stored_files(case, case.traced_sources(launch))
        self.recording.save(seen, {"digests": case.digests, "files": files})
        return seen

    def _launch_twice(self, case: UserCase) -> Observation:
        with watch_simulations() as watch:
            outputs, again = (case.kernel.launch(case.model, case.inputs) for _ in range(2))
        if watch.finished_launches:
            raise NoObservation("not run", _NOT_LIVE)
        return Observation(case.inputs, outputs, self.origin, unrepeatable(outputs, again))


@dataclass(frozen=True)
class _RecordedKernel:
    recording: Recording
    source: ClassVar[Source] = "recorded"

    def observe(self, case: UserCase) -> Observation:
        seen = self.recording.load(case.inputs, partial(_changes, case), {})
        if "out" not in seen.outputs:
            raise NoObservation("error", f"the recording {self.recording.path} has no out; {_HOW_TO_RECORD}")
        return seen


def _changes(case: UserCase, entry: Entry) -> list[str]:
    """Name what is no longer as it was recorded."""
    changed = {part for part, digest in case.digests.items() if entry["digests"][part] != digest}
    try:
        if entry["format"] > 1:
            return sorted(changed | changed_files(case, entry["files"]))
        files = {label: x for label, x in entry["digests"].items() if label not in case.digests}
        return sorted(changed | changed_in_format_1(case, files))
    except InputError as error:  # the error is in a source, not in the recording
        raise NoObservation("error", str(error)) from None
