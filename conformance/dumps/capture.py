"""A capture in memory: tensors as a user stores them, made into a problem and its outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from zeroulp.conformance.dumps.ignored import ignore_flags
from zeroulp.conformance.dumps.interpretation import TILED, Assumption, Interpretation, Support, settable
from zeroulp.conformance.dumps.scales import fits, restore_scales
from zeroulp.conformance.dumps.shapes import drop_spare_axes, orient_b, orient_heads, vectors_as_matrices
from zeroulp.conformance.dumps.tensor_names import listed
from zeroulp.conformance.dumps.true_types import restore_types
from zeroulp.conformance.dumps.weights import join_blocks, orient_groups, unpack_words
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import (
    FORMATS,
    Array,
    NibbleOrder,
    bits,
    find_format,
    spelt_name,
    type_name,
    unpack_fp6,
)
from zeroulp.simulator.layouts.scales import from_128x4, padded_128x4
from zeroulp.simulator.matrices import shape_text
from zeroulp.simulator.models.codes import as_format, could_be, is_codes, is_fp6, is_under_a_byte, stored_name
from zeroulp.simulator.models.model import Model, Outline, Problem

VERSION_KEY, VERSION = "zeroulp_format", "1"  # a file without the key is version 1
_ORIGINALS = {f"{name}_original": name for name in "abkv"}


class IncompleteError(InputError):
    """No bit differs, but something was left unused or was not compared."""


@dataclass(frozen=True)
class Capture:
    problem: Problem
    outputs: Mapping[str, Array]
    origin: Mapping[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    originals: Mapping[str, Array] = field(default_factory=dict)
    """Operands before their quantisation, under the operands' names. No verdict depends on them."""
    assumptions: list[Assumption] = field(default_factory=list)
    read_again: Callable[[Mapping[str, Any]], "Capture"] | None = None
    """Reads its file with further settings, to test the assumptions. Arrays from Python are not tested."""
    nibble_order: NibbleOrder | None = None
    """For outputs that are still packed."""
    tiled: frozenset[str] = frozenset()
    """Outputs that are still in tiles of 128×4."""
    unused: list[str] = field(default_factory=list)
    """Tensors and values of its file that could have a part in the result, but have none in the model's."""
    waived: frozenset[str] = frozenset()
    """Outputs that the user does not want compared."""

    @property
    def tensors(self) -> dict[str, Array]:
        originals = {key: self.originals[name] for key, name in _ORIGINALS.items() if name in self.originals}
        return {**self.problem.inputs, **originals, **self.outputs}

    @property
    def remarks(self) -> list[str]:
        """What was inferred and what was assumed."""
        return self.notes + [x.text for x in self.assumptions if x.support is not Support.KNOWN]

    @property
    def unused_notes(self) -> list[str]:
        if not self.unused:
            return []
        return [
            f"{self.problem.model.name} does not use {listed(self.unused)}; choose a model that does, say "
            f"what it is with --map or --set, or if it has no part in the result, {ignore_flags(self.unused)}"
        ]

    @property
    def gaps(self) -> list[str]:
        """Why equal bits would be no pass: outputs that are missing, and what went unused."""
        problem = self.problem
        missing = [
            f"{name} is missing, so it is not compared; say which it is with --map {name}=NAME, "
            f"or do without it with --ignore {name}"
            for name in problem.model.outputs
            if name not in self.outputs and name not in self.waived
        ]
        unread = [
            f"{name} is not read without {parameter}; set {parameter}, or leave {name} out"
            for name, parameter in problem.model.read_only_with.items()
            if name in problem.inputs and parameter not in problem.params
        ]
        return missing + unread + self.unused_notes


def original_names(model: Model) -> list[str]:
    return [key for key, name in _ORIGINALS.items() if name in model.inputs]


@in_default_mode
def interpret(model: Model, tensors: Mapping[str, Array], params: Mapping[str, Any]) -> Capture:
    """Bring tensors that have the model's names into logical form. `params` may hold storage settings."""
    if tensors.keys() & model.on_request:
        params = {**params, "partials": True}
    values = model.checked_params(params, settable(model))
    model.require_inputs(tensors)
    names = (*model.inputs, *model.all_outputs)
    state = Interpretation({name: tensors[name] for name in names if name in tensors}, values)
    if "e2m1" in model.storage.formats.get("b", ()):
        join_blocks(state)
    if model.storage.has_batches:
        vectors_as_matrices(state)
    drop_spare_axes(state, model.storage)
    if has_weights := model.storage.takes_weights and "scale_b" in tensors and "scale_a" not in tensors:
        unpack_words(state)
    restore_types(state, model)
    if model.storage.has_heads:
        orient_heads(state)
    if {"a", "b"} <= tensors.keys():
        is_transposed = orient_b(state, model.storage.library_takes_kn)
        restore_scales(state, model.storage, is_transposed)
        if has_weights:
            orient_groups(state, is_transposed)
    outputs = {name: state.tensors[name] for name in model.all_outputs if name in tensors}
    if (rule := model.parameters.get("out_dtype")) and "out" in outputs and "out_dtype" not in values:
        values["out_dtype"] = stored_name(outputs["out"])
        if values["out_dtype"] not in (rule.choices or FORMATS):
            raise InputError(
                f"out is {values['out_dtype']}, but this model gives {rule.rule}; "
                "for integer codes, name their format with out_dtype"
            )
    problem = model.bind(state.tensors, {name: x for name, x in values.items() if name in model.parameters})
    order = values.get("nibble_order")
    tiled = frozenset(name for name in outputs if values.get(f"{name}_layout") == TILED)
    return Capture(
        problem, outputs, notes=state.notes, assumptions=state.assumptions, nibble_order=order, tiled=tiled
    )


