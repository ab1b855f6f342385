"""The one way to a verdict: predict, compare bit by bit, diagnose what differs, and measure the error."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from zeroulp.conformance.accuracy import error_budget, error_profile
from zeroulp.conformance.compare import compare
from zeroulp.conformance.diagnosis.engine import diagnose, with_rounding
from zeroulp.conformance.diagnosis.time_limit import CUT_SHORT, Clock, OutOfTime, Patience
from zeroulp.conformance.dumps.assumptions import refuse_misreadings
from zeroulp.conformance.dumps.capture import Capture, IncompleteError, typed_outputs
from zeroulp.conformance.families.registry import family_of
from zeroulp.conformance.gpu_oracle import predict_with
from zeroulp.conformance.results import Cause, Result
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.core import Layout
from zeroulp.simulator.models.model import Outline, Problem, Tensors, outline_of
from zeroulp.simulator.oracles import Oracle

Measure = Literal["always", "failures", "never"]
"""Which results get their errors against float64."""


@dataclass(frozen=True)
class Expectation:
    """What a kernel's outputs must be, and what helps to explain a difference."""

    predict: Callable[[Oracle], Tensors]
    problem: Problem | None = None
    """The inputs as a problem of a named model, whose outputs the prediction includes."""
    tile: Layout | None = None
    """Who holds which element of a tile of the output."""
    originals: Tensors = field(default_factory=dict)
    """The problem's operands before their quantisation."""
    on_mismatch: Callable[[], None] = lambda: None
    """It may refuse the inputs, before a mismatch is announced or diagnosed."""


def judge(
    heading: Result,
    expected: Expectation,
    read_outputs: Callable[[Outline], Tensors],
    oracle: Oracle,
    *,
    measure: Measure = "always",
    known_cause: Cause | None = None,
    patience: Patience | None = None,
) -> Result:
    """Complete `heading` with the verdict on a kernel's outputs.

    `read_outputs` gives them, knowing only the shapes and types that are expected. It answers for any that
    it leaves out. A `known_cause` explains every mismatch, in place of a diagnosis.
    """
    patience = patience or Patience()
    predicted, form = predict_with(oracle, expected.predict)
    got = read_outputs(outline_of(predicted))
    want = {name: x for name, x in predicted.items() if name in got}
    result = compare(replace(heading, oracle=form), got, want)

    problem = expected.problem
    family = family_of(problem.model if problem else None)
    if result.mismatches:
        expected.on_mismatch()
        result = _explained(result, got, want, expected, oracle, known_cause, Clock(patience, result))

    is_measured = measure == "always" or (measure == "failures" and result.status != "exact")
    if not is_measured or problem is None or problem.model.float64 is None:
        return result
    sample = family.sample(problem, expected.originals, want["out"].shape)
    exact = sample.float64()
    return replace(
        result,
        float64_error=error_profile("out", got["out"][sample.index], exact),
        error_budget=error_budget(sample, exact, got["out"], want["out"], oracle),
    )


def _explained(
    result: Result,
    got: Tensors,
    want: Tensors,
    expected: Expectation,
    oracle: Oracle,
    known_cause: Cause | None,
    clock: Clock,
) -> Result:
    """The result with what the time allows of its diagnosis. The bound on rounding may take half."""
    problem, is_weighed = expected.problem, False
    family = family_of(problem.model if problem else None)
    with suppress(OutOfTime), clock.limit(share=0.5):
        result, is_weighed = with_rounding(result, got, want, problem, family, oracle), True
    if known_cause:
        result = replace(result, causes=[known_cause])
    else:
        with clock.limit():
            result = diagnose(result, got, want, problem, family, oracle, expected.tile)
    if is_weighed or any(cause.proved or cause == CUT_SHORT for cause in result.causes):
        return result
    return replace(result, causes=[*result.causes, CUT_SHORT])


def check_capture(
    name: str,
    capture: Capture,
    oracle: Oracle,
    *,
    measure: Measure = "always",
    patience: Patience | None = None,
) -> Result:
    """The verdict on a user's tensors. Equal bits are no pass while a part of them goes unheeded."""
    if "out" not in capture.outputs:
        raise InputError(
            "it has no tensor named out, so there is nothing to compare; "
            "say which is the kernel's output with --map out=NAME, or add its file with --with"
        )
    problem, notes = capture.problem, capture.remarks
    if problem.has_cheap_outline:  # so that a wrong output is refused before the long work
        typed_outputs(capture, problem.outline(oracle))
    heading = Result(
        name, problem.model.name, "error", "capture", params=dict(problem.params), origin=dict(capture.origin)
    )
    predicted: dict[str, Array] = {}

    def predict(form: Oracle) -> Tensors:
        predicted.update(problem.predict(form))
        return predicted

    refuse = partial(refuse_misreadings, capture, oracle)
    expected = Expectation(predict, problem, originals=capture.originals, on_mismatch=refuse)
    result = judge(
        heading,
        expected,
        lambda outline: typed_outputs(capture, outline, notes),
        oracle,
        measure=measure,
        patience=patience,
    )
    if result.status == "exact" and capture.gaps:
        raise IncompleteError(f"the compared bits are equal, but {'; and '.join(capture.gaps)}")
    hazards = problem.model.hazards(**problem.inputs, **problem.params, oracle=oracle, predicted=predicted)
    return replace(result, notes=notes + hazards + capture.gaps)
