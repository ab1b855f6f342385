"""Time loads from shared memory, beside the cycles that `bank_conflicts` counts. Needs a Hopper GPU.

python -m benchmarks.bank_conflicts [SEED]
"""

import sys

import numpy as np

from benchmarks.bank_probe import KERNELS, cycles_per_load
from benchmarks.needs import cupy_on_hopper
from zeroulp.simulator.layouts.accesses import ACCESSES
from zeroulp.simulator.layouts.banks import SharedTile, bank_conflicts

LANE = np.arange(32)
RANDOM_PATTERNS = 1000
TILES = [
    ("ldmatrix.x4", "column", SharedTile(32, 128)),
    ("ldmatrix.x4", "column", SharedTile(32, 128, swizzle=32)),
    ("ldmatrix.x4", "column", SharedTile(32, 128, swizzle=64)),
    ("ldmatrix.x4", "column", SharedTile(32, 128, swizzle=128)),
    ("ldmatrix.x4", "column", SharedTile(32, 128, padding_bytes=16)),
    ("ldmatrix.x4", "column", SharedTile(32, 64, swizzle=64)),
    ("ldmatrix.x4", "column", SharedTile(32, 32, swizzle=32)),
    ("ldmatrix.x4", "column", SharedTile(32, 256, swizzle=128)),
    ("ldmatrix.x2", "column", SharedTile(32, 128)),
    ("ldmatrix.x2", "column", SharedTile(32, 128, swizzle=128)),
    ("ldmatrix.x1", "column", SharedTile(32, 128)),
    ("ldmatrix.x1", "column", SharedTile(32, 128, swizzle=128)),
    ("ld4", "row", SharedTile(32, 128)),
    ("ld4", "column", SharedTile(32, 128)),
    ("ld4", "column", SharedTile(32, 128, padding_bytes=4)),
    ("ld4", "column", SharedTile(32, 128, swizzle=128)),
    ("ld8", "row", SharedTile(32, 128)),
    ("ld8", "column", SharedTile(32, 128)),
    ("ld8", "column", SharedTile(32, 128, swizzle=128)),
    ("ld16", "row", SharedTile(32, 128)),
    ("ld16", "column", SharedTile(32, 128)),
    ("ld16", "column", SharedTile(32, 128, swizzle=128)),
]
SHARING = {
    "one address": 0 * LANE,
    "lanes i and i^1 share": LANE // 2,
    "lanes i and i^2 share": LANE // 4 * 2 + LANE % 2,
    "lanes i and i^3 share": LANE // 4 * 2 + (LANE ^ LANE >> 1) % 2,
    "lanes i and i^16 share": LANE % 16,
}


def named_patterns(access):
    tiles = {f"{along} of {tile}": tile.addresses(access, along) for a, along, tile in TILES if a == access}
    return tiles | {name: piece * ACCESSES[access].width_bytes for name, piece in SHARING.items()}


def random_pattern(rng, access):
    """Scattered or strided lanes. In some part of the warp they copy a partner, and a few may then stray."""
    piece = rng.integers(0, 1 << rng.integers(1, 10), 32) if rng.random() < 0.7 else LANE * rng.integers(34)
    for _ in range(rng.integers(3)):
        part = LANE // rng.choice([8, 16, 32, 32]) == rng.choice([0, 0, 1])
        piece = np.where(part, piece[LANE & ~rng.choice([1, 1, 2, 2, 4, 8, 16])], piece)
    piece[rng.integers(0, 32, rng.choice([0, 0, 0, 1, 2]))] = rng.integers(64)
    return piece * ACCESSES[access].width_bytes


def main(seed):
    rng, wrong = np.random.default_rng(seed), 0
    for access in KERNELS:
        named = named_patterns(access)
        patterns = [np.resize(addresses, 32) for addresses in named.values()]
        patterns += [random_pattern(rng, access) for _ in range(RANDOM_PATTERNS)]
        counted = np.array([bank_conflicts(addresses, access).cycles for addresses in patterns])
        measured = np.median([cycles_per_load(access, np.array(patterns)) for _ in range(3)], axis=0)
        for name, count, cycles in zip(named, counted, measured, strict=False):
            print(f"{access:12} counted {count:2}  measured {cycles:5.2f}  {name}")
        differing, worst = np.count_nonzero(np.rint(measured) != counted), np.abs(measured - counted).max()
        print(f"{access:12} {differing} of {len(patterns)} patterns differ; the largest gap is {worst:.3f}\n")
        wrong += differing
    return wrong


if __name__ == "__main__":
    cupy_on_hopper()
    sys.exit(bool(main(int(sys.argv[1]) if sys.argv[1:] else 0)))
