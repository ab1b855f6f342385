"""The search among the recipes of attention over blocks of keys, which screens them on a few queries."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.families.attention.flash_variants import choices_of
from zeroulp.conformance.identify.space import Params, SearchSpace, Spelling, complexity, respelled
from zeroulp.conformance.identify.variants import listed_space
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits, type_name, widen
from zeroulp.simulator.matrices import narrow
from zeroulp.simulator.models.attention.flash_steps import Flash
from zeroulp.simulator.oracles import Oracle

_SCREENED_QUERIES, _QUERY_BLOCK = 16, 64
_COST_OF_A_CALL, _COST_OF_A_SCORE = 4e7, 1500


class _Recipe(NamedTuple):
    choices: tuple[tuple[str, Any], ...]
    limits: bytes


def flash_spaces(capture: Capture, pins: Params, oracle: Oracle) -> Iterator[SearchSpace]:
    """The models of this family share their recipes."""
    listed, spellings = listed_space(capture, pins, oracle), dict[_Recipe, list[Spelling]]()
    for spelling in sorted((x for key in listed.recipes for x in listed.spell(key)), key=complexity):
        with suppress(InputError):
            problem = respelled(capture, spelling).problem
            recipe = _Recipe(
                tuple(choices_of(problem).items()), problem.plan.limits.astype(np.int64).tobytes()
            )
            spellings.setdefault(recipe, [spelling])
    q, k = (capture.problem.inputs[name] for name in "qk")
    yield replace(
        listed,
        recipes=list(spellings),
        spell=lambda recipe: spellings.get(recipe, []),
        screen=lambda recipes, on, wrong: _screen(recipes, on, wrong, oracle),
        cost=lambda recipe: _COST_OF_A_CALL + _COST_OF_A_SCORE * q[..., 0].size * k.shape[2],
        kin=(_Recipe, q.shape, k.shape),
    )


def _screen(recipes: Sequence[_Recipe], capture: Capture, wrong: Array, oracle: Oracle) -> list[_Recipe]:
    """On the queries with the most mismatches, in one block of one head."""
    (q, k, v), counts = (capture.problem.inputs[name] for name in "qkv"), wrong.sum(axis=3)
    b, h, worst = np.unravel_index(counts.argmax(), counts.shape)
    block = np.arange(q.shape[2])[worst // _QUERY_BLOCK * _QUERY_BLOCK :][:_QUERY_BLOCK]
    rows = block[np.argsort(-counts[b, h, block], kind="stable")[:_SCREENED_QUERIES]]
    got, kv = capture.outputs["out"][b, h, rows], (b, h * k.shape[1] // q.shape[1])
    is_number = ~np.isnan(widen(got))  # a NaN may come from keys that only other queries of the block see

    def fits(recipe: _Recipe) -> bool:
        steps, limits = Flash(form=oracle, **dict(recipe.choices)), np.frombuffer(recipe.limits, np.int64)
        with np.errstate(all="ignore"):
            out = steps.run(q[b, h, rows], k[kv], v[kv], limits[rows]).out
        return bool((bits(narrow(out, type_name(got))) == bits(got))[is_number].all())

    return [*filter(fits, recipes)]
