"""A user's tensors for one problem, from one file or several, and their reading by a model."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.conformance.dumps.assumptions import as_known_nk, refuse_guesses
from zeroulp.conformance.dumps.capture import (
    VERSION,
    VERSION_KEY,
    Capture,
    interpret,
    original_names,
    with_originals,
)
from zeroulp.conformance.dumps.ignored import Ignored
from zeroulp.conformance.dumps.interpretation import settable
from zeroulp.conformance.dumps.own_models import REFERENCE, load_model
from zeroulp.conformance.dumps.readers.base import Contents, Entry
from zeroulp.conformance.dumps.tensor_names import (
    REFERENCES,
    could_name,
    last_part,
    listed,
    match_names,
    words_of,
)
from zeroulp.conformance.dumps.unused import has_no_part, left_over
from zeroulp.conformance.dumps.values import (
    holds_numbers,
    parse_params,
    plain_value,
    says_what_is_computed,
    setting_in,
    settings_of_call,
)
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.models.model import Model
from zeroulp.simulator.models.registry import find_model, get_model

_METADATA = ("model", "params", "source", "gpu")


@dataclass(frozen=True)
class Dump:
    entries: Mapping[str, Entry]
    metadata: Mapping[str, str]
    """`model` and `params`, where a file has them."""
    mapped: Mapping[str, str] = field(default_factory=dict)
    is_capture: bool = False
    """It names its model as a capture does, so it is taken to be in logical form."""
    ignored: Ignored = field(default_factory=Ignored)
    other_metadata: Mapping[str, Entry] = field(default_factory=dict)
    added: Sequence[Collection[str]] = ()
    """The names that came with each --with."""
    logical: Collection[str] = ()
    """The names that came from a capture."""
    _read: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        files: Mapping[Path, Contents],
        mapped: Mapping[str, str],
        ignored: Ignored,
        added: Iterable[Iterable[Path]] = (),
    ) -> "Dump":
        """A name that several files have becomes FILE:NAME. The first file's metadata counts.

        `added` has the files of each --with.
        """
        uses = Counter(name for contents in files.values() for name in contents.entries)
        file_names = Counter(path.name for path in files)
        entries, others, metadata = dict[str, Entry](), dict[str, Entry](), dict[str, str]()
        names: dict[Path, set[str]] = {}
        for path, contents in files.items():
            label = path.name if file_names[path.name] == 1 else str(path)
            own = {name if uses[name] == 1 else f"{label}:{name}": x for name, x in contents.entries.items()}
            texts = {
                f"{label}:metadata.{key}" if uses[key] or key in others else key: partial(np.asarray, text)
                for key, text in contents.metadata.items()
                if key not in (*_METADATA, VERSION_KEY)
            }
            entries |= own
            others |= texts
            names[path], metadata = {*own, *texts}, {**contents.metadata, **metadata}
        if (version := metadata.get(VERSION_KEY, VERSION)) != VERSION:
            raise InputError(
                f"it has capture format {version!r:.20}, but this release reads {VERSION}; update zeroulp"
            )
        is_capture = "model" in metadata and len(files) == 1
        for key in _METADATA:  # .npz and .pt have no metadata, but can hold text
            if key in entries and key not in metadata and isinstance(text := plain_value(entries[key]), str):
                metadata[key] = text
                del entries[key]
        left_out = ignored.among([name for name in (*entries, *others) if name not in mapped.values()])
        entries, others = ({x: kind[x] for x in kind if x not in left_out} for kind in (entries, others))
        groups = [{name for path in group for name in names.get(path, ())} for group in added]
        logical = {name for path in files if "model" in files[path].metadata for name in names[path]}
        return cls(entries, metadata, mapped, is_capture, ignored, others, groups, logical)

    def tensors(self, model: Model) -> dict[str, Array]:
        """Those that the model has a use for, under its names and as they are stored. Some may be missing."""
        return self._tensors(model, self._names(model, strict=False))

    def capture(self, model_name: str | None = None, overrides: Mapping[str, Any] | None = None) -> Capture:
        """Read it as a problem of a model, by default the one that it names. Nothing is predicted."""
        model, overrides = self._model(model_name), overrides or {}
        names = self._names(model)
        if missing := [name for name, required in model.inputs.items() if required and name not in names]:
            raise InputError(
                f"model {model.name} needs the tensor {' and '.join(missing)}; "
                f"it got {listed(self.entries)}; "
                f"say which it is with --map {missing[0]}=NAME, or add its file with --with"
            )
        tensors, (stored, dropped) = self._tensors(model, names), self._stored_params(model)
        others = {name: x for name, x in self.entries.items() if name not in names.values()}
        first_input = next((names[own] for own in model.inputs if own in names), "")
        settings = {} if self.is_capture else settings_of_call(others, model, first_input)
        from_file = {setting.rule.name: setting.value for setting in settings.values()}
        params = {**stored, **from_file, **overrides}
        said = {*self.mapped, *self.mapped.values()}
        notes = [f"{name} is read as {own}" for own, name in names.items() if name != own and own not in said]
        notes += [f"{key}={x} is taken from the file" for key, x in from_file.items() if params[key] == x]

        def read(more: Mapping[str, Any]) -> Capture:
            return interpret(model, tensors, {**params, **more})

        capture = replace(read({}), read_again=read)
        b = names.get("b", "")
        if self.is_capture and not (notes or capture.notes):
            capture = replace(capture, assumptions=[])
        elif last_part(b) == "weight" or (b == "b" and b in self.logical):
            capture = as_known_nk(capture)  # a linear layer's weight is [N, K], and so is a capture's b
        refuse_guesses(capture)
        notes += capture.notes
        try:
            originals = {own: self._tensor(names[own]) for own in original_names(model) if own in names}
            capture = with_originals(capture, tensors | originals, params.get("b_layout"))
        except InputError as error:  # the bits can be checked without them
            notes.append(f"the originals are not used: {error}")

        overridden = [name for name, setting in settings.items() if setting.rule.name in overrides]
        unused = [name for name in self._unused(capture, names, params, overrides) if name not in overridden]
        for key in from_file:
            if key in stored and key not in overrides and not _reads_the_same(capture, key, stored[key]):
                dropped.append(f"params.{key}")
        return replace(
            capture,
            origin={key: self.metadata[key] for key in ("source", "gpu") if self.metadata.get(key)},
            notes=notes,
            unused=unused + dropped,
            waived=frozenset(self.ignored.among([name for name in model.outputs[1:] if name not in names])),
        )

    def _model(self, name: str | None) -> Model:
        if not (name := name or self.metadata.get("model")):
            raise InputError("its metadata names no model; give one with --model (zeroulp models lists them)")
        # A file may name an installed model, but never a module to import.
        return get_model(name) if REFERENCE.fullmatch(name) else load_model(name)

    def _unused(
        self,
        capture: Capture,
        names: Mapping[str, str],
        params: Mapping[str, Any],
        overrides: Collection[str],
    ) -> list[str]:
        """The names of all that could have a part in the result, and has none in the capture's."""
        model, entries = capture.problem.model, {**self.entries, **self.other_metadata}
        params = {**params, **capture.problem.params}
        sizes = {self._tensor(names[own]).size for own in capture.outputs}
        chosen = {name for own, name in names.items() if own in (*self.mapped, *self.mapped.values())}
        chosen -= could_name(model.inputs)  # found without --map too, so it tells nothing of its file

        def is_heeded(name: str) -> bool:
            setting = setting_in(name, entries[name], model)
            if not (setting and setting.is_allowed):
                return has_no_part(model, name, entries[name], sizes)
            key = setting.rule.name
            if setting.value == setting.rule.check(params.get(key)):
                return True
            is_word = not holds_numbers(plain_value(entries[name]))  # such as a layout, which may be inferred
            return is_word and (key in overrides or _reads_the_same(capture, key, setting.value))

        return [x for x in left_over(model, entries, names, sizes, self.added, chosen) if not is_heeded(x)]

    def _names(self, model: Model, strict: bool = True) -> dict[str, str]:
        ours = [*model.inputs, *model.all_outputs, *original_names(model)]
        names = match_names(ours, self.entries, self.mapped, strict=strict)
        # `expected.out` is not the kernel's output, unless the inputs lie under the same word.
        marks = REFERENCES.difference(*(words_of(names[own]) for own in model.inputs if own in names))
        guessed = {*model.all_outputs} - {*self.mapped, *self.mapped.values()}
        return {
            own: x for own, x in names.items() if not (own in guessed and x != own and words_of(x) & marks)
        }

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

    def _stored_params(self, model: Model) -> tuple[dict[str, Any], list[str]]:
        """Those for this model, and the names of another model's that it lacks although they matter."""
        params = parse_params(self.metadata.get("params") or "{}")
        left_out = self.ignored.among([f"params.{name}" for name in params])
        params = {name: value for name, value in params.items() if f"params.{name}" not in left_out}
        if (meant := find_model(self.metadata.get("model", model.name))) is model:
            return params, []
        kept = {name: value for name, value in params.items() if name in settable(model)}
        dropped = [x for x in params if x not in kept and says_what_is_computed(meant, x, params[x])]
        return kept, [f"params.{name}" for name in dropped]


def _reads_the_same(capture: Capture, key: str, value: Any) -> bool:
    """Whether a further setting would leave the capture's parameters and inputs as they are."""
    assert capture.read_again is not None
    try:
        one, other = capture.problem, capture.read_again({key: value}).problem
    except InputError:
        return False
    defaults = {name: rule.default for name, rule in one.model.parameters.items()}
    return defaults | dict(one.params) == defaults | dict(other.params) and all(
        x.dtype == other.inputs[name].dtype and np.array_equal(bits(x), bits(other.inputs[name]))
        for name, x in one.inputs.items()
    )
