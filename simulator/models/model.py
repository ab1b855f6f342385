"""What a model states about itself, and a model with its inputs."""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import Selection
from zeroulp.simulator.models.coverage import USERS_OWN, Coverage
from zeroulp.simulator.models.parameters import Parameter, parameters_of
from zeroulp.simulator.models.storage import Storage
from zeroulp.simulator.oracles import Oracle, get_oracle
from zeroulp.simulator.trace import Element, Index, Log, Trace

Tensors = Mapping[str, Array]
Outline = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]
"""Each output's shape and type."""


def outline_of(outputs: Mapping[str, Array]) -> Outline:
    return {name: (x.shape, x.dtype) for name, x in outputs.items()}


@dataclass(frozen=True)
class Part:
    """A group, batch or sequence: some rows of the output, and the whole tensors that they come from."""

    rows: range
    tensors: Tensors = field(default_factory=dict)
    origin: int = 0
    """The row of the output that row 0 of the tensors gives."""


class Plan(Protocol):
    """A model's checked arguments and its steps, as one frozen object. Each family has its own kind."""

    def outline(self) -> Outline: ...

    def trace(self, index: Index) -> Trace:
        """Run the steps on the least problem that gives this element of `out`, and log them."""


Candidates = Sequence[Any] | Callable[["Problem"], Sequence[Any]]
"""Values to try for a parameter, the likeliest first."""


@dataclass(frozen=True)
class Model:
    """A function whose positional arguments are tensors, and whose keyword-only ones are parameters."""

    name: str
    function: Callable[..., Any]
    float64: Callable[..., Array] | None = None
    """The first output without its roundings, from the same arguments."""
    outputs: tuple[str, ...] = ("out",)
    on_request: tuple[str, ...] = ()
    """Further outputs, which the parameter `partials` asks for."""
    hazards: Callable[..., list[str]] = lambda **_: []
    """Warnings about a kernel's known weaknesses, from the same arguments, `oracle` and `predicted`."""
    storage: Storage = field(default_factory=Storage)
    """What lets its tensors be read when they are not in logical form."""
    read_only_with: Mapping[str, str] = field(default_factory=dict)
    """Optional inputs that go unread unless a parameter is given, each with that parameter."""
    family: str | None = None
    """The operator family that gives it hard cases, diagnosis and identify. A user's model has none."""
    plan: Callable[..., Plan] | None = None
    """Checks the same arguments, and computes nothing."""
    searched: Mapping[str, Candidates] = field(default_factory=dict)
    """The parameters that `identify` searches, besides those that choose a tensor core."""
    recipes: Callable[["Problem"], Iterable[Mapping[str, Any]]] = lambda problem: ()
    """Further values for those, which go together: the kernels that a library may pick for the problem."""
    other_names: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").partition("\n")[0]

    @property
    def architectures(self) -> Coverage:
        """Those that its function was `checked` for."""
        return getattr(self.function, "architectures", USERS_OWN)

    @cached_property
    def inputs(self) -> dict[str, bool]:
        """Each input tensor's name, and whether it is required."""
        arguments = inspect.signature(self.function).parameters.values()
        return {p.name: p.default is p.empty for p in arguments if p.kind is p.POSITIONAL_OR_KEYWORD}

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return parameters_of(self.function)

    @property
    def all_outputs(self) -> tuple[str, ...]:
        return self.outputs + self.on_request

    def takes(self, option: str) -> bool:
        return option in inspect.signature(self.function).parameters

    def require_inputs(self, names: Collection[str]) -> None:
        if missing := [name for name, required in self.inputs.items() if required and name not in names]:
            given = ", ".join(list(names)[:8]) or "none"
            raise InputError(
                f"model {self.name} needs the tensor {' and '.join(missing)}; it got {given:.200}"
            )

    @in_default_mode
    def checked_params(self, params: Mapping[str, Any], rules: Mapping[str, Parameter]) -> dict[str, Any]:
        """The values in our spelling, if the rules allow them. None stands for a value that is not given."""
        for name in params:
            if name not in rules:
                known = suggest(name, [*rules, *self.inputs], self.parameters or rules)
                raise InputError(f"model {self.name} has no parameter {name!r:.60}; {known}")
        return {name: rules[name].check(value) for name, value in params.items() if value is not None}

    def bind(self, tensors: Mapping[str, Any], params: Mapping[str, Any]) -> "Problem":
        """Check the parameters, and take the inputs from among tensors that are in logical form."""
        values = self.checked_params(params, self.parameters)
        self.require_inputs(tensors)
        for name, parameter in self.parameters.items():
            if parameter.default is inspect.Parameter.empty and name not in values:
                raise InputError(f"model {self.name} needs the parameter {name}: {parameter.rule}")
        return Problem(self, {x: np.asarray(tensors[x]) for x in self.inputs if x in tensors}, values)


