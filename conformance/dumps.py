"""A user's tensors for one problem, before a model gives them meaning."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zeroulp.conformance.captures import Capture, load_capture
from zeroulp.conformance.tensor_files import open_tensors
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models import Model


@dataclass(frozen=True)
class Dump:
    path: Path
    metadata: Mapping[str, str]
    """`model` and `params`, where the file has them."""

    def tensors(self, model: Model) -> dict[str, Array]:
        """Those that the model has a use for, under its names, and as they are stored. Some may be missing."""
        file = open_tensors(self.path)
        return {name: file.read(name) for name in file.entries if name in (*model.inputs, *model.all_outputs)}

    def capture(self, model_name: str | None = None, overrides: Mapping[str, Any] | None = None) -> Capture:
        """In logical form. It may be asked for with one model after another."""
        return load_capture(self.path, model_name, overrides)


def open_dump(path: Path) -> Dump:
    return Dump(path, open_tensors(path).metadata)
