"""`predict`, `assert_exact` and `capture`. A model's tensors and parameters are their keyword arguments."""

import os
from collections import namedtuple
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.time_limit import Patience
from zeroulp.conformance.dumps.assumptions import as_known_nk, is_known_nk, refuse_guesses
from zeroulp.conformance.dumps.capture import (
    Capture,
    interpret,
    original_names,
    typed_outputs,
    with_originals,
)
from zeroulp.conformance.dumps.capture_files import save_capture
from zeroulp.conformance.dumps.own_models import load_model
from zeroulp.conformance.gpu_oracle import choose_oracle, predict_with
from zeroulp.conformance.observe.host import to_numpy
from zeroulp.conformance.results import Result, as_dict
from zeroulp.conformance.verdict import Measure, check_capture
from zeroulp.reports.notices import notify
from zeroulp.reports.text import describe, mismatch_count
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.matrices import Selection
from zeroulp.simulator.models.model import Model

__all__ = ["InputError", "MismatchError", "assert_exact", "capture", "predict"]

_SILENT_SECONDS = 2.0


class MismatchError(AssertionError):
    """Bits differ. `result` has the fields of an entry of results.json."""

    def __init__(self, message: str, result: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.result = result or {}
        self._found: tuple[Result, Capture] | None = None  # for the pytest plugin's report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.result)


@in_default_mode
def predict(
    model: str | Model,
    *,
    rows: Selection = None,
    cols: Selection = None,
    oracle: str = "auto",
    **arguments: Any,
) -> Any:
    """The output that the kernel `model` gives, or a named tuple where it has several.

    `rows` and `cols` choose part of a matrix's output, and only that part is computed.
    """
    problem = _interpret_arguments(model, arguments).problem
    outputs, _ = predict_with(choose_oracle(oracle), partial(problem.predict, rows=rows, cols=cols))
    return outputs["out"] if len(outputs) == 1 else namedtuple("Outputs", outputs)(**outputs)


@in_default_mode
def assert_exact(got: Any, model: str | Model, *, oracle: str = "auto", **arguments: Any) -> None:
    """Raise `MismatchError` unless every bit of `got` is what the kernel `model` gives.

    Where the model has several outputs, `got` is a tuple of them all.
    """
    __tracebackhide__ = True
    result, made = check_call(got, model, oracle, arguments)
    if result.status != "exact":
        error = mismatch_error(result, [f"note: {text}" for text in made.remarks])
        error._found = result, made
        raise error


def patience_of_a_call() -> Patience:
    """The exception waits for the diagnosis, so a slow one is preceded by a line with the verdict."""

    def announce(result: Result) -> None:
        notify(f"{mismatch_count(result)}; looking for the cause")

    return Patience(announce=announce, silent_seconds=_SILENT_SECONDS)


def mismatch_error(result: Result, more_lines: list[str]) -> MismatchError:
    form = ["note: the oracle ran on the GPU"] if result.oracle == "gpu" else []
    return MismatchError("\n".join(describe(result) + more_lines + form), as_dict(result))


@in_default_mode
def check_call(
    got: Any, model: str | Model, oracle: str, arguments: dict[str, Any], measure: Measure = "failures"
) -> tuple[Result, Capture]:
    if isinstance(got, str | Model):
        raise InputError(
            "the first argument names a model; give the kernel's output first, and then the model"
        )
    names, outputs = load_model(model).outputs, _named(got, model)
    advice = f"give the kernel's {' and '.join(names)} as the first argument"
    if outputs.keys() & arguments.keys():
        raise InputError(f"{advice}, and only there")
    if missing := [name for name in names if (arguments | outputs).get(name) is None]:
        form = ", in a tuple" if len(names) > 1 else ""
        raise InputError(f"no {' or '.join(missing)} was given; {advice}{form}")
    made = _interpret_arguments(model, arguments | outputs)
    result = check_capture("got", made, choose_oracle(oracle), measure=measure, patience=patience_of_a_call())
    return result, made


@in_default_mode
def capture(
    path: str | os.PathLike[str], model: str | Model, *, source: str = "", gpu: str = "", **arguments: Any
) -> None:
    """Write a kernel's inputs, and `out` if given, as a capture. `source` and `gpu` are free text."""
    made = _interpret_arguments(model, arguments | _named(arguments.get("out"), model))
    origin = {key: str(text) for key, text in (("source", source), ("gpu", gpu)) if text}
    save_capture(
        Path(path),
        replace(made, outputs=typed_outputs(made, made.problem.outline()), origin=origin),
    )


def _named(out: Any, model: str | Model) -> dict[str, Any]:
    names = load_model(model).all_outputs
    several = isinstance(out, tuple | list) and len(out) <= len(names) > 1
    return dict(zip(names, out, strict=False)) if several else {"out": out}


def _interpret_arguments(name: str | Model, arguments: dict[str, Any]) -> Capture:
    model, tensors, params = load_model(name), {}, {}
    for key, value in arguments.items():
        if key not in (*model.inputs, *model.all_outputs, *original_names(model)):
            params[key] = value
        elif key.startswith("scale") and isinstance(value, int | float):
            tensors[key] = np.array([value], np.float32)  # as a launch would round it
        elif value is not None:
            tensors[key] = to_numpy(key, value)
    made = interpret(model, tensors, params)
    if made.assumptions and "b" in tensors and is_known_nk(made.problem.inputs["b"]):
        made = as_known_nk(made)
    refuse_guesses(made)
    return with_originals(made, tensors, params.get("b_layout"))
