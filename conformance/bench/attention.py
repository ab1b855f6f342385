"""Decode attention beside a device copy, which bounds how fast the cache can be read."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np

from zeroulp.conformance.bench import timing
from zeroulp.conformance.bench.timing import Measurement
from zeroulp.conformance.suites.attention import CODE_FORMATS, ordinary, paged
from zeroulp.device.kernels.attention import PagedCache, decode_attention
from zeroulp.device.machine import find_gpu
from zeroulp.simulator import lmdeploy_decode_attention
from zeroulp.simulator.formats import bits

BATCH, HEADS, TOKENS, _PAGE_TOKENS = 32, 32, 4096, 64
_DISTINCT = 4  # sequences with different queries; the time that a launch takes does not depend on them


def problem(kv_format: Any, kv_heads: int) -> tuple[dict[str, Any], partial[Any], int]:
    """One sequence's K and V with all the queries, a launch, and the bytes of KV that it reads.

    Each sequence has its own pages, scattered over the cache. All hold the same 256 tokens, repeated.
    """
    cupy, short = timing.hopper_cupy(), ordinary("f16", kv_format, 128, (256,), (HEADS, kv_heads))
    kv = {
        key: np.concatenate([x] * (TOKENS // 256)) for key, x in short.items() if key not in ("q", "lengths")
    }
    q = ordinary("f16", "f16", 128, (1,) * _DISTINCT, (HEADS, kv_heads))["q"]
    q = np.tile(q, (BATCH // _DISTINCT, 1, 1))

    one = paged(kv, kv_format, (TOKENS,), _PAGE_TOKENS)
    pages, used_pages = len(one["k"]), TOKENS // _PAGE_TOKENS
    table = one.pop("page_table")[:, :used_pages] + np.arange(BATCH)[:, None] * pages
    order = np.random.default_rng(0).permutation(BATCH * pages)
    arrays = {key: cupy.asarray(x)[order % pages] for key, x in one.items()}
    table = cupy.asarray(np.argsort(order).astype(np.int32)[table])
    cache = PagedCache(**arrays, page_table=table, kv_format=kv_format)

    lengths, out = cupy.full(BATCH, TOKENS, np.int32), cupy.zeros(q.shape, q.dtype)
    read_bytes = BATCH * used_pages * sum(x[0].nbytes for x in one.values())
    return kv | {"q": q}, partial(decode_attention, cupy.asarray(q), cache, lengths, out=out), read_bytes


def _attention(kv_format: Any, kv_heads: int) -> Measurement:
    x, ours, read = problem(kv_format, kv_heads)
    q, out = x.pop("q"), ours.keywords["out"]
    (seconds,), copy_rate = timing.gpu_seconds([ours]), timing.copy_bytes_a_second()

    # The sequences hold the same tokens, so their heads can share one pass of the oracle.
    as_one = q[:_DISTINCT].reshape(_DISTINCT, kv_heads, -1).swapaxes(0, 1).reshape(1, -1, q.shape[-1])
    want: Any = lmdeploy_decode_attention(as_one, lengths=[TOKENS], **x, kv_format=kv_format)
    want = want.reshape(kv_heads, _DISTINCT, -1).swapaxes(0, 1)
    mismatches = int(np.count_nonzero(bits(out.get()).reshape(-1, *want.shape) != bits(want)))
    roofline = {"operations": 4.0 * q.size * TOKENS, "bytes": read, "seconds": seconds}
    rates = read / seconds / 1e9, copy_rate / 1e9
    return Measurement("GB/s", *rates, "a device copy", mismatches, find_gpu().name, roofline=roofline)


def benchmarks() -> timing.Benchmarks:
    for kv_heads, kv_format in product((16, 8), ("f16", *CODE_FORMATS)):
        yield f"attention/{kv_heads}_heads_{kv_format}", partial(_attention, kv_format, kv_heads)
