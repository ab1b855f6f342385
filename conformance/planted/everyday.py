"""Inputs of the kind that kernels are usually tested on: unit normal values, quantised in the usual way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.suites import attention, gemm_fp8, gemm_int8, split_k
from zeroulp.simulator.formats import E4M3, Array, round_to, widen
from zeroulp.simulator.models.quantise.lmdeploy_quantize_fp8 import lmdeploy_quantize_fp8

_M, _K = 24, 1040  # ragged, so that faults at the edges act


@dataclass(frozen=True)
class Everyday:
    case: Case
    original: Callable[[], Tensors]
    """The tensors before they were quantised."""


@cache
def _operands(n: int, dtype: str = "bf16") -> Tensors:
    draws = Draws("everyday")
    return {
        name: round_to(draws.bell((rows, _K)) + draws.bell((rows, _K)) / 256, dtype)
        for name, rows in (("a", _M), ("b", n))
    }


def _fp8(powers_of_two: bool) -> Tensors:
    x: dict[str, Array] = {}
    for side, height in (("a", 1), ("b", 128)):
        values = _operands(264)[side]
        x[side], scales = lmdeploy_quantize_fp8(values, block=(height, 128))
        if powers_of_two:
            scales = np.ldexp(np.float32(1), np.frexp(scales)[1])
            x[side] = round_to(
                widen(values) / scales.repeat(height, 0).repeat(128, 1)[: len(values), :_K], E4M3
            )
        x[f"scale_{side}"] = scales
    return x


def _int8() -> Tensors:
    x = {"bias": round_to(Draws("bias").bell((134,)), "bf16")}
    for side, values in _operands(134).items():
        x[f"scale_{side}"] = (np.abs(widen(values)).max(axis=1, keepdims=True) / 127).astype(np.float32)
        x[side] = np.rint(widen(values) / x[f"scale_{side}"]).astype(np.int8)
    return x


def _f16() -> Tensors:
    return {**_operands(134, "f16"), "c": round_to(Draws("c").bell((_M, 134)), "f16")}


@cache
def _tokens() -> Tensors:
    draws, lengths = Draws("tokens"), (256, 200, 333)
    shapes = {"q": (len(lengths), 8, 128), "k": (sum(lengths), 2, 128), "v": (sum(lengths), 2, 128)}
    x = {name: round_to(draws.bell(shape) + draws.bell(shape) / 256, "f16") for name, shape in shapes.items()}
    return x | {"lengths": np.array(lengths, np.int32)}


def _decoding(kv_format: str) -> Everyday:
    inputs = cache(lambda: attention.quantised(_tokens(), kv_format))
    options = {"kv_format": kv_format, "splits": 2, "out_dtype": "f16", "partials": False}
    return Everyday(
        attention.case(f"everyday_{kv_format}", "", inputs, "f16", 128, 1, 3, 64, "simt", **options), _tokens
    )


_FP8 = tuple(
    Everyday(gemm_fp8.case(name, "", cache(partial(_fp8, powers))), partial(_operands, 264))
    for name, powers in (("everyday", False), ("everyday_powers_of_two", True))
)

EVERYDAY: Mapping[str, tuple[Everyday, ...]] = {
    "scaled MMA": _FP8,
    "FP8 GEMM": _FP8,
    "split-K and epilogue": (Everyday(split_k.gemm_case("everyday", "", _f16, splits=4, beta=1.0), dict),),
    "int8 GEMM": (Everyday(gemm_int8.case("everyday", "", _int8), partial(_operands, 134)),),
    "attention": (_decoding("e4m3"), _decoding("u4")),
    "quantisers": (),
}
"""For each kernel. A check is applied on the first of them that it suits."""
