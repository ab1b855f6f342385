"""Captures: a kernel's inputs and outputs in one safetensors file, and their check against the oracle."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zeroulp.conformance.accuracy import error_budget, error_profile
from zeroulp.conformance.compare import compare
from zeroulp.conformance.diagnosis import diagnose
from zeroulp.conformance.files import write_atomically
from zeroulp.conformance.results import Result
from zeroulp.conformance.samples import sample_of
from zeroulp.conformance.tensor_files import open_tensors, serialise
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, find_format, type_name
from zeroulp.simulator.models import Model, Outline, Problem, get_model, outline_of
from zeroulp.simulator.models.matrices import shape_text, view_codes
from zeroulp.simulator.oracles import Oracle

VERSION_KEY, VERSION = "zeroulp_format", "1"  # a file without the key is version 1
_ORIGINALS = {f"{name}_original": name for name in "abkv"}


@dataclass(frozen=True)
class Capture:
    problem: Problem
    outputs: Mapping[str, Array]
    origin: Mapping[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    originals: Mapping[str, Array] = field(default_factory=dict)
    """Operands before their quantisation, under the operands' names. No verdict depends on them."""

    @property
    def tensors(self) -> dict[str, Array]:
        originals = {key: self.originals[name] for key, name in _ORIGINALS.items() if name in self.originals}
        return {**self.problem.inputs, **originals, **self.outputs}


def original_names(model: Model) -> list[str]:
    return [key for key, name in _ORIGINALS.items() if name in model.inputs]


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


def with_originals(capture: Capture, tensors: Mapping[str, Array], b_layout: str | None) -> Capture:
    """With the originals among the tensors that it was assembled from. Each is laid out like its operand."""
    originals = {}
    for key in original_names(capture.problem.model):
        if (x := tensors.get(key)) is None:
            continue
        name = _ORIGINALS[key]
        if x.shape != tensors[name].shape or type_name(x) not in ("f16", "bf16", "f32", "float64"):
            raise InputError(
                f"{key} is {type_name(x)} {shape_text(x)}, but must be f16, bf16, f32 or float64 "
                f"{shape_text(tensors[name])}: the values that {name} was quantised from"
            )
        transposed = name == "b" and (b_layout == "kn" or x.shape != capture.problem.inputs[name].shape)
        originals[name] = x.swapaxes(-1, -2) if transposed and x.ndim > 1 else x
    return replace(capture, originals=originals)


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
    tensors, params = {name: file.read(name) for name in named}, {**params, **(overrides or {})}
    capture, notes = assemble(model, tensors, params), []
    originals = [name for name in original_names(model) if name in file.entries]
    try:
        tensors |= {name: file.read(name) for name in originals}
        capture = with_originals(capture, tensors, params.get("b_layout"))
    except InputError as error:  # the bits can be checked without them
        notes.append(f"the originals are not used: {error}")
    if unused := sorted(file.entries.keys() - {*named, *originals}):
        names = ", ".join(unused[:8]) + (f" and {len(unused) - 8} more" if unused[8:] else "")
        notes.append(f"not used, since {model.name} has no such tensor: {names}")
    origin = {key: file.metadata[key] for key in ("source", "gpu") if file.metadata.get(key)}
    return replace(capture, origin=origin, notes=notes)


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


def capture_bytes(capture: Capture) -> bytes:
    problem = capture.problem
    metadata = {VERSION_KEY: VERSION, "model": problem.model.name, "params": json.dumps(problem.params)}
    return serialise(capture.tensors, {**capture.origin, **metadata})


def save_capture(path: Path, capture: Capture) -> None:
    write_atomically(path, capture_bytes(capture))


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


def check_capture(name: str, capture: Capture, oracle: Oracle, *, measure_exact: bool = True) -> Result:
    """Without `measure_exact`, only a result that differs gets its errors against float64."""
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
    if problem.model.float64 is None or (result.status == "exact" and not measure_exact):
        return result
    sample = sample_of(problem, capture.originals, want["out"].shape)
    return replace(
        result,
        float64_error=error_profile("out", got["out"][sample.index], sample.float64()),
        error_budget=error_budget(sample, got["out"], want["out"], oracle),
    )


def find_captures(paths: Iterable[Path], is_copy: Callable[[Path], bool]) -> tuple[list[Path], int]:
    """The files named, and the .safetensors files at any depth in the folders named.

    A folder's copies are left out, unless it holds nothing else. The number says how many.
    """

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}")

    found: list[Path] = []
    walked: set[str] = set()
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
        found += sorted([file for file in inside if not is_copy(file)] or inside)
        walked.update(map(os.path.realpath, inside))
    first_names: dict[str, Path] = {}
    for path in found:
        first_names.setdefault(os.path.realpath(path), path)
    return list(first_names.values()), len(walked - first_names.keys())
