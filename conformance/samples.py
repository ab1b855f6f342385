"""A part of a problem's output that stays cheap to compute again, however large the problem."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.model import Problem

SIDE = 256
_RUNS = 8
_SEQUENCES = 8
_OPERAND_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Sample:
    problem: Problem
    originals: Mapping[str, Array]
    """The values before quantisation, under the names of the problem's inputs."""
    index: Any = ...
    """Where the sample lies in the whole output."""
    selection: Mapping[str, Array] = field(default_factory=dict)
    """The `rows` and `cols` that the model is asked for."""

    def float64(self, **changed: Array) -> Array:
        problem = self.problem
        assert problem.model.float64 is not None
        return problem.model.float64(**{**problem.inputs, **changed}, **problem.params, **self.selection)


def is_attention(problem: Problem) -> bool:
    return "lengths" in problem.model.inputs


def sample_of(problem: Problem, originals: Mapping[str, Array], shape: tuple[int, ...]) -> Sample:
    """`shape` is that of the output."""
    if is_attention(problem):
        return _sequences_and_heads(problem, originals)
    if not problem.model.takes("rows"):
        return Sample(problem, originals)
    operands = (problem.inputs[name] for name in "ab" if name in problem.inputs)
    depth = max([1, *(prod(x.shape[:-2]) * x.shape[-1] for x in operands)])
    rows, cols = (_runs(size, min(max(_OPERAND_ELEMENTS // depth, _RUNS), SIDE)) for size in shape[-2:])
    return Sample(problem, originals, (..., rows[:, None], cols), {"rows": rows, "cols": cols})


def evenly_spaced(size: int, count: int) -> Array:
    """Up to so many of the indices below `size`, with the first and the last."""
    return np.linspace(0, size - 1, min(size, count)).astype(int)


def _runs(size: int, count: int) -> Array:
    """Neighbouring indices in evenly spaced runs, which touch few pages of memory."""
    if size <= count:
        return np.arange(size)
    run = count // _RUNS
    return np.unique(evenly_spaced(size - run + 1, _RUNS)[:, None] + np.arange(run))


def _sequences_and_heads(problem: Problem, originals: Mapping[str, Array]) -> Sample:
    q, k, lengths = (np.asarray(problem.inputs[name]) for name in ("q", "k", "lengths"))
    sequences = evenly_spaced(len(q), _SEQUENCES)
    tokens = np.flatnonzero(np.repeat(np.isin(np.arange(len(q)), sequences), lengths.astype(np.intp)))
    kv_heads = evenly_spaced(k.shape[1], max(_OPERAND_ELEMENTS // max(len(tokens) * k.shape[2], 1), 1))
    heads = np.arange(q.shape[1]).reshape(k.shape[1], -1)[kv_heads].ravel()
    of_queries, of_cache = np.ix_(sequences, heads), np.ix_(tokens, kv_heads)
    parts: dict[str, Any] = {"q": of_queries, "lengths": sequences}
    inputs = {name: x[parts.get(name, of_cache)] for name, x in problem.inputs.items()}
    originals = {name: x[of_cache] for name, x in originals.items()}
    return Sample(replace(problem, inputs=inputs), originals, of_queries)
