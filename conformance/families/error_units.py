"""What one rounding, and one sum in any order, can lose. The families' bounds are built from these."""

import numpy as np

from zeroulp.simulator.formats import Array, Format

FLOAT32_CUT = 2.0**-23
"""The relative error of a float32 that is cut toward zero, which is twice that of one rounded to nearest."""
FLUSHED = 2.0**-126
"""What an operation can lose to underflow in float32, even if it flushes."""
OVERFLOW = 2.0**127


def relative_error(fmt: Format) -> float:
    """Of rounding a normal value to nearest."""
    return 2.0 ** -(fmt.fraction_bits + 1)


def subnormal_error(fmt: Format) -> float:
    """Of rounding a smaller one. With float32's exponents it may be flushed."""
    return max(2.0**fmt.min_exponent * relative_error(fmt), FLUSHED)


def sum_error(terms: int) -> float:
    """Of a float32 sum in any order, relative to the largest term or partial sum.

    A tensor core's step cuts each of its p products, the accumulator and the new sum, each by less than
    `FLOAT32_CUT` of the largest. With p ≥ 4 that is at most 1.5 cuts for a term. Rounded multiplications and
    additions lose less. 16 more are for a step that is not full, and for scales. As the partial sums hold
    the error too, e ≤ n·u·(1 + e), and so e ≤ n·u / (1 − n·u).
    """
    loss = (1.5 * terms + 16) * FLOAT32_CUT
    return loss / (1 - loss) if loss < 1 else np.inf


def as_aligned(values: Array, fmt: Format | None) -> Array:
    """The values as large as a tensor core takes them to be: a subnormal has the least normal exponent."""
    if fmt is None or not fmt.exponent_bits:
        return values
    return np.asarray(np.sign(values) * np.maximum(np.abs(values), 2.0**fmt.min_exponent))
