"""A user's tensors for one problem, from one file or several, and their reading by a model."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zeroulp.conformance.assembly import (
    VERSION,
    VERSION_KEY,
    Capture,
    assemble,
    original_names,
    with_originals,
)
from zeroulp.conformance.doubts import as_known_nk, settle
from zeroulp.conformance.readers.base import Contents, Entry
from zeroulp.conformance.tensor_names import last_part, listed, match_names
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models import Model, find_model, get_model
from zeroulp.simulator.models.own import REFERENCE, load_model

_METADATA = ("model", "params", "source", "gpu")
_USUAL_PARAMETERS = {
    "is_causal": "causal",
    "softmax_scale": "scale",
    "sm_scale": "scale",
    "use_fast_accum": "fast_accum",
}


@dataclass(frozen=True)
class Dump:
    entries: Mapping[str, Entry]
    metadata: Mapping[str, str]
    """`model` and `params`, where a file has them."""
    mapped: Mapping[str, str] = field(default_factory=dict)
    is_capture: bool = False
    """It names its model as a capture does, so it is taken to be in logical form."""
    _read: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, files: Mapping[Path, Contents], mapped: Mapping[str, str]) -> "Dump":
        """A name that several files have becomes FILE:NAME. The first file's metadata counts."""
        uses = Counter(name for contents in files.values() for name in contents.entries)
        file_names = Counter(path.name for path in files)
        entries, metadata = dict[str, Entry](), dict[str, str]()
        for path, contents in files.items():
            label = path.name if file_names[path.name] == 1 else str(path)
            entries |= {
                name if uses[name] == 1 else f"{label}:{name}": x for name, x in contents.entries.items()
            }
            metadata = {**contents.metadata, **metadata}
        if (version := metadata.get(VERSION_KEY, VERSION)) != VERSION:
            raise InputError(
                f"it has capture format {version!r:.20}, but this release reads {VERSION}; update zeroulp"
            )
        is_capture = "model" in metadata and len(files) == 1
        for key in _METADATA:  # .npz and .pt have no metadata, but can hold text
            if key in entries and key not in metadata and isinstance(text := _plain_value(entries[key]), str):
                metadata[key] = text
                del entries[key]
        return cls(entries, metadata, mapped, is_capture)

    def tensors(self, model: Model) -> dict[str, Array]:
        """Those that the model has a use for, under its names and as they are stored. Some may be missing."""
        return self._tensors(model, self._names(model, strict=False))

    def capture(self, model_name: str | None = None, overrides: Mapping[str, Any] | None = None) -> Capture:
        """In logical form. It may be asked for with one model after another."""
        if not (model_name or self.metadata.get("model")):
            raise InputError("its metadata names no model; give one with --model (zeroulp models lists them)")
        model_name = model_name or self.metadata["model"]
        # A file may name an installed model, but never a module to import.
        model = get_model(model_name) if REFERENCE.fullmatch(model_name) else load_model(model_name)
        names = self._names(model)
        if missing := [name for name, required in model.inputs.items() if required and name not in names]:
            raise InputError(
                f"model {model.name} needs the tensor {' and '.join(missing)}; "
                f"it got {listed(self.entries)}; "
                f"say which it is with --map {missing[0]}=NAME, or add its file with --with"
            )
        tensors, values = self._tensors(model, names), self._values(model, names)
        params = {**self._stored_params(model), **dict(values.values()), **(overrides or {})}
        said = {*self.mapped, *self.mapped.values()}
        notes = [f"{name} is read as {own}" for own, name in names.items() if name != own and own not in said]
        notes += [
            f"{key}={value} is taken from the file" for key, value in values.values() if params[key] == value
        ]

        def read(more: Mapping[str, Any]) -> Capture:
            capture = assemble(model, tensors, params | dict(more))
            if self.is_capture and not (notes or capture.notes):
                return replace(capture, doubts=[])
            if last_part(names.get("b", "")) == "weight":  # a linear layer's is [N, K]
                return as_known_nk(capture)
            return capture

        capture = settle(read)
        notes += capture.remarks
        try:
            originals = {own: self._tensor(names[own]) for own in original_names(model) if own in names}
            capture = with_originals(capture, tensors | originals, params.get("b_layout"))
        except InputError as error:  # the bits can be checked without them
            notes.append(f"the originals are not used: {error}")
        if unused := sorted(self.entries.keys() - {*names.values(), *values}):
            notes.append(f"not used, since {model.name} has no such tensor: {listed(unused)}")
        origin = {key: self.metadata[key] for key in ("source", "gpu") if self.metadata.get(key)}
        return replace(capture, origin=origin, notes=notes, doubts=[])

    def _names(self, model: Model, strict: bool = True) -> dict[str, str]:
        ours = [*model.inputs, *model.all_outputs, *original_names(model)]
        return match_names(ours, self.entries, self.mapped, strict=strict)

    def _tensors(self, model: Model, names: Mapping[str, str]) -> dict[str, Array]:
        return {own: self._tensor(names[own]) for own in (*model.inputs, *model.all_outputs) if own in names}

    def _tensor(self, name: str) -> Array:
        if name not in self._read:
            try:
                x = self.entries[name]()
            except InputError as error:
                raise InputError(f"{name:.100}: {error}") from None
            if x.dtype.kind in "OU":
                raise InputError(
                    f"{name:.100} is not an array of real numbers; name the right one with --map"
                )
            self._read[name] = x
        return self._read[name]

    def _stored_params(self, model: Model) -> dict[str, Any]:
        try:
            params = json.loads(text := self.metadata.get("params") or "{}")
        except (ValueError, RecursionError):
            params = None
        if not isinstance(params, dict):
            raise InputError(
                f'its params are {text!r:.60}, but must be a JSON object such as {{"out_dtype": "f32"}}'
            )
        if find_model(self.metadata.get("model", model.name)) is not model:  # they were meant for another
            return {
                name: value for name, value in params.items() if name in model.parameters | model.settings
            }
        return params

    def _values(self, model: Model, names: Mapping[str, str]) -> dict[str, tuple[str, Any]]:
        """Single values that are named as parameters, such as `causal` in a dict that was saved."""
        known, found = model.parameters | model.settings, {}
        for name in () if self.is_capture else self.entries:
            key = name.lower().removeprefix("params.")
            key = key if key in known else _USUAL_PARAMETERS.get(key, key)
            if (
                key in known
                and name not in names.values()
                and (value := _plain_value(self.entries[name])) is not None
            ):
                found[name] = key, value
        return found


def _plain_value(entry: Entry) -> Any:
    with suppress(InputError, ValueError, SystemError):  # the last two for text that is not Unicode
        if (x := entry()).size == 1 and x.dtype.kind in "biufU":
            return x.item()
        if x.shape == (2,) and x.dtype.kind in "iu":
            return x.tolist()
    return None
