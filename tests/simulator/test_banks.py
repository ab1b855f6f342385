from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from zeroulp.simulator import InputError, bank_conflicts
from zeroulp.simulator.layouts.banks import Access, SharedTile

LANE = np.arange(32)


@pytest.mark.parametrize("access", get_args(Access))
def test_counts_are_the_cycles_that_an_h100_took(access):
    """Each row is 32 addresses of benchmarks/bank_conflicts.py, and its measured cycles, rounded."""
    with np.load(Path(__file__).parents[1] / "data" / "bank_cycles.npz") as file:
        rows = file[access]
    assert len(set(rows[:, 32])) > 4
    assert [bank_conflicts(row[:32], access).cycles for row in rows] == rows[:, 32].tolist()


@pytest.mark.parametrize(
    ("tile", "ways"),
    [
        (SharedTile(16, 128), 8),
        (SharedTile(16, 128, swizzle=64), 2),
        (SharedTile(16, 128, swizzle=128), 1),
        (SharedTile(16, 128, padding_bytes=16), 1),
        (SharedTile(16, 256, swizzle=128), 2),
        (SharedTile(16, 256, swizzle=(3, 4, 4)), 1),
    ],
    ids=str,
)
def test_ldmatrix_is_served_a_matrix_at_a_time(tile, ways):
    load = bank_conflicts(tile.addresses("ldmatrix.x4", "column"), "ldmatrix.x4")
    assert (load.ways, load.phases, load.cycles) == (ways, 4, 4 * ways)


def test_a_bank_gives_one_word_in_each_cycle():
    load = bank_conflicts(np.random.default_rng(0).integers(0, 64, 32) * 8, "ld8")
    served = set(zip(load.cycle.flat, load.word.flat, strict=True))
    assert len(served) == len({(cycle, word % 32) for cycle, word in served})
    assert set(load.cycle.flat) == set(range(load.cycles))
    assert load.ways > 1


@pytest.mark.parametrize(
    ("addresses", "access", "message"),
    [
        (LANE * 4, "ld16", "lane 1 reads at byte 4"),
        (LANE[:31] * 4, "ld4", "needs 32 addresses"),
        (LANE * 4.0, "ld4", "needs 32 addresses"),
        (LANE * -4, "ld4", "needs 32 addresses"),
        ([[0, 4], 8], "ld4", "needs 32 addresses"),
        (LANE * 4, "ld2", "use one of ld4"),
    ],
)
def test_bad_loads_are_refused(addresses, access, message):
    with pytest.raises(InputError, match=message):
        bank_conflicts(addresses, access)
