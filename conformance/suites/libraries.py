"""The kernels of PyTorch, Triton and DeepGEMM, against the presets that model them."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from zeroulp.conformance.inputs import Draws, Shape, special_values
from zeroulp.conformance.observe.cases import Case, Tensors, from_model
from zeroulp.conformance.observe.libraries.calls import (
    LibraryCall,
    deep_gemm,
    default_attention,
    flash_attention,
    int_mm,
    matmul,
    scaled_mm,
    triton_dot,
)
from zeroulp.simulator.formats import FORMATS, Array
from zeroulp.simulator.models.registry import get_model

_MOST_DRAWN = 1 << 20
_E4M3 = ("e4m3", "e4m3")
_SCALES = {
    "tensor": "A scale for each tensor",
    "row": "A scale for each row and column",
    "block": "1×128 and 128×128 scales",
    "row_block": "1×128 and 1×128 scales",
    "block_row": "128×128 and 1×128 scales",
}


def _shuffled(draws: Draws, count: int) -> Array:
    return np.argsort(draws.integers((count,), 0, 1 << 30), kind="stable")


def _windows(draws: Draws, pool: Array, shape: Shape) -> Array:
    """Rows that start at different places in the pool, which is far quicker than drawing every value."""
    windows = sliding_window_view(pool, shape[-1])
    starts = _shuffled(draws, len(windows))
    return np.asarray(windows[starts[: prod(shape[:-1])].reshape(shape[:-1])])


def ordinary(call: LibraryCall) -> dict[str, Array]:
    def values(name: str, shape: tuple[int, ...], dtype: str) -> Array:
        draws = Draws((name, shape))
        if dtype == "int8":
            return draws.integers(shape, -128, 127).astype(np.int8)
        if name == "offsets":
            rows = call.tensors["a"].shape[0]
            return np.array([0, *np.sort(draws.integers((shape[0] - 2,), 0, rows)), rows], np.int32)
        if name.startswith("scale"):
            return draws.floats(shape, -5, -3, signed=False)
        exponents = (-3, 0) if name in ("q", "k") else (-6, 2)
        if prod(shape) > _MOST_DRAWN:
            pool = draws.floats((8 * (prod(shape[:-1]) + shape[-1]),), *exponents, FORMATS[dtype])
            return _windows(draws, pool, shape)
        return draws.floats(shape, *exponents, FORMATS[dtype])

    return {name: values(name, *spec) for name, spec in call.tensors.items()}


def cancelling(call: LibraryCall) -> Tensors:
    """The bias takes away all of the first row but its last bits, which a 16-bit output would else hide."""
    x = ordinary(call)
    del x["bias"]
    return x | {"bias": -get_model(call.model).function(**x, **call.params, rows=[0])[0]}


def extreme(call: LibraryCall) -> Tensors:
    """Zero sums, special values, and scales of either sign that take results down past the subnormals."""
    x, draws = ordinary(call), Draws("extreme")
    specials = special_values(FORMATS[call.tensors["a"].dtype])
    x["a"][1] = 0
    x["a"][2, 1:] = 0
    x["a"][2, 0] = specials[1]
    x["a"][3 : 3 + len(specials), 5] = specials
    if "scale_a" in x:
        x["scale_a"] = -draws.floats(x["scale_a"].shape, -73, -71, signed=False)
        x["scale_b"] = draws.floats(x["scale_b"].shape, -73, -71, signed=x["scale_b"].size > 1)
    return x


def tiny_scales(call: LibraryCall) -> Tensors:
    x = ordinary(call)
    return x | {name: x[name] * np.float32(2.0**-60) for name in ("scale_a", "scale_b")}


def opposed(call: LibraryCall) -> Tensors:
    """Products that cancel in pairs, so that the outputs hold little but their sums' roundings."""
    x, k = ordinary(call), call.tensors["a"].shape[-1]
    order = _shuffled(Draws("opposed"), k)
    first, second, odd = np.split(order, [k // 2, k // 2 * 2])
    x["a"][..., second], x["a"][..., odd] = -x["a"][..., first], 0
    partner = np.arange(k)
    partner[second] = first
    x["b"] = x["b"].take(partner, axis=-1)
    if "bias" in x:
        x["bias"] = (x["bias"] / 4096).astype(x["bias"].dtype)
    return x


def special_keys(call: LibraryCall) -> Tensors:
    """NaN and infinity that only some queries see, one huge score, and values that are subnormal or −0."""
    x, keys = ordinary(call), call.tensors["k"].shape[2]
    x["v"][..., keys * 2 // 3, 3], x["v"][..., keys // 3, 5], x["v"][..., 7] = np.nan, np.inf, -0.0
    x["v"][..., 6] = (np.arange(keys) % 50).astype(np.uint16).view(x["v"].dtype)
    x["q"][:, -1, 0, 0], x["q"][:, 0, -1] = np.nan, 64
    return x


def case(
    name: str, about: str, call: LibraryCall, inputs: Callable[[LibraryCall], Tensors] = ordinary
) -> Case:
    return Case(
        name=f"libraries/{name}",
        about=about,
        kernel=call,
        inputs=partial(inputs, call),
        launch=call.launch,
        **from_model(call.model, **call.params),
    )


def _scaled_mm_cases() -> Iterator[Case]:
    for scaling, fast in [*((scaling, False) for scaling in _SCALES), ("tensor", True), ("row", True)]:
        name, about = f"scaled_mm_{scaling}", _SCALES[scaling]
        if fast:
            name, about = f"{name}_fast", f"{about}, fast accumulation"
        m, n = (132, 16) if scaling == "block_row" else (16, 144)
        small = partial(scaled_mm, m, n, 656, scaling, fast_accum=fast)
        yield case(f"{name}_f32", about, small("f32"))
        yield case(f"{name}_bias", f"{about}, and a bias that cancels", small("f16", bias=True), cancelling)
        if not fast:
            call = small("f32", formats=("e5m2", "e4m3"))
            yield case(f"{name}_extreme", f"{about}; zeros, special values and underflow", call, extreme)
        if scaling != "row":
            call = scaled_mm(8, 64, 8192, scaling, "f16", fast, bias=True)
            yield case(f"{name}_long", f"{about}, a bias, and a K that cuBLAS splits", call, cancelling)
    call = scaled_mm(16, 64, 8192, "tensor", "f32", formats=("e5m2", "e4m3"))
    yield case(
        "scaled_mm_tensor_long_extreme", "Zeros, special values and underflow in splits", call, extreme
    )
    yield case("scaled_mm_to_e4m3", "An FP8 output", scaled_mm(16, 144, 656, "tensor", "e4m3", bias=True))


def _triton_cases() -> Iterator[Case]:
    for name, about, formats, tile, interval in (
        ("f16", "f16 on mma.sync", ("f16", "f16"), (16, 64, 64), None),
        ("bf16", "bf16, which is never promoted", ("bf16", "bf16"), (128, 64, 64), 32),
        ("e4m3", "FP8 in one chain", _E4M3, (64, 64, 128), None),
        ("promoted", "Mixed FP8, promoted every 64", ("e5m2", "e4m3"), (128, 64, 128), 64),
        ("low_tile", "FP8 in tiles too low for wgmma", _E4M3, (16, 64, 128), 64),
    ):
        yield case(f"triton_{name}", about, triton_dot(19, 80, 528, formats, tile, "f32", interval))


def _deep_gemm_cases() -> Iterator[Case]:
    yield case("deep_gemm", "Block scales, with a last block of 80 columns", deep_gemm(70, 208, 1024))
    yield case("deep_gemm_groups", "Three uneven groups", deep_gemm(200, 128, 512, groups=3))
    yield case("deep_gemm_extreme", "Zeros, special values and underflow", deep_gemm(16, 256, 512), extreme)
    about = "Scales whose product is subnormal, with results that are not"
    yield case("deep_gemm_tiny_scales", about, deep_gemm(16, 256, 512), tiny_scales)


def _flash_cases() -> Iterator[Case]:
    for name, about, call in (
        ("prefill_d64", "Causal, grouped heads", flash_attention(1, 2, 1, 70, 70, 64, "f16", True)),
        ("prefill_d96", "Causal, two blocks of keys", flash_attention(1, 1, 1, 70, 70, 96, "bf16", True)),
        ("prefill_d256", "Causal, with split keys", flash_attention(1, 1, 1, 66, 66, 256, "bf16", True)),
        ("batch_d128", "A batch, without a mask", flash_attention(2, 2, 2, 9, 120, 128, "f16")),
        ("decode_d64", "One token, split keys", flash_attention(2, 14, 2, 1, 600, 64, "bf16")),
        ("decode_d128", "One token, split keys", flash_attention(2, 8, 2, 1, 700, 128, "f16")),
        ("decode_d192", "One token, split keys", flash_attention(1, 12, 1, 1, 333, 192, "bf16")),
        ("decode_d256", "One token, over 32 splits", flash_attention(1, 8, 1, 1, 2200, 256, "f16")),
    ):
        yield case(f"flash_{name}", about, call)


def _cublas_cases() -> Iterator[Case]:
    """At shapes for which cuBLAS 13.1 picks each kind of kernel."""
    for name, about, call in (
        ("linear_bias", "F.linear with a bias", matmul(3, 896, 896, "f16", bias=True)),
        ("linear_bias_split", "A bias, and a K that is split", matmul(4, 2880, 2880, "f16", bias=True)),
        ("bmm", "A chain for each batch", matmul(32, 64, 128, "bf16", "kn", batch=(4,))),
        ("batches_unaligned", "Two axes of batches, odd N", matmul(20, 47, 256, "f16", batch=(2, 8))),
        ("unaligned_head", "The partial tile of K comes first", matmul(100, 130, 250, "f16")),
        ("unaligned_split", "Steps of 8, in splits", matmul(74, 35, 147, "bf16")),
        ("unaligned_in_place", "Splits added in the output", matmul(17, 161, 503, "bf16", bias=True)),
        ("unaligned_rounded", "Splits rounded to 16 bits", matmul(92, 139, 344, "bf16", bias=True)),
        ("unaligned_few_rows", "Few rows, on CUDA cores", matmul(12, 16, 223, "bf16")),
        ("unaligned_few_rows_kn", "The same for [K, N]", matmul(4, 213, 219, "f16", "kn", bias=True)),
        ("unaligned_vector", "One row, on CUDA cores", matmul(1, 4869, 896, "f16", bias=True)),
        ("unaligned_vector_split", "One row, in splits", matmul(1, 18, 313, "bf16", "kn", bias=True)),
        ("tf32", "Operands rounded to tf32", matmul(3, 3072, 768, "tf32", bias=True)),
        ("tf32_unaligned", "tf32 in splits with partial tiles", matmul(96, 41, 1045, "tf32", "kn", True)),
        ("tf32_segments", "tf32 in three segments of K", matmul(97, 2048, 7168, "tf32", "kn")),
        ("f32_in_place", "Float32, with the bias first", matmul(14, 768, 3072, "f32", "kn", bias=True)),
        ("f32_lanes", "Float32, in interleaved splits", matmul(22, 524, 869, "f32")),
        ("f32_buffers", "The same, added through buffers", matmul(9, 1024, 2048, "f32")),
        ("f32_vector", "One row of float32", matmul(1, 2048, 2048, "f32", "kn")),
    ):
        yield case(name, about, call, opposed)
    for dtype in ("tf32", "f32"):
        about = "Zeros and special values"
        yield case(f"{dtype}_extreme", about, matmul(33, 136, 520, dtype), extreme)


def _cudnn_cases() -> Iterator[Case]:
    """Where warps add atomically, every order gives these inputs the same bits. A test sees to that."""
    for name, about, shape, dtype, mask in (
        ("prefill_d64", "Causal, grouped heads", (1, 2, 1, 140, 140, 64), "f16", "is_causal"),
        ("prefill_d96", "No mask", (2, 1, 1, 20, 300, 96), "bf16", ""),
        ("top_left_d256", "Causal, with more keys", (1, 1, 1, 40, 150, 256), "bf16", "is_causal"),
        ("bottom_right_d128", "A causal mask as a tensor", (1, 2, 2, 20, 270, 128), "f16", "causal"),
        ("decode_32", "One token, few keys", (2, 14, 2, 1, 23, 64), "bf16", ""),
        ("decode_64", "One token, blocks of 64 keys", (1, 16, 2, 1, 200, 128), "f16", ""),
        ("decode_128", "One token, keys shared by four warps", (1, 4, 1, 1, 400, 192), "bf16", ""),
        ("decode_split", "One token, interleaved splits", (1, 8, 2, 1, 1200, 128), "bf16", ""),
    ):
        call = default_attention(*shape, dtype, mask)
        yield case(f"cudnn_{name}", about, call)
        if name in ("prefill_d64", "decode_split"):
            yield case(f"cudnn_{name}_special", f"{about}; special values", call, special_keys)


def cases() -> Iterator[Case]:
    yield from _scaled_mm_cases()
    for dtype, b_layout in (("f16", "nk"), ("bf16", "kn")):
        call = matmul(33, 136, 520, dtype, b_layout)
        yield case(f"matmul_{dtype}", "One chain, with zeros and special values", call, extreme)
        yield case(f"matmul_{dtype}_long", "A K that cuBLAS splits", matmul(64, 64, 8192, dtype, b_layout))
    yield from _cublas_cases()
    yield case("int_mm", "Exact int32 sums", int_mm(33, 72, 4104))
    yield from _triton_cases()
    yield from _deep_gemm_cases()
    yield from _flash_cases()
    yield from _cudnn_cases()
