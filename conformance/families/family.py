"""What the models of one kind of operator share. The engines take it as an argument, and name no model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zeroulp.conformance.diagnosis.replay import Hint, Hypothesis, Subject, Tensors
from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.identify.space import Params, SearchSpace
from zeroulp.conformance.identify.variants import listed_space
from zeroulp.conformance.samples import Sample, sample_of
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.model import Model, Problem
from zeroulp.simulator.oracles import Oracle


class HardCase(NamedTuple):
    name: str
    format: str
    arguments: Callable[[], dict[str, Any]]
    """A model's tensors, and those of its parameters that say what the tensors mean."""


def _listed_spaces(capture: Capture, pins: Params, oracle: Oracle) -> list[SearchSpace]:
    return [listed_space(capture, pins, oracle)]


@dataclass(frozen=True)
class Family:
    """The defaults are what a model gets that has no family."""

    subject: Callable[[Problem, Tensors, Tensors, Oracle], Subject] | None = None
    """Makes a failed comparison ready for replays, from the problem and the outputs got and wanted."""
    hypotheses: Callable[[Any], Iterable[Hypothesis]] = lambda subject: ()
    """The legal variants and the faults to try on such a subject."""
    search_spaces: Callable[[Capture, Params, Oracle], Iterable[SearchSpace]] = _listed_spaces
    """The recipes that a capture's model could have used, given the parameters that the user pinned."""
    core_parameters: tuple[str, ...] = ()
    """Those that choose a tensor core. They are searched in every model that has them."""
    readings: Callable[[Mapping[str, Array], Params], Iterable[Params]] = lambda tensors, known: [{}]
    """The parameters under which `identify` reads a dump's tensors, once for each."""
    sample: Callable[[Problem, Tensors, tuple[int, ...]], Sample] = sample_of
    """The part of an output of this shape whose error is measured, given the operands' originals."""
    hard_cases: Callable[[Model, str | None, Mapping[str, int]], Iterable[HardCase]] | None = None
    """For a scaling, and multiples of the sizes. Without any, a model gets the inputs of our own cases."""
    telltales: Mapping[str, Hint] = field(default_factory=dict)
    """Outputs that its kernels have beyond their models', and what a mismatch in each shows."""
    general_model: Model | None = None
    """The one of which the others are presets."""
