"""Running cases: pick a device, observe, predict, compare."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from zeroulp.conformance.accuracy import error_profile
from zeroulp.conformance.compare import FIRST_COUNT
from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.files import make_folder
from zeroulp.conformance.observe.cases import Case, Tensors, from_model
from zeroulp.conformance.observe.devices import (
    SHIPPED_RECORDINGS,
    Device,
    LiveGpu,
    LiveLibrary,
    NoObservation,
    Recordings,
)
from zeroulp.conformance.observe.libraries.calls import LibraryCall
from zeroulp.conformance.observe.libraries.watching import unmodelled
from zeroulp.conformance.results import Cause, Result
from zeroulp.conformance.verdict import Expectation, judge
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.models.model import Outline
from zeroulp.simulator.oracles import Oracle

Keep = Callable[[Result, Capture], Result]
"""Saves a failure's capture, and gives the result with where it went."""


class Runner:
    """`device` is gpu, recorded, or auto: live where this machine can, and from recordings where not.

    PyTorch and Triton are never required, so even with gpu their cases are replayed where they cannot run.
    """

    def __init__(
        self, device: str, oracle: Oracle, recordings: Path | None = None, record: bool = False
    ) -> None:
        if recordings and not record and not recordings.is_dir():
            raise InputError(f"{recordings}: no such folder of recordings; make one with zeroulp record")
        self.recordings, self._oracle = Recordings(recordings or SHIPPED_RECORDINGS), oracle
        self._may_replay, self._live = device != "gpu", None
        self._library = None if device == "recorded" else LiveLibrary(self.recordings if record else None)
        self.notes: list[str] = []
        """Why cases were replayed instead of run."""
        if device != "recorded":
            try:
                self._live = LiveGpu(self.recordings if record else None)
            except DeviceUnavailable as error:
                if not self._may_replay:
                    raise
                self._note_replay(str(error))
        if record:
            make_folder(self.recordings.folder)

    def _note_replay(self, reason: str) -> None:
        if (note := f"Replayed because {reason}.") not in self.notes:
            self.notes.append(note)

    def device(self) -> Device:
        if self._live is None:
            return self.recordings
        if self._may_replay and (reason := self._live.why_not()):
            self._note_replay(reason)
            return self.recordings
        return self._live

    def _device_for(self, trial: LibraryCall) -> Device:
        if self._library is None:
            return self.recordings
        if not self._library.store and (reason := self._library.why_not(trial)):
            self._note_replay(reason)
            return self.recordings
        return self._library

    def run(self, case: Case, keep: Keep | None = None) -> Result:
        device = self._device_for(case.kernel) if isinstance(case.kernel, LibraryCall) else self.device()
        return run_case(case, device, self._oracle, keep)


def _with_parts(result: Result, parts: Iterable[Result]) -> Result:
    """The result with further comparisons counted in. Only the first that differs keeps its pictures."""
    for part in parts:
        result = replace(
            result,
            status="differs" if part.mismatches else result.status,
            elements=result.elements + part.elements,
            mismatches=result.mismatches + part.mismatches,
            first=(result.first + part.first)[:FIRST_COUNT],
            tensors=result.tensors + (part.tensors if part.mismatches and not result.mismatches else []),
        )
    return result


@in_default_mode
def run_case(case: Case, device: Device, oracle: Oracle, keep: Keep | None = None) -> Result:
    result = Result(case.name, case.model, "error", device.source, about=case.about, params=dict(case.params))
    inputs = case.inputs()
    try:
        seen = device.observe(case, inputs)
    except NoObservation as missing:
        return replace(result, status=missing.status, message=str(missing))

    if seen.params:
        case = replace(case, **from_model(case.model, **{**case.params, **seen.params}))
        result = replace(result, params=dict(case.params))
    captured = case.captured() if case.captured else {}
    against_capture = {f"{name} against the capture": name for name in captured}

    def predict(oracle: Oracle) -> Tensors:
        also_wanted = {key: captured[name] for key, name in against_capture.items()}
        return {**case.predict(inputs, oracle), **also_wanted}

    def read_outputs(outline: Outline) -> Tensors:
        if (got := sorted(seen.outputs)) != (want := sorted(outline.keys() - against_capture.keys())):
            raise NoObservation("error", f"the device gave {got}, but the oracle gives {want}")
        return {**seen.outputs, **{key: seen.outputs[name] for key, name in against_capture.items()}}

    known_cause = None
    if isinstance(case.kernel, LibraryCall):
        text = unmodelled(seen.origin.get("kernels", "a kernel"))
        known_cause = Cause("unmodelled", text, proved=False, legal=True)
    problem = case.problem(inputs) if case.problem else None
    heading = replace(result, origin=seen.origin, causes=seen.faults)
    try:
        expected = Expectation(predict, problem, case.tile)
        result = judge(heading, expected, read_outputs, oracle, known_cause=known_cause)
    except NoObservation as missing:
        return replace(result, status=missing.status, message=str(missing))
    if case.exhaustive and device.source == "gpu":
        result = _with_parts(result, case.exhaustive(oracle))
    elif case.exhaustive:
        result = replace(result, notes=["A recording holds a sample. Only a live run covers every input."])
    if case.float64:
        first = result.tensors[0].tensor
        result = replace(
            result, float64_error=error_profile(first, seen.outputs[first], case.float64(inputs))
        )
    if problem is None:
        return result
    outputs = {name: seen.outputs[name] for name in problem.model.all_outputs if name in seen.outputs}
    if keep and any(tensor.mismatches for tensor in result.tensors if tensor.tensor in outputs):
        origin = {"source": f"zeroulp's case {case.name}", "gpu": seen.origin.get("gpu", "")}
        return keep(result, Capture(problem, outputs, origin))
    return result
