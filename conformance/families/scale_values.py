"""Wrong values that a scale can take in any operator: each a kind, words to follow "scales", and a change."""

from collections.abc import Callable
from functools import partial

import numpy as np

from zeroulp.conformance.diagnosis.kinds import Kind
from zeroulp.conformance.diagnosis.stores import through
from zeroulp.simulator.formats import Array

ValueFaults = tuple[tuple[Kind, str, Callable[[Array], Array]], ...]


def _power_of_two(whole: Callable[[Array], Array], scales: Array) -> Array:
    exponents = whole(np.log2(np.abs(scales), dtype=np.float64))
    return np.asarray(np.copysign(np.exp2(exponents), scales), np.float32)


POWERS_OF_TWO: ValueFaults = (
    ("scale_power_of_two", "are rounded up to a power of two", partial(_power_of_two, np.ceil)),
    ("scale_power_of_two", "are rounded down to a power of two", partial(_power_of_two, np.floor)),
    ("scale_power_of_two", "are rounded to the nearest power of two", partial(_power_of_two, np.rint)),
)
STORED_FAULTS: ValueFaults = (
    ("scale_misuse", "are inverted", np.reciprocal),
    *POWERS_OF_TWO,
    ("double_rounding", "are rounded to bf16", partial(through, name="bf16")),
    ("double_rounding", "are rounded to f16", partial(through, name="f16")),
)
"""Those that a kernel can have when it writes scales, as well as when it reads them."""
VALUE_FAULTS: ValueFaults = (
    ("scale_misuse", "are ignored", np.ones_like),
    ("scale_misuse", "are applied twice", np.square),
    *STORED_FAULTS,
)
