"""The checks that other projects' tests make: each with its own reference, formula and treatment of NaN.

An absolute tolerance means something only beside the size of the data, and every project draws data of
another size. A product is linear in B, and attention in V, so outputs are first brought to the size that
they have in the project's test. Sums that a project takes in float32 on a GPU are taken in float64 here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from zeroulp.simulator.formats import Array, get_format, round_to, type_name, widen
from zeroulp.simulator.models.attention.lmdeploy_decode_attention import score_factor
from zeroulp.simulator.models.matmul.gemm import gemm
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.models.quantise.lmdeploy_quantize_kv import dequantize_kv

Tensors = Mapping[str, Array]

_TORCH_RTOL, _TORCH_ATOL = {"f16": 1e-3, "bf16": 1.6e-2, "f32": 1.3e-6}, 1e-5


@dataclass(frozen=True)
class Tolerance:
    project: str
    rule: str
    applies: Callable[[Problem], bool]
    accepts: Callable[[Problem, Array, str, Tensors], object]
    """Takes the output as float64, and the name of its format."""

    @property
    def name(self) -> str:
        return f"{self.project}: {self.rule}"

    def passes(self, problem: Problem, got: Array, original: Tensors) -> bool:
        """`original` holds `a` and `b`, or `k` and `v`, as they were before they were quantised."""
        with np.errstate(all="ignore"):
            return bool(self.accepts(problem, widen(got), type_name(got), original))


def _rounded(x: Array, fmt: str) -> Array:
    return widen(round_to(x, fmt))


def _rms(x: Array) -> float:
    return float(np.sqrt(np.mean(widen(x) ** 2)))


def _cosine(x: Array, y: Array) -> float:
    return float(np.sum(x * y) / (np.linalg.norm(x) * np.linalg.norm(y)))


# Matrix products


def _dequantised_product(problem: Problem, fmt: str, leave_out: str = "") -> Array:
    assert problem.model.float64
    inputs = {name: x for name, x in problem.inputs.items() if name != leave_out}
    return _rounded(problem.model.float64(**inputs, **problem.params), fmt)


def _unquantised_product(original: Tensors, fmt: str) -> Array:
    return _rounded(widen(original["a"]) @ widen(original["b"]).T, fmt)


def _unit(problem: Problem, want: Array, their_term: float) -> float:
    """What 1 becomes here, from a test in which the root mean square of one a·b is `their_term`."""
    return float(_rms(want) / (their_term * np.sqrt(problem.inputs["a"].shape[-1])))


def _deepgemm(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    want = _unquantised_product(original, fmt)
    energy = np.sum(got**2 + want**2)
    return energy == 0 or 1 - 2 * np.sum(got * want) / energy < 0.001


def _vllm_fp8(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    want = _dequantised_product(problem, fmt)
    return np.allclose(got, want, rtol=0.5, atol=0.15 * _unit(problem, want, 1))


def _vllm_block_fp8(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    want = _dequantised_product(problem, fmt)
    return np.abs(got - want).mean() / np.abs(want).mean() < 0.001


def _vllm_int8(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    """Its codes are normal times 5, and its reference adds the bias after rounding."""
    product = _dequantised_product(problem, fmt, leave_out="bias")
    want = _rounded(product + np.atleast_1d(widen(problem.inputs.get("bias", 0)))[..., None, :], fmt)
    return np.allclose(got, want, rtol=0.1, atol=_unit(problem, product, 5 * 5))


def _sglang_fp8(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    """Its codes are uniform in ±448 and its scales normal times 0.001. rtol is of the kernel's output."""
    want = _dequantised_product(problem, fmt)
    return np.allclose(want, got, rtol=0.02, atol=_unit(problem, want, 0.448**2 / 3))


