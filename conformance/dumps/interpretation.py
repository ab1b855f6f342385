"""Stored tensors on their way to logical form, and the settings with which a user steers that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, get_args

from zeroulp.simulator.formats import FORMATS, Array, NibbleOrder
from zeroulp.simulator.models.model import Model
from zeroulp.simulator.models.parameters import Parameter

LAYOUTS = {"b": ("nk", "kn"), "scale_a": ("mk", "km"), "scale_b": ("nk", "kn")}
"""The values of `b_layout` and its like: as the models take the tensor, and transposed."""
TILED = "128x4"
PackingName = Literal["awq", "gptq", "gptq_v2", "compressed_tensors"]


class Support(Enum):
    """How well founded an assumption is. An output can refute any of them."""

    KNOWN = auto()
    """Something other than the shapes tells it, so the user is not asked about it."""
    USUAL = auto()
    NEEDS_OUTPUT = auto()
    """It is no better than a guess unless an output bears it out."""
    NEEDS_SETTING = auto()
    """Another reading is as usual, so an output that fits this one may be the fault that is looked for."""


@dataclass(frozen=True)
class Assumption:
    """A reading that was taken although others fit too."""

    text: str
    setting: str
    others: tuple[str, ...]
    """The values of the setting that give the other readings."""
    support: Support = Support.USUAL


@dataclass
class Interpretation:
    """Each step replaces some of the tensors, and says what it inferred or assumed."""

    tensors: dict[str, Array]
    values: dict[str, Any]
    """Of the model's parameters and of the storage settings."""
    notes: list[str] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)


def storage_settings(model: Model) -> dict[str, Parameter]:
    """The settings that say how a model's tensors are stored, and not what is computed."""
    choices = {"nibble_order": get_args(NibbleOrder)}
    for name in (*model.inputs, *model.all_outputs):
        choices[f"{name}_dtype"] = (*FORMATS, "tf32", "int8")
        if name in LAYOUTS:
            choices[f"{name}_layout"] = LAYOUTS[name]
    for name in model.storage.tiled_scales:
        choices[f"{name}_layout"] = (*LAYOUTS.get(name, ("plain",)), TILED)
    if model.storage.takes_weights:
        choices["b_packing"] = get_args(PackingName)
    if model.storage.has_heads:
        choices["qkv_layout"] = ("bhsd", "bshd")
    return {
        name: Parameter(name, None, str, x) for name, x in choices.items() if name not in model.parameters
    }


def settable(model: Model) -> Mapping[str, Parameter]:
    """All that `--set` takes for a model."""
    return {**model.parameters, **storage_settings(model)}
