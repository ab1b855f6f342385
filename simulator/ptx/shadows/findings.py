"""What a run with shadows is asked to do, and what it finds."""

from dataclasses import dataclass, field
from typing import NamedTuple

from zeroulp.simulator.ptx.places import Place
from zeroulp.simulator.ptx.shadows.constants import Constant

_NUDGE_PLACES = 2
"""A constant may be the rounded product of two that were rounded."""


class Rounding(NamedTuple):
    """The roundings of one line to one format."""

    place: Place
    format: str


@dataclass(frozen=True)
class Setting:
    """What a run's shadows have in them besides the exact arithmetic."""

    kept: Rounding | None = None
    nudged: Constant | None = None
    """It is taken to be larger by as much as its rounding may have changed it."""
    bent: Constant | None = None
    """A polynomial, by its last coefficient, which is taken to be larger by more than its error."""
    bends_replaced: bool = False
    """The same for all that true functions replace, which changes nothing if they do so on every path."""
    shakes_functions: bool = False
    """Each true function that replaces a polynomial is moved by as much as the two may differ."""
    keeps_fractions: bool = False
    """Not even a conversion to a whole number rounds."""
    keeps_overflows: bool = False
    """A value that has become infinite has an infinite shadow."""
    tie_shift: int = 0
    """With 1 or -1, such a conversion or a comparison goes up or down where float64's noise decides."""

    def value_of(self, constant: Constant, meant: float) -> float:
        return meant + (_NUDGE_PLACES * constant.last_place if constant == self.nudged else 0)


@dataclass
class Findings:
    """Each dictionary is in the order in which the run met things."""

    roundings: dict[Rounding, None] = field(default_factory=dict)
    """Those that may have changed a value."""
    constants: dict[Constant, Place] = field(default_factory=dict)
    stored_constants: dict[Constant, Place] = field(default_factory=dict)
    """Those that are stored as plain bits, and so have no shadows."""
    overflows: dict[Place, None] = field(default_factory=dict)
    """Where a value was infinite, and its shadow was not."""
    flips: dict[Place, None] = field(default_factory=dict)
    """Where the shadows would have taken another decision."""
    losses: dict[Place, None] = field(default_factory=dict)
    """Where a value was used in a way that its shadow could not follow."""
    quantisers: dict[Place, None] = field(default_factory=dict)
    """Where a shadow was rounded to a whole number."""
    ties: dict[Place, None] = field(default_factory=dict)
    close_calls: dict[Place, None] = field(default_factory=dict)
    """Where two shadows were compared that differ only by float64's own noise."""
    functions: dict[Place, None] = field(default_factory=dict)
    """Where a true function took a polynomial's place."""
    polynomials: dict[Constant, Place] = field(default_factory=dict)
    """The others, by their last coefficients."""
    has_misfits: bool = False
    """A true function was applied that then did not fit, so the run must be repeated."""
