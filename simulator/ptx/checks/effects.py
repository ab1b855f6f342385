"""What differs between runs of a launch that gave its suspect reads different bytes."""

from dataclasses import dataclass, field

import numpy as np

from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.checks.runs import Run, Tensor
from zeroulp.simulator.ptx.checks.unwritten import unpacked


@dataclass
class Effect:
    runs: list[Run] = field(default_factory=list)
    """The last is the one that showed it."""
    failure: Exception | None = None
    """An error that not all runs had."""
    endless: int = 0
    """The actor at a loop that did not end."""
    changed: dict[int, Array] = field(default_factory=dict)
    """For each tensor that they left differently, a flag for each byte."""
    steered: list[int] = field(default_factory=list)
    """The branches and accesses that went different ways."""
    moved: list[int] = field(default_factory=list)
    """Those of them that are accesses to tensors."""

    @property
    def sites(self) -> list[int]:
        """The reads that were given other bytes."""
        return sorted({int(pc) for x in self.runs for pc in np.flatnonzero(x.sites["finding"]["hazard"])})

    def add(self, first: Run, run: Run) -> None:
        """Both are undone."""
        self.runs.append(run)
        self.endless = run.checks.endless
        if str(run.error) != str(first.error) and not self.endless:
            self.failure = first.error or run.error
        if first.error or run.error or self.endless:
            return
        for number, tensor in run.tensors.items():
            if (flags := _differences(first.tensors[number], tensor)) is not None and flags.any():
                self.changed[number] = flags | self.changed.get(number, False)
            tensor.after = None
        differs = run.digests != self.runs[0].digests
        self.steered = sorted({*self.steered, *np.flatnonzero(differs[:, 0]).tolist()})
        self.moved = sorted({*self.moved, *np.flatnonzero(differs[:, 1]).tolist()})


def _differences(one: Tensor, other: Tensor) -> Array | None:
    """Bytes that are still unwritten do not count."""
    if one.after is None and other.after is None:
        return None
    flags: Array = one.result != other.result
    if one.marks is not None and other.marks is not None:
        flags &= ~unpacked(one.marks & other.marks, flags.size)
    return flags
