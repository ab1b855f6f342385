"""What a kernel reads past the end of K, and the sign that it leaves where that memory is unknown."""

import numpy as np

from zeroulp.simulator.formats import Array, bits

_SPARE_ROWS = 8
_FEWEST_COLUMNS = 8
_MOST_RESIDUAL = 0.05


def past_row_ends(x: Array, rows: Array, count: int) -> Array:
    """The elements that follow these rows in memory: those of the next rows, and past the last row zeros."""
    row, column = np.divmod((rows[:, None] + 1) * x.shape[1] + np.arange(count), x.shape[1])
    return np.asarray((bits(x)[row % len(x), column] * (row < len(x))).view(x.dtype))


def are_products_of(errors: Array, a: Array) -> bool:
    """Whether the errors are `a` times some matrix, on enough rows for that to be no accident."""
    rows, depth = a.shape
    if rows < depth + _SPARE_ROWS or errors.shape[1] < _FEWEST_COLUMNS:
        return False
    if not (np.isfinite(errors).all() and np.isfinite(a).all()):
        return False
    factor, _, rank, _ = np.linalg.lstsq(a, errors)
    return bool(
        rank == depth and np.linalg.norm(errors - a @ factor) < _MOST_RESIDUAL * np.linalg.norm(errors)
    )
