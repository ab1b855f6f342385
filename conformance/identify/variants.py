"""The recipes that a model lists for itself. Each runs through the model."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import product

from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.identify.space import Params, SearchSpace, Spelling, choices, with_typed_outputs
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.models.model import Candidates, Model, Problem
from zeroulp.simulator.models.parameters import parameters_of
from zeroulp.simulator.oracles import Oracle


def searched_in(model: Model) -> Mapping[str, Candidates]:
    """Of a user's model that lists none, all parameters that have few values."""
    if model.family or model.searched:
        return model.searched
    rules = parameters_of(model.function).values()
    few = [x.name for x in rules if (x.choices or x.kind is bool) and x.name not in ("out_dtype", "partials")]
    return {name: choices(model, name) for name in few}


def variants(problem: Problem, pins: Params) -> list[Params]:
    """Every combination of the searched parameters' values. A pinned one has just its pin."""
    found: list[Params] = [{}]
    for name, candidates in searched_in(problem.model).items():
        grown: list[Params] = []
        refusals = []
        for params in found:
            listed = [pins[name]] if name in pins else candidates
            try:
                values = listed(problem.with_params(**params)) if callable(listed) else listed
            except InputError as error:  # the model refuses the choices so far
                refusals.append(error)
            else:
                grown += [{**params, name: value} for value in values]
        if refusals and not grown:
            raise refusals[0]
        found = grown
    return found


def listed_space(
    capture: Capture, pins: Params, oracle: Oracle, cores: Mapping[Hashable, Sequence[Params]] | None = None
) -> SearchSpace:
    """`cores` has, for each distinct tensor core, the parameters that choose it."""
    model = capture.problem.model
    spellings: dict[Hashable, list[Spelling]] = {
        (model.name, core, *params.values()): [(model.name, {**choice, **params}) for choice in choosing]
        for (core, choosing), params in product(
            (cores or {None: [{}]}).items(), variants(capture.problem, pins)
        )
    }
    capture = with_typed_outputs(capture, (names[0][1] for names in spellings.values()), oracle)
    searched = [name for name in searched_in(model) if name not in pins]
    return SearchSpace(capture, list(spellings), spellings.__getitem__, [model.name], searched)
