"""The search: prove the simplest recipe on every output, and where it fails, screen the others there."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

from zeroulp.conformance.identify.fits import Fit, Fits
from zeroulp.conformance.identify.space import SearchSpace, Spelling, complexity, mismatches, respelled
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import Oracle

_MOST_RECIPES, _FULLY_SPELLED = 400, 16
_MOST_WORK = 1e11  # spent on recipes that fit, as `SearchSpace.cost` counts it: about 3 seconds of one core
_LEAST_PROOFS = 4


def search(
    spaces: Sequence[SearchSpace],
    oracle: Oracle,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> Fits:
    """The fits among the spaces' recipes. Each is proved by its own model, on every output."""
    left = [replace(space) for space in spaces]
    first: SearchSpace | None = None
    found: list[tuple[Spelling, Hashable]] = []
    total, work, proofs = sum(len(space.recipes) for space in left), 0.0, 0
    while alive := [space for space in left if space.recipes]:
        if proofs >= _MOST_RECIPES or (work > _MOST_WORK and proofs >= _LEAST_PROOFS):
            break
        on_progress(1 - sum(len(space.recipes) for space in alive) / total)
        space = min(alive, key=lambda space: min(map(complexity, space.spell(space.recipes[0]))))
        recipe, space.recipes = space.recipes[0], space.recipes[1:]
        if proved := _prove(space, recipe, oracle, every_name=proofs < _FULLY_SPELLED):
            found += [(_in_full(space, spelling), recipe) for spelling in proved]
            first = first or space
            work, proofs = work + space.cost(recipe) * len({model for model, _ in proved}), proofs + 1

    found.sort(key=lambda entry: complexity(entry[0]))
    numbers = {recipe: number for number, recipe in enumerate(dict.fromkeys(recipe for _, recipe in found))}
    notes = first.capture.notes + first.notes if first else left[0].capture.notes
    if first and len(numbers) > 1:
        notes = [*notes, first.tie_advice]
    return Fits(
        (Fit(model, dict(params), numbers[recipe]) for (model, params), recipe in found),
        [str(space) for space in left],
        notes,
        len({recipe for space in left for recipe in space.recipes} - numbers.keys()),
    )


def _prove(space: SearchSpace, recipe: Hashable, oracle: Oracle, *, every_name: bool) -> list[Spelling]:
    """The recipe's spellings that give every bit. One model's spellings of it stand or fall together."""
    spellings = sorted(filter(partial(_is_modelled, space), space.spell(recipe)), key=complexity)
    proved: list[Spelling] = []
    for model in dict.fromkeys(model for model, _ in spellings):
        own = [spelling for spelling in spellings if spelling[0] == model]
        try:
            wrong = mismatches(respelled(space.capture, own[0]), oracle)
        except InputError:  # the model refuses these parameters for these tensors
            continue
        if not any(x.any() for x in wrong.values()):
            if not every_name:
                return own[:1]
            proved += own
        elif not proved:
            if wrong["out"].any():
                space.recipes = space.screened(space.capture, wrong["out"]).recipes
            break
    return proved


def _is_modelled(space: SearchSpace, spelling: Spelling) -> bool:
    """Some parameters hold on fewer architectures than their model."""
    problem = respelled(space.capture, spelling).problem
    try:
        if "arch" in problem.params:
            problem.model.architectures.check(problem.params)
    except InputError:
        return False
    return True


def _in_full(space: SearchSpace, spelling: Spelling) -> Spelling:
    """With the capture's own parameters, and of those at their defaults only `arch` and `out_dtype`."""
    (model, params), rules = spelling, get_model(spelling[0]).parameters
    given = {**space.capture.problem.params, **params}
    names = [name for name in rules if name in given and name not in ("arch", "out_dtype")]
    shown = ["arch", *(name for name in names if given[name] != rules[name].default), "out_dtype"]
    return model, {name: given[name] for name in shown if name in given and name in rules}
