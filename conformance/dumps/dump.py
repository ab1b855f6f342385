"""A user's tensors for one problem, from one file or several, and their reading by a model."""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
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
from zeroulp.conformance.dumps.unused import holds_numbers, unused_entries
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.models.model import Model
from zeroulp.simulator.models.registry import find_model, get_model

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
            if key in entries and key not in metadata and isinstance(text := _plain_value(entries[key]), str):
                metadata[key] = text
                del entries[key]
        left_out = ignored.among([*entries, *others])
        entries, others = ({x: kind[x] for x in kind if x not in left_out} for kind in (entries, others))
        groups = [{name for path in group for name in names.get(path, ())} for group in added]
        logical = {name for path in files if "model" in files[path].metadata for name in names[path]}
        return cls(entries, metadata, mapped, is_capture, ignored, others, groups, logical)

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
        stored, dropped = self._stored_params(model)
        params = {**stored, **dict(values.values()), **(overrides or {})}
        said = {*self.mapped, *self.mapped.values()}
        notes = [f"{name} is read as {own}" for own, name in names.items() if name != own and own not in said]
        notes += [
            f"{key}={value} is taken from the file" for key, value in values.values() if params[key] == value
        ]

        def read(more: Mapping[str, Any]) -> Capture:
            capture = interpret(model, tensors, params | dict(more))
            if self.is_capture and not (notes or capture.notes):
                return replace(capture, assumptions=[])
            b = names.get("b", "")  # a linear layer's weight is [N, K], and so is a capture's b
            if last_part(b) == "weight" or (b == "b" and b in self.logical):
                return as_known_nk(capture)
            return capture

        capture = replace(read({}), read_again=read)
        refuse_guesses(capture)
        notes += capture.notes
        try:
            originals = {own: self._tensor(names[own]) for own in original_names(model) if own in names}
            capture = with_originals(capture, tensors | originals, params.get("b_layout"))
        except InputError as error:  # the bits can be checked without them
            notes.append(f"the originals are not used: {error}")
        overridden = {name for name, (key, _) in values.items() if key in (overrides or {})}

        def is_honoured(key: str, value: Any) -> bool:
            return key in (overrides or {}) or _reads_the_same(capture, partial(read, {key: value}))

        left = self._unused(model, names, {**params, **capture.problem.params}, is_honoured)
        unused = [name for name in left if name not in overridden]
        dropped += [
            f"params.{key}"
            for key, _ in values.values()
            if key in stored and not is_honoured(key, stored[key])
        ]
        return replace(
            capture,
            origin={key: self.metadata[key] for key in ("source", "gpu") if self.metadata.get(key)},
            notes=notes,
            unused=unused + dropped,
            waived=frozenset(self.ignored.among([name for name in model.outputs[1:] if name not in names])),
        )

    def _unused(
        self,
        model: Model,
        names: Mapping[str, str],
        params: Mapping[str, Any],
        is_honoured: Callable[[str, Any], bool],
    ) -> list[str]:
        """A value named as a parameter is in use, wherever it lies, if the parameter has that value."""
        entries, rules = {**self.entries, **self.other_metadata}, settable(model)
        outputs = [self._tensor(names[own]) for own in model.all_outputs if own in names]
        chosen = {name for own, name in names.items() if own in (*self.mapped, *self.mapped.values())}
        chosen -= could_name(model.inputs)  # found without --map too, so it tells nothing of its file

        def is_unheeded_setting(name: str, text: Any) -> bool:
            if rule := rules.get(_parameter_name(last_part(name), rules)):
                with suppress(InputError):  # text that is no value of the parameter
                    return not is_honoured(rule.name, rule.check(text))
            return False

        def is_in_use(name: str) -> bool:
            rule = rules.get(_parameter_name(last_part(name), rules))
            if rule is None or (value := _plain_value(entries[name])) is None:
                return False
            with suppress(InputError):
                return bool(rule.check(value) == rule.check(params.get(rule.name)))
            return False

        left = unused_entries(model, entries, names, outputs, self.added, chosen, is_unheeded_setting)
        return [name for name in left if not is_in_use(name)]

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
        try:
            params = json.loads(text := self.metadata.get("params") or "{}")
        except (ValueError, RecursionError):
            params = None
        if not isinstance(params, dict):
            raise InputError(
                f'its params are {text!r:.60}, but must be a JSON object such as {{"out_dtype": "f32"}}'
            )
        left_out = self.ignored.among([f"params.{name}" for name in params])
        params = {name: value for name, value in params.items() if f"params.{name}" not in left_out}
        if (meant := find_model(self.metadata.get("model", model.name))) is model:
            return params, []
        kept = {name: value for name, value in params.items() if name in settable(model)}
        dropped = [x for x in params if x not in kept and _matters(meant, x, params[x])]
        return kept, [f"params.{name}" for name in dropped]

    def _values(self, model: Model, names: Mapping[str, str]) -> dict[str, tuple[str, Any]]:
        """Single values that are named as parameters, such as `causal` in a dict that was saved."""
        known, found = settable(model), {}
        for name in () if self.is_capture else self.entries:
            key = _parameter_name(name.lower().removeprefix("params."), known)
            if (
                key in known
                and name not in names.values()
                and (value := _plain_value(self.entries[name])) is not None
            ):
                found[name] = key, value
        return found


def _reads_the_same(capture: Capture, read_again: Callable[[], Capture]) -> bool:
    """Whether another reading gives the same parameters and the same inputs."""
    try:
        one, other = capture.problem, read_again().problem
    except InputError:
        return False
    defaults = {name: rule.default for name, rule in one.model.parameters.items()}
    return defaults | dict(one.params) == defaults | dict(other.params) and all(
        x.dtype == other.inputs[name].dtype and np.array_equal(bits(x), bits(other.inputs[name]))
        for name, x in one.inputs.items()
    )


def _parameter_name(name: str, known: Collection[str]) -> str:
    return name if name in known else _USUAL_PARAMETERS.get(name, name)


def _matters(model: Model | None, name: str, value: Any) -> bool:
    """Whether a parameter says what is computed. One that only says how goes with the model that it is of."""
    if not holds_numbers(value):
        return False
    if model is None or name not in model.parameters:
        return True
    unrounded = inspect.signature(model.float64 or model.function).parameters
    return name in unrounded and value != model.parameters[name].default


def _plain_value(entry: Entry) -> Any:
    with suppress(InputError, ValueError, SystemError):  # the last two for text that is not Unicode
        if (x := entry()).size == 1 and x.dtype.kind in "biufU":
            return x.item()
        if x.shape == (2,) and x.dtype.kind in "iu":
            return x.tolist()
    return None
