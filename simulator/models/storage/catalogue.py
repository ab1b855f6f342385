"""The storage of our own models' tensors."""

from collections.abc import Mapping
from dataclasses import replace

from zeroulp.simulator.models.storage.records import HALVES, SCALINGS, Cover, Storage

_FP8 = ("e4m3", "e5m2")
_FLOATS = ("f32", *HALVES)
_ANY_OPERAND = (*_FP8, "e2m1", *HALVES, "f32")
_F32_SCALES = dict.fromkeys(("scale_a", "scale_b"), ("f32", "e8m0"))
_MX_SCALES = {"scale_a scale_b scale_dtype": ("e8m0", "e4m3")}
_MX_SCALINGS = {"32": Cover(1, 1, 32, "e8m0"), "16": Cover(1, 1, 16)}
_MATRIX_AXES = dict.fromkeys(("a", "b", "c", "scale_a", "scale_b", "scale_bias"), 2)
_LISTS = dict.fromkeys(("bias", "offsets", "indices", "lengths"), 1)
_CACHE_ROWS = ("k_scale", "k_zero", "v_scale", "v_zero")


def _product(formats: Mapping[str, tuple[str, ...]], scalings: Mapping[str, Cover] | None = None) -> Storage:
    return Storage(formats, _MATRIX_AXES | _LISTS, scalings or {})


def _preset(formats: Mapping[str, tuple[str, ...]], scalings: Mapping[str, Cover] | None = None) -> Storage:
    return replace(_product(formats, scalings), library_takes_kn=True)


def _each(operands: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    return {"a": operands, "b": operands}


MMA = Storage(
    _each(_ANY_OPERAND) | _MX_SCALES | {"c out": ("f32", "f16")}, _MATRIX_AXES | {"c": 1}, _MX_SCALINGS
)
GEMM = _product(_each(_ANY_OPERAND) | _F32_SCALES | {"bias": _FLOATS}, SCALINGS)
MX_GEMM = _product(_each((*_FP8, "e2m1")) | _MX_SCALES, _MX_SCALINGS)
SCALED_MM = _preset(_each(_FP8) | _F32_SCALES | {"bias": _FLOATS}, SCALINGS)
MATMUL = _preset({"a b": HALVES})
INT_MM = _preset({"a b": ("int8",)})
TRITON_DOT = _preset(_each((*_FP8, *HALVES)))
GEMM_FP8 = _product({"a b": ("e4m3",)} | _F32_SCALES, {"block": SCALINGS["block"]})
SPLIT_K = _product({"a b": HALVES, "c out": _FLOATS})
EPILOGUE = Storage({"c out": _FLOATS, "scale_bias": _FLOATS}, _MATRIX_AXES | {"partials": 3})
GEMM_INT8 = Storage({"a b": ("int8",), "bias out": _FLOATS} | _F32_SCALES, _LISTS, {"row": SCALINGS["row"]})
QUANTIZE_FP8 = Storage({"x": HALVES}, {"x": 2})
QUANTIZE_KV = Storage({"x": HALVES}, {"x": 3})
DECODE = Storage(
    {" ".join(("q", *_CACHE_ROWS)): HALVES, "k v kv_format": (*HALVES, "u8", "u4", "e4m3", "e2m1")},
    dict.fromkeys("qkv", 3) | dict.fromkeys(_CACHE_ROWS, 2) | _LISTS,
)
FLASH = Storage({"q k v": HALVES}, dict.fromkeys("qkv", 4), has_heads=True)
