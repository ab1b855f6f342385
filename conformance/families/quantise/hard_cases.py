"""Hard cases for quantisers. Users' recordings hold digests of these inputs, so they must never change."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product

import numpy as np

from zeroulp.conformance.families.family import HardCase
from zeroulp.conformance.families.multiples import multiples_of, rounded_up
from zeroulp.conformance.inputs import Draws, Shape, special_values
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import FORMATS, Array, Format, round_to
from zeroulp.simulator.models.model import Model

_SHORTEST_BLOCK = 16


def _ordinary(draws: Draws, shape: Shape, fmt: Format) -> Array:
    return round_to(draws.fine_bell(shape), fmt)


def _outliers(draws: Draws, shape: Shape, fmt: Format) -> Array:
    """Each row has its own size, and its largest value in another column, so that every lane must be seen."""
    x, rows = np.ldexp(draws.bell(shape), draws.integers((shape[0], 1), -6, 4)), np.arange(shape[0])
    x[rows, (-1 - rows) % shape[1]] *= 64
    return round_to(x, fmt)


def _thresholds(draws: Draws, shape: Shape, fmt: Format) -> Array:
    """Largest magnitudes at and beside the values where an MX rule steps up, over values that are ties."""
    steps = np.array([1, 1.5, 1.75, 1.875, 1.9375])[draws.integers((shape[0], 1), 0, 4)]
    tops = steps + np.ldexp(draws.integers(steps.shape, -1, 1), -fmt.fraction_bits)
    x = draws.integers(shape, -63, 63) / 64
    x[:, ::_SHORTEST_BLOCK] = tops
    return round_to(np.ldexp(x, draws.integers(steps.shape, -4, 8)), fmt)


def _tiny(draws: Draws, shape: Shape, fmt: Format) -> Array:
    """Rows of zeros, and rows from the least subnormal up through every floor."""
    exponents = np.linspace(fmt.min_exponent - fmt.fraction_bits, -6, shape[0]).astype(int)[:, None]
    return round_to(np.ldexp(draws.bell(shape), exponents) * (np.arange(shape[0])[:, None] % 8 > 0), fmt)


def _special(draws: Draws, shape: Shape, fmt: Format) -> Array:
    return draws.sprinkle(_ordinary(draws, shape, fmt), special_values(fmt), 96)


_Values = Callable[[Draws, Shape, Format], Array]
_CASES: dict[str, tuple[_Values, Shape]] = {
    "ordinary": (_ordinary, (256, 512)),
    "token": (_ordinary, (1, 4096)),
    "ragged": (_ordinary, (131, 200)),
    "outliers": (_outliers, (128, 256)),
    "thresholds": (_thresholds, (128, 128)),
    "tiny": (_tiny, (128, 128)),
    "special": (_special, (128, 256)),
}


def _arguments(name: str, fmt: str, multiples: Shape) -> dict[str, Array]:
    values, shape = _CASES[name]
    return {"x": values(Draws((name, fmt)), rounded_up(shape, multiples), FORMATS[fmt])}


def hard_cases(model: Model, scaling: str | None, multiple_of: Mapping[str, int]) -> Iterator[HardCase]:
    """x is [m, k], and is grown to fit `multiple_of`."""
    if scaling:
        raise InputError(f"scaling is for matrix products; give {model.name} its block when you check it")
    multiples = multiples_of(multiple_of, "mk")
    for fmt, name in product(model.storage.formats["x"], _CASES):
        yield HardCase(f"{name}_{fmt}", fmt, partial(_arguments, name, fmt, multiples))


def tiled_cases(model: Model, scaling: str | None, multiple_of: Mapping[str, int]) -> Iterator[HardCase]:
    """For a model that otherwise gets the inputs of our own kernel's cases."""
    if multiple_of:
        yield from hard_cases(model, scaling, multiple_of)
