"""Inputs on which the quantised path is exact and yet useless. That is its arithmetic, so we warn."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.models.codes import as_format
from zeroulp.simulator.models.quantise.lmdeploy_quantize_kv import collapse_warnings, restore
from zeroulp.simulator.oracles import Oracle, get_oracle

_F16_OVERFLOW = 65520
_CHUNK_TOKENS = 1024


def attention_hazards(
    q: Array,
    k: Array,
    lengths: ArrayLike,
    *,
    kv_format: str | None = None,
    window: int = 0,
    oracle: str | Oracle = "auto",
    **others: Any,
) -> list[str]:
    """For arguments that `lmdeploy_decode_attention` has accepted."""
    if others.get("k_scale") is None or type_name(q) != "f16":
        return []
    codes, scale, zero = as_format("k", k, kv_format or type_name(k)), others["k_scale"], others["k_zero"]
    overflowing = 0
    for query, count, end in zip(q, np.asarray(lengths).tolist(), np.cumsum(lengths).tolist(), strict=True):
        largest_q = np.fmax.reduce(
            np.abs(query.astype(np.float32)).reshape(k.shape[1], -1, k.shape[2]), axis=1
        )
        for start in range(end - min(count, window or count), end, _CHUNK_TOKENS):
            part = slice(start, min(start + _CHUNK_TOKENS, end))
            with np.errstate(invalid="ignore"):
                products = (
                    np.abs(restore(codes[part], scale[part], zero[part], get_oracle(oracle))) * largest_q
                )
            overflowing += int((products >= _F16_OVERFLOW).any(axis=-1).sum())
    warnings = collapse_warnings("K", codes, scale) + collapse_warnings("V", others["v"], others["v_scale"])
    if overflowing:
        warnings.append(
            f"warning: in {overflowing} rows of K a product with q overflows f16, which makes a head NaN or "
            "drops the token; use bf16, or scale q down"
        )
    return warnings
