"""The tables of `ex2` and `rcp` as parabolas, which stay in the CPU's cache as the tables' 32 MiB do not.

They use the squarer of `lg2`. Each is fitted to its measured table, and must give every entry of it.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from zeroulp.simulator.arithmetic.sfu_tables import TABLES, table
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.jit.control import span, when
from zeroulp.simulator.ptx.jit.records import Pointer, on_stack
from zeroulp.simulator.ptx.jit.values import LANES, S32, S64, U16, Number, Value, mask_of, select

_OFFSET_BITS = {"ex2": 17, "rcp": 16}
"""The low bits of a fraction, which run along one parabola."""
_SQUARER_BITS, _GUARD_BITS = 15, 15
_SAMPLE_STEP = 13


class _Parabolas(NamedTuple):
    coefficients: Array
    """A row of constants, one of slopes for the whole fraction, and one of curvatures."""
    at_zero: int
    """The one entry that need lie on no parabola."""


@cache
def _squares() -> Array:
    with np.load(TABLES.with_name("lg2.npz")) as stored:
        squares = np.cumsum(stored["square_steps"], dtype=np.uint16)
    return squares[:: len(squares) >> _SQUARER_BITS].copy()


@cache
def _fitted(name: str) -> _Parabolas:
    results = table(name).reshape(-1, 1 << _OFFSET_BITS[name])
    offsets = np.arange(results.shape[1], dtype=np.int32)
    squares = _squares()[offsets >> _OFFSET_BITS[name] - _SQUARER_BITS].astype(np.int32)
    sample = slice(1, None, _SAMPLE_STEP)
    terms = np.stack([np.ones_like(offsets), offsets, squares], axis=1)[sample]
    fits = np.linalg.pinv(terms) @ (results[:, sample] - results[:, :1]).T
    _, slopes, curvatures = np.rint(fits * 2**_GUARD_BITS).astype(np.int32)
    constants = results[:, 0].astype(np.int64) << _GUARD_BITS
    for number, row in enumerate(results):
        # The terms may wrap, but what is left of them is small.
        rest = (row - row[0] << _GUARD_BITS) - slopes[number] * offsets - curvatures[number] * squares
        rest = rest[number == 0 :]
        assert np.ptp(rest) >> _GUARD_BITS == 0, f"part {number} of the table of {name} is no parabola"
        constants[number] += rest.max()
    constants -= slopes * np.arange(0, results.size, len(offsets))
    return _Parabolas(np.stack([constants, slopes, curvatures]), int(results[0, 0]))


def table_entry(name: str, fractions: Value) -> Value:
    """`table(name)[fractions]`. The arrays are never freed, so their addresses can be constants."""
    parabolas, bits = _fitted(name), _OFFSET_BITS[name]
    constants, slopes, curvatures = (Pointer(x.ctypes.data, S64) for x in parabolas.coefficients)
    squares, room = Pointer(_squares().ctypes.data, U16), on_stack(fractions.view(S32).spread())

    def entry(lane: Number) -> Value:
        number = (fraction := room[lane].code.to(S64)) >> bits
        square = squares[fraction >> bits - _SQUARER_BITS & (1 << _SQUARER_BITS) - 1]
        return constants[number] + slopes[number] * fraction + curvatures[number] * square >> _GUARD_BITS

    with when(is_uniform := mask_of(room.lanes != room[0]) == 0):  # as is a row's divisor
        room.lanes = entry(0)
    for first in span(0, select(is_uniform, 0, LANES), 4):
        for lane in range(4):
            room[first + lane] = entry(first + lane)
    return select(fractions == 0, parabolas.at_zero, room.lanes)
