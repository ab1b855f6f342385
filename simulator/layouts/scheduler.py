"""The v5 tile scheduler: which block of which cluster takes which tile, in what order."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import ceil_div, group_bounds

_BAND_THRESHOLDS = (2, 3, 6, 12, 24)


class Schedule(NamedTuple):
    """Each field is [ticket, block of the cluster]. Coordinates in an empty group mean nothing."""

    group: Array
    row: Array
    """The tile's first row, counted within its group."""
    column: Array
    block_has_work: Array
    cluster_has_work: Array


def v5_schedule(
    m: int,
    n: int,
    offsets: Sequence[int] | Array | None = None,
    *,
    multicast_a: int = 1,
    multicast_b: int = 1,
    swizzle: int = 0,
    raster: Literal["row", "column"] | None = None,
    tile_m: int = 128,
    tile_n: int = 96,
) -> Schedule:
    """Work as numbered tickets, one for each cluster.

    The row raster walks bands of up to 2^swizzle row tiles, across each band first; the column raster does
    the same with column tiles. By default dense problems use the first and grouped ones the second.
    Partners in a cluster are half a matrix apart.
    """
    raster = raster or ("row" if offsets is None else "column")
    if (
        min(m, n, multicast_a, multicast_b, tile_m, tile_n) < 1
        or swizzle < 0
        or raster not in ("row", "column")
    ):
        raise InputError("sizes and multicasts start at 1, swizzle at 0, and raster is 'row' or 'column'")
    bounds = np.array([0, m]) if offsets is None else group_bounds(offsets, len(offsets) - 1, m)
    by_rows, cluster_rows = raster == "row", tile_m * multicast_b
    banded_tiles = ceil_div(m, tile_m) if by_rows else ceil_div(n, tile_n)
    band = 1 << min(swizzle, sum(banded_tiles >= threshold for threshold in _BAND_THRESHOLDS))
    across = ceil_div(n, tile_n * multicast_a)

    # Tickets come in runs: a band of rows, or a row of bands. A group's first ticket depends on its own
    # offset alone, at the price of up to one idle run for each group.
    run_rows = cluster_rows * band if by_rows else cluster_rows
    run_tickets = across * band if by_rows else ceil_div(across, band) * band
    first_run = bounds // run_rows + np.arange(len(bounds)) if offsets is not None else -(-bounds // run_rows)
    first_ticket = first_run * run_tickets

    ticket = np.arange(first_ticket[-1])[:, None]
    group = np.searchsorted(first_ticket, ticket, side="right") - 1
    rows = np.diff(bounds)[group]
    down = -(-rows // cluster_rows)
    which_band, rest = np.divmod(
        ticket - first_ticket[group], band * (across if by_rows else np.maximum(down, 1))
    )
    in_band, step = which_band * band + rest % band, rest // band
    i, j = (in_band, step) if by_rows else (step, in_band)

    y, x = np.divmod(np.arange(multicast_a * multicast_b), multicast_b)
    row, column = (i + x * down) * tile_m, (j + y * across) * tile_n
    cluster_has_work = (i < down) & (j < across)
    block_has_work = cluster_has_work & (row < rows) & (column < n)
    return Schedule(*np.broadcast_arrays(group, row, column, block_has_work, cluster_has_work))
