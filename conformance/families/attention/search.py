"""The search among decode attention's recipes, which screens them on one head."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.families.attention.decode import cache_names
from zeroulp.conformance.identify.space import Params, SearchSpace, mismatches, respelled
from zeroulp.conformance.identify.variants import listed_space
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.model import Tensors
from zeroulp.simulator.oracles import Oracle

_COST_OF_A_CALL = 4e7


def cache_readings(tensors: Tensors, known: Params) -> list[Params]:
    """A cache of bytes is read in each format that it could have."""
    if "kv_format" in known or "k" not in tensors or tensors["k"].dtype != np.uint8:
        return [{}]
    return [{"kv_format": name} for name in ("u4", "u8", "e4m3", "e2m1")]


def decode_spaces(capture: Capture, pins: Params, oracle: Oracle) -> Iterator[SearchSpace]:
    partials = [x for name, x in capture.outputs.items() if name != "out" and x.ndim > 2]
    space = listed_space(capture, {"splits": partials[0].shape[2], **pins} if partials else pins, oracle)
    q, k = (capture.problem.inputs[name] for name in "qk")
    yield _screened_by_head(space, 400 * k.size * q.shape[1] / k.shape[1], oracle)


def _screened_by_head(space: SearchSpace, cost: float, oracle: Oracle) -> SearchSpace:
    def screen(recipes: Sequence[Hashable], capture: Capture, wrong: Array) -> list[Hashable]:
        # The head with the most mismatches tells the most.
        worst = np.unravel_index(wrong.reshape(*wrong.shape[:2], -1).sum(axis=2).argmax(), wrong.shape[:2])
        b, h = map(int, worst)
        inputs, at = capture.problem.inputs, np.s_[b, None, h, None]
        kv_head = h * inputs["k"].shape[1] // inputs["q"].shape[1]
        problem = replace(
            capture.problem, inputs={"q": inputs["q"][at], **_one_cache_head(inputs, b, kv_head)}
        )
        head = Capture(problem, {"out": capture.outputs["out"][at]})
        return [x for x in recipes if not mismatches(respelled(head, space.spell(x)[0]), oracle)["out"].any()]

    return replace(space, screen=screen, cost=lambda recipe: _COST_OF_A_CALL + cost)


def _one_cache_head(inputs: Tensors, sequence: int, kv_head: int) -> Tensors:
    lengths = inputs["lengths"]
    tokens = slice(int(lengths[:sequence].sum()), int(lengths[: sequence + 1].sum()))
    cache = {name: inputs[name][tokens, kv_head, None] for name in cache_names(inputs)}
    return cache | {"lengths": lengths[[sequence]]}
