"""Some sequences and heads of decode attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from zeroulp.conformance.samples import OPERAND_ELEMENTS, Sample, evenly_spaced, stand_in
from zeroulp.simulator.formats import Array, round_to, type_name, widen
from zeroulp.simulator.models.codes import as_format
from zeroulp.simulator.models.model import Problem

_SEQUENCES = 8


class CacheSample(Sample):
    operands = "kv"

    def unquantised(self, guessed: list[str]) -> Array:
        problem = self.problem
        x = problem.inputs
        kv_format = problem.params.get("kv_format") or type_name(x["k"])
        cache = {**{name: as_format(name, x[name], kv_format) for name in "kv"}, **self.originals}
        for name in guessed:
            scale, zero = (widen(x[f"{name}_{part}"])[..., None] for part in ("scale", "zero"))
            cache[name] = stand_in(cache[name], name) * scale + zero
        plain = {name: round_to(values, type_name(x["q"])) for name, values in cache.items()}
        unquantised = replace(problem, inputs={"q": x["q"], "lengths": x["lengths"], **plain})
        return replace(self, problem=unquantised.with_params(kv_format=None)).float64()


def cache_sample(problem: Problem, originals: Mapping[str, Array], shape: tuple[int, ...]) -> Sample:
    q, k, lengths = (np.asarray(problem.inputs[name]) for name in ("q", "k", "lengths"))
    sequences = evenly_spaced(len(q), _SEQUENCES)
    tokens = np.flatnonzero(np.repeat(np.isin(np.arange(len(q)), sequences), lengths.astype(np.intp)))
    kv_heads = evenly_spaced(k.shape[1], max(OPERAND_ELEMENTS // max(len(tokens) * k.shape[2], 1), 1))
    heads = np.arange(q.shape[1]).reshape(k.shape[1], -1)[kv_heads].ravel()
    of_queries, of_cache = np.ix_(sequences, heads), np.ix_(tokens, kv_heads)
    parts: dict[str, Any] = {"q": of_queries, "lengths": sequences}
    inputs = {name: x[parts.get(name, of_cache)] for name, x in problem.inputs.items()}
    originals = {name: x[of_cache] for name, x in originals.items()}
    return CacheSample(replace(problem, inputs=inputs), originals, of_queries)
