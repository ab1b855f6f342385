"""Decode attention beside a device copy, which bounds how fast the cache can be read."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from zeroulp.conformance.bench.timing import Benchmark, Measurement, copy_bytes_a_second, gpu_seconds
from zeroulp.conformance.suites.attention import CODE_FORMATS, ordinary, paged
from zeroulp.device.kernels.attention import PagedCache, decode_attention
from zeroulp.device.machine import find_gpu, import_cupy, require_hopper
from zeroulp.simulator import lmdeploy_decode_attention
from zeroulp.simulator.formats import bits

BATCH, HEADS, TOKENS = 32, 32, 4096
_DISTINCT = 4  # sequences with different queries; the time that a launch takes does not depend on them


def problem(kv_format: Any, kv_heads: int) -> tuple[dict[str, Any], partial[Any], int]:
    """One sequence's K and V with all the queries, a launch, and the bytes of KV that it reads.

    Each sequence has its own pages, scattered over the cache. All hold the same tokens,
    which repeat after 256.
    """
    x: dict[str, Any]
    cupy, x = import_cupy(), ordinary("f16", kv_format, 128, (256,), (HEADS, kv_heads))
    x = {key: np.concatenate([array] * (TOKENS // 256)) for key, array in x.items() if key[0] in "kv"}
    q = ordinary("f16", "f16", 128, (1,) * _DISTINCT, (HEADS, kv_heads))["q"]
    q, one = np.tile(q, (BATCH // _DISTINCT, 1, 1)), paged(x, kv_format, (TOKENS,), 64)
    table = one.pop("page_table") + np.arange(BATCH, dtype=np.int32)[:, None] * len(one["k"])
    order = np.random.default_rng(0).permutation(BATCH * len(one["k"]))
    arrays = {key: cupy.asarray(array)[order % len(array)] for key, array in one.items()}
    table = np.argsort(order).astype(np.int32)[table[:, : TOKENS // 64]]
    cache, out = (
        PagedCache(**arrays, page_table=cupy.asarray(table), kv_format=kv_format),
        cupy.zeros(q.shape, q.dtype),
    )
    ours = partial(decode_attention, cupy.asarray(q), cache, cupy.full(BATCH, TOKENS, np.int32), out=out)
    return (
        x | {"q": q},
        ours,
        BATCH * sum(array.nbytes // len(array) for array in one.values()) * TOKENS // 64,
    )


def _attention(kv_format: Any, kv_heads: int, name: str) -> Measurement:
    require_hopper(gpu := find_gpu())
    x, ours, read = problem(kv_format, kv_heads)
    q, out = x.pop("q"), ours.keywords["out"]
    (seconds,), copy_rate = gpu_seconds([ours]), copy_bytes_a_second()

    # The sequences hold the same tokens, so their heads can share one pass of the oracle.
    as_one = q[:_DISTINCT].reshape(_DISTINCT, kv_heads, -1).swapaxes(0, 1).reshape(1, -1, q.shape[-1])
    want: Any = lmdeploy_decode_attention(as_one, lengths=[TOKENS], **x, kv_format=kv_format)
    want = want.reshape(kv_heads, _DISTINCT, -1).swapaxes(0, 1)
    mismatches = int(np.count_nonzero(bits(out.get()).reshape(-1, *want.shape) != bits(want)))
    roofline = {"operations": 4.0 * q.size * TOKENS, "bytes": read, "seconds": seconds}
    rates = read / seconds / 1e9, copy_rate / 1e9
    return Measurement(name, "GB/s", *rates, "a device copy", mismatches, gpu.name, roofline=roofline)


def benchmarks() -> Iterator[Benchmark]:
    for kv_heads, kv_format in product((16, 8), ("f16", *CODE_FORMATS)):
        yield Benchmark(f"attention/{kv_heads}_heads_{kv_format}", partial(_attention, kv_format, kv_heads))
