"""The recipes that reproduce a file: which models suit its tensors, and what its metadata may tell."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any

import numpy as np

from zeroulp.conformance.dumps.assumptions import refuse_misreadings
from zeroulp.conformance.dumps.capture import Capture, IncompleteError
from zeroulp.conformance.dumps.dump import Dump
from zeroulp.conformance.dumps.interpretation import settable, storage_settings
from zeroulp.conformance.dumps.own_models import REFERENCE
from zeroulp.conformance.identify.fits import Fit, Fits
from zeroulp.conformance.identify.search import search
from zeroulp.conformance.identify.space import Params, SearchSpace, choices, joined
from zeroulp.conformance.identify.variants import listed_space, searched_in
from zeroulp.simulator.architectures import find_architecture
from zeroulp.simulator.errors import AmbiguityError, InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.model import Model
from zeroulp.simulator.models.parameters import parameters_of
from zeroulp.simulator.models.registry import MODELS, find_model, get_model
from zeroulp.simulator.oracles import Oracle


def _listed_spaces(capture: Capture, pins: Params, oracle: Oracle) -> list[SearchSpace]:
    return [listed_space(capture, pins, oracle)]


@dataclass(frozen=True, kw_only=True)
class KnownRecipes:
    """What the search needs of an operator family."""

    search_spaces: Callable[[Capture, Params, Oracle], Iterable[SearchSpace]] = _listed_spaces
    """The recipes that a capture's model could have used, given the parameters that the user pinned."""
    core_parameters: tuple[str, ...] = ()
    """Those that choose a tensor core. They are searched in every model that has them."""
    readings: Callable[[Mapping[str, Array], Params], Iterable[Params]] = lambda tensors, known: [{}]
    """The parameters under which `identify` reads a dump's tensors, once for each."""
    general_model: Model | None = None
    """The one of which the others are presets."""


