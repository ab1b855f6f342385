"""Running our cases live, on the GPU or through a library, and the choice among all the devices."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from zeroulp.conformance.files import make_folder
from zeroulp.conformance.observe.cases import Case
from zeroulp.conformance.observe.host import from_numpy, to_numpy
from zeroulp.conformance.observe.launching import launch_once, under_each_poison
from zeroulp.conformance.observe.libraries import watching
from zeroulp.conformance.observe.libraries.calls import LibraryCall
from zeroulp.conformance.observe.observations import Device, NoObservation, Observation
from zeroulp.conformance.observe.recordings import SHIPPED_RECORDINGS, Recordings
from zeroulp.conformance.results import Source
from zeroulp.device.compiler import Kernel, compiler_version
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import driver_version, find_gpu, require_hopper
from zeroulp.device.runtime import for_gpu
from zeroulp.simulator.errors import InputError


class LiveGpu:
    """Launches our kernels, each twice, on outputs poisoned in two ways."""

    source: ClassVar[Source] = "gpu"

    def __init__(self) -> None:
        self._gpu = find_gpu()
        self._origin = {"gpu": self._gpu.name, "driver": driver_version(), "compiler": compiler_version()}

    def origin(self, case: Case) -> dict[str, str]:
        require_hopper(self._gpu)  # some kernels run on others too, but the cases expect Hopper's arithmetic
        return self._origin

    def observe(self, case: Case) -> Observation:
        assert isinstance(case.kernel, Kernel)
        origin, inputs = _origin(self, case), case.inputs()
        outputs, defects = under_each_poison(partial(launch_once, case, inputs))
        return Observation(inputs, outputs, origin, defects, flags=for_gpu(case.kernel, self._gpu).flags)


class LiveLibrary:
    """Calls PyTorch or Triton, which need no CuPy."""

    source: ClassVar[Source] = "gpu"

    def origin(self, case: Case) -> dict[str, str]:
        assert isinstance(case.kernel, LibraryCall)
        return watching.origin(case.kernel)

    def observe(self, case: Case) -> Observation:
        assert isinstance(case.kernel, LibraryCall)
        origin, inputs = _origin(self, case), case.inputs()
        try:
            run = watching.watch(case.kernel, {name: from_numpy(x, "torch") for name, x in inputs.items()})
        except Exception as error:  # Triton's errors have no narrower base
            raise NoObservation("error", f"the library refused the call: {error!s:.300}") from error
        outputs = {"out": np.ascontiguousarray(to_numpy("out", run.out))}
        return Observation(inputs, outputs, origin | {"kernels": run.kernels}, params=run.params)


def _origin(live: LiveGpu | LiveLibrary, case: Case) -> dict[str, str]:
    try:
        return live.origin(case)
    except DeviceUnavailable as error:
        raise NoObservation("not run", str(error)) from None


@dataclass(frozen=True)
class _Recorder:
    live: Device[Case]
    recordings: Recordings
    source: ClassVar[Source] = "gpu"

    def observe(self, case: Case) -> Observation:
        seen = self.live.observe(case)
        self.recordings.save(case, seen)
        return seen


class DeviceChoice:
    """`choice` is gpu, recorded, simulated, or auto: live where this machine can, and else from recordings.

    PyTorch and Triton are never required, so even with gpu their cases are replayed where they cannot run.
    With simulated they always are.
    """

    def __init__(self, choice: str, recordings: Path | None = None, record: bool = False) -> None:
        if recordings and not record and not recordings.is_dir():
            raise InputError(f"{recordings}: no such folder of recordings; make one with zeroulp record")
        self.recordings = Recordings(recordings or SHIPPED_RECORDINGS)
        self.notes: list[str] = []
        """Why cases were replayed instead of run."""
        self._choice, self._is_recording = choice, record
        self._gpu: LiveGpu | None = None
        self._simulation: Device[Case] | None = None
        if choice == "simulated":
            from zeroulp.conformance.observe.simulated.cases import Simulation  # the executor is slow to load

            self._simulation = Simulation()
        elif choice != "recorded":
            try:
                self._gpu = LiveGpu()
            except DeviceUnavailable as error:
                if choice == "gpu":
                    raise
                self._note_replay(error)
        if record:
            make_folder(self.recordings.folder)

    def for_case(self, case: Case) -> Device[Case]:
        is_library = isinstance(case.kernel, LibraryCall)
        if self._simulation and is_library:
            self._note_replay("a library picks its own kernel, which it does only on a GPU")
            return self.recordings
        if self._simulation:
            return self._simulation
        live = LiveLibrary() if is_library else self._gpu
        if live is None or self._choice == "recorded":
            return self.recordings
        if self._is_recording:
            return _Recorder(live, self.recordings)
        if is_library or self._choice == "auto":
            try:
                live.origin(case)
            except DeviceUnavailable as error:
                self._note_replay(error)
                return self.recordings
        return live

    def _note_replay(self, reason: DeviceUnavailable | str) -> None:
        if (note := f"Replayed because {reason}.") not in self.notes:
            self.notes.append(note)
