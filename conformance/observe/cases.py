"""A case: inputs, how to launch a kernel on them, and what the oracle expects."""

import ast
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from zeroulp.conformance.observe.libraries.calls import LibraryCall
from zeroulp.conformance.results import Result
from zeroulp.device.compiler import Kernel
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.core import Layout
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import Oracle

Tensors = Mapping[str, Array]


@dataclass(frozen=True)
class Case:
    name: str
    """suite/case"""
    about: str
    model: str
    kernel: Kernel | LibraryCall
    """One of ours, or a call for which a library picks the kernel."""
    inputs: Callable[[], Tensors]
    launch: partial[Any]
    """Its arguments, and all code that it can reach, are part of a recording's digest. For our kernels it
    is called with a `Harness` and the inputs."""
    predict: Callable[[Tensors, Oracle], Tensors]
    float64: Callable[[Tensors], Array] | None = None
    """The first output without its roundings, where no model gives it."""
    params: Mapping[str, Any] = field(default_factory=dict)
    captured: Callable[[], Tensors] | None = None
    """Outputs that someone else's kernel gave for these inputs. Ours must equal those too."""
    exhaustive: Callable[[Oracle], Iterable[Result]] | None = None
    """Further comparisons, too large to record, that a live run adds."""
    problem: Callable[[Tensors], Problem] | None = None
    """The inputs as a problem of a named model, whose outputs the case's include."""
    tile: Layout | None = None
    """Who holds which element of a tile of the output."""


def from_model(name: str, **params: Any) -> dict[str, Any]:
    """The fields of a case whose oracle is a named model."""
    model = get_model(name)
    return {
        "model": name,
        "params": params,
        "problem": lambda inputs: model.bind(inputs, params),
        "predict": lambda inputs, oracle: model.bind(inputs, params).predict(oracle),
    }


def select(items: Iterable[Any], expression: str | None, kind: str = "case") -> list[Any]:
    """The items whose names match, as with pytest's -k: parts of names, with and, or, not and brackets."""
    items = list(items)
    if not expression or not expression.strip():
        return items
    words: list[str] = []

    def number(match: re.Match[str]) -> str:
        if match[0] in ("and", "or", "not"):
            return match[0]
        words.append(match[0].lower())
        return str(len(words) - 1)

    def holds(node: ast.expr, name: str) -> bool:
        match node:
            case ast.Constant(int(index)):
                return words[index] in name
            case ast.UnaryOp(ast.Not(), operand):
                return not holds(operand, name)
            case ast.BoolOp(operator, operands):
                values = [holds(operand, name) for operand in operands]
                return all(values) if isinstance(operator, ast.And) else any(values)
        raise SyntaxError

    try:
        tree = ast.parse(" ".join(re.sub(r"[^\s()]+", number, expression).split()), mode="eval").body
        chosen = [item for item in items if holds(tree, item.name.lower())]
    except (SyntaxError, RecursionError, MemoryError):
        raise InputError(f"-k {expression!r:.60} is not an expression; try -k 'ragged and not f32'") from None
    if not chosen:
        raise InputError(f"-k {expression!r:.60} matches no {kind}; names look like {items[0].name}")
    return chosen
