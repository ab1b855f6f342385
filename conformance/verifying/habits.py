"""What a reference does that can keep it from being exact."""

from dataclasses import dataclass, field

from zeroulp.simulator.ptx.places import Place


@dataclass
class Habits:
    """Each place is the first line that does it."""

    rounds: Place | None = None
    """To a float type, in a way that could not be left out."""
    quantises: bool = False
    """It rounds to whole numbers."""
    uses_codes: Place | None = None
    """It rounds to a float type of 8 bits, and goes on with the result."""
    reads_bits: Place | None = None
    asks_limits: Place | None = None
    """For float64's, which is the type of its inputs, or leaves an epsilon to that type."""
    leaves_torch: bool = False
    """It gives a tensor's values to NumPy."""
    is_random: Place | None = None
    outside_tensors: dict[int, tuple[Place, float]] = field(default_factory=dict)
    """Narrow floats that were no inputs, by address: a line that uses each, and its type's epsilon."""
