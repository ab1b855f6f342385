"""What the models of one kind of operator share. The engines take it as an argument, and name no model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from zeroulp.conformance.diagnosis.engine import KnownFaults
from zeroulp.conformance.identify.of_dump import KnownRecipes
from zeroulp.conformance.samples import Sample, sample_of
from zeroulp.simulator.models.model import Model, Problem, Tensors


class HardCase(NamedTuple):
    name: str
    format: str
    arguments: Callable[[], dict[str, Any]]
    """A model's tensors, and those of its parameters that say what the tensors mean."""


@dataclass(frozen=True, kw_only=True)
class Family(KnownFaults, KnownRecipes):
    """The defaults are what outputs get that have no model."""

    sample: Callable[[Problem, Tensors, tuple[int, ...]], Sample] = sample_of
    """The part of an output of this shape whose error is measured, given the operands' originals."""
    hard_cases: Callable[[Model, str | None, Mapping[str, int]], Iterable[HardCase]] | None = None
    """For a scaling, and multiples of the sizes. Without any, a model gets the inputs of our own cases."""