@dataclass(frozen=True)
class Problem:
    """A model with its inputs and parameters."""

    model: Model
    inputs: Mapping[str, Array]
    params: Mapping[str, Any]

    @cached_property
    def plan(self) -> Any:
        """Of the kind that the model's family has, or None."""
        return self.model.plan(**self.inputs, **self.params) if self.model.plan else None

    def with_params(self, **params: Any) -> "Problem":
        return replace(self, params={**self.params, **params})

    @in_default_mode
    def predict(self, oracle: Oracle, rows: Selection = None, cols: Selection = None) -> dict[str, Array]:
        if self.model.family is None:  # there each `chain` would report the whole work as done
            oracle = replace(oracle, on_progress=lambda fraction: None)
        options: dict[str, Any] = {"oracle": oracle} if self.model.takes("oracle") else {}
        if rows is not None or cols is not None:
            if not self.model.takes("rows"):
                raise InputError(f"model {self.model.name} has no rows or columns to choose; leave them out")
            options |= {name: x for name, x in (("rows", rows), ("cols", cols)) if x is not None}
        result = self.model.function(**self.inputs, **self.params, **options)
        values = result if isinstance(result, tuple) else (result,)
        names = getattr(result, "_fields", self.model.outputs)
        if len(values) != len(names) or not all(isinstance(x, np.ndarray) for x in values):
            raise InputError(f"model {self.model.name} must return a NumPy array for {' and '.join(names)}")
        return dict(zip(names, values, strict=True))

    @property
    def has_cheap_outline(self) -> bool:
        return self.model.plan is not None or self.model.takes("rows")

    def outline(self, oracle: str | Oracle = "auto") -> Outline:
        """Check the inputs, and give the outputs' shapes and types. Only a user's model needs an oracle."""
        if self.plan:
            return dict(self.plan.outline())
        oracle = get_oracle(oracle)
        if not self.model.takes("rows"):
            return outline_of(self.predict(oracle))
        no_rows, no_cols = self.predict(oracle, rows=[])["out"], self.predict(oracle, cols=[])["out"]
        return {"out": ((*no_cols.shape[:-1], no_rows.shape[-1]), no_rows.dtype)}

    @in_default_mode
    def trace(self, index: Index) -> Trace:
        """The history of one element of `out`."""
        if self.plan:
            return Trace(*self.plan.trace(index)).with_store()
        if not (self.model.takes("rows") and self.model.takes("oracle")):
            raise InputError(f"model {self.model.name} cannot be traced; it must take rows, cols and oracle")
        *batch, row, col = index
        log = Log.of_product(self.inputs)
        out = self.predict(log.oracle(), [row], [col])["out"]
        return Trace(log.steps, [Element("out", index, out[*batch, 0])]).with_store()


def suggest(wrong: str, candidates: Iterable[str], listed: Iterable[str]) -> str:
    close = [name for name in difflib.get_close_matches(wrong, candidates, 1, 0.75) if name != wrong]
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(listed)}"
