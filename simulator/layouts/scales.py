"""Block scales as Blackwell's tensor cores take them: in tiles of 128 rows by 4 columns."""

from typing import TypeVar

import numpy as np

from zeroulp.simulator.formats import Array

_Index = TypeVar("_Index", int, Array)
TILE_ROWS, TILE_COLS = 128, 4


def padded_128x4(rows: int, cols: int) -> tuple[int, int]:
    return rows + -rows % TILE_ROWS, cols + -cols % TILE_COLS


def offset_128x4(row: _Index, col: _Index, cols: int) -> _Index:
    """Where scale (row, col) of a matrix with `cols` columns lies. A tile is 32 lines of 16 scales."""
    tile = row // TILE_ROWS * -(-cols // TILE_COLS) + col // TILE_COLS
    offset: _Index = 512 * tile + 16 * (row % 32) + 4 * (row % TILE_ROWS // 32) + col % TILE_COLS
    return offset


def _offsets(rows: int, cols: int) -> Array:
    return np.asarray(offset_128x4(np.arange(rows)[:, None], np.arange(cols), cols))


def to_128x4(scales: Array) -> Array:
    """A matrix of scales as one run, padded with zero bytes."""
    rows, cols = padded_128x4(*scales.shape)
    stored = np.zeros(rows * cols, scales.dtype)
    stored[_offsets(*scales.shape)] = scales
    return stored


def from_128x4(stored: Array, rows: int, cols: int) -> Array:
    return np.asarray(stored.reshape(-1)[_offsets(rows, cols)])