def identify_dump(
    dump: Dump,
    model: str | None,
    pins: Params,
    family_of: Callable[[Model], KnownRecipes],
    oracle: Oracle,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> Fits:
    """`model` and `pins` confine the search. The file's values for searched parameters are ignored.

    Its others, such as `alpha`, are used unless nothing fits with them. So is the card that it names.
    """
    models = _models(model, pins)
    stored, pins = _respelt(_stored(dump), models), _respelt(pins, models)
    if model and not REFERENCE.fullmatch(model):
        model = models[0].name
    card = None if "arch" in pins else find_architecture(dump.metadata.get("gpu"))
    finder = _Finder(dump, models, pins, card, family_of, oracle, on_progress)
    storage = {name: x for name, x in stored.items() if any(name in storage_settings(y) for y in models)}
    searched = {name for model in models for name in finder.searched(model)}
    try:
        fits = finder.fits(stored)
        if not fits and stored.keys() - {*storage, *searched, "out_dtype"}:
            fits = finder.fits(storage) or fits
    except InputError as error:
        try:
            fits = finder.fits(storage)
        except InputError:
            raise error from None
    left = [finder.gaps[fit.model] for fit in fits if fit.model in finder.gaps] or [*finder.gaps.values()]
    if fits and all(left):
        raise IncompleteError(f"{fits[0]} gives the compared bits, but {'; and '.join(left[0])}")
    if left and all(left):
        fits.notes += left[0]
    fits[:] = [_standing_alone(fit, stored, pins, model) for fit in fits]
    if fits.untested:
        fits.notes.append("To search among them, say what you know with --model and --set.")
    return fits


def _stored(dump: Dump) -> dict[str, Any]:
    try:
        return dict(json.loads(dump.metadata.get("params", "{}")))
    except (ValueError, TypeError, RecursionError):
        return {}


def _respelt(params: Params, models: list[Model]) -> dict[str, Any]:
    """The values in our spelling. Each model refuses for itself those that it does not allow."""
    rules = {name: rule for model in models for name, rule in settable(model).items()}
    return {name: rules[name].respelt(x) if name in rules else x for name, x in params.items()}


def _models(name: str | None, pins: Params) -> list[Model]:
    models = [get_model(name)] if name else list(MODELS.values())
    for pin in pins:
        if not (models := [model for model in models if pin in settable(model)]):
            whose = (
                f"model {name}" if name else "a model that has the others" if len(pins) > 1 else "any model"
            )
            raise InputError(
                f"{pin!r:.60} is not a parameter of {whose}; zeroulp models --details lists them"
            )
    return models


@dataclass(frozen=True)
class _Finder:
    dump: Dump
    models: list[Model]
    pins: Params
    card: str | None
    """The architecture of the GPU that the file names."""
    family_of: Callable[[Model], KnownRecipes]
    oracle: Oracle
    on_progress: Callable[[float], None]
    gaps: dict[str, list[str]] = field(default_factory=dict)
    """What each model's reading leaves out."""

    def searched(self, model: Model) -> list[str]:
        names = (*searched_in(model), *self.family_of(model).core_parameters)
        return [name for name in names if name in model.parameters]

    def fits(self, hints: Params) -> Fits:
        """`hints` are values for parameters that are not searched."""
        if self.card:
            with suppress(InputError):
                if fits := self._fits(hints, {**self.pins, "arch": self.card}):
                    return fits
        fits = self._fits(hints, self.pins)
        if self.card and fits and "arch" in fits[0].params:
            fits.notes.append(f"The file names a card of {self.card}, but no recipe for that one fits.")
        return fits

    def _fits(self, hints: Params, pins: Params) -> Fits:
        spaces: list[SearchSpace] = []
        refusals: list[tuple[Model, InputError]] = []
        for model in self.models:
            family = self.family_of(model)
            for guess in family.readings(self.dump.tensors(model), {**hints, **self.pins}):
                try:
                    capture = self._capture(model, {**hints, **guess})
                    spaces += family.search_spaces(capture, _checked(model, pins), self.oracle)
                    self.gaps[model.name] = capture.gaps
                except InputError as error:
                    refusals.append((model, error))
        refusals.sort(key=lambda refusal: self._nearness(refusal[0]), reverse=True)
        unread = self._unread(refusals)
        if not spaces:
            raise unread or refusals[0][1]
        fits = search(joined(spaces), self.oracle, self.on_progress)
        if unread and not fits:
            # Bytes that a model takes as the numbers that they are need no other reading.
            if not any(
                x.dtype == np.int8 for x in self.dump.tensors(spaces[0].capture.problem.model).values()
            ):
                raise unread
            fits.notes.append(f"Not every reading was searched: {unread}")
        return fits

    def _nearness(self, model: Model) -> tuple[bool, bool, bool, int]:
        """How likely the file is meant for this model."""
        tensors = self.dump.tensors(model)
        is_complete = all(name in tensors for name, required in model.inputs.items() if required)
        is_named = model is find_model(self.dump.metadata.get("model"))
        return is_complete, is_named, model is self.family_of(model).general_model, len(tensors)

    def _unread(self, refusals: list[tuple[Model, InputError]]) -> InputError | None:
        """The refusal of a model that a setting would let into the search, if one uses enough of the file."""
        used = [len(self.dump.tensors(model)) for model, _ in refusals]
        near = (error for (_, error), count in zip(refusals, used, strict=True) if count >= used[0])
        return (
            None if self.dump.is_capture else next((e for e in near if isinstance(e, AmbiguityError)), None)
        )

    def _capture(self, model: Model, hints: Params) -> Capture:
        """With no value for a parameter that is searched, unless the model must have one."""
        params = {name: x for name, x in hints.items() if name in settable(model)}
        for name in self.searched(model):
            is_required = model.parameters[name].default is Parameter.empty
            params[name] = choices(model, name)[0] if is_required else None
        bare = replace(self.dump, metadata={**self.dump.metadata, "params": "{}"})
        capture = bare.capture(model.name, {**params, **self.pins})
        if "out" not in capture.outputs:
            raise InputError(
                "it has no tensor named out, so there is nothing to reproduce; "
                "say which is the kernel's output with --map out=NAME, or add its file with --with"
            )
        if not capture.outputs["out"].size:
            raise InputError("its tensors are empty, so there is nothing to reproduce")
        refuse_misreadings(capture, self.oracle)
        return replace(capture, notes=capture.remarks, assumptions=[])


def _checked(model: Model, pins: Params) -> Params:
    return {name: model.parameters[name].check(x) for name, x in pins.items() if name in model.parameters}


def _standing_alone(fit: Fit, stored: Params, pins: Params, model: str | None) -> Fit:
    """With all that `check` needs: the pins, and the defaults of parameters that the file sets otherwise."""
    rules = parameters_of(get_model(fit.model).function)
    resets = {
        name: rule.default for name, rule in rules.items() if stored.get(name, rule.default) != rule.default
    }
    more = {name: x for name, x in {**resets, **pins}.items() if name not in fit.params}
    return replace(fit, model=model or fit.model, params=fit.params | more)
