"""Digests of all that decides a case's outputs: not comments, white space, annotations or messages."""

import ast
import hashlib
import importlib.util
import inspect
import re
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.conformance.cases import Case, Tensors
from zeroulp.conformance.harness import Harness
from zeroulp.conformance.libraries.trials import Trial
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import bits

_CUDA_TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/) | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\\n])'
    | \#[ \t]*define[ \t]+\w+\(? | \w+ | \n | <<= | >>= | \+\+ | -- | << | >> | && | \|\| | :: | -> | \#\#
    | [-+*/%&|^<>=!]= | \S""",
    re.DOTALL | re.VERBOSE,
)
_TRITON_KERNEL = "zeroulp.conformance.libraries.triton_kernel"
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "kind", "ctx"}


def case_digests(case: Case, inputs: Tensors) -> dict[str, str]:
    settings = [python_form(inspect.getsource(case.launch.func)), _setting_form(case.launch.keywords)]
    if isinstance(case.kernel, Trial):
        modules = [case.launcher.__name__, *[_TRITON_KERNEL] * (case.model == "triton.dot")]
        return {
            "inputs": tensors_digest(inputs),
            "launcher": _digest([*map(_module_form, modules), *settings]),
        }
    sources = sorted(case.kernel.sources.items())
    modules = sorted({*_device_modules(case.launcher.__name__), Harness.__module__})
    launcher = [_module_form(name) for name in modules]
    return {
        "inputs": tensors_digest(inputs),
        "CUDA source": _digest(part for name, text in sources for part in (name, cuda_form(text))),
        "flags": _digest([case.kernel.name, *case.kernel.flags]),
        "launcher": _digest(launcher + settings),
    }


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


def _setting_form(value: Any) -> str:
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_setting_form(value[key])}" for key in sorted(value)) + "}"
    return repr(value)


@cache
def _source(module: str) -> str:
    spec = importlib.util.find_spec(module)
    assert spec is not None
    return Path(str(spec.origin)).read_text(encoding="utf-8")


@cache
def _module_form(module: str) -> str:
    return python_form(_source(module))


@cache
def _device_modules(module: str) -> frozenset[str]:
    """The module, and those of the device package that it imports, directly or not."""
    found = {module}
    for node in ast.walk(ast.parse(_source(module))):
        match node:
            case ast.ImportFrom("zeroulp.device", aliases):
                names = [f"zeroulp.device.{alias.name}" for alias in aliases]
            case ast.ImportFrom(str(name)):
                names = [name]
            case ast.Import(aliases):
                names = [alias.name for alias in aliases]
            case _:
                continue
        found.update(*(_device_modules(name) for name in names if name.startswith("zeroulp.device.")))
    return frozenset(found)
