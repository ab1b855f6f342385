"""Our attention against `lmdeploy.decode_attention`, and our cache writer against `lmdeploy.quantize_kv`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from zeroulp.conformance.inputs import DATA, Draws, special_values
from zeroulp.conformance.observe.cases import Case, Tensors, from_model
from zeroulp.conformance.observe.harness import Harness
from zeroulp.conformance.suites.shipped_captures import ShippedCapture, shipped_captures
from zeroulp.device.kernels.attention import (
    Method,
    PagedCache,
    append_kernel,
    append_kv,
    attention_kernel,
    decode_attention,
)
from zeroulp.simulator.formats import FORMATS, Array, bits, pack_nibbles, round_to
from zeroulp.simulator.models.quantise.lmdeploy_quantize_kv import lmdeploy_quantize_kv
from zeroulp.simulator.oracles import Oracle

CODE_FORMATS = ("u8", "u4", "e4m3", "e2m1")
_UNUSED = 0xFF  # NaN in every unused slot, scale and zero


def shuffled_pages(lengths: Sequence[int], page_tokens: int) -> tuple[Array, int, Any]:
    """A page table with -1 past each end, the number of pages (one is spare), and each token's place."""
    counts = [-(-length // page_tokens) for length in lengths]
    order = np.argsort(Draws(tuple(lengths)).integers((sum(counts) + 1,), 0, 2**31), kind="stable")
    table = np.full((len(lengths), max(counts) + 1), -1, np.int32)
    table[np.arange(table.shape[1]) < np.array(counts)[:, None]] = order[1:]
    sequence, position = (
        np.repeat(np.arange(len(lengths)), lengths),
        np.concatenate([np.arange(n) for n in lengths]),
    )
    return table, len(order), (table[sequence, position // page_tokens], slice(None), position % page_tokens)


def paged(
    x: Tensors, kv_format: str, lengths: Sequence[int], page_tokens: int, fill: int = _UNUSED
) -> dict[str, Array]:
    """The arrays of a `PagedCache` that holds these logical tensors."""
    table, pages, place = shuffled_pages(lengths, page_tokens)
    four_bits = FORMATS[kv_format].width_bits == 4
    rows = {
        name: pack_nibbles(x[name], "low_first") if four_bits else x[name].view(np.uint8) for name in "kv"
    }
    if kv_format in CODE_FORMATS:
        rows["params"] = np.stack([x[f"{side}_{part}"] for side in "kv" for part in ("scale", "zero")], -1)
    arrays = {"page_table": table}
    for name, row in rows.items():
        shape = pages, row.shape[1], page_tokens, row.shape[2] * row.itemsize
        arrays[name] = np.full(shape, fill, np.uint8).view(row.dtype)
        arrays[name][place] = row
    return arrays


def _launch(
    gpu: Harness, x: Tensors, *, page_tokens: int, params: dict[str, Any], tuning: dict[str, Any]
) -> None:
    options: dict[str, Any] = params | tuning
    kv_format, shape = options.pop("kv_format"), (*x["q"].shape[:2], options["splits"])
    arrays = {
        name: gpu.upload(array)
        for name, array in paged(x, kv_format, x["lengths"].tolist(), page_tokens).items()
    }
    out = gpu.output("out", x["q"].shape, FORMATS[options["out_dtype"]].dtype)
    if options.pop("partials"):
        shapes = {"partial_o": (*shape, x["q"].shape[2]), "partial_m": shape, "partial_l": shape}
        options["partials"] = tuple(gpu.output(name, size, np.float32) for name, size in shapes.items())
    decode_attention(
        gpu.upload(x["q"]),
        PagedCache(**arrays, kv_format=kv_format),
        gpu.upload(x["lengths"]),
        out=out,
        **options,
    )


def case(
    name: str,
    about: str,
    inputs: Callable[[], Tensors],
    dtype: str = "f16",
    size: int = 64,
    heads: int = 2,
    stages: int = 3,
    page_tokens: int = 64,
    method: Method = "simt",
    **params: Any,
) -> Case:
    """By default it compares a float32 output and the partials: 16 bits hide a wrong order of additions."""
    params = {"kv_format": dtype, "splits": 1, "fused_sum": True, "out_dtype": "f32", **params}
    params.setdefault("partials", params["splits"] > 1)
    float_out = params["out_dtype"] == "f32"
    return Case(
        name=f"attention/{name}",
        about=about,
        kernel=attention_kernel(
            dtype, params["kv_format"], size, heads, stages, params["fused_sum"], float_out, method
        ),
        inputs=inputs,
        launch=partial(
            _launch,
            page_tokens=page_tokens,
            params=params,
            tuning={"heads_per_block": heads, "stages": stages, "method": method},
        ),
        **from_model("lmdeploy.decode_attention", **params),
    )


def ordinary(
    dtype: str,
    kv_format: Any,
    size: int,
    lengths: Sequence[int],
    heads: tuple[int, int] = (2, 1),
    shape: Callable[..., None] | None = None,
) -> dict[str, Array]:
    """Bell-shaped values with (query, KV) heads. `shape` may change the float64 q, k and v in place."""
    draws = Draws((size, tuple(lengths), heads))
    q = draws.fine_bell((len(lengths), heads[0], size))
    k, v = draws.fine_bell((2, sum(lengths), heads[1], size))
    if shape:
        shape(q, k, v)
    x = {"q": round_to(q, dtype), "k": round_to(k, dtype), "v": round_to(v, dtype)}
    return quantised(x | {"lengths": np.array(lengths, np.int32)}, kv_format)


def quantised(original: Tensors, kv_format: Any, oracle: Oracle | str = "auto") -> dict[str, Array]:
    x = dict(original)
    if kv_format in CODE_FORMATS:
        for side in "kv":
            parts = lmdeploy_quantize_kv(x[side], kv_format=kv_format, oracle=oracle)
            x[side], x[f"{side}_scale"], x[f"{side}_zero"] = parts
    return x


def maximum_first(q: Array, k: Array, v: Array) -> None:
    """The largest score lies in the first tile, which is taken last"""
    k[3] = q[0, 0] / 2


def maximum_last(q: Array, k: Array, v: Array) -> None:
    """The largest score lies in the last tile"""
    k[-1] = q[0, 0] / 2


def very_negative(q: Array, k: Array, v: Array) -> None:
    """Every score is below -50,000"""
    q[:], k[:] = 30 + q / 64, -30 + k / 64


def constant_rows(q: Array, k: Array, v: Array) -> None:
    """Rows of K and V whose values are all equal, and whose scale is therefore 0"""
    k[::2], v[::3] = k[::2, :, :1], v[::3, :, :1]


def not_finite() -> Tensors:
    """Products of f16 that overflow downwards, a NaN code in V, and a product that overflows upwards"""

    def shape(q: Array, k: Array, v: Array) -> None:
        q[..., 0], k[..., 0] = 0, 0
        q[::2, 0, 0], k[[64, 68], 0, 0], k[-1, 0, 0] = 300, -300, 300

    x = ordinary("f16", "e4m3", 64, (80, 80, 80), shape=shape)
    bits(x["v"])[100, 0, 9] = 0x7F
    return x


def minus_zero() -> Tensors:
    """Two warps cancel to less than the smallest normal number, and the others add -0"""

    def shape(q: Array, k: Array, v: Array) -> None:
        q[:], k[:], v[:] = np.arange(64) == 0, -1000, -1
        for token, score, value in ((0, -126, -1.5), (16, -126, 1.25), (32, 0, -0.0)):
            k[token], v[token] = score, value

    x = ordinary("f16", "u8", 64, (128,), shape=shape)
    x["v_scale"][32] = -0.0
    return x


def from_gpt2(kv_format: str) -> Tensors:
    return quantised(ShippedCapture(DATA / "gpt2_attention.safetensors").inputs(), kv_format)


def in_a_batch(alone: bool) -> Tensors:
    """The last of three sequences, with its neighbours or without."""
    x = ordinary("f16", "f16", 64, (500, 7, 200))
    return {name: array[-200:] if name in "kv" else array[-1:] for name, array in x.items()} if alone else x


def _launch_append(gpu: Harness, x: Tensors, *, kv_format: Any, lengths: tuple[int, ...]) -> None:
    table, pages, _ = shuffled_pages(lengths, 64)
    (_, heads, size), arrays = x["x"].shape, {}
    widths = dict.fromkeys("kv", (size * FORMATS[kv_format].width_bits // 8, np.dtype(np.uint8)))
    for name, (width, dtype) in (
        widths | ({"params": (4, x["x"].dtype)} if kv_format in CODE_FORMATS else {})
    ).items():
        arrays[name] = gpu.output(name, (pages, heads, 64, width), dtype)
        arrays[name].view(np.uint8).fill(0)
    places = np.repeat(np.arange(len(lengths)), lengths), np.concatenate([np.arange(n) for n in lengths])
    cache = PagedCache(**arrays, page_table=gpu.upload(table), kv_format=kv_format)
    append_kv(cache, gpu.upload(x["x"]), gpu.upload(x["x"][::-1]), *places)


def _predict_append(kv_format: Any, lengths: tuple[int, ...], x: Tensors, oracle: Oracle) -> Tensors:
    """The whole cache, so that a token in the wrong slot shows. V is K backwards."""
    logical = quantised({"k": x["x"], "v": x["x"][::-1]}, kv_format, oracle)
    arrays = paged(logical, kv_format, lengths, 64, fill=0)
    del arrays["page_table"]
    return arrays


def append_case(
    name: str, inputs: Callable[[], Tensors], dtype: str, kv_format: str, size: int, lengths: tuple[int, ...]
) -> Case:
    return Case(
        f"append_kv/{name}",
        "Rows of every size, constant rows, narrow rows and special values, into shuffled pages",
        "lmdeploy.quantize_kv",
        append_kernel(dtype, kv_format, size),
        inputs,
        partial(_launch_append, kv_format=kv_format, lengths=lengths),
        partial(_predict_append, kv_format, lengths),
        params={"kv_format": kv_format},
    )


def hard_rows(dtype: str, size: int, tokens: int) -> Tensors:
    draws, fmt = Draws((dtype, size)), FORMATS[dtype]
    levels = np.linspace(-fmt.bias, fmt.bias, tokens).astype(int).tolist()
    x = np.stack([draws.floats((1, size), level - 3, level, fmt) for level in levels])
    x[1::8] = x[1::8, :, :1]
    x[2::8] = draws.sprinkle(x[2::8], special_values(fmt), size)
    bits(x)[3::16] &= fmt.sign_bit
    return {"x": x}


def _f16(lengths: tuple[int, ...], heads: tuple[int, int] = (2, 1)) -> Callable[[], Tensors]:
    return partial(ordinary, "f16", "f16", 64, lengths, heads)


def _option_cases() -> Iterator[Case]:
    about = "One head a block, the unfused sum, and an f16 output"
    yield case("one_head", about, _f16((200,), (3, 3)), heads=1, fused_sum=False, out_dtype="f16")
    about = "Three heads a block, on pages of 128 tokens"
    yield case("three_heads", about, _f16((200, 130), (6, 2)), heads=3, page_tokens=128)
    about = "Four heads a block, with four stages"
    yield case("four_heads", about, _f16((200, 70), (8, 2)), heads=4, stages=4)
    yield case("plain_loads", "Plain loads, as on GPUs without cp.async", _f16((300, 1)), stages=1)
    yield case("two_stages", "Two stages", _f16((300, 1)), stages=2)
    yield case("window", "A sliding window that starts inside a tile", _f16((300, 40)), window=100, splits=2)
    yield case("too_many_splits", "More splits than tiles", _f16((130,)), splits=33)
    yield case("two_passes", "35 parts, reduced in two passes", _f16((2200,)), splits=35)


def cases() -> Iterator[Case]:
    lengths = (0, 1, 63, 64, 65, 700)
    for index, (dtype, code) in enumerate(product(("f16", "bf16"), (None, *CODE_FORMATS))):
        kv_format, size = code or dtype, (64, 128, 192)[index % 3]
        name, inputs = f"{dtype}_{kv_format}", partial(ordinary, dtype, kv_format, size, lengths)
        about = f"Lengths 0, 1, 63, 64, 65 and 700 on shuffled pages, D = {size}"
        yield case(name, about, inputs, dtype, size, kv_format=kv_format, splits=2)
        yield append_case(name, partial(hard_rows, dtype, 64, 40), dtype, kv_format, 64, (3, 37))
    yield from _option_cases()
    for shape, kv_format in product(
        (maximum_first, maximum_last, very_negative, constant_rows), ("f16", "u8")
    ):
        inputs = partial(ordinary, "f16", kv_format, 64, (300,), shape=shape)
        yield case(
            f"{shape.__name__}_{kv_format}", shape.__doc__ or "", inputs, kv_format=kv_format, splits=2
        )
    for kv_format in ("f16", *CODE_FORMATS):
        about = "Q, K and V of two heads of GPT-2's layer 5"
        yield case(
            f"gpt2_{kv_format}", about, partial(from_gpt2, kv_format), heads=1, kv_format=kv_format, splits=2
        )
    about = "The same sequence, alone and beside longer and shorter ones"
    yield case("sequence_alone", about, partial(in_a_batch, alone=True), splits=3)
    yield case("sequence_in_a_batch", about, partial(in_a_batch, alone=False), splits=3)
    yield from _other_methods(lengths)
    yield from map(captured_case, shipped_captures("lmdeploy_decode_attention"))


def _other_methods(lengths: tuple[int, ...]) -> Iterator[Case]:
    builds: tuple[tuple[Method, str, str, int, int], ...] = (
        ("tables", "f16", "u4", 128, 2),
        ("tables", "bf16", "e2m1", 128, 4),
        ("mma", "f16", "u8", 128, 4),
        ("mma", "f16", "u4", 64, 3),
    )
    for method, dtype, kv_format, size, heads in builds:
        inputs = partial(ordinary, dtype, kv_format, size, lengths, (heads, 1))
        about = f"The method {method}, with {heads} heads a block and D = {size}"
        options: dict[str, Any] = {"method": method, "kv_format": kv_format, "stages": 2}
        yield case(f"{method}_{dtype}_{kv_format}", about, inputs, dtype, size, heads, **options)
    # The tensor cores would get these wrong, so the kernel must notice, and start again without them.
    yield case("not_finite", not_finite.__doc__ or "", not_finite, method="mma", kv_format="e4m3")
    yield case(
        "minus_zero", minus_zero.__doc__ or "", minus_zero, method="mma", kv_format="u8", scale_log2=1.0
    )


def captured_case(capture: ShippedCapture) -> Case:
    dtype, size = capture.format_of("q"), capture.shape_of("q")[2]
    return capture.attach(
        case(
            f"lmdeploy_{capture.name}", "", capture.inputs, dtype, size, 1, out_dtype=dtype, **capture.params
        )
    )
