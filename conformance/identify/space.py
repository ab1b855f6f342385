"""A search space holds the recipes that one model could have used on a dump."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from inspect import Parameter
from itertools import product
from typing import Any

from zeroulp.conformance.dumps.capture import Capture, typed_outputs
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.models.model import Model, Problem, outline_of
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import Oracle

Params = Mapping[str, Any]
Spelling = tuple[str, Params]
"""A model's name, and values for the parameters that are searched."""


def _keep_all(recipes: Sequence[Any], capture: Capture, wrong: Array) -> Sequence[Any]:
    return recipes


@dataclass
class SearchSpace:
    capture: Capture
    recipes: Sequence[Hashable]
    """Those not yet ruled out. Equal recipes are the same arithmetic, in any space."""
    spell: Callable[[Any], list[Spelling]]
    """Empty for a recipe that it does not hold."""
    models: list[str]
    searched: list[str]
    screen: Callable[[Sequence[Any], Capture, Array], Sequence[Any]] = _keep_all
    """The recipes that give a capture's bits on a part of `out` with some of the places marked `wrong`."""
    cost: Callable[[Any], float] = lambda recipe: 0.0
    """Of a recipe on the whole capture, in about the time of an FP8 multiply-add."""
    notes: list[str] = field(default_factory=list)
    tie_advice: str = "This dump cannot tell them apart. A larger one may, or one with a float32 output."
    kin: Hashable = None
    """Spaces that have the same read the dump alike and screen alike, so they are searched as one."""

    def __str__(self) -> str:
        return ": ".join(filter(None, (", ".join(self.models), "; ".join(self.searched))))

    def screened(self, capture: Capture, wrong: Array) -> "SearchSpace":
        return replace(self, recipes=self.screen(self.recipes, capture, wrong)) if self.recipes else self

    def joined(self, other: "SearchSpace") -> "SearchSpace":
        return replace(
            self,
            recipes=list(dict.fromkeys([*self.recipes, *other.recipes])),
            spell=lambda recipe: self.spell(recipe) + other.spell(recipe),
            models=self.models + other.models,
        )


def joined(spaces: Iterable[SearchSpace]) -> list[SearchSpace]:
    """With those that are kin made one."""
    by_kin: dict[Hashable, SearchSpace] = {}
    for number, space in enumerate(spaces):
        kin = number if space.kin is None else space.kin
        by_kin[kin] = by_kin[kin].joined(space) if kin in by_kin else space
    return list(by_kin.values())


def grid(axes: Mapping[str, Iterable[Any]], pins: Params) -> list[dict[str, Any]]:
    """Every combination of the axes' values. A pinned axis has just its pin."""
    values = [[pins[name]] if name in pins else list(axis) for name, axis in axes.items()]
    return [dict(zip(axes, combination, strict=True)) for combination in product(*values)]


def choices(model: Model, name: str) -> list[Any]:
    """The values of a parameter that has few, with the default first."""
    rule = model.parameters[name]
    values = (False, True) if rule.kind is bool else rule.choices
    return list(dict.fromkeys(values if rule.default is Parameter.empty else [rule.default, *values]))


def complexity(spelling: Spelling) -> int:
    """How many choices differ from the model's defaults."""
    rules, params = get_model(spelling[0]).parameters, spelling[1]
    return sum(value != rules[name].default for name, value in params.items() if name != "out_dtype")


def respelled(capture: Capture, spelling: Spelling) -> Capture:
    """The capture under another model or other parameters. Those that the model knows carry over."""
    (name, params), problem = spelling, capture.problem
    model = get_model(name)
    known = {key: value for key, value in problem.params.items() if key in model.parameters}
    return replace(capture, problem=Problem(model, problem.inputs, {**known, **params}))


def mismatches(capture: Capture, oracle: Oracle) -> dict[str, Array]:
    """For each output that the capture holds, where its model gives other bits."""
    want = capture.problem.predict(oracle)
    got = typed_outputs(capture, outline_of(want))
    if unknown := got.keys() - want.keys():
        raise InputError(f"{capture.problem.model.name} gives no {min(unknown)}")
    return {name: bits(x) != bits(want[name]) for name, x in got.items()}


def with_typed_outputs(capture: Capture, options: Iterable[Params], oracle: Oracle) -> Capture:
    """Once its model has accepted all the tensors with one of the options."""
    refusals = []
    for params in options:
        checked = replace(capture, problem=capture.problem.with_params(**params))
        try:
            return replace(capture, outputs=typed_outputs(checked, checked.problem.outline(oracle)))
        except InputError as error:
            refusals.append(error)
    raise refusals[0]