def _sglang_int8(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    want = _dequantised_product(problem, fmt)
    return np.allclose(got, want, rtol=_TORCH_RTOL[fmt], atol=_TORCH_ATOL * _unit(problem, want, 5 * 5))


def _flashinfer_cosine(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    return _cosine(got, _unquantised_product(original, fmt)) > 0.99


def _flashinfer_groupwise(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    """It divides B by √K, so its outputs are unit normal."""
    want = _dequantised_product(problem, fmt)
    return np.allclose(got, want, rtol=0.01, atol=0.01 * _rms(want))


def _lmdeploy_fp8(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    """Its values are uniform in ±1, times a scale that is uniform in 0 to 1."""
    want = _dequantised_product(problem, fmt)
    return np.allclose(got, want, rtol=1e-4, atol=0.5 * _unit(problem, want, 1 / 9))


def _transformer_engine(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    """Our tensor-core model stands in for the GPU that its reference calls. NaN counts as zero."""
    blocks = gemm(**problem.inputs, scaling="block", scale_order="a_first")  # type: ignore[arg-type]
    got, want = (np.where(np.isnan(x), 0, x) for x in (got, _rounded(blocks, fmt)))
    return np.array_equal(got, want)


def _torch_defaults(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    return np.allclose(got, _dequantised_product(problem, fmt), rtol=_TORCH_RTOL[fmt], atol=_TORCH_ATOL)


# Attention


def _cache_format(problem: Problem) -> str:
    return str(problem.params.get("kv_format") or type_name(problem.inputs["k"]))


def _dequantised_cache(problem: Problem) -> Tensors:
    restore = partial(dequantize_kv, kv_format=_cache_format(problem))  # type: ignore[arg-type]
    return {x: restore(*(problem.inputs[x + part] for part in ("", "_scale", "_zero"))) for x in "kv"}


def _attention(problem: Problem, cache: Tensors, fmt: str, weights_fmt: str | None = None) -> Array:
    """Attention as a few tensor operations give it, with scores, weights and output stored in `fmt`."""
    q, lengths, window = problem.inputs["q"], problem.inputs["lengths"], problem.params.get("window")
    factor, out = score_factor(q, problem.params.get("scale_log2")), np.zeros(q.shape)
    for which, (length, end) in enumerate(zip(lengths.tolist(), np.cumsum(lengths).tolist(), strict=True)):
        tokens = slice(end - min(length, window or length), end)
        k, v = (widen(cache[x][tokens]).repeat(q.shape[1] // cache[x].shape[1], axis=1) for x in "kv")
        scores = _rounded(np.einsum("hd,thd->ht", widen(q[which]), k), fmt)
        weights = np.exp2((scores - scores.max(axis=1, keepdims=True, initial=-np.inf)) * factor)
        weights = _rounded(_rounded(weights / weights.sum(axis=1, keepdims=True), fmt), weights_fmt or fmt)
        out[which] = np.einsum("ht,thd->hd", weights, v)
    return _rounded(out, fmt)


def _vllm_kv(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    """Its V is uniform in ±1/√D."""
    unit = _rms(original["v"]) * np.sqrt(3 * got.shape[-1])
    return np.allclose(got, _attention(problem, _dequantised_cache(problem), fmt), 1e-5, 0.01 * unit)


def _flashinfer_xqa(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    """Its V is normal over 4. NaN is one more cell that fails."""
    want, unit = _attention(problem, original, "f32"), 4 * _rms(original["v"])
    return np.mean(np.abs(got - want) <= 0.05 * np.maximum(unit, np.abs(want))) >= 0.98


def _flashinfer_fp4(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    """Its V is unit normal. NaN is not counted among the cells that fail, but spoils the cosine."""
    want, unit = _rounded(_attention(problem, original, "f32"), fmt), _rms(original["v"])
    return np.mean(np.abs(got - want) > 0.5 * (unit + np.abs(want))) <= 0.1 and _cosine(got, want) > 0.86


def _lmdeploy_kv(
    problem: Problem, got: Array, fmt: str, original: Tensors, *, rtol: float, atol: float
) -> object:
    """Its rows of V span 0 to 1. For e4m3 the reference is dequantised, or no kernel could meet atol."""
    cache = _dequantised_cache(problem) if _cache_format(problem) == "e4m3" else original
    unit = np.ptp(widen(original["v"]), axis=-1).mean()
    return np.allclose(got, _attention(problem, cache, fmt), rtol, atol * unit)


def _flash_attention(problem: Problem, got: Array, fmt: str, original: Tensors) -> object:
    """The yardstick is the error of a twin that works in 16 bits and rounds the weights to e4m3."""
    cache = _dequantised_cache(problem)
    want = _rounded(_attention(problem, cache, "f32"), fmt)
    error, twin = np.abs(got - want), np.abs(_attention(problem, cache, fmt, "e4m3") - want)
    return error.max() <= 4 * twin.max() + 1e-5 and error.mean() <= 3 * twin.mean()


# The kinds of kernel


def _is(model: str, problem: Problem) -> bool:
    return problem.model.name == model


def _has_cache(width_bits: int, problem: Problem) -> bool:
    return (
        _is("lmdeploy.decode_attention", problem)
        and get_format(_cache_format(problem)).width_bits == width_bits
    )


def _dense_fp8(problem: Problem) -> bool:
    return _is("lmdeploy.gemm_fp8", problem) and "offsets" not in problem.inputs


def _power_of_two_scales(problem: Problem) -> bool:
    return _dense_fp8(problem) and all(
        (np.frexp(problem.inputs[name])[0] == 0.5).all() for name in ("scale_a", "scale_b")
    )


_INT8, _HALF = partial(_is, "sglang.gemm_int8"), partial(_is, "lmdeploy.gemm")
_KV8, _KV4 = partial(_has_cache, 8), partial(_has_cache, 4)

TOLERANCES = (
    Tolerance("DeepGEMM", "similarity > 0.999", _dense_fp8, _deepgemm),
    Tolerance("vLLM", "rtol 0.5, atol 0.15", _dense_fp8, _vllm_fp8),
    Tolerance("vLLM", "mean error < 0.001", _dense_fp8, _vllm_block_fp8),
    Tolerance("SGLang", "rtol 0.02, atol 1", _dense_fp8, _sglang_fp8),
    Tolerance("FlashInfer", "cosine > 0.99", _dense_fp8, _flashinfer_cosine),
    Tolerance("FlashInfer", "rtol 0.01, atol 0.01", _dense_fp8, _flashinfer_groupwise),
    Tolerance("LMDeploy", "rtol 1e-4, atol 0.5", _dense_fp8, _lmdeploy_fp8),
    Tolerance("TransformerEngine", "equal", _power_of_two_scales, _transformer_engine),
    Tolerance("PyTorch", "default tolerances", _HALF, _torch_defaults),
    Tolerance("vLLM", "rtol 0.1, atol 1", _INT8, _vllm_int8),
    Tolerance("SGLang", "PyTorch's defaults", _INT8, _sglang_int8),
    Tolerance("vLLM", "rtol 1e-5, atol 0.01", _KV8, _vllm_kv),
    Tolerance("FlashInfer", "98% within 0.05", _KV8, _flashinfer_xqa),
    Tolerance("LMDeploy", "rtol 1e-5, atol 0.001", _KV8, partial(_lmdeploy_kv, rtol=1e-5, atol=1e-3)),
    Tolerance("FlashAttention", "max 4× twin, mean 3× twin", _KV8, _flash_attention),
    Tolerance("FlashInfer", "90% within 0.5, cosine > 0.86", _KV4, _flashinfer_fp4),
    Tolerance("LMDeploy", "rtol 0.01, atol 0.05", _KV4, partial(_lmdeploy_kv, rtol=0.01, atol=0.05)),
)
