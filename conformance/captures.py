"""Captures: a kernel's inputs and outputs in one safetensors file, and their check against the oracle."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zeroulp.conformance.compare import compare, problem_error
from zeroulp.conformance.diagnosis import diagnose
from zeroulp.conformance.files import write_atomically
from zeroulp.conformance.results import Result
from zeroulp.conformance.tensor_files import open_tensors, serialise
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, find_format, type_name
from zeroulp.simulator.models import Model, Outline, Problem, get_model, outline_of
from zeroulp.simulator.models.matrices import shape_text, view_codes
from zeroulp.simulator.oracles import Oracle

VERSION_KEY, VERSION = "zeroulp_format", "1"  # a file without the key is version 1


@dataclass(frozen=True)
class Capture:
    problem: Problem
    outputs: Mapping[str, Array]
    origin: Mapping[str, str] = field(default_factory=dict)
    unused: tuple[str, ...] = ()

    @property
    def notes(self) -> list[str]:
        if not self.unused:
            return []
        names = ", ".join(self.unused[:8]) + (f" and {len(self.unused) - 8} more" if self.unused[8:] else "")
        return [f"not used, since {self.problem.model.name} has no such tensor: {names}"]


def assemble(model: Model, tensors: Mapping[str, Array], params: Mapping[str, Any]) -> Capture:
    """Split tensors into inputs and outputs. The type of `out` stands in for a missing `out_dtype`."""
    outputs = {name: tensors[name] for name in model.all_outputs if name in tensors}
    params = dict(params)
    if outputs.keys() & model.on_request:
        params["partials"] = True
    if "out" in outputs and (rule := model.parameters.get("out_dtype")) and params.get("out_dtype") is None:
        fmt = find_format(outputs["out"].dtype)
        if fmt is None or fmt.name not in rule.choices:
            raise InputError(
                f"out is {type_name(outputs['out'])}, but {model.name} gives {rule.rule}; "
                "for integer codes, name their format with out_dtype"
            )
        params["out_dtype"] = fmt.name
    return Capture(model.bind(tensors, params), outputs)


def load_capture(
    path: Path, model_name: str | None = None, overrides: Mapping[str, Any] | None = None
) -> Capture:
    file = open_tensors(path)
    if (version := file.metadata.get(VERSION_KEY, VERSION)) != VERSION:
        raise InputError(
            f"it has capture format {version!r:.20}, but this release reads {VERSION}; update zeroulp"
        )
    if not (model_name or file.metadata.get("model")):
        raise InputError("its metadata names no model; give one with --model (zeroulp models lists them)")
    model = get_model(model_name or file.metadata["model"])
    params = _stored_params(file.metadata.get("params"))
    if model.name != file.metadata.get("model", model.name):  # the stored ones were meant for another model
        params = {name: value for name, value in params.items() if name in model.parameters}
    if "b_layout" in model.parameters:  # a capture is in logical form, so its shapes are not guessed at
        params = {"b_layout": "nk", **params}
    named = [name for name in file.entries if name in model.inputs or name in model.all_outputs]
    model.require_inputs(file.entries)
    capture = assemble(model, {name: file.read(name) for name in named}, {**params, **(overrides or {})})
    origin = {key: file.metadata[key] for key in ("source", "gpu") if file.metadata.get(key)}
    return replace(capture, origin=origin, unused=tuple(sorted(set(file.entries) - set(named))))


def _stored_params(text: str | None) -> dict[str, Any]:
    try:
        params = json.loads(text or "{}")
    except (ValueError, RecursionError):
        params = None
    if not isinstance(params, dict):
        raise InputError(
            f'its params are {text!r:.60}, but must be a JSON object such as {{"out_dtype": "f32"}}'
        )
    return params


def save_capture(path: Path, capture: Capture) -> None:
    problem = capture.problem
    metadata = {VERSION_KEY: VERSION, "model": problem.model.name, "params": json.dumps(problem.params)}
    write_atomically(path, serialise({**problem.inputs, **capture.outputs}, {**capture.origin, **metadata}))


def typed_outputs(capture: Capture, outline: Outline) -> dict[str, Array]:
    """The outputs with their true types, if they have the shapes that the inputs give."""
    outputs = dict(capture.outputs)
    for name, (shape, dtype) in outline.items():
        if name in outputs:
            if outputs[name].shape != shape:
                raise InputError(
                    f"{name} is {shape_text(outputs[name])}, but these inputs give {list(shape)}"
                )
            if fmt := find_format(dtype):
                outputs[name] = view_codes(name, outputs[name], fmt.name)
    return outputs


def check_capture(name: str, capture: Capture, oracle: Oracle) -> Result:
    if "out" not in capture.outputs:
        raise InputError(
            "it has no tensor named out, so there is nothing to compare; add the kernel's output"
        )
    problem = capture.problem
    if problem.model.takes("rows"):  # its outline is cheap, so a wrong output is refused before the long work
        typed_outputs(capture, problem.outline(oracle))
    predicted = problem.predict(oracle)
    got = typed_outputs(capture, outline_of(predicted))
    want = {name: x for name, x in predicted.items() if name in got}
    known = Result(
        name,
        problem.model.name,
        "error",
        "capture",
        params=dict(problem.params),
        oracle=oracle.name,
        origin=dict(capture.origin),
        notes=capture.notes
        + problem.model.hazards(**problem.inputs, **problem.params)
        + [
            f"{name} was not given, so it is not checked" for name in problem.model.outputs if name not in got
        ],
    )
    result = diagnose(compare(known, got, want), got, want, problem, oracle)
    return replace(result, float64_error=problem_error(problem, got["out"]))


def find_captures(paths: Iterable[Path]) -> list[Path]:
    """The files named, and the .safetensors files at any depth in the folders named."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}")

    found: list[Path] = []
    for path in paths:
        if not os.path.isdir(path):
            found.append(path)
            continue
        inside = [
            Path(folder, name)
            for folder, _, names in os.walk(path, onerror=refuse, followlinks=True)
            for name in names
            if name.lower().endswith(".safetensors") and not name.startswith("._")  # macOS's side files
        ]
        if not inside:
            raise InputError(
                f"{path}: no .safetensors file is in this folder, so there is nothing to compare"
            )
        found += sorted(inside)
    first_names: dict[str, Path] = {}
    for path in found:
        first_names.setdefault(os.path.realpath(path), path)
    return list(first_names.values())
