"""What a kernel gave for a case, and the one way to ask for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from zeroulp.conformance.results import Cause, Source, Status
from zeroulp.simulator.errors import KernelError
from zeroulp.simulator.formats import Array, bits

_Case = TypeVar("_Case", contravariant=True)


@dataclass(frozen=True)
class Observation:
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Array]
    origin: dict[str, str]
    defects: list[Cause] = field(default_factory=list)
    """What went wrong that the outputs do not show."""
    params: dict[str, Any] = field(default_factory=dict)
    """What a library chose for itself, as parameters of the model."""
    flags: tuple[str, ...] = ()
    """Those with which a live run compiled a kernel of ours."""
    notes: list[str] = field(default_factory=list)
    """Why a simulation's bits may not be a GPU's."""


@dataclass(eq=False)
class NoObservation(Exception):
    status: Status
    message: str
    causes: list[Cause] = field(default_factory=list)


class BrokenRule(NoObservation):
    """A simulated kernel was stopped. That fails its case, as differing bits would."""

    def __init__(self, error: KernelError) -> None:
        cause = Cause(error.kind, " ".join(str(error).split()), proved=True)
        super().__init__("differs", f"the simulated kernel broke a rule: {error.kind}", [cause])


class Device(Protocol[_Case]):
    """Anything that gives a case's outputs: a GPU, a library, a user's kernel, a recording, the executor."""

    @property
    def source(self) -> Source: ...

    def observe(self, case: _Case) -> Observation:
        """Raises `NoObservation` where the case cannot run, or its recording is of no use."""


def unrepeatable(outputs: Mapping[str, Array], again: Mapping[str, Array]) -> list[Cause]:
    """A defect for each output on which two launches disagree."""
    defects = []
    for name, x in outputs.items():
        if not np.array_equal(bits(x), bits(again[name])):
            count = np.count_nonzero(bits(x) != bits(again[name])) if x.shape == again[name].shape else x.size
            text = f"{name} differs between two launches in {count} elements: unwritten, or a race"
            defects.append(Cause("unrepeatable", text, proved=True))
    return defects
