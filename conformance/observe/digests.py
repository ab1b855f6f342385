"""Digests of all that decides a case's outputs: not comments, white space, annotations or messages."""

import ast
import hashlib
import re
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.harness import Harness
from zeroulp.conformance.observe.host import from_numpy, to_numpy
from zeroulp.conformance.observe.libraries.calls import LibraryCall
from zeroulp.conformance.observe.reachable_code import Symbol, reachable_from, statements_of
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import bits

_CUDA_TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/) | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\\n])'
    | \#[ \t]*define[ \t]+\w+\(? | \w+ | \n | <<= | >>= | \+\+ | -- | << | >> | && | \|\| | :: | -> | \#\#
    | [-+*/%&|^<>=!]= | \S""",
    re.DOTALL | re.VERBOSE,
)
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "kind", "ctx"}


def case_digests(case: Case, inputs: Tensors) -> dict[str, str]:
    digests = {"inputs": tensors_digest(inputs)}
    if isinstance(case.kernel, LibraryCall):
        return digests | {"launcher": _launch_digest(case.launch, from_numpy, to_numpy)}
    sources = sorted(case.kernel.sources.items())
    return digests | {
        "CUDA source": _digest(part for name, text in sources for part in (name, cuda_form(text))),
        "flags": _digest([case.kernel.name, *case.kernel.flags]),
        "launcher": _launch_digest(case.launch, Harness),
    }


def _launch_digest(launch: partial[Any], *callers: Any) -> str:
    """Of the arguments, and of all our code that the launch, its arguments or its callers can reach."""
    code = [launch.func, *callers]
    arguments = _argument_form([launch.args, launch.keywords], code)
    return _digest([arguments, _code_digest(tuple(Symbol(x.__module__, x.__qualname__) for x in code))])


def _argument_form(value: Any, classes: list[Any]) -> str:
    """A value as text. The classes of the records in it are appended to `classes`."""
    if is_dataclass(value):
        classes.append(type(value))
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_argument_form(value[key], classes)}" for key in sorted(value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_argument_form(item, classes) for item in value) + "]"
    return repr(value)


@cache
def _code_digest(roots: tuple[Symbol, ...]) -> str:
    definitions = reachable_from(roots)
    return _digest(f"{_definition_form(x.symbol)} {sorted(x.uses.items())}" for x in definitions)


@cache
def _definition_form(symbol: Symbol) -> str:
    return _node_form(statements_of(symbol))


def tensors_digest(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name, x in sorted(tensors.items()):
        digest.update(f"{name} {x.dtype.name} {x.shape}".encode())
        digest.update(np.ascontiguousarray(bits(x)).data)
    return digest.hexdigest()


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


@cache
def cuda_form(text: str) -> str:
    """The tokens. A line's end is kept only where it ends a directive."""
    tokens, in_directive = [], False
    for match in _CUDA_TOKEN.finditer(text.replace("\\\n", "")):
        if match["comment"] or (match[0] == "\n" and not in_directive):
            continue
        in_directive = match[0] != "\n" and (in_directive or match[0].startswith("#"))
        tokens.append(re.sub(r"[ \t]+", "", match[0]) if match[0].startswith("#") else match[0])
    return " ".join(tokens)


@in_default_mode
def python_form(text: str) -> str:
    """The syntax tree, spelled alike by every version of Python."""
    return _node_form(ast.parse(text))


def _node_form(node: Any) -> str:
    match node:
        case list():
            return " ".join(filter(None, map(_node_form, node)))
        case ast.Expr(ast.Constant()):  # a docstring
            return ""
        case ast.JoinedStr(values):  # some versions of Python put empty strings among them
            return f"Text({_node_form([x for x in values if getattr(x, 'value', None) != ''])})"
        case ast.Raise():
            return "raise"
        case ast.AST():
            parts = (
                (name, _node_form(value))
                for name, value in ast.iter_fields(node)
                if name not in _IGNORED_FIELDS
            )
            return f"{type(node).__name__}({' '.join(f'{name}={form}' for name, form in parts if form)})"
    return "" if node is None else ascii(node)
