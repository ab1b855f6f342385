"""Measurements of the oracle that a report draws beside the cases. They inform, and decide no verdict."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from zeroulp.conformance.results import Result
from zeroulp.conformance.suites.attention import CODE_FORMATS, ordinary, quantised
from zeroulp.simulator.formats import Array, widen
from zeroulp.simulator.models import get_model
from zeroulp.simulator.oracles import Oracle

_ATTENTION = get_model("lmdeploy.decode_attention")
_LENGTHS = (16, 64, 256, 1024, 4096)


def studies_for(results: Iterable[Result], oracle: Oracle) -> dict[str, Any]:
    if any(result.model == _ATTENTION.name for result in results):
        return {"attention_error": attention_error(oracle)}
    return {}


def attention_error(oracle: Oracle) -> list[dict[str, Any]]:
    """Relative RMS errors for each cache format and length, on bell-shaped f16 values with D = 128.

    Quantisation is float64 attention on the cache against the same on the original K and V. Arithmetic is the
    kernel's f16 output against float64 attention on the cache.
    """
    assert _ATTENTION.float64 is not None
    original, rows = ordinary("f16", "f16", 128, _LENGTHS, (8, 1)), []
    ideal = _ATTENTION.float64(**original)

    def relative(x: Array, exact: Array) -> list[float]:
        return list((np.linalg.norm(x - exact, axis=(1, 2)) / np.linalg.norm(ideal, axis=(1, 2))).tolist())

    for kv_format in ("f16", *CODE_FORMATS):
        x = quantised(original, kv_format)
        exact = _ATTENTION.float64(**x, kv_format=kv_format)
        out = widen(_ATTENTION.function(**x, kv_format=kv_format, oracle=oracle))
        errors = {"quantisation": relative(exact, ideal), "arithmetic": relative(out, exact)}
        rows.append({"kv_format": kv_format, "lengths": list(_LENGTHS), **errors})
    return rows
