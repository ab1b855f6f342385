"""What a model left unused of a dump. All of it stops a pass, but for what plainly has no part."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from zeroulp.conformance.dumps.readers.base import Entry
from zeroulp.conformance.dumps.tensor_names import REFERENCES, could_name, home_of, last_part, words_of
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.model import Model
from zeroulp.simulator.models.registry import all_models

_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|nan|0x[0-9a-f]+)|true|false", re.IGNORECASE)


def unused_entries(
    model: Model,
    entries: Mapping[str, Entry],
    names: Mapping[str, str],
    outputs: Iterable[Array],
    added: Iterable[Collection[str]],
    mapped: Collection[str],
    is_unheeded_setting: Callable[[str, Any], bool],
) -> list[str]:
    """The entries that are no text, no reference, no other layer and not the rest of a checkpoint.

    `names` are those that the model took, `mapped` those of them that the user chose, and `added` has the
    entries of each --with. Text counts where its name and value are a setting that was not followed.
    """
    inputs = [name for own, name in names.items() if own in model.inputs]
    left = entries.keys() - names.values()
    left -= names.keys() & model.all_outputs  # --map gave its role to another tensor
    left -= _other_layers(entries, inputs, names.values())
    of_the_call = {names.get(own) for own in (*list(model.inputs)[:1], *model.all_outputs)}
    for group in added:
        if not of_the_call.intersection(group):
            left -= _rest_of_checkpoint(group, inputs, mapped)
    sizes = {x.size for x in outputs}
    return [
        name
        for name in sorted(left)
        if not _has_no_part(model, name, entries[name], sizes, is_unheeded_setting)
    ]


def is_numbers(text: str) -> bool:
    """Whether text is a number, a truth value, or a list or table of them."""
    fields = re.findall(r"[^\s,;()\[\]]+", text)
    return bool(fields) and all(map(_NUMBER.fullmatch, fields))


def holds_numbers(value: Any) -> bool:
    """Whether a value has a number or a truth value in it. Text may spell them, as JSON too."""
    if isinstance(value, str):
        if value.lstrip()[:1] not in ("{", "["):
            return is_numbers(value)
        try:
            return holds_numbers(json.loads(value))
        except (ValueError, RecursionError):  # such as a dict that Python printed
            return any(map(is_numbers, re.findall(r"[^\s,:{}]+", value)))
    if isinstance(value, dict | list):
        return any(map(holds_numbers, value.values() if isinstance(value, dict) else value))
    return value is not None


def _has_no_part(
    model: Model,
    name: str,
    entry: Entry,
    output_sizes: Collection[int],
    is_unheeded_setting: Callable[[str, Any], bool],
) -> bool:
    with suppress(InputError, MemoryError, ValueError, SystemError):  # the last two for broken Unicode
        x = entry()
        if x.dtype.kind == "U":
            return not (holds_numbers(text := x.tolist()) or is_unheeded_setting(name, text))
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
    numbered = {re.sub(r"\d+", "0", name) for name in taken if not last_part(name).isdigit()}

    def is_of_the_layer(name: str) -> bool:
        if re.sub(r"\d+", "0", name) in numbered:  # w2 beside w1
            return False
        if home_of(name):
            return name.startswith(homes)
        return name.lower() in ours or name.startswith(tuple(f"{other}_" for other in taken))

    return {name for name in group if not is_of_the_layer(name)}
