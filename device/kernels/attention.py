"""The launchers of `cuda/decode_attention.cu` and `cuda/append_kv.cu`, and their paged cache."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from math import prod
from numbers import Real
from typing import Any, Literal

import numpy as np

from zeroulp.device.arrays import (
    View,
    c_struct,
    empty_like,
    is_capturing,
    is_on_gpu,
    output_view,
    refuse_in_graph,
    require_one_device,
    view_of,
)
from zeroulp.device.compiler import PORTABLE, Kernel
from zeroulp.device.errors import LaunchError
from zeroulp.device.kernels.indices import integers_on_host
from zeroulp.device.kernels.tiling import require_choice
from zeroulp.device.launch_cache import with_launch_cache
from zeroulp.device.machine import find_gpu, import_cupy
from zeroulp.device.runtime import launch, on_stream

Method = Literal["simt", "tables", "mma"]
_OLDEST = {"f16": "sm_75", "bf16": PORTABLE}  # bf16 arithmetic came with sm_80
_STAGES = {16: 3, 8: 2, 4: 2}  # by the bits of a value
_HALVES = ("float16", "bfloat16")
_FORMATS = {
    "f16": ("SAME", 16),
    "bf16": ("SAME", 16),
    "u8": ("U8", 8),
    "u4": ("U4", 4),
    "e4m3": ("FP8", 8),
    "e2m1": ("FP4", 4),
}
"""Each format's name in CUDA, and its bits."""


@dataclass(frozen=True, kw_only=True)
class PagedCache:
    """Contiguous arrays on the GPU. A page holds a multiple of 64 tokens.

    `k` and `v` are uint8 [pages, KV heads, page tokens, bytes of a row], with 4-bit codes packed low nibble
    first. A quantised cache has `params` [pages, KV heads, page tokens, 4] of the queries' type: K's scale
    and zero, then V's. `page_table` is int32 [sequences, pages of each].
    """

    k: Any
    v: Any
    page_table: Any
    kv_format: Literal["f16", "bf16", "u8", "u4", "e4m3", "e2m1"]
    params: Any = None


def _dense(
    name: str, x: Any, dtypes: tuple[str, ...], shape: tuple[int | None, ...], alignment: int = 4
) -> View:
    view = view_of(name, x, dtypes, shape)
    axes = enumerate(zip(view.shape, view.strides, strict=True))
    if view.address % alignment or any(
        size > 1 and stride != prod(view.shape[i + 1 :]) for i, (size, stride) in axes
    ):
        raise LaunchError(f"{name} must be contiguous, and start on a multiple of {alignment} bytes; copy it")
    return view


