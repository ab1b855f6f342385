"""A model's parameters are the keyword-only arguments of its function. Their annotations are the rules."""

import functools
import inspect
import numbers
import re
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, ParamSpec, TypeVar

from zeroulp.simulator.architectures import find_architecture
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import find_format, spelt_name
from zeroulp.simulator.models.coverage import Coverage

_P = ParamSpec("_P")
_R = TypeVar("_R")

OPTIONS = ("rows", "cols", "oracle")
"""Keyword arguments that choose what is computed and how, and never change a bit."""

_BEYOND_ANY_TENSOR = 2**48

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "two whole numbers",
}
_TRUTH = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)
_SYNONYMS = {"i8": "int8", "s8": "int8", "tfloat32": "tf32", "sm_90": "sm90"}
_SYNONYMS |= {"nearest": "rn", "zero": "rz", "down": "rm", "up": "rp", "stochastic": "rs"}
_PAIR = re.compile(r"(\d+)[,xX×](\d+)")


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
        """The value as plain Python and in our spelling, if it is allowed."""
        if value is None and self.default is not inspect.Parameter.empty:
            return self.default
        value = self.respelt(value)
        kind = numbers.Real if self.kind is float else self.kind
        wrong_kind = not isinstance(value, kind) or isinstance(value, bool) != (self.kind is bool)
        if wrong_kind or (self.choices and value not in self.choices):
            raise InputError(f"{self.name} is {value!r:.60}, but must be {self.rule}")
        if self.kind is float and not abs(value) < 2.0**128 - 2.0**103:
            raise InputError(f"{self.name} is {value!r:.60}, but must be a finite float32")
        return value

    def respelt(self, value: Any) -> Any:
        """The value in our spelling if it has one meaning here, and otherwise as it is."""
        if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):  # a scalar of NumPy or PyTorch
            value = value.item()
        return self._as_name(value) if self.kind is str else _READERS.get(self.kind, lambda x: x)(value)

    def _as_name(self, value: Any) -> Any:
        if isinstance(value, str) and value in self.choices:
            return value
        if self.name == "arch" and (arch := find_architecture(value)):
            return arch
        if (fmt := find_format(value)) and (fmt.name in self.choices or self.name.endswith("dtype")):
            return fmt.name
        name = spelt_name(value).replace("-", "_")
        names = name, _SYNONYMS.get(name)
        fitting = [x for x in self.choices if str(x).lower().replace("-", "_") in names]
        return fitting[0] if len(fitting) == 1 else value


def _as_bool(value: Any) -> Any:
    return _TRUTH.get(str(value).strip().lower(), value) if isinstance(value, str | int) else value


def _as_float(value: Any) -> Any:
    """Text is read as Python would read it: a decimal number, or the quotient of two."""
    if isinstance(value, str):
        with suppress(ValueError):
            return int(value)
        with suppress(ValueError, ZeroDivisionError):
            top, slash, bottom = value.partition("/")
            return float(top) / float(bottom) if slash else float(top)
    return float(value) if isinstance(value, Fraction) else value


def _as_int(value: Any) -> Any:
    number = _as_float(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _as_pair(value: Any) -> Any:
    if isinstance(value, str) and (match := _PAIR.fullmatch(value.replace(" ", "").strip("()[]"))):
        value = match.groups()
    if not isinstance(value, list | tuple):
        return value
    sizes = [*map(_as_int, value)]
    is_pair = len(sizes) == 2 and all(isinstance(x, numbers.Integral) for x in sizes)
    return tuple(map(int, sizes)) if is_pair else list(value)


_READERS: dict[type, Callable[[Any], Any]] = {bool: _as_bool, int: _as_int, float: _as_float, tuple: _as_pair}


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


def _capped(value: Any) -> Any:
    """A length beyond any tensor's means all of it, and must not overflow the steps' int64."""
    if isinstance(value, tuple):
        return tuple(map(_capped, value))
    return None if value is None else min(value, _BEYOND_ANY_TENSOR)


def checked(architectures: Coverage) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Hold a model's parameters to their annotations, and `arch` to these architectures, on every call."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @in_default_mode
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            for name, parameter in parameters_of(function).items():
                if name in kwargs:
                    kwargs[name] = parameter.check(kwargs[name])
                    if parameter.kind in (int, tuple):
                        kwargs[name] = _capped(kwargs[name])
            if isinstance(kwargs.get("arch"), str):
                architectures.check(kwargs)
            return function(*args, **kwargs)

        vars(call)["architectures"] = architectures
        return call

    return decorate
