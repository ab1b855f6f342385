"""A part of a problem's output that stays cheap to compute again, however large the problem."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from typing import Any, ClassVar

import numpy as np

from zeroulp.conformance.inputs import Draws
from zeroulp.simulator.formats import Array, exponents, find_format, widen
from zeroulp.simulator.models.codes import as_format
from zeroulp.simulator.models.model import Problem

SIDE = 256
OPERAND_ELEMENTS = 1 << 21
_RUNS, _MOVES = 8, 131_071


@dataclass(frozen=True)
class Sample:
    """This class takes the whole output."""

    problem: Problem
    originals: Mapping[str, Array]
    """The values before quantisation, under the names of the problem's inputs."""
    index: Any = ...
    """Where the sample lies in the whole output."""
    selection: Mapping[str, Array] = field(default_factory=dict)
    """The `rows` and `cols` that the model is asked for."""
    operands: ClassVar[str] = ""
    """The inputs that may be quantised, if the model adds their products up in float32."""

    def float64(self, **changed: Array) -> Array:
        problem = self.problem
        assert problem.model.float64 is not None
        return problem.model.float64(**{**problem.inputs, **changed}, **problem.params, **self.selection)

    def with_float32_output(self, out_format: str) -> "Sample":
        return replace(self, problem=self.problem.with_params(out_dtype="f32"))

    def unquantised(self, guessed: list[str]) -> Array:
        """The output in float64 from the originals, with a stand-in for each `guessed` operand."""
        return self.float64(**self.originals)


class ProductSample(Sample):
    """Some rows and columns."""

    operands = "ab"

    def with_float32_output(self, out_format: str) -> Sample:
        """A C or a bias is stored like the output."""
        inputs = dict(self.problem.inputs)
        for name in inputs.keys() & {"c", "bias"}:
            if name != "c" or self.problem.params.get("beta"):  # or else c is not read
                x = inputs[name]
                inputs[name] = (as_format(name, x, out_format) if x.dtype.kind in "iu" else x).astype(
                    np.float32
                )
        return replace(self, problem=replace(self.problem, inputs=inputs).with_params(out_dtype="f32"))

    def unquantised(self, guessed: list[str]) -> Array:
        plan = self.problem.plan
        x, changed = plan.tensors if plan else self.problem.inputs, dict(self.originals)
        for name in self.originals:
            if f"scale_{name}" in x:
                changed[f"scale_{name}"] = np.ones_like(x[f"scale_{name}"])
        for name in guessed:
            read = ..., self.selection["rows" if name == "a" else "cols"], slice(None)
            changed[name] = np.zeros(x[name].shape, np.float32)  # rows that are never written take no memory
            changed[name][read] = stand_in(x[name][read], name)
        # A plan takes values of any type in place of codes.
        return np.asarray(plan.float64(**self.selection, **changed) if plan else self.float64(**changed))


def sample_of(problem: Problem, originals: Mapping[str, Array], shape: tuple[int, ...]) -> Sample:
    """`shape` is that of the output."""
    if not problem.model.takes("rows"):
        return Sample(problem, originals)
    operands = (problem.inputs[name] for name in "ab" if name in problem.inputs)
    depth = max([1, *(prod(x.shape[:-2]) * x.shape[-1] for x in operands)])
    rows, cols = (_runs(size, min(max(OPERAND_ELEMENTS // depth, _RUNS), SIDE)) for size in shape[-2:])
    return ProductSample(problem, originals, (..., rows[:, None], cols), {"rows": rows, "cols": cols})


def stand_in(codes: Array, seed: str) -> Array:
    """For the values that codes were made from: each code, moved at random by up to half its step."""
    values, fmt = widen(codes), find_format(codes.dtype)
    step = 1.0 if fmt is None else np.ldexp(1.0, exponents(values, fmt) - fmt.fraction_bits)
    return np.asarray(values + step * np.resize(_moves(seed), codes.shape))


@cache
def _moves(seed: str) -> Array:
    """They repeat after a prime count, so never in step with a tensor's rows."""
    return (Draws(seed).integers((_MOVES,), 0, 255) - 127.5) / 256


def evenly_spaced(size: int, count: int) -> Array:
    """Up to so many of the indices below `size`, with the first and the last."""
    return np.linspace(0, size - 1, min(size, count)).astype(int)


def _runs(size: int, count: int) -> Array:
    """Neighbouring indices in evenly spaced runs, which touch few pages of memory."""
    if size <= count:
        return np.arange(size)
    run = count // _RUNS
    return np.unique(evenly_spaced(size - run + 1, _RUNS)[:, None] + np.arange(run))
