"""The search: prove the simplest recipe on every output, and where it fails, screen the others there."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

from zeroulp.conformance.identify.fits import Fit, Fits
from zeroulp.conformance.identify.space import Family, Spelling, complexity, mismatches, respelled
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import Oracle

_MOST_RECIPES, _FULLY_SPELLED = 400, 16
_MOST_WORK = 1e11  # spent on recipes that fit, as `Family.cost` counts it: about 3 seconds of one core
_LEAST_PROOFS = 4


def search(
    families: Sequence[Family], oracle: Oracle, on_progress: Callable[[float], None] = lambda fraction: None
) -> Fits:
    """The fits among the families' recipes. Each is proved by its own model, on every output."""
    left = [replace(family) for family in families]
    notes: list[str] = []
    found: list[tuple[Spelling, Hashable]] = []
    total, work, proofs = sum(len(family.recipes) for family in left), 0.0, 0
    while alive := [family for family in left if family.recipes]:
        if proofs >= _MOST_RECIPES or (work > _MOST_WORK and proofs >= _LEAST_PROOFS):
            break
        on_progress(1 - sum(len(family.recipes) for family in alive) / total)
        family = min(alive, key=lambda family: min(map(complexity, family.spell(family.recipes[0]))))
        recipe, family.recipes = family.recipes[0], family.recipes[1:]
        if proved := _prove(family, recipe, oracle, every_name=proofs < _FULLY_SPELLED):
            found += [(_in_full(family, spelling), recipe) for spelling in proved]
            notes += [*family.capture.notes, *family.notes] * (not proofs)
            work, proofs = work + family.cost(recipe) * len({model for model, _ in proved}), proofs + 1

    found.sort(key=lambda entry: complexity(entry[0]))
    numbers = {recipe: number for number, recipe in enumerate(dict.fromkeys(recipe for _, recipe in found))}
    return Fits(
        (Fit(model, dict(params), numbers[recipe]) for (model, params), recipe in found),
        [family.searched for family in left],
        notes if found else left[0].capture.notes,
        len({recipe for family in left for recipe in family.recipes} - numbers.keys()),
    )


def _prove(family: Family, recipe: Hashable, oracle: Oracle, *, every_name: bool) -> list[Spelling]:
    """The recipe's spellings that give every bit. One model's spellings of it stand or fall together."""
    spellings = sorted(filter(partial(_is_modelled, family), family.spell(recipe)), key=complexity)
    proved: list[Spelling] = []
    for model in dict.fromkeys(model for model, _ in spellings):
        own = [spelling for spelling in spellings if spelling[0] == model]
        try:
            wrong = mismatches(respelled(family.capture, own[0]), oracle)
        except InputError:  # the model refuses these parameters for these tensors
            continue
        if not any(x.any() for x in wrong.values()):
            if not every_name:
                return own[:1]
            proved += own
        elif not proved:
            if wrong["out"].any():
                family.recipes = family.screened(family.capture, wrong["out"]).recipes
            break
    return proved


def _is_modelled(family: Family, spelling: Spelling) -> bool:
    """Some parameters hold on fewer architectures than their model."""
    problem = respelled(family.capture, spelling).problem
    try:
        if "arch" in problem.params:
            problem.model.architectures.check(problem.params)
    except InputError:
        return False
    return True


def _in_full(family: Family, spelling: Spelling) -> Spelling:
    """With the capture's own parameters, and of those at their defaults only `arch` and `out_dtype`."""
    (model, params), rules = spelling, get_model(spelling[0]).parameters
    given = {**family.capture.problem.params, **params}
    names = [name for name in rules if name in given and name not in ("arch", "out_dtype")]
    shown = ["arch", *(name for name in names if given[name] != rules[name].default), "out_dtype"]
    return model, {name: given[name] for name in shown if name in given and name in rules}
