"""The verdict on a case of the suites."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from zeroulp.conformance.accuracy import error_profile
from zeroulp.conformance.compare import FIRST_COUNT
from zeroulp.conformance.diagnosis.time_limit import Patience
from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.observe.cases import Case, Tensors, from_model
from zeroulp.conformance.observe.libraries.calls import LibraryCall
from zeroulp.conformance.observe.libraries.watching import unmodelled
from zeroulp.conformance.observe.observations import Device, NoObservation, Observation
from zeroulp.conformance.results import Cause, Result
from zeroulp.conformance.verdict import Expectation, judge
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.models.model import Outline, Problem
from zeroulp.simulator.oracles import Oracle

Keep = Callable[[Result, Capture], Result]
"""Saves a failure's capture, and gives the result with where it went."""
_SAMPLE_ONLY = {
    "recorded": "A recording holds a sample. Only a live run covers every input.",
    "simulated": "A sample was simulated. Only a live run covers every input.",
}


@in_default_mode
def run_case(
    case: Case,
    device: Device[Case],
    oracle: Oracle,
    keep: Keep | None = None,
    patience: Patience | None = None,
) -> Result:
    result = Result(case.name, case.model, "error", device.source, about=case.about, params=dict(case.params))
    try:
        seen = device.observe(case)
        if seen.params:
            case = replace(case, **from_model(case.model, **{**case.params, **seen.params}))
        problem = case.problem(seen.inputs) if case.problem else None
        result = _judged(replace(result, params=dict(case.params)), case, problem, seen, oracle, patience)
    except NoObservation as missing:
        return replace(result, status=missing.status, message=missing.message, causes=missing.causes)
    if case.exhaustive and device.source == "gpu":
        result = _with_parts(result, case.exhaustive(oracle))
    elif case.exhaustive:
        result = replace(result, notes=[*result.notes, _SAMPLE_ONLY[device.source]])
    if case.float64:
        first = result.tensors[0].tensor
        profile = error_profile(first, seen.outputs[first], case.float64(seen.inputs))
        result = replace(result, float64_error=profile)
    if keep and problem:
        outputs = {name: seen.outputs[name] for name in problem.model.all_outputs if name in seen.outputs}
        if any(tensor.mismatches for tensor in result.tensors if tensor.tensor in outputs):
            origin = {"source": f"zeroulp's case {case.name}", "gpu": seen.origin.get("gpu", "")}
            return keep(result, Capture(problem, outputs, origin))
    return result


def _judged(
    heading: Result,
    case: Case,
    problem: Problem | None,
    seen: Observation,
    oracle: Oracle,
    patience: Patience | None,
) -> Result:
    """An output that another kernel's capture has too is compared with that as well, under a second name."""
    captured = case.captured() if case.captured else {}
    second_names = {f"{name} against the capture": name for name in captured}

    def predict(oracle: Oracle) -> Tensors:
        also_wanted = {second: captured[name] for second, name in second_names.items()}
        return {**case.predict(seen.inputs, oracle), **also_wanted}

    def read_outputs(outline: Outline) -> Tensors:
        if (got := sorted(seen.outputs)) != (want := sorted(outline.keys() - second_names.keys())):
            raise NoObservation("error", f"the device gave {got}, but the oracle gives {want}")
        for name, x in seen.outputs.items():
            if (x.shape, x.dtype) != outline[name]:
                shape, dtype = outline[name]
                mismatch = f"{name} as {x.dtype} {list(x.shape)}, but the oracle gives {dtype} {list(shape)}"
                raise NoObservation("error", f"the device gave {mismatch}")
        return {**seen.outputs, **{second: seen.outputs[name] for second, name in second_names.items()}}

    cause = None
    if isinstance(case.kernel, LibraryCall):
        cause = Cause("unmodelled", unmodelled(seen.origin.get("kernels", "a kernel")), False, legal=True)
    heading = replace(heading, origin=seen.origin, causes=seen.defects, notes=seen.notes)
    expected = Expectation(predict, problem, case.tile)
    return judge(heading, expected, read_outputs, oracle, known_cause=cause, patience=patience)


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
