"""A model's parameters are the keyword-only arguments of its function. Their annotations are the rules."""

import functools
import inspect
import numbers
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeVar

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import find_format
from zeroulp.simulator.models.coverage import coverage_of

_P = ParamSpec("_P")
_R = TypeVar("_R")

OPTIONS = ("rows", "cols", "oracle")
"""Keyword arguments that choose what is computed and how, and never change a bit."""

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "two whole numbers",
}


@dataclass(frozen=True)
class Parameter:
    name: str
    default: Any
    kind: type
    choices: tuple[Any, ...] = ()

    @property
    def rule(self) -> str:
        return " | ".join(map(str, self.choices)) or _KINDS[self.kind]

    def check(self, value: Any) -> Any:
        """The value as plain Python, if it is allowed. A format may be given as a NumPy or PyTorch type."""
        if value is None and self.default is not inspect.Parameter.empty:
            return self.default
        if self.name.endswith("dtype") and (fmt := find_format(value)):
            value = fmt.name
        if isinstance(value, np.generic):
            value = value.item()
        if self.kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if self.kind is tuple and isinstance(value, list | tuple):
            pair = len(value) == 2 and all(isinstance(x, numbers.Integral) for x in value)
            value = tuple(map(int, value)) if pair else list(value)
        kind = numbers.Real if self.kind is float else self.kind
        wrong_kind = not isinstance(value, kind) or isinstance(value, bool) != (self.kind is bool)
        if wrong_kind or (self.choices and value not in self.choices):
            raise InputError(f"{self.name} is {value!r:.60}, but must be {self.rule}")
        if self.kind is float and not abs(value) < 2.0**128 - 2.0**103:
            raise InputError(f"{self.name} is {value!r:.60}, but must be a finite float32")
        return value


@functools.cache
def parameters_of(function: Callable[..., Any]) -> Mapping[str, Parameter]:
    hints, found = typing.get_type_hints(function), {}
    for name, argument in inspect.signature(function).parameters.items():
        if argument.kind is argument.KEYWORD_ONLY and name not in OPTIONS:
            hint = hints[name]
            if type(None) in typing.get_args(hint):
                hint = typing.get_args(hint)[0]
            choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
            kind = type(choices[0]) if choices else typing.get_origin(hint) or hint
            found[name] = Parameter(name, argument.default, kind, choices)
    return found


def checked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Hold a model's parameters to their annotations, and `arch` to its coverage, on every call."""

    @in_default_mode
    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        for name, parameter in parameters_of(function).items():
            if name in kwargs:
                kwargs[name] = parameter.check(kwargs[name])
        if isinstance(kwargs.get("arch"), str):
            coverage_of(function).check(kwargs)
        return function(*args, **kwargs)

    return call
