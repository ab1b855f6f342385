"""What one pass over an output tells of it. That settles the usual one, which is finite and right."""

from functools import cache
from typing import NamedTuple

import numpy as np

from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.jit.control import Variable, give, span
from zeroulp.simulator.ptx.jit.records import Pointer, load
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import F64, LANES, Value, mask_of, maximum
from zeroulp.simulator.ptx.shadows.notes import Element
from zeroulp.simulator.ptx.shadows.planes import element_of


class Survey(NamedTuple):
    largest_want: float
    largest_error: float
    largest_gap: float
    want_squares: float
    error_squares: float
    visible_gaps: float
    """How many are above the given part of their reference."""


_MAXIMA = 3


@cache
def _surveyor(element: Element, poison: int, visible: float) -> Routine:
    def survey(want: Value, shadow: Value, plain: Value, got: Value, count: Value, results: Value) -> None:
        """Adds to each lane of the results. Gives 1 if anything is not finite, or is the poison."""
        rooms = [Pointer(results + 8 * LANES * i, F64) for i in range(len(Survey._fields))]
        totals, odd = [Variable(x.lanes) for x in rooms], Variable(0)
        for i in span(0, count, LANES):
            wanted, meant = (load(x + 8 * i, F64, LANES) for x in (want, shadow))
            codes = [load(x + element.type.size * i, element.type.unsigned, LANES) for x in (plain, got)]
            checked, given = map(element.decoded, codes)
            size, error, gap = abs(wanted), abs(given - meant), abs(meant - wanted)
            odd.now |= mask_of(~(error + gap + abs(checked) < np.inf) | (codes[1] == poison))
            is_visible = (gap > size * visible).to(F64)
            for number, x in enumerate((size, error, gap, size * size, error * error, is_visible)):
                total = totals[number]
                total.now = maximum(x, total.now) if number < _MAXIMA else total.now + x
        for room, total in zip(rooms, totals, strict=True):
            room.lanes = total.now
        give(odd.now != 0)

    return Routine(survey)


def survey_of(
    want: Array, shadow: Array, plain: Array, got: Array, poison: int, visible: float
) -> Survey | None:
    """None unless they are finite floats in C's order, and no element of `got` is filled with the poison."""
    arrays, element = (want, shadow, plain, got), element_of(got)
    if not element or plain.dtype != got.dtype or not want.dtype == shadow.dtype == np.float64:
        return None
    if not all(x.flags.c_contiguous and x.shape == got.shape for x in arrays):
        return None
    survey = _surveyor(element, int.from_bytes(bytes([poison]) * got.itemsize), visible).from_python()
    results, whole = np.zeros((len(Survey._fields), LANES)), got.size & -LANES
    tails = [np.concatenate([x.reshape(-1)[whole:], np.zeros(LANES, x.dtype)]) for x in arrays]
    for parts, count in ((arrays, whole), (tails, LANES)):
        if survey(*(x.ctypes.data for x in parts), count, results.ctypes.data):
            return None
    return Survey(*results[:_MAXIMA].max(axis=1).tolist(), *results[_MAXIMA:].sum(axis=1).tolist())


def is_widened(narrow: Array, wide: Array) -> bool:
    """Whether it is quickly seen that a float64 array has the values of a narrower one."""
    found = survey_of(wide, wide, narrow, narrow, 0xFF, 1)
    return bool(found and found.largest_error == 0)
