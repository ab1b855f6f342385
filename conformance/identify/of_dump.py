"""The recipes that reproduce a file: which models suit its tensors, and what its metadata may tell."""

import json
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from inspect import Parameter
from typing import Any

import numpy as np

from zeroulp.conformance.dumps.capture_files import Capture, IncompleteError
from zeroulp.conformance.dumps.dump import Dump
from zeroulp.conformance.dumps.own_models import REFERENCE
from zeroulp.conformance.families.matmul.search.cores import CORE_PARAMETERS
from zeroulp.conformance.families.matmul.search.presets import PRESETS
from zeroulp.conformance.families.matmul.search.recipes import Switches, check_length
from zeroulp.conformance.families.matmul.search.spaces import gemm_family
from zeroulp.conformance.families.matmul.search.tiled import LMDEPLOY, lmdeploy_family
from zeroulp.conformance.identify.fits import Fit, Fits
from zeroulp.conformance.identify.search import search
from zeroulp.conformance.identify.small_spaces import DECODE, searched_in, small_family
from zeroulp.conformance.identify.space import Family, Params, choices
from zeroulp.simulator.errors import AmbiguityError, InputError
from zeroulp.simulator.models.parameters import parameters_of
from zeroulp.simulator.models.registry import MODELS, Model, find_model, get_model
from zeroulp.simulator.oracles import Oracle

_OF_PRODUCTS = {*CORE_PARAMETERS, *Switches._fields, "promote_every", "split_length", "fast_accum"}
_OF_PRODUCTS |= {"max_num_imprecise_acc", "tile_k", "k_groups", "splits", "gated_silu"}


