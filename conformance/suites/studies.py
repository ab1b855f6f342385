"""Measurements of the oracle that a report draws beside the cases. They inform, and decide no verdict."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from zeroulp.conformance.accuracy import relative_rms
from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.results import CacheError, Curve, Result, Studies
from zeroulp.conformance.suites.attention import CODE_FORMATS, ordinary, quantised
from zeroulp.simulator.formats import Array, round_to, widen
from zeroulp.simulator.models.matmul.gemm import gemm
from zeroulp.simulator.models.registry import MODELS, get_model
from zeroulp.simulator.oracles import Oracle

_ATTENTION = get_model("lmdeploy.decode_attention")
_LENGTHS = (16, 64, 256, 1024, 4096)
_KS = (512, 1024, 2048, 4096, 8192, 16384)
_INTERVALS = (32, 128, 512, 2048, None)
_SPLITS = (1, 2, 4, 8, 16)
_SIDE = 24


def studies_for(results: Iterable[Result], oracle: Oracle) -> Studies:
    """Those that bear on the models that were compared."""
    return studies_of((result.model for result in results if result.elements), oracle)


def studies_of(models: Iterable[str | None], oracle: Oracle) -> Studies:
    """They are remembered, so a run can make them while its workers are busy."""
    return _studies(frozenset(models), replace(oracle, threads=1))


@lru_cache(maxsize=1)
def _studies(models: frozenset[str | None], oracle: Oracle) -> Studies:
    products = any("a" in model.inputs for name, model in MODELS.items() if name in models)
    return Studies(
        [CacheError(**row) for row in attention_error(oracle)] if _ATTENTION.name in models else [],
        promotion_error(oracle) if products else [],
        split_error(oracle) if products else [],
    )


def promotion_error(oracle: Oracle) -> list[Curve]:
    """For e4m3 operands, whose tensor-core sums keep so few bits that kernels promote them to float32."""
    return _error_against_k("e4m3", _INTERVALS, lambda interval, k: {"promote_every": interval}, oracle)


def split_error(oracle: Oracle) -> list[Curve]:
    """For f16 operands, with one chain in each of the equal splits."""
    return _error_against_k("f16", _SPLITS, lambda splits, k: {"split_length": k // splits}, oracle)


def _error_against_k(
    operands: str, values: Iterable[int | None], params: Callable[[Any, int], dict[str, Any]], oracle: Oracle
) -> list[Curve]:
    """The float32 output of `gemm` against float64 on the same bell-shaped values."""
    a, b = round_to(Draws("error against K").fine_bell((2, _SIDE, max(_KS))), operands)
    exact = {k: widen(a[:, :k]) @ widen(b[:, :k]).T for k in _KS}

    def error(value: int | None, k: int) -> float:
        out = gemm(a[:, :k], b[:, :k], **params(value, k), oracle=oracle)
        return relative_rms(out - exact[k], exact[k]) or 0.0

    return [Curve(value, list(_KS), [error(value, k) for k in _KS]) for value in values]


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
