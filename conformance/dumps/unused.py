"""What a model left unused of a dump. All of it stops a pass, but for what plainly has no part."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from zeroulp.conformance.dumps.readers.base import Entry
from zeroulp.conformance.dumps.tensor_names import REFERENCES, could_name, home_of, last_part, words_of
from zeroulp.conformance.dumps.values import holds_numbers
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.models.model import Model
from zeroulp.simulator.models.registry import all_models

_WORDS_OF_WEIGHTS = {"weight", "bias", "scale", "proj"}
"""They make `output_scale` and `out_proj` parts of a checkpoint, and no outputs."""
_TOLD_BY_HEADS = {"enable_gqa"}
"""Options that only allow what the counts of heads show."""


def left_over(
    model: Model,
    entries: Mapping[str, Entry],
    names: Mapping[str, str],
    output_sizes: Collection[int],
    added: Iterable[Collection[str]],
    mapped: Collection[str],
) -> list[str]:
    """The entries that the model did not take, but for other layers and the rest of a checkpoint.

    `names` are those that it took, `mapped` those of them that the user chose, and `added` has the entries of
    each --with.
    """
    inputs = [name for own, name in names.items() if own in model.inputs]
    elsewhere = _other_layers(entries, inputs, names.values())
    of_the_call = {names.get(own) for own in (*list(model.inputs)[:1], *model.all_outputs)}
    for group in added:
        if not of_the_call.intersection(group):
            elsewhere |= _rest_of_checkpoint(group, inputs, mapped)
    left = entries.keys() - names.values()
    left -= names.keys() & model.all_outputs  # --map gave its role to another tensor
    further_outputs = _outputs_among({x: entries[x] for x in left & elsewhere}, model, names, output_sizes)
    return sorted((left - elsewhere) | further_outputs)


def _outputs_among(
    entries: Mapping[str, Entry], model: Model, names: Mapping[str, str], output_sizes: Collection[int]
) -> set[str]:
    """Those that could be another kernel's output, or another call's. No checkpoint holds such a thing.

    The name tells it. In a flat file and beside another call's first input, an output's size does too.
    """
    namesakes = {own: _unnumbered(last_part(name)) for own, name in names.items()}
    of_inputs = [namesakes[own] for own in model.inputs if own in names]
    of_outputs = {name for own, name in namesakes.items() if own in model.all_outputs}
    output_words = {word for word in could_name(["out"]) if len(word) > 1}
    calls = {home_of(name) for name in entries if _unnumbered(last_part(name)) in of_inputs[:1]}

    def has_output_size(name: str) -> bool:
        with suppress(InputError, MemoryError):
            return entries[name]().size in output_sizes
        return False

    def could_be_output(name: str) -> bool:
        leaf, words = _unnumbered(last_part(name)), {*re.findall("[a-z]+", last_part(name))}
        if leaf in of_outputs or (not home_of(name) and has_output_size(name)):
            return True
        if leaf in of_inputs or words & _WORDS_OF_WEIGHTS:
            return False
        return bool(words & output_words) or (home_of(name) in calls and has_output_size(name))

    return set(filter(could_be_output, entries))


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def has_no_part(model: Model, name: str, entry: Entry, output_sizes: Collection[int]) -> bool:
    """Whether an entry is text without numbers, a reference for an output, or what the shapes tell anyway."""
    with suppress(InputError, MemoryError, ValueError, SystemError):  # the last two for broken Unicode
        x = entry()
        if x.dtype.kind == "U":
            return not holds_numbers(x.tolist())
        if model.storage.has_heads and last_part(name) in _TOLD_BY_HEADS and x.size == 1:
            return True
        return _is_reference(model, name, x.size, output_sizes)
    return False


def _is_reference(model: Model, name: str, size: int, output_sizes: Collection[int]) -> bool:
    """`out_ref` is one, and so is a `ref_fp32` of an output's size. `window_right` and `ref_bias` are not."""
    words = words_of(name)
    if not words & REFERENCES:
        return False
    if words - REFERENCES <= {word for x in could_name(model.all_outputs) for word in words_of(x)}:
        return size > 1 or size in output_sizes
    inputs = could_name(own for other in all_models().values() for own in other.inputs)
    return size in output_sizes and size > 1 and not words & inputs


def _other_layers(theirs: Collection[str], inputs: Iterable[str], used: Collection[str]) -> set[str]:
    """All that lies beside a namesake of a layer's input, as `l0.bias` does when `l1.weight` is used."""
    layered = [name for name in inputs if home_of(name) and not last_part(name).isdigit()]
    leaves, own_homes = {*map(last_part, layered)}, tuple(map(home_of, layered))
    homes = {home_of(name) for name in theirs if last_part(name) in leaves}
    homes = {
        home for home in homes if not (home.startswith(own_homes) or any(x.startswith(home) for x in used))
    }
    return {
        name for name in theirs if any(name[: match.end()] in homes for match in re.finditer("[./:]", name))
    }


def _rest_of_checkpoint(group: Collection[str], inputs: Collection[str], mapped: Collection[str]) -> set[str]:
    """All but the layer in use. Files are a checkpoint if they have layers, or if --map chose among them."""
    leaves = {*map(last_part, inputs)}
    if not any(name in mapped or (home_of(name) and last_part(name) in leaves) for name in group):
        return set()
    taken = [name for name in inputs if name in group]
    homes = tuple(home_of(name) for name in inputs if home_of(name))
    ours = could_name(own for model in all_models().values() for own in (*model.inputs, *model.all_outputs))
    numbered = {_unnumbered(name) for name in taken if not last_part(name).isdigit()}

    def is_of_the_layer(name: str) -> bool:
        if _unnumbered(name) in numbered:  # w2 beside w1
            return False
        if home_of(name):
            return name.startswith(homes)
        return name.lower() in ours or name.startswith(tuple(f"{other}_" for other in taken))

    return {name for name in group if not is_of_the_layer(name)}