def identify_dump(
    dump: Dump,
    model: str | None,
    pins: Params,
    oracle: Oracle,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> Fits:
    """`model` and `pins` confine the search. The file's values for searched parameters are ignored.

    Its others, such as `alpha`, are used unless nothing fits with them.
    """
    stored, models, gaps = _stored(dump), _models(model, pins), dict[str, list[str]]()
    stored, pins = _respelt(stored, models), _respelt(pins, models)
    if model and not REFERENCE.fullmatch(model):
        model = models[0].name

    def attempt(hints: Params) -> Fits:
        families, unread = _families(dump, models, hints, pins, oracle, gaps)
        fits = search(families, oracle, on_progress)
        if unread and not fits:
            if dump.tensors(MODELS["gemm"]).get("a", np.ones(1)).dtype != np.int8:
                raise unread
            fits.notes.append(f"Not every reading was searched: {unread}")
        return fits

    storage = {name: x for name, x in stored.items() if any(name in model.settings for model in models)}
    try:
        fits = attempt(stored)
        if not fits and stored.keys() - {*storage, *_OF_PRODUCTS, "out_dtype"}:
            fits = attempt(storage) or fits
    except InputError as error:
        try:
            fits = attempt(storage)
        except InputError:
            raise error from None
    left = [gaps[fit.model] for fit in fits if fit.model in gaps] or [*gaps.values()]
    if fits and all(left):
        raise IncompleteError(f"{fits[0]} gives the compared bits, but {'; and '.join(left[0])}")
    if left and all(left):
        fits.notes += left[0]
    fits[:] = [_standing_alone(fit, stored, pins, model) for fit in fits]
    if fits.recipes > 1:
        fits.notes.append(_advice(fits[0]))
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
    rules = {name: rule for model in models for name, rule in (model.settings | model.parameters).items()}
    return {name: rules[name].respelt(x) if name in rules else x for name, x in params.items()}


def _models(name: str | None, pins: Params) -> list[Model]:
    models = [get_model(name)] if name else list(MODELS.values())
    for pin in pins:
        if not (models := [model for model in models if pin in model.parameters | model.settings]):
            whose = (
                f"model {name}" if name else "a model that has the others" if len(pins) > 1 else "any model"
            )
            raise InputError(f"{pin!r:.60} is not a parameter of {whose}; zeroulp models lists them")
    return models


def _families(
    dump: Dump, models: list[Model], hints: Params, pins: Params, oracle: Oracle, gaps: dict[str, list[str]]
) -> tuple[list[Family], InputError | None]:
    """Also the refusal of a model that a setting would let into the search, if there is one.

    Where no model suits the tensors, that refusal is raised, or else the nearest model's.
    What each model's reading leaves out is put in `gaps`.
    """
    refusals: list[tuple[tuple[bool, ...], int, InputError]] = []
    builders: list[tuple[Model, Callable[[], Family]]] = []
    alike: dict[Hashable, list[str]] = {}  # `gemm` and those of its presets that read the file as it does

    def refuse(model: Model, error: InputError) -> None:
        tensors = dump.tensors(model)
        complete = all(name in tensors for name, required in model.inputs.items() if required)
        is_named = model is find_model(dump.metadata.get("model"))
        refusals.append(((complete, is_named, model.name == "gemm"), len(tensors), error))

    for model, guess in _readings(dump, models, {**hints, **pins}):
        try:
            capture = _capture(dump, model, {**hints, **guess}, pins)
            if model.name in PRESETS:  # the search runs `gemm`, which takes more than they do
                capture.problem.outline(oracle)
        except InputError as error:
            refuse(model, error)
            continue
        gaps[model.name] = capture.gaps
        inputs, checked = capture.problem.inputs, _checked(model, pins)
        is_gemm = model.name in ("gemm", *PRESETS) and "offsets" not in inputs
        if is_gemm:
            check_length(inputs["a"].shape[-1], pins)
            group = alike.setdefault(tuple((name, x.dtype, x.shape) for name, x in inputs.items()), [])
            if not group:
                builders.append((model, partial(gemm_family, capture, checked, group, oracle)))
            group.append(model.name)
        if model.name == LMDEPLOY:
            builders.append((model, partial(lmdeploy_family, capture, checked, oracle)))
        elif not is_gemm or (model.name == "triton.dot" and inputs["a"].itemsize == 1):
            builders.append((model, partial(small_family, capture, checked, oracle)))
    families = []
    for model, build in builders:
        try:
            families.append(build())
        except InputError as error:
            refuse(model, error)
    refusals.sort(key=lambda refusal: refusal[:2], reverse=True)
    nearest = (error for _, used, error in refusals if used >= refusals[0][1] and not dump.is_capture)
    unread = next((error for error in nearest if isinstance(error, AmbiguityError)), None)
    if not families:
        raise unread or refusals[0][2]
    return families, unread


def _readings(dump: Dump, models: list[Model], known: Params) -> Iterator[tuple[Model, Params]]:
    """Each model once, but a cache of bytes in each format that it could have."""
    for model in models:
        cache = dump.tensors(model).get("k") if model.name == DECODE and "kv_format" not in known else None
        if cache is not None and cache.dtype == np.uint8:
            yield from ((model, {"kv_format": name}) for name in ("u4", "u8", "e4m3", "e2m1"))
        else:
            yield model, {}


def _checked(model: Model, pins: Params) -> Params:
    return {name: model.parameters[name].check(x) for name, x in pins.items() if name in model.parameters}


def _capture(dump: Dump, model: Model, hints: Params, pins: Params) -> Capture:
    """With no value for a parameter that is searched, unless the model must have one."""
    searched = {*searched_in(model), *(_OF_PRODUCTS if model.name in MODELS else ())}
    params = {name: x for name, x in hints.items() if name in model.parameters | model.settings}
    for name in searched & model.parameters.keys():
        required = model.parameters[name].default is Parameter.empty
        params[name] = choices(model.name, name)[0] if required else None
    capture = replace(dump, metadata={**dump.metadata, "params": "{}"}).capture(
        model.name, {**params, **pins}
    )
    if "out" not in capture.outputs:
        raise InputError(
            "it has no tensor named out, so there is nothing to reproduce; "
            "say which is the kernel's output with --map out=NAME, or add its file with --with"
        )
    if not (capture.outputs["out"].size and capture.problem.inputs.get("a", np.ones(1)).size):
        raise InputError("its tensors are empty, so there is nothing to reproduce")
    return capture


def _standing_alone(fit: Fit, stored: Params, pins: Params, model: str | None) -> Fit:
    """With all that `check` needs: the pins, and the defaults of parameters that the file sets otherwise."""
    rules = parameters_of(get_model(fit.model).function)
    resets = {
        name: rule.default for name, rule in rules.items() if stored.get(name, rule.default) != rule.default
    }
    more = {name: x for name, x in {**resets, **pins}.items() if name not in fit.params}
    return replace(fit, model=model or fit.model, params=fit.params | more)


def _advice(fit: Fit) -> str:
    if "out_dtype" not in fit.params or fit.model not in ("gemm", LMDEPLOY, *PRESETS):
        return "This dump cannot tell them apart. A larger one may, or one with a float32 output."
    wider = "A float32 output may, and " if fit.params["out_dtype"] != "f32" else ""
    return f"This dump cannot tell them apart. {wider}zeroulp.identify(function, ...) builds inputs that do."
