"""Users' models that must be imported. Only a caller's own words may come here, never a file's metadata."""

import os
import re
import sys
from functools import cache
from importlib import metadata
from pkgutil import resolve_name
from typing import Any

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.models.model import Model
from zeroulp.simulator.models.registry import MODELS, OWN_MODELS, get_model, register_model

ENTRY_POINTS = "zeroulp.models"
REFERENCE = re.compile(r"(?!\d)\w+(\.(?!\d)\w+)*:(?!\d)\w+")
"""package.module:name"""


def load_model(model: str | Model) -> Model:
    """A model, a model's name, or package.module:name. From then on `get_model` knows it too."""
    if isinstance(model, Model):
        return register_model(model)
    if isinstance(model, str) and REFERENCE.fullmatch(model):
        OWN_MODELS[model] = _imported(model)
    elif isinstance(model, str) and model not in MODELS and model not in OWN_MODELS:
        failure = load_installed().get(model)
        if failure:
            raise InputError(failure)
    return get_model(model)


@cache
def load_installed() -> dict[str, str]:
    """Register the models of installed packages. Gives the reason for each that does not load."""
    failures = {}
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            OWN_MODELS[entry.name] = _registered(entry.value)
        except InputError as error:  # one broken package does not stop the other models
            failures[entry.name] = f"the installed model {entry.name} does not load: {error}"
    return failures


def _imported(reference: str) -> Model:
    """The `zeroulp` script does not have the current folder on its path, though `python -m zeroulp` does."""
    sys.path.append(folder := os.getcwd())
    try:
        return _registered(reference)
    finally:
        del sys.path[-1 - sys.path[::-1].index(folder)]


@in_default_mode
def _registered(reference: str) -> Model:
    try:
        found: Any = resolve_name(reference)
    except Exception as error:  # the user's module can raise anything
        raise InputError(
            f"cannot import {reference} ({type(error).__name__}: {error}); check the name and PYTHONPATH"
        ) from None
    if not isinstance(found, Model):
        raise InputError(
            f"{reference} is not a Model; name one made by zeroulp.simulator.Model(name, function)"
        )
    return register_model(found)
