"""Shared memory's banks: the cycles in which one warp's load is served, and tiles to try loads on."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.core import swizzle

BANKS, WORD_BYTES = 32, 4
LINE_BYTES = BANKS * WORD_BYTES
Access = Literal["ld4", "ld8", "ld16", "ldmatrix.x1", "ldmatrix.x2", "ldmatrix.x4"]
Along = Literal["row", "column"]

_ACCESSES = {  # how many lanes give an address, and the bytes at each
    "ld4": (32, 4),
    "ld8": (32, 8),
    "ld16": (32, 16),
    "ldmatrix.x1": (8, 16),
    "ldmatrix.x2": (16, 16),
    "ldmatrix.x4": (32, 16),
}


def access_shape(access: str) -> tuple[int, int]:
    """How many lanes give an address, and how many bytes are read at each."""
    if not isinstance(access, str) or access not in _ACCESSES:
        raise InputError(f"access is {access!r:.60}; use one of {', '.join(_ACCESSES)}")
    return _ACCESSES[access]


@dataclass(frozen=True, eq=False)
class BankConflicts:
    """How one load is served. The arrays are [lane, word of that lane]."""

    ways: int
    """The cycles of the slowest phase: 1 means conflict-free."""
    phases: int
    cycles: int
    word: Array
    phase: Array
    cycle: Array

    def __repr__(self) -> str:
        return f"BankConflicts(ways={self.ways}, phases={self.phases}, cycles={self.cycles})"


def bank_conflicts(addresses: ArrayLike, access: Access = "ld4") -> BankConflicts:
    """Count the cycles of one warp's load, from each lane's byte address. Measured on an H100.

    Lanes are served in phases of 128 bytes. Within one, a bank gives one word a cycle, to all who want it.
    """
    lanes, width_bytes = access_shape(access)
    start = _checked(addresses, access)
    phase_lanes = LINE_BYTES // width_bytes
    if not access.startswith("ldmatrix") and _in_pairs(start):
        phase_lanes *= 2
    word = start[:, None] // WORD_BYTES + np.arange(width_bytes // WORD_BYTES)
    phase = np.broadcast_to(np.arange(lanes)[:, None] // phase_lanes, word.shape)

    cycle, lengths = np.empty_like(word), list[int]()
    for first in range(0, lanes, phase_lanes):
        queues: list[list[int]] = [[] for _ in range(BANKS)]
        for (lane, part), wanted in np.ndenumerate(word[first : first + phase_lanes]):
            queue = queues[wanted % BANKS]
            if wanted not in queue:
                queue.append(wanted)
            cycle[first + lane, part] = sum(lengths) + queue.index(wanted)
        lengths.append(max(map(len, queues)))
    return BankConflicts(max(lengths), len(lengths), sum(lengths), word, phase, cycle)


def _in_pairs(start: Array) -> bool:
    """Whether every lane shares its address with lane ^ 1, or every lane with lane ^ 2."""
    lane = np.arange(len(start))
    return any((start == start[lane ^ distance]).all() for distance in (1, 2))


def _checked(addresses: ArrayLike, access: str) -> Array:
    lanes, width_bytes = access_shape(access)
    given = np.array(addresses, dtype=object)
    whole = all(isinstance(x, int | np.integer) and 0 <= x < 1 << 32 for x in given.flat)
    if given.shape not in ((lanes,), (32,)) or not whole:
        raise InputError(f"{access} needs {lanes} addresses, one for each lane, in bytes from 0 to 2^32 - 1")
    start = given[:lanes].astype(np.int64)
    if (misaligned := np.flatnonzero(start % width_bytes)).size:
        raise InputError(
            f"lane {misaligned[0]} reads at byte {start[misaligned[0]]}, but {access} needs multiples of "
            f"{width_bytes}; change the padding or the access"
        )
    return start


@dataclass(frozen=True)
class SharedTile:
    """A row-major tile in shared memory. Rows are padded first, and the finished address is swizzled."""

    rows: int
    row_bytes: int
    padding_bytes: int = 0
    swizzle: int | tuple[int, ...] = 0
    """The hardware's width in bytes, 0 for none, or (bits, base, shift) of an XOR on the byte address."""

    def __post_init__(self) -> None:
        if min(self.rows, self.row_bytes) < 1 or self.padding_bytes < 0:
            raise InputError("rows and columns start at 1, and padding_bytes at 0")
        mode = self.swizzle
        if mode not in (0, 32, 64, 128) and not (
            isinstance(mode, tuple)
            and len(mode) == 3
            and min(mode) >= 0
            and mode[0] <= mode[2]
            and sum(mode) <= 18
        ):
            raise InputError(
                f"swizzle is {mode}, but must be 0, 32, 64 or 128 bytes, or bits,base,shift such as 3,4,3, "
                "with bits at most shift and a sum of at most 18"
            )

    def offsets(self, row: Array, byte: Array) -> Array:
        plain = row * (self.row_bytes + self.padding_bytes) + byte
        if isinstance(self.swizzle, tuple):
            bits, base, shift = self.swizzle
            return np.asarray(plain ^ (plain >> shift & ((1 << bits) - 1) << base))
        if not self.swizzle:
            return np.asarray(plain)
        line, within = np.divmod(plain, self.swizzle)
        return np.asarray(swizzle(self.swizzle, int(line.max()) + 1)(line, within)[0])

    def addresses(self, access: Access, along: Along) -> Array:
        """Each lane's address when lanes go down the first column, or along the first row, then the next."""
        lanes, width_bytes = access_shape(access)
        shape = self.rows, self.row_bytes // width_bytes
        if shape[0] * shape[1] < lanes:
            raise InputError(
                f"{access} reads {lanes} pieces of {width_bytes} bytes, but the tile has "
                f"{shape[0] * shape[1]}; give more rows or columns, or a smaller access"
            )
        row, piece = np.unravel_index(np.arange(lanes), shape, order="C" if along == "row" else "F")
        offsets = self.offsets(row[:, None], piece[:, None] * width_bytes + np.arange(width_bytes))
        if (np.diff(offsets) != 1).any():
            raise InputError(
                f"the swizzle breaks up the {width_bytes} bytes that a lane of {access} reads; "
                "change the swizzle, the padding or the access"
            )
        return offsets[:, 0]
