"""Captures: a kernel's inputs and outputs in one safetensors file."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.conformance.dumps.capture import VERSION, VERSION_KEY, Capture, typed_outputs
from zeroulp.conformance.dumps.readers.kinds import SUFFIXES
from zeroulp.conformance.dumps.readers.tensor_files import serialise, write_tensors
from zeroulp.conformance.dumps.sources import DumpLoader
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.models.codes import is_under_a_byte


def load_capture(
    path: Path, model_name: str | None = None, overrides: Mapping[str, Any] | None = None
) -> Capture:
    return DumpLoader().load((path,)).capture(model_name, overrides)


def capture_bytes(capture: Capture) -> bytes:
    return serialise(*_tensors_and_metadata(capture))


def _tensors_and_metadata(capture: Capture) -> tuple[dict[str, Array], dict[str, str]]:
    problem = capture.problem
    # A code of 4 or 6 bits is stored as a byte, so its format is said here.
    params = {
        f"{name}_dtype": type_name(x) for name, x in problem.inputs.items() if is_under_a_byte(type_name(x))
    }
    if problem.inputs and (
        capture.nibble_order or any(x.dtype.type is np.void for x in capture.outputs.values())
    ):
        capture = replace(capture, outputs=typed_outputs(capture, problem.outline()))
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
