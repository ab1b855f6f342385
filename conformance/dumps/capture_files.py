"""Captures: a kernel's inputs and outputs in one safetensors file, and their check against the oracle."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.conformance.accuracy import error_budget, error_profile
from zeroulp.conformance.compare import compare
from zeroulp.conformance.diagnosis import diagnose
from zeroulp.conformance.dumps.capture import VERSION, VERSION_KEY, Capture, IncompleteError, typed_outputs
from zeroulp.conformance.dumps.readers.kinds import SUFFIXES
from zeroulp.conformance.dumps.sources import Opener
from zeroulp.conformance.families.registry import family_of
from zeroulp.conformance.gpu_oracle import predict_with
from zeroulp.conformance.results import Result
from zeroulp.conformance.tensor_files import serialise, write_tensors
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.models.model import outline_of
from zeroulp.simulator.models.storage.codes import is_nibbles
from zeroulp.simulator.oracles import Oracle, get_oracle


def load_capture(
    path: Path, model_name: str | None = None, overrides: Mapping[str, Any] | None = None
) -> Capture:
    return Opener().open((path,)).capture(model_name, overrides)


def capture_bytes(capture: Capture) -> bytes:
    return serialise(*_tensors_and_metadata(capture))


def _tensors_and_metadata(capture: Capture) -> tuple[dict[str, Array], dict[str, str]]:
    problem = capture.problem
    # A 4-bit code is stored as a byte, so its format is said here.
    params = {f"{name}_dtype": type_name(x) for name, x in problem.inputs.items() if is_nibbles(type_name(x))}
    if problem.inputs and (
        capture.nibble_order or any(x.dtype.type is np.void for x in capture.outputs.values())
    ):
        capture = replace(capture, outputs=typed_outputs(capture, problem.outline(get_oracle())))
    metadata = {VERSION_KEY: VERSION, "model": problem.model.name}
    return (
        capture.tensors,
        {**capture.origin, **metadata, "params": json.dumps({**problem.params, **params})},
    )


def require_capture_name(path: Path) -> None:
    if (suffix := path.suffix.lower()) in SUFFIXES and suffix != ".safetensors":
        raise InputError(
            f"{path} would be written as safetensors, not {suffix}; end its name in .safetensors"
        )


def save_capture(path: Path, capture: Capture) -> None:
    require_capture_name(path)
    write_tensors(path, *_tensors_and_metadata(capture))


def check_capture(name: str, capture: Capture, oracle: Oracle, *, measure_exact: bool = True) -> Result:
    """Without `measure_exact`, only a result that differs gets its errors against float64."""
    if "out" not in capture.outputs:
        raise InputError(
            "it has no tensor named out, so there is nothing to compare; "
            "say which is the kernel's output with --map out=NAME, or add its file with --with"
        )
    problem = capture.problem
    if problem.model.takes("rows"):  # its outline is cheap, so a wrong output is refused before the long work
        typed_outputs(capture, problem.outline(oracle))
    predicted, form = predict_with(oracle, problem.predict)
    notes = capture.remarks
    got = typed_outputs(capture, outline_of(predicted), notes)
    want = {name: x for name, x in predicted.items() if name in got}
    known = Result(
        name,
        problem.model.name,
        "error",
        "capture",
        params=dict(problem.params),
        oracle=form,
        origin=dict(capture.origin),
        notes=notes + problem.model.hazards(**problem.inputs, **problem.params) + capture.gaps,
    )
    result = compare(known, got, want)
    if result.status == "exact" and capture.gaps:
        raise IncompleteError(f"the compared bits are equal, but {'; and '.join(capture.gaps)}")
    result = diagnose(result, got, want, problem, family_of(problem.model), oracle)
    if problem.model.float64 is None or (result.status == "exact" and not measure_exact):
        return result
    sample = family_of(problem.model).sample(problem, capture.originals, want["out"].shape)
    return replace(
        result,
        float64_error=error_profile("out", got["out"][sample.index], sample.float64()),
        error_budget=error_budget(sample, got["out"], want["out"], oracle),
    )