def _checked_cache(cache: PagedCache, like: View, sequences: int | None) -> tuple[View, View, Any]:
    """K, the page table, and the kernels' argument, for rows like those of `like`."""
    require_choice("kv_format", cache.kv_format, tuple(_FORMATS))
    require_choice("the head size", like.shape[2], (64, 128, 192))
    quantised = cache.kv_format not in ("f16", "bf16")
    if not quantised and cache.kv_format != like.format:
        raise LaunchError(f"the cache is {cache.kv_format}, so the queries and tokens must be too")
    k = _dense(
        "cache.k",
        cache.k,
        ("uint8",),
        (None, None, None, like.shape[2] * _FORMATS[cache.kv_format][1] // 8),
        16,
    )
    v = _dense("cache.v", cache.v, ("uint8",), k.shape, 16)
    params = _dense("cache.params", cache.params, (like.dtype,), (*k.shape[:3], 4), 8) if quantised else None
    table = _dense("cache.page_table", cache.page_table, ("int32",), (sequences, None))
    if 0 in k.shape or k.shape[2] % 64 or table.shape[1] * k.shape[2] > 2**30 or k.shape[1] > 65535:
        raise LaunchError(
            f"cache.k has shape {list(k.shape)}; it needs pages of a multiple of 64 tokens, "
            "and sequences of up to 2^30"
        )
    require_one_device(like, k, v, params, table)
    return (
        k,
        table,
        c_struct(
            "4Q4i",
            k.address,
            v.address,
            params.address if params else 0,
            table.address,
            *k.shape[:3],
            table.shape[1],
        ),
    )


def _require_room(name: str, values: Any, limit: int) -> None:
    if (wrong := values[(values < 0) | (values > limit)]).size:
        raise LaunchError(f"{name} holds {wrong[0]}, but the page table has room for 0 to {limit}")


def _pages_at(k: View, table: View, entries: Any) -> Any:
    """These entries of the page table, which must be real pages. The others may hold anything."""
    pages = table.as_cupy_codes().get().view(np.int32)[entries] if table.shape[1] else np.zeros(0, int)
    if (outside := pages[(pages < 0) | (pages >= k.shape[0])]).size:
        raise LaunchError(f"page_table holds {outside[0]}, but the cache has pages 0 to {k.shape[0] - 1}")
    return pages.astype(np.int64)


def _integers(name: str, x: Any, count: int) -> Any:
    if len(host := integers_on_host(name, x)) != count:
        raise LaunchError(f"{name} has {len(host)} entries, but must have {count}")
    return host


def _defines(dtype: str, kv_format: str, head_size: int) -> tuple[tuple[str, int | str], ...]:
    return (
        ("CFG_BFLOAT", int(dtype == "bf16")),
        ("CFG_KV_FORMAT", _FORMATS[kv_format][0]),
        ("CFG_HEAD_SIZE", head_size),
    )


def _shared_bytes(kv_format: str, head_size: int, heads: int, stages: int, method: Method) -> int:
    bits = _FORMATS[kv_format][1]
    rings = stages * (8 * head_size * bits + (0 if bits == 16 else 512))
    return max(rings + (256 + 4096 * heads if method == "tables" else 0), 16 * heads * (head_size + 2))


def methods_for(dtype: str, kv_format: str, head_size: int, heads: int) -> tuple[Method, ...]:
    """Those that can take this problem, Hopper's default first."""
    able = {
        "simt": True,
        "tables": _FORMATS[kv_format][1] == 4 and head_size == 128 and heads % 2 == 0,
        "mma": dtype == "f16" and kv_format != "f16",
    }
    # The tensor cores lower the clock, and need more registers.
    # So they win only where two blocks share a multiprocessor, and nothing spills.
    order: tuple[Method, ...] = (
        ("tables", "mma", "simt") if 256 < heads * head_size <= 512 else ("tables", "simt", "mma")
    )
    return tuple(method for method in order if able[method])


@cache
def append_kernel(dtype: str, kv_format: str, head_size: int) -> Kernel:
    return Kernel("append_kv.cu", "append_kv", _defines(dtype, kv_format, head_size), _OLDEST[dtype])


@cache
def attention_kernel(
    dtype: str,
    kv_format: str,
    head_size: int,
    heads: int,
    stages: int,
    fused_sum: bool,
    float_out: bool,
    method: Method,
) -> Kernel:
    macros = {
        "HEADS": heads,
        "STAGES": stages,
        "FUSED_SUM": fused_sum,
        "FLOAT_OUT": float_out,
        "SHARED_BYTES": _shared_bytes(kv_format, head_size, heads, stages, method),
    }
    defines = (
        *_defines(dtype, kv_format, head_size),
        ("CFG_METHOD", method.upper()),
        *((f"CFG_{name}", int(value)) for name, value in macros.items()),
    )
    # Other tensor cores may keep too few bits of the smallest products.
    return Kernel(
        "decode_attention.cu", "decode_attention", defines, "sm_90a" if method == "mma" else _OLDEST[dtype]
    )


def append_kv(
    cache: PagedCache, k: Any, v: Any, sequences: Any, positions: Any, *, stream: Any = None
) -> None:
    """Write k and v [tokens, KV heads, D] into the cache, with the bits of the model `lmdeploy.quantize_kv`.

    Token i becomes position `positions[i]` of sequence `sequences[i]`.
    """
    keys = _dense("k", k, _HALVES, (None, None, None))
    values, (count, heads, size) = _dense("v", v, (keys.dtype,), keys.shape), keys.shape
    pages, table, argument = _checked_cache(cache, keys, None)
    require_one_device(keys, values)
    if heads != pages.shape[1]:
        raise LaunchError(f"k has {heads} heads, but the cache has {pages.shape[1]}")
    if count == 0:
        return
    with on_stream(stream, keys):
        refuse_in_graph("tokens cannot be appended")
        owner, place = _integers("sequences", sequences, count), _integers("positions", positions, count)
        _require_room("sequences", owner, table.shape[0] - 1)
        _require_room("positions", place, table.shape[1] * pages.shape[2] - 1)
        entry, slot = np.divmod(place.astype(np.int64), pages.shape[2])
        if len(np.unique(_pages_at(pages, table, (owner, entry)) * pages.shape[2] + slot)) < count:
            raise LaunchError("two tokens would go into one slot of the cache; give each its own")
        places = import_cupy().asarray(np.stack([owner, place], 1).astype(np.int32))
        tokens = c_struct("3Q", keys.address, values.address, places.data.ptr)
        launch(append_kernel(keys.format, cache.kv_format, size), (count, heads), 64, (tokens, argument))


@with_launch_cache("out")
def decode_attention(
    q: Any,
    cache: PagedCache,
    lengths: Any,
    *,
    scale_log2: float | None = None,
    splits: int = 1,
    window: int = 0,
    fused_sum: bool = True,
    out: Any = None,
    out_dtype: Literal["f16", "bf16", "f32"] | None = None,
    partials: tuple[Any, Any, Any] | None = None,
    heads_per_block: int | None = None,
    stages: int | None = None,
    method: Method | None = None,
    check_indices: bool = True,
    stream: Any = None,
) -> Any:
    """Attention of q [B, Hq, D] over each sequence's first `lengths` tokens: `lmdeploy.decode_attention`.

    `partials` takes float32 arrays for O [B, Hq, splits, D], M and L. `heads_per_block`, `stages` and
    `method` change no bit; one stage means plain loads instead of `cp.async`.
    """
    queries = _dense("q", q, _HALVES, (None, None, None))
    batch, query_heads, size = queries.shape
    pages, table, argument = _checked_cache(cache, queries, batch)
    group, extra = divmod(query_heads, pages.shape[1])
    if extra or not group or batch > 65535:
        raise LaunchError(
            f"q has shape {list(queries.shape)}; it needs a multiple of {pages.shape[1]} heads, "
            "and up to 65535 rows"
        )
    gpu = find_gpu(queries.device)
    splits, window = (int(x) if isinstance(x, np.integer) else x for x in (splits, window))
    if stages is None:
        stages = _STAGES[_FORMATS[cache.kv_format][1]] if gpu.capability >= (8, 0) else 1
    for name, value, choices in (
        ("splits", splits, range(1, 129)),
        ("window", window, range(2**31)),
        ("stages", stages, range(1, 9)),
    ):
        require_choice(name, value, choices)
    # Four heads share the work of reading and decoding, but halve the number of blocks.
    roomy = size <= 128 and batch * query_heads * splits >= 4 * gpu.multiprocessors
    heads = heads_per_block or next(count for count in (4, 2, 3, 1)[not roomy :] if group % count == 0)
    require_choice("heads_per_block", heads, tuple(count for count in (1, 2, 3, 4) if group % count == 0))
    methods = methods_for(queries.format, cache.kv_format, size, heads)
    if method is None:
        method = methods[0] if gpu.capability == (9, 0) else "simt"
    where = f"with {queries.format} queries, {cache.kv_format} K and V, D = {size} and {heads} heads a block"
    require_choice(f"{where}, method", method, methods)
    if (shared_bytes := _shared_bytes(cache.kv_format, size, heads, stages, method)) > gpu.shared_bytes:
        raise LaunchError(f"{stages} stages need {shared_bytes} bytes of shared memory; use fewer")
    if scale_log2 is None:
        scale_log2 = 1.4426950408889634 / float(np.sqrt(np.float32(size)))
    if not (isinstance(scale_log2, Real) and 0 < scale_log2 < 2.0**127):
        raise LaunchError(f"scale_log2 is {scale_log2!r}, but must be a positive float32")
    require_choice("fused_sum", fused_sum, (True, False))
    if partials is not None and not (isinstance(partials, tuple | list) and len(partials) == 3):
        raise LaunchError("partials must be three arrays: O, M and L")

    with on_stream(stream, queries):
        result = output_view(queries, out, queries.shape, out_dtype, queries.format, (queries.format, "f32"))
        if batch == 0:
            return result.owner
        _dense("out", result.owner, (result.dtype,), queries.shape, result.itemsize)
        if not is_on_gpu(lengths) or (check_indices and not is_capturing()):
            refuse_in_graph("lengths must be an int32 array on the GPU")
            host = _integers("lengths", lengths, batch)
            _require_room("lengths", host, table.shape[1] * pages.shape[2])
            ends, starts = host.astype(np.int64)[:, None], np.arange(table.shape[1]) * pages.shape[2]
            _pages_at(pages, table, (starts < ends) & (starts + pages.shape[2] > ends - (window or ends)))
            lengths = import_cupy().asarray(host.astype(np.int32))
        counts = _dense("lengths", lengths, ("int32",), (batch,))
        shapes = (
            (batch, query_heads, splits, size),
            (batch, query_heads, splits),
            (batch, query_heads, splits),
        )
        if partials is None and splits > 1:
            refuse_in_graph("pass arrays for the partials")
            partials = tuple(empty_like(queries, shape, "float32") for shape in shapes)
        kept = [
            _dense("a partial", x, ("float32",), shape)
            for x, shape in zip(partials or (), shapes, strict=bool(partials))
        ]
        spans = sorted((view.address, prod(view.shape) * view.itemsize) for view in (result, *kept))
        if any(start + length > after for (start, length), (after, _) in pairwise(spans)):
            raise LaunchError("out and the partials overlap; give each its own memory")
        require_one_device(queries, result, counts, *kept)
        addresses = (
            queries.address,
            result.address,
            *([view.address for view in kept] or [0] * 3),
            counts.address,
        )
        arguments = (
            c_struct("6Q3if", *addresses, query_heads, splits, window, np.float32(scale_log2)),
            argument,
        )
        kernel = attention_kernel(
            queries.format, cache.kv_format, size, heads, stages, fused_sum, result.format == "f32", method
        )
        # An early start would crowd the blocks onto the multiprocessors that come free first.
        launch(kernel, (query_heads // heads, splits, batch), 128, arguments, shared_bytes)
        if splits > 1:
            launch(replace(kernel, name="reduce_splits"), (query_heads, batch), size, arguments, early=True)
    return result.owner
