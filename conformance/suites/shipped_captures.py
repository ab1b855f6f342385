"""Captures that ship with the package, as the inputs of cases."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zeroulp.conformance.dumps.capture_files import load_capture
from zeroulp.conformance.dumps.readers.tensor_files import open_tensors
from zeroulp.conformance.inputs import DATA
from zeroulp.conformance.observe.cases import Case, Tensors


@dataclass(frozen=True)
class ShippedCapture:
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def params(self) -> dict[str, Any]:
        return dict(json.loads(open_tensors(self.path).metadata["params"]))

    def format_of(self, tensor: str) -> str:
        return str(open_tensors(self.path).entries[tensor]["dtype"]).lower()

    def shape_of(self, tensor: str) -> list[int]:
        return list(open_tensors(self.path).entries[tensor]["shape"])

    def inputs(self) -> Tensors:
        return load_capture(self.path).problem.inputs

    def outputs(self) -> Tensors:
        return load_capture(self.path).outputs

    def attach(self, case: Case) -> Case:
        """The case, which must now give the captured bits as well as the oracle's."""
        about = "Also compared with the output that the original kernel gave on an H100"
        return replace(case, about=about, captured=self.outputs)


def shipped_captures(folder: str) -> list[ShippedCapture]:
    return [ShippedCapture(path) for path in sorted((DATA / folder).glob("*.safetensors"))]
