"""A capture in memory: tensors as a user stores them, made into a problem and its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from zeroulp.conformance.dumps.ignored import ignore_flags
from zeroulp.conformance.dumps.tensor_names import listed
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, NibbleOrder, find_format, spelt_name, type_name
from zeroulp.simulator.models.matrices import shape_text
from zeroulp.simulator.models.model import Model, Outline, Problem
from zeroulp.simulator.models.storage.codes import as_format, is_codes, is_nibbles, stored_name
from zeroulp.simulator.models.storage.records import Doubt
from zeroulp.simulator.models.storage.scales import fits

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
    doubts: list[Doubt] = field(default_factory=list)
    nibble_order: NibbleOrder | None = None
    """For outputs that are still packed."""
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
        return self.notes + [doubt.text for doubt in self.doubts]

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


def assemble(model: Model, tensors: Mapping[str, Array], params: Mapping[str, Any]) -> Capture:
    """Split tensors into inputs and outputs."""
    if tensors.keys() & model.on_request:
        params = {**params, "partials": True}
    state = model.restore(tensors, params)
    inputs, outputs = (
        {name: state.tensors[name] for name in names if name in tensors}
        for names in (model.inputs, model.all_outputs)
    )
    problem = Problem(model, inputs, state.params)
    return Capture(problem, outputs, {}, state.notes, {}, state.doubts, state.given("nibble_order"))


def with_originals(capture: Capture, tensors: Mapping[str, Array], b_layout: str | None) -> Capture:
    """With the originals among the tensors that it was assembled from. Each is laid out like its operand."""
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
        x, fmt = stored, find_format(dtype)
        if fmt:
            x = as_format(name, x, fmt.name, capture.nibble_order if x.size != prod(shape) else None)
        elif is_codes(x) and x.itemsize == dtype.itemsize:
            x = x.view(dtype)
        elif x.dtype.kind == dtype.kind == "i" and (x.astype(dtype) == x).all():
            x = x.astype(dtype)
        outputs[name] = x = _shaped(name, x, shape)
        as_in_a_capture = x.shape == stored.shape and stored_name(stored) == "u8" and is_nibbles(type_name(x))
        if notes is not None and (x.dtype, x.shape) != (stored.dtype, stored.shape) and not as_in_a_capture:
            before, after = (f"{stored_name(y)} {shape_text(y)}" for y in (stored, x))
            notes.append(f"{name} is {before}, read as {after}")
    return outputs


def _shaped(name: str, x: Array, shape: tuple[int, ...]) -> Array:
    rows_in_batches = len(shape) == 2 < x.ndim and (prod(x.shape[:-1]), x.shape[-1]) == shape
    if rows_in_batches or [size for size in x.shape if size != 1] == [size for size in shape if size != 1]:
        return x if x.shape == shape else x.reshape(shape)
    if name.endswith("_scale") and len(shape) == 2 == x.ndim and (ways := [*fits(x, (shape[0], shape[1]))]):
        return min(ways, key=lambda fit: fit.cost).x
    raise InputError(f"{name} is {shape_text(x)}, but these inputs give {list(shape)}")
