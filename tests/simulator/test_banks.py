from pathlib import Path

import numpy as np
import pytest

from benchmarks import nsight_probes as probes
from zeroulp.simulator import InputError, bank_conflicts
from zeroulp.simulator.layouts.banks import SharedTile

LANE = np.arange(32)
CYCLES, NSIGHT = (
    dict(np.load(Path(__file__).parents[1] / "data" / f"{name}.npz"))
    for name in ("bank_cycles", "nsight_probes")
)
PROFILED = [x for x in probes.OPCODES if x[:2] in ("ld", "st") and "shared" in x]


@pytest.mark.parametrize("access", CYCLES)
def test_counts_are_the_cycles_that_an_h100_took(access):
    """Each row is 32 addresses of benchmarks/bank_conflicts.py, and its measured cycles, rounded."""
    rows = CYCLES[access]
    assert len(set(rows[:, 32])) > 4
    assert [bank_conflicts(row[:32], access).cycles for row in rows] == rows[:, 32].tolist()


def test_counts_are_nsight_computes_wavefronts_on_hopper():
    """But for four wide loads by part of a warp, as docs/layouts.md says."""
    missed = []
    for opcode in PROFILED:
        for offsets, counts in zip(probes.table(opcode)[..., 0], NSIGHT[f"probe {opcode}"], strict=True):
            served = bank_conflicts([None if x < 0 else x for x in offsets], opcode)
            if served.cycles != counts[0]:
                missed.append(served)
    assert (len(PROFILED), len(missed)) == (22, 4)
    assert all(served.access.may_pair and len(served.lanes) < 32 for served in missed)


def test_only_loads_are_served_in_pairs():
    assert [bank_conflicts(LANE // 2 * 16, access).cycles for access in ("ld16", "st16")] == [2, 4]


def test_a_phase_without_active_lanes_costs_nothing():
    by_list = bank_conflicts(LANE * 128, "st16", active=range(20, 27))
    by_none = bank_conflicts([128 * lane if 20 <= lane < 27 else None for lane in range(32)], "st16")
    assert repr(by_list) == repr(by_none) == "BankConflicts(ways=4, phases=2, cycles=7)"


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
        (LANE * 4, "ld16", "lane 1 is at byte 4"),
        (LANE[:31] * 4, "ld4", "needs 32 addresses"),
        (LANE * 4.0, "ld4", "needs 32 addresses"),
        (LANE * -4, "ld4", "needs 32 addresses"),
        ([[0, 4], 8], "ld4", "needs 32 addresses"),
        (LANE * 4, "ld3", "use ld or st with"),
        ([None] * 32, "st4", "no lane is active"),
        ([0] * 31 + [None], "stmatrix.x4", "the whole warp"),
    ],
)
def test_bad_loads_are_refused(addresses, access, message):
    with pytest.raises(InputError, match=message):
        bank_conflicts(addresses, access)
