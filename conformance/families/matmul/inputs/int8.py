"""int8 operands with a scale for each row and column."""

from collections.abc import Collection

import numpy as np

from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.simulator.formats import F32, FORMATS, Array
from zeroulp.simulator.models.model import Tensors

TENSORS = ("a", "b", "scale_a", "scale_b", "bias")


def ordinary(
    m: int, n: int, k: int, bias: str = "", batched: Collection[str] = (), batches: int = 3
) -> dict[str, Array]:
    """`bias` names its format, and `batched` the tensors that lead with a batch axis."""
    draws = Draws((m, n, k))
    lead = {name: (batches,) if name in batched else () for name in TENSORS}
    x = {
        name: draws.integers((*lead[name], rows, k), -128, 127).astype(np.int8)
        for name, rows in (("a", m), ("b", n))
    }
    x |= {
        name: draws.floats((*lead[name], rows, 1), -9, -7) for name, rows in (("scale_a", m), ("scale_b", n))
    }
    return x | ({"bias": draws.floats((*lead["bias"], n), -1, 2, FORMATS[bias])} if bias else {})


def large_sums() -> Tensors:
    """Codes near -128 and 127 over a long K, so that the sums pass 2^24 and round on the way to float32."""
    x, draws = ordinary(9, 24, 4100), Draws("large")
    return x | {
        "a": draws.integers((9, 4100), -128, -120).astype(np.int8),
        "b": draws.integers((24, 4100), 120, 127).astype(np.int8),
    }


def special_scales() -> Tensors:
    """Zero sums under negative scales, products round 2^-126, and infinite and NaN scales."""
    x, draws = ordinary(32, 40, 48), Draws("special")
    x["a"][::5] = 0
    return x | {
        name: draws.sprinkle(draws.floats(x[name].shape, -72, -60), special_values(F32), 5)
        for name in ("scale_a", "scale_b")
    }