def with_originals(capture: Capture, tensors: Mapping[str, Array], b_layout: str | None) -> Capture:
    """With the originals among the tensors that it was made from. Each is laid out like its operand."""
    originals, is_kn = {}, spelt_name(b_layout) == "kn"
    for key in original_names(capture.problem.model):
        if (x := tensors.get(key)) is None:
            continue
        name = _ORIGINALS[key]
        shape = capture.problem.inputs[name].shape
        fitting = x.shape in (tensors[name].shape, shape) and x.size == prod(shape)
        if not fitting or type_name(x) not in ("f16", "bf16", "f32", "float64"):
            raise InputError(
                f"{key} is {type_name(x)} {shape_text(x)}, but must be f16, bf16, f32 or float64 "
                f"{shape_text(tensors[name])}: the values that {name} was quantised from"
            )
        transposed = name == "b" and x.ndim > 1 and (is_kn or x.shape[-2:] != shape[-2:])
        originals[name] = (x.mT if transposed else x).reshape(shape)
    return replace(capture, originals=originals)


def typed_outputs(capture: Capture, outline: Outline, notes: list[str] | None = None) -> dict[str, Array]:
    """The outputs with the types and shapes that the inputs give. What that infers is added to `notes`."""
    outputs = dict(capture.outputs)
    for name, (shape, dtype) in outline.items():
        if (stored := outputs.get(name)) is None:
            continue
        try:
            x = _typed(name, stored, dtype, prod(shape), capture.nibble_order)
            outputs[name] = x = (_untiled if name in capture.tiled else _shaped)(name, x, shape)
        except InputError as error:
            if name == "out" or not (advice := capture.problem.model.storage.output_advice):
                raise
            raise InputError(f"{error}; {advice}") from None
        as_in_a_capture = (
            x.shape == stored.shape and stored_name(stored) == "u8" and is_under_a_byte(type_name(x))
        )
        if notes is not None and (x.dtype, x.shape) != (stored.dtype, stored.shape) and not as_in_a_capture:
            before, after = (f"{stored_name(y)} {shape_text(y)}" for y in (stored, x))
            notes.append(f"{name} is {before}, read as {after}")
    return outputs


def _typed(name: str, x: Array, dtype: np.dtype[Any], size: int, order: NibbleOrder | None) -> Array:
    """The `size` that the inputs give tells whether it is packed."""
    if fmt := find_format(dtype):
        is_bytes = x.itemsize == 1 and could_be(x, fmt.name)
        if is_fp6(fmt.name) and is_bytes and 0 < 4 * x.size == 3 * size and x.shape[-1] % 3 == 0:
            return unpack_fp6(bits(x), fmt)
        return as_format(name, x, fmt.name, order if x.size != size else None)
    if is_codes(x) and x.itemsize == dtype.itemsize:
        return x.view(dtype)
    return x.astype(dtype) if x.dtype.kind == dtype.kind == "i" and (x.astype(dtype) == x).all() else x


def _untiled(name: str, x: Array, shape: tuple[int, ...]) -> Array:
    """Without the padding, which stands for no element."""
    rows, cols = prod(shape[:-1]), shape[-1]
    if x.size != (size := prod(padded_128x4(rows, cols))):
        raise InputError(f"{name} is {shape_text(x)}, but {list(shape)} in tiles of 128×4 are {size} scales")
    return from_128x4(x, rows, cols).reshape(shape)


def _shaped(name: str, x: Array, shape: tuple[int, ...]) -> Array:
    rows_in_batches = len(shape) == 2 < x.ndim and (prod(x.shape[:-1]), x.shape[-1]) == shape
    if rows_in_batches or [size for size in x.shape if size != 1] == [size for size in shape if size != 1]:
        return x if x.shape == shape else x.reshape(shape)
    if name.endswith("_scale") and len(shape) == 2 == x.ndim and (ways := [*fits(x, (shape[0], shape[1]))]):
        return min(ways, key=lambda fit: fit.cost).x
    raise InputError(f"{name} is {shape_text(x)}, but these inputs give {list(shape)}")
