"""Shared memory's banks: the cycles in which one warp's access is served, and tiles to try accesses on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.accesses import LANES, Access, find_access
from zeroulp.simulator.layouts.core import swizzle

BANKS, WORD_BYTES = 32, 4
LINE_BYTES = BANKS * WORD_BYTES
Along = Literal["row", "column"]
Addresses = Iterable[int | None] | Array


@dataclass(frozen=True, eq=False)
class BankConflicts:
    """How one access is served. The last three arrays are [active lane, word of that lane]."""

    ways: int
    """The cycles of the slowest phase: 1 means conflict-free."""
    phases: int
    cycles: int
    access: Access
    lanes: Array
    """The active ones."""
    addresses: Array
    word: Array
    phase: Array
    cycle: Array

    def __repr__(self) -> str:
        return f"BankConflicts(ways={self.ways}, phases={self.phases}, cycles={self.cycles})"


def bank_conflicts(
    addresses: Addresses, access: str = "ld4", active: Iterable[int] | None = None
) -> BankConflicts:
    """Count the cycles of one warp's load or store, from each lane's byte address. Measured on an H100.

    Lanes are served in phases of 128 bytes. Within one, a bank serves one word a cycle, to all who want it.
    A lane sits out if its address is None or if `active` omits it, and a phase with no lane costs nothing.
    """
    kind = find_access(access)
    lanes, start = _active_lanes(addresses, kind, active)
    words = max(kind.width_bytes // WORD_BYTES, 1)
    phase_lanes = BANKS // words * (2 if kind.may_pair and _in_pairs(lanes, start) else 1)
    word = start[:, None] // WORD_BYTES + np.arange(words)
    _, phase = np.unique(lanes // phase_lanes, return_inverse=True)

    cycle, lengths = np.empty_like(word), list[int]()
    for number in range(phase.max() + 1):
        queues: list[list[int]] = [[] for _ in range(BANKS)]
        for row in np.flatnonzero(phase == number):
            for part, wanted in enumerate(word[row]):
                queue = queues[wanted % BANKS]
                if wanted not in queue:
                    queue.append(wanted)
                cycle[row, part] = sum(lengths) + queue.index(wanted)
        lengths.append(max(map(len, queues)))
    phase = np.broadcast_to(phase[:, None], word.shape)
    return BankConflicts(max(lengths), len(lengths), sum(lengths), kind, lanes, start, word, phase, cycle)


def _in_pairs(lanes: Array, start: Array) -> bool:
    """Whether every lane has the address of lane ^ 1, or every lane that of lane ^ 2, if that takes part."""
    of_lane = dict(zip(lanes.tolist(), start.tolist(), strict=True))
    return any(
        all(of_lane.get(lane ^ distance, address) == address for lane, address in of_lane.items())
        for distance in (1, 2)
    )


def _is_below(value: object, limit: int) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and 0 <= int(value) < limit


def _active_lanes(addresses: Addresses, access: Access, active: Iterable[int] | None) -> tuple[Array, Array]:
    """Their numbers and their addresses."""
    given = np.array(addresses, dtype=object)
    whole = all(x is None or _is_below(x, 1 << 32) for x in given.flat)
    if given.shape not in ((access.lanes,), (LANES,)) or not whole:
        raise InputError(
            f"{access.name} needs {access.lanes} addresses, one for each lane, in bytes from 0 to 2^32 - 1"
        )
    chosen = range(LANES) if active is None else list(active) if isinstance(active, Iterable) else [None]
    if not all(_is_below(lane, LANES) for lane in chosen):
        raise InputError(f"active is {active!r:.60}, but must be a list of lanes from 0 to 31")
    lanes = np.array([lane for lane in range(access.lanes) if lane in chosen and given[lane] is not None])
    if access.moves_matrices and (len(lanes) < access.lanes or len(set(chosen)) < LANES):
        raise InputError(f"the whole warp takes part in {access.name}, so no lane can be inactive")
    if not len(lanes):
        raise InputError("no lane is active; give at least one an address")
    start = given[lanes].astype(np.int64)
    if (misaligned := np.flatnonzero(start % access.width_bytes)).size:
        raise InputError(
            f"lane {lanes[misaligned[0]]} is at byte {start[misaligned[0]]}, but {access.name} needs "
            f"multiples of {access.width_bytes}; change the padding or the access"
        )
    return lanes, start


def lane_addresses(offsets: Array, element_bytes: int, access: Access, along: Along) -> Array:
    """Each lane's address when lanes go down the first column, or along the first row, then the next.

    `offsets` is [row, column], in elements. Each lane takes a piece of a row, or the start of an element.
    """
    run = max(access.width_bytes // element_bytes, 1)
    shape = len(offsets), offsets.shape[1] // run
    if shape[0] * shape[1] < access.lanes:
        raise InputError(
            f"{access.name} takes {access.lanes} pieces of {access.width_bytes} bytes, but the tile has "
            f"{shape[0] * shape[1]}; give more rows or columns, or a smaller access"
        )
    row, piece = np.unravel_index(np.arange(access.lanes), shape, order="C" if along == "row" else "F")
    return piece_addresses(
        offsets[row[:, None], piece[:, None] * run + np.arange(run)], element_bytes, access
    )


def piece_addresses(pieces: Array, element_bytes: int, access: Access) -> Array:
    """Each lane's address, from the offsets of the elements that it moves: [lane, element]."""
    if (np.diff(pieces) != 1).any():
        raise InputError(
            f"the layout breaks up the {access.width_bytes} bytes that a lane of {access.name} moves; "
            "change the swizzle, the size of an element or the access"
        )
    return pieces[:, 0] * element_bytes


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

    def addresses(self, access: str, along: Along) -> Array:
        """See `lane_addresses`."""
        row, byte = np.indices((self.rows, self.row_bytes))
        return lane_addresses(self.offsets(row, byte), 1, find_access(access), along)
