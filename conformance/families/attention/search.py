"""The search among attention's recipes, which screens them on one head."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.identify.space import Params, SearchSpace, mismatches, respelled
from zeroulp.conformance.identify.variants import listed_space
from zeroulp.simulator.formats import Array
from zeroulp.simulator.oracles import Oracle

_COST_OF_A_CALL = 4e7


def cache_readings(tensors: Mapping[str, Array], known: Params) -> list[Params]:
    """A cache of bytes is read in each format that it could have."""
    if "kv_format" in known or "k" not in tensors or tensors["k"].dtype != np.uint8:
        return [{}]
    return [{"kv_format": name} for name in ("u4", "u8", "e4m3", "e2m1")]


def decode_spaces(capture: Capture, pins: Params, oracle: Oracle) -> Iterator[SearchSpace]:
    partials = [x for name, x in capture.outputs.items() if name != "out" and x.ndim > 2]
    space = listed_space(capture, {"splits": partials[0].shape[2], **pins} if partials else pins, oracle)
    q, k = (capture.problem.inputs[name] for name in "qk")
    yield _screened_by_head(space, _one_cache_head, 400 * k.size * q.shape[1] / k.shape[1], oracle)


def flash_spaces(capture: Capture, pins: Params, oracle: Oracle) -> Iterator[SearchSpace]:
    space = listed_space(capture, pins, oracle)
    q, k = (capture.problem.inputs[name] for name in "qk")
    yield _screened_by_head(space, _one_flash_head, 12 * q.size * k.shape[2], oracle)


def _screened_by_head(
    space: SearchSpace, one_head: Callable[[Capture, int, int], Capture], cost: float, oracle: Oracle
) -> SearchSpace:
    def screen(recipes: Sequence[Hashable], capture: Capture, wrong: Array) -> list[Hashable]:
        # The head with the most mismatches tells the most.
        worst = np.unravel_index(wrong.reshape(*wrong.shape[:2], -1).sum(axis=2).argmax(), wrong.shape[:2])
        head = one_head(capture, *map(int, worst))
        return [x for x in recipes if not mismatches(respelled(head, space.spell(x)[0]), oracle)["out"].any()]

    return replace(space, screen=screen, cost=lambda recipe: _COST_OF_A_CALL + cost)


def _one_cache_head(capture: Capture, sequence: int, head: int) -> Capture:
    inputs = capture.problem.inputs
    lengths, kv_head = inputs["lengths"], head * inputs["k"].shape[1] // inputs["q"].shape[1]
    tokens = slice(int(lengths[:sequence].sum()), int(lengths[: sequence + 1].sum()))
    return _part(
        capture, np.s_[sequence, None, head, None], np.s_[tokens, kv_head, None], lengths=lengths[[sequence]]
    )


def _one_flash_head(capture: Capture, batch: int, head: int) -> Capture:
    inputs = capture.problem.inputs
    kv_head = head * inputs["k"].shape[1] // inputs["q"].shape[1]
    return _part(capture, np.s_[batch, None, head, None], np.s_[batch, None, kv_head, None])


def _part(capture: Capture, of_queries: Any, of_keys: Any, **whole: Array) -> Capture:
    inputs = capture.problem.inputs
    parts = {
        name: x[of_queries if name == "q" else of_keys] for name, x in inputs.items() if name not in whole
    }
    problem = replace(capture.problem, inputs={**parts, **whole})
    return Capture(problem, {"out": capture.outputs["out"][of_queries]})
