"""All the steps from stored tensors to logical ones, and the settings that steer them."""

from collections.abc import Iterable
from typing import get_args

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import FORMATS, NibbleOrder
from zeroulp.simulator.models.parameters import Parameter
from zeroulp.simulator.models.storage.codes import stored_name
from zeroulp.simulator.models.storage.records import Restored, Storage
from zeroulp.simulator.models.storage.scales import LAYOUTS, restore_scales
from zeroulp.simulator.models.storage.shapes import drop_spare_axes, orient_b, orient_heads
from zeroulp.simulator.models.storage.true_types import restore_types


def storage_settings(tensor_names: Iterable[str], storage: Storage) -> dict[str, Parameter]:
    layouts, choices = {"b": ("nk", "kn"), **LAYOUTS}, {"nibble_order": get_args(NibbleOrder)}
    for name in tensor_names:
        choices[f"{name}_dtype"] = (*FORMATS, "tf32", "int8")
        if name in layouts:
            choices[f"{name}_layout"] = layouts[name]
    if storage.has_heads:
        choices["qkv_layout"] = ("bhsd", "bshd")
    return {name: Parameter(name, None, str, values) for name, values in choices.items()}


def restore(state: Restored, storage: Storage, out_dtype: Parameter | None) -> Restored:
    """`out_dtype` is the model's own parameter, if it has one."""
    formats = dict(storage.formats)
    if out_dtype and out_dtype.choices and not any("out" in key.split() for key in formats):
        formats["out"] = out_dtype.choices
    drop_spare_axes(state, storage.axes)
    restore_types(state, formats, out_dtype.default if out_dtype else "f32")
    if storage.has_heads:
        orient_heads(state)
    if {"a", "b"} <= state.tensors.keys():
        restore_scales(state, storage.scalings, orient_b(state, storage.library_takes_kn))
    if out_dtype and "out" in state.tensors and "out_dtype" not in state.params:
        stored = stored_name(state.tensors["out"])
        if stored not in (out_dtype.choices or FORMATS):
            raise InputError(
                f"out is {stored}, but this model gives {out_dtype.rule}; "
                "for integer codes, name their format with out_dtype"
            )
        state.params["out_dtype"] = stored
    return state
