"""The launcher of `cuda/quantize_mx.cu`."""

from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from zeroulp.device.arrays import (
    View,
    aligned,
    c_struct,
    empty_like,
    is_aligned,
    require_no_overlap,
    require_one_device,
    view_of,
)
from zeroulp.device.compiler import Kernel
from zeroulp.device.errors import LaunchError
from zeroulp.device.launch_cache import with_launch_cache
from zeroulp.device.runtime import launch, on_stream


@dataclass(frozen=True)
class Recipe:
    rule: str
    """Its name in the kernel."""
    group: int = 32
    """How many neighbours share a scale."""
    out_dtypes: tuple[str, ...] = ("e4m3", "e5m2", "e2m1")
    """The first is the default."""
    scale_type: str = "float8_e8m0fnu"
    takes_tensor_scale: bool = False


@dataclass(frozen=True)
class Codes:
    name: str
    """In the kernel."""
    types: tuple[str, ...]
    """Of the arrays that may hold them. A new one has the first."""
    in_a_byte: int = 1


RECIPES = {
    "torchao.mx_floor": Recipe("FLOOR"),
    "torchao.mx_ceil": Recipe("CEIL"),
    "torchao.mx_even": Recipe("EVEN"),
    "torchao.mx_rceil": Recipe("RCEIL"),
    "torchao.nvfp4": Recipe("NVFP4", 16, ("e2m1",), "float8_e4m3fn", takes_tensor_scale=True),
}
CODES = {
    "e4m3": Codes("FP8_E4M3", ("float8_e4m3fn", "uint8")),
    "e5m2": Codes("FP8_E5M2", ("float8_e5m2", "uint8")),
    "e2m1": Codes("FP4_E2M1", ("uint8", "float4_e2m1fn_x2"), 2),
}
_THREADS, _LINES, _SPAN = 128, 4, 16  # as in the kernel


@cache
def kernel_for(input_format: str, recipe: str, out_dtype: str) -> Kernel:
    defines = (
        ("CFG_BFLOAT", int(input_format == "bf16")),
        ("CFG_RULE", RECIPES[recipe].rule),
        ("CFG_CODES", CODES[out_dtype].name),
    )
    return Kernel("quantize_mx.cu", "quantize_mx", defines, "sm_89")


def output_shapes(m: int, n: int, recipe: str, out_dtype: str) -> tuple[tuple[int, int], tuple[int]]:
    """Of the codes and of the scales, in bytes."""
    tiles = -(-m // 128) * -(-n // (4 * RECIPES[recipe].group))
    return (m, n // CODES[out_dtype].in_a_byte), (512 * tiles,)


@with_launch_cache("out", "out_scale")
def quantize_mx(
    x: Any,
    tensor_scale: Any = None,
    *,
    recipe: str = "torchao.mx_floor",
    out_dtype: str | None = None,
    out: Any = None,
    out_scale: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """MXFP8, MXFP4 or NVFP4 of an f16 or bf16 matrix: the model `quantize` with `nan="spread"`.

    e2m1 codes are packed `low_first`. The scales are one run of tiles of 128×4, padded with zeros.
    """
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise LaunchError(f"recipe is {recipe!r}, but must be one of {tuple(RECIPES)}")
    formats = RECIPES[recipe].out_dtypes
    if out_dtype is not None and out_dtype not in formats:
        raise LaunchError(f"out_dtype is {out_dtype!r}, but with {recipe} must be one of {formats}")
    if tensor_scale is not None and not RECIPES[recipe].takes_tensor_scale:
        raise LaunchError(f"tensor_scale is for NVFP4, but recipe is {recipe}; leave it out")
    out_dtype = out_dtype or formats[0]
    source = view_of("x", x, ("float16", "bfloat16"), (None, None))
    m, n = source.shape
    across = -(-n // (_THREADS // _LINES * _SPAN))
    blocks = -(-m // 128) * (32 // _LINES) * across
    if max(m, n) >= 2**30 or blocks >= 2**31:
        raise LaunchError(
            f"x has shape {[m, n]}; the limits are 2^30 rows or columns, and 2^31 thread blocks"
        )
    if n % CODES[out_dtype].in_a_byte:
        raise LaunchError(f"x has {n} columns, but two {out_dtype} codes share a byte; pad it to {n + 1}")
    scale_view, scale_number = _tensor_scale(tensor_scale)
    codes_shape, scales_shape = output_shapes(m, n, recipe, out_dtype)
    with on_stream(stream, source):
        codes = _output("out", out, source, codes_shape, CODES[out_dtype].types)
        scales = _output("out_scale", out_scale, source, scales_shape, (RECIPES[recipe].scale_type, "uint8"))
        require_one_device(source, scale_view, codes, scales)
        if blocks:
            if scales.address % 16:
                raise LaunchError("out_scale must start at a multiple of 16 bytes; pass an array of its own")
            source = source if source.strides[1] == 1 else aligned(source)
            addresses = source.address, codes.address, scales.address, scale_view.address if scale_view else 0
            sizes = source.strides[0], codes.strides[0], m, n, across
            vector_bytes = _SPAN // CODES[out_dtype].in_a_byte
            vectors = is_aligned(source) and (codes.address | codes.strides[0]) % vector_bytes == 0
            problem = c_struct("4Q2q4if", *addresses, *sizes, vectors, scale_number)
            kernel = kernel_for(source.format, recipe, out_dtype)
            launch(kernel, (blocks,), _THREADS, (problem,), early=True)
    return codes.owner, scales.owner


def _tensor_scale(given: Any) -> tuple[View | None, float]:
    """An array that the kernel reads, or else a number. With no scale the recipe's steps are those of 1."""
    if given is None:
        return None, 1.0
    if isinstance(given, Real):
        with np.errstate(over="ignore"):
            return None, float(np.float32(float(given)))
    view = view_of("tensor_scale", given, ("float32",))
    if any(size != 1 for size in view.shape):
        raise LaunchError(f"tensor_scale has shape {list(view.shape)}, but must be one value")
    return view, 1.0


def _output(name: str, given: Any, like: View, shape: tuple[int, ...], types: tuple[str, ...]) -> View:
    view = view_of(name, empty_like(like, shape, types[0]) if given is None else given, types, shape)
    if 0 not in shape and shape[-1] > 1 and view.strides[-1] != 1:
        raise LaunchError(f"{name} has strides {list(view.strides)}, but its last axis must be contiguous")
    require_no_overlap(name, view)
    return view
