"""Random operands of any size. Large ones are picked from a small pool, which is faster than rounding."""

import numpy as np

from zeroulp.conformance.inputs import Draws
from zeroulp.simulator.formats import BF16, E4M3, Array, round_to


def fp8_problem(m: int, n: int, k: int) -> dict[str, Array]:
    """Bell-shaped values that fill e4m3's range, as quantised weights and activations do."""
    draws, pick = Draws("bench"), np.random.default_rng(0)
    pool = round_to(draws.bell((1 << 16,)) * 128, E4M3, saturate=True)
    return {
        "a": pool[pick.integers(len(pool), size=(m, k), dtype=np.uint16)],
        "b": pool[pick.integers(len(pool), size=(n, k), dtype=np.uint16)],
        "scale_a": draws.floats((m, k // 128), -8, -7, signed=False),
        "scale_b": draws.floats((-(-n // 128), k // 128), -8, -7, signed=False),
    }


def grouped_fp8_problem(groups: int, m: int, n: int, k: int) -> dict[str, Array]:
    """Groups as uneven as a router makes them, each a multiple of 4 rows, which PyTorch demands."""
    x, draw = fp8_problem(m, n + groups, k), np.random.default_rng(groups)
    rows = 4 + 4 * draw.multinomial(m // 4 - groups, draw.dirichlet(np.full(groups, 2.0)))
    return x | {
        "b": np.stack([x["b"][group : group + n] for group in range(groups)]),
        "scale_b": np.stack([np.roll(x["scale_b"][: n // 128], group) for group in range(groups)]),
        "offsets": np.cumsum([0, *rows]).astype(np.int32),
    }


def halves(shape: tuple[int, int], fmt: str = "f16") -> Array:
    pool = round_to(Draws(shape).fine_bell((1 << 16,)) / 4, fmt)
    return np.asarray(pool[np.random.default_rng(shape).integers(len(pool), size=shape, dtype=np.uint16)])


def int8_problem(size: int) -> dict[str, Array]:
    draws, pick = Draws("int8"), np.random.default_rng(0)
    x = {name: pick.integers(-128, 128, (size, size), np.int8) for name in ("a", "b")}
    x |= {name: draws.floats((size, 1), -9, -8, signed=False) for name in ("scale_a", "scale_b")}
    return x | {"bias": draws.floats((size,), -1, 1, BF16)}
