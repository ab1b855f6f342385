"""The numbers and text that a dump holds beside its tensors, and the parameters that they set."""

import inspect
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from zeroulp.conformance.dumps.interpretation import settable
from zeroulp.conformance.dumps.readers.base import Entry
from zeroulp.conformance.dumps.tensor_names import home_of, last_part
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.models.model import Model
from zeroulp.simulator.models.parameters import Parameter

_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|nan|0x[0-9a-f]+)|true|false", re.IGNORECASE)
_USUAL_NAMES = {
    "is_causal": "causal",
    "softmax_scale": "scale",
    "sm_scale": "scale",
    "use_fast_accum": "fast_accum",
}
_SWITCHED_OFF = {name: Parameter(name, 0.0, float) for name in ("dropout_p", "dropout")}
"""Options of usual calls that a model may lack, with the value at which they do nothing."""


class Setting(NamedTuple):
    """A value in a file that is named as a parameter."""

    rule: Parameter
    value: Any
    is_allowed: bool


def setting_in(name: str, entry: Entry, model: Model) -> Setting | None:
    """The parameter that an entry is named after, at any depth, if it holds a single value."""
    rules, key = {**_SWITCHED_OFF, **settable(model)}, last_part(name)
    rule = rules.get(key) or rules.get(_USUAL_NAMES.get(key, key))
    if rule is None or (value := plain_value(entry)) is None:
        return None
    with suppress(InputError):
        return Setting(rule, rule.check(value), True)
    return Setting(rule, value, False)


def settings_of_call(entries: Mapping[str, Entry], model: Model, first_input: str) -> dict[str, Setting]:
    """The settings that plainly belong to the call whose first input has this name.

    They lie at the top, beside that input, or in a `kwargs` or `params` above it. Others are never applied.
    """
    found, known = {}, settable(model)
    for name, entry in entries.items():
        home = home_of(name)
        arguments = re.fullmatch(r"(.*[./:])?(kwargs|params)[./]", home, re.IGNORECASE)
        if home in ("", home_of(first_input)) or (arguments and first_input.startswith(arguments[1] or "")):
            setting = setting_in(name, entry, model)
            # A wrong value at the top is for the model to refuse. Further down, it may mean something else.
            if setting and setting.rule.name in known and (setting.is_allowed or home in ("", "params.")):
                found[name] = setting
    return found


def plain_value(entry: Entry) -> Any:
    """The number, text or pair of integers that an entry holds, or None."""
    with suppress(InputError, ValueError, SystemError):  # the last two for text that is not Unicode
        if (x := entry()).size == 1 and x.dtype.kind in "biufU":
            return x.item()
        if x.shape == (2,) and x.dtype.kind in "iu":
            return x.tolist()
    return None


def parse_params(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(params := json.loads(text), dict):
            return params
    raise InputError(f'its params are {text!r:.60}, but must be a JSON object such as {{"out_dtype": "f32"}}')


def says_what_is_computed(model: Model | None, name: str, value: Any) -> bool:
    """Whether a model's parameter matters under another model too. One that only says how does not."""
    if not holds_numbers(value):
        return False
    if model is None or name not in model.parameters:
        return True
    unrounded = inspect.signature(model.float64 or model.function).parameters
    return name in unrounded and value != model.parameters[name].default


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
