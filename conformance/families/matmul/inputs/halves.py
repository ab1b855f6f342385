"""f16 and bf16 operands, and the tensors of an epilogue."""

from collections.abc import Sequence

import numpy as np

from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.simulator.formats import F32, FORMATS, Array, bits, round_to
from zeroulp.simulator.models.model import Tensors


def ordinary(
    operands: str,
    rows: int | Sequence[int],
    n: int,
    k: int,
    c: str = "",
    indexed: bool = False,
    scale_bias: bool = False,
) -> dict[str, Array]:
    """Bell-shaped operands. A list of row counts makes groups, and `c` names the format of a C."""
    draws, m = Draws((operands, rows, n, k)), int(np.sum(rows))
    groups = () if isinstance(rows, int) else (len(rows),)
    x = {
        "a": round_to(draws.fine_bell((m // 2 + 1 if indexed else m, k)), operands),
        "b": round_to(draws.fine_bell((*groups, n, k)) / 8, operands),
    }
    if not isinstance(rows, int):
        x["offsets"] = np.cumsum([0, *rows]).astype(np.int32)
    if indexed:
        x["indices"] = draws.integers((m,), 0, m // 2).astype(np.int32)
    if c:
        x["c"] = round_to(draws.fine_bell((m, n)), c)
    if scale_bias:
        x["scale_bias"] = draws.floats((m, 2), -2, 1, FORMATS[operands])
    return x


def cancelling(operands: str) -> Tensors:
    """The last third of K undoes the first, backwards, and both dwarf the middle: every rounding shows."""
    x = ordinary(operands, 20, 40, 384)
    x["a"][:, :128] = round_to(x["a"][:, :128].astype(np.float32) * 1024, operands)
    bits(x["a"])[:, 256:] = bits(x["a"])[:, 127::-1] ^ 0x8000
    x["b"][:, 256:] = x["b"][:, 127::-1]
    return x


def extremes(operands: str) -> Tensors:
    """Rows from the smallest subnormals to overflow, with infinities and NaN."""
    draws, fmt = Draws(operands), FORMATS[operands]
    levels = np.linspace(-fmt.bias, fmt.bias, 24).astype(int).tolist()
    a = np.stack([draws.floats((96,), level - 2, level + 1, fmt) for level in levels])
    return {"a": draws.sprinkle(a, special_values(fmt), 300), "b": draws.floats((40, 96), -6, 0, fmt)}


def hard_partials(splits: int, out_dtype: str) -> Tensors:
    draws = Draws((splits, out_dtype))
    partials = draws.sprinkle(draws.floats((splits, 19, 70), -4, 7), special_values(F32), 40)
    c = draws.sprinkle(
        draws.floats((19, 70), -4, 4, FORMATS[out_dtype]), special_values(FORMATS[out_dtype]), 40
    )
    return {"partials": partials, "c": c, "scale_bias": draws.floats((19, 2), -2, 1, FORMATS[out_dtype])}
