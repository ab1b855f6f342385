"""The kernels among which cuBLAS 13 chooses on Hopper, by their arithmetic, as in docs/libraries.md."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from zeroulp.simulator.arithmetic.tensor_core import TF32_IGNORED_BITS
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.matrices import ceil_div
from zeroulp.simulator.models.matmul.lanes import Lanes
from zeroulp.simulator.models.matmul.steps import Gemm

Kernel = Literal[
    "wgmma",
    "segment_k",
    "s16816",
    "s1688",
    "sgemm",
    "xmma",
    "xmma_buffered",
    "gemmSN_NN",
    "gemmSN_TN",
    "gemv2T",
    "gemvx",
]
Recipe = dict[str, Any]

ON_TENSOR_CORES = ("wgmma", "segment_k", "s16816", "s1688")
MOST_LANES = 1024
_USUAL_TILE_K = {"s16816": 64, "s1688": 32, "gemmSN_NN": 128, "gemvx": 1}
_USUAL_LANES = {"segment_k": 2, "xmma": 2, "xmma_buffered": 3, "gemvx": 32}
_MOST_SPLITS, _MOST_SHARES = 64, 160
_FEW_ROWS, _SHORT_K = 16, 2048
_VECTOR_BYTES, _LINE_BYTES = 16, 128


def kernel_steps(steps: Gemm, kernel: Kernel, tile_k: int | None, lanes: int | None) -> Gemm:
    if lanes is not None and kernel not in _USUAL_LANES:
        raise InputError(
            f"lanes is only for the kernels {', '.join(_USUAL_LANES)}; leave it out, or set kernel"
        )
    depth = _USUAL_TILE_K.get(kernel, 1) if tile_k is None else tile_k
    count = _USUAL_LANES.get(kernel, 1) if lanes is None else lanes
    if depth < 1 or not 1 <= count <= MOST_LANES:
        raise InputError(f"tile_k must be at least 1, and lanes from 1 to {MOST_LANES}")
    if kernel == "gemvx" and count & (count - 1):
        raise InputError(f"lanes is {count}, but gemvx has a power of two")
    choices: dict[str, Recipe] = {
        "wgmma": {},
        "segment_k": {"lanes": Lanes(count, 32, "tree", in_turn=False)},
        "s16816": {"head_tile": depth},
        "s1688": {"products": 8, "head_tile": depth},
        "sgemm": {"products": 1},
        "xmma": {"products": 1, "lanes": Lanes(count, 8)},
        "xmma_buffered": {"products": 1, "lanes": Lanes(count, 8, "buffers")},
        "gemmSN_NN": {"products": 1, "promote_every": depth},
        "gemmSN_TN": {"products": 1, "promote_every": 256, "lanes": Lanes(16)},
        "gemv2T": {"products": 1, "promote_every": 512, "lanes": Lanes(16)},
        "gemvx": {"products": 1, "lanes": Lanes(count, depth, "halves")},
    }
    return replace(steps, **choices[kernel])


def nearest_tf32(x: Array) -> Array:
    """Ties go to even. The tensor core then drops the low bits."""
    codes = bits(x)
    rounded = codes >> TF32_IGNORED_BITS
    rounded &= 1
    rounded += (1 << TF32_IGNORED_BITS - 1) - 1
    rounded += codes
    values = rounded.view(np.float32)
    values[np.isnan(x)] = np.nan
    return values


def recipes(m: int, n: int, k: int, element_bytes: int, has_bias: bool) -> Iterator[Recipe]:
    """What cuBLAS has been seen to run for such a product, as parameters of `torch.matmul`."""
    is_f32, vector = element_bytes == 4, _VECTOR_BYTES // element_bytes
    line = _LINE_BYTES // element_bytes
    tf32 = {"allow_tf32": True} if is_f32 else {}
    yield from ({**tf32, "split_length": length} for length in _split_lengths(k, line))
    if not (is_f32 or k % vector or n % vector):
        return

    def of_cutlass(**kernel: Any) -> Iterator[Recipe]:
        others = ("in_place",) * has_bias if is_f32 else ("in_place", "rounded")
        for length in _split_lengths(
            k, vector if k % line else line, _MOST_SPLITS * (4 if k <= _SHORT_K else 1)
        ):
            for reduction in ("f32", *(others if length else ())):
                yield {**kernel, "split_length": length, "reduction": reduction}

    if is_f32:
        yield from (
            {**tf32, "kernel": "segment_k", "lanes": count} for count in range(2, min(8, k // 32) + 1)
        )
        yield from of_cutlass(kernel="sgemm")
        for lanes in range(2, min(_MOST_SPLITS, ceil_div(k, 8)) + 1):
            yield from ({"kernel": name, "lanes": lanes} for name in ("xmma", "xmma_buffered")[: lanes - 1])
    else:
        yield {"kernel": "sgemm"}
    if min(m, n) <= _FEW_ROWS:
        yield {"kernel": "gemmSN_TN"}
        for count, depth in ((4, 128), (2, 256)):
            yield {"kernel": "gemmSN_NN", "tile_k": depth, "split_length": ceil_div(k, count)}
    if min(m, n) == 1:
        yield from _of_vectors(k, has_bias and not is_f32)
    tiles = {"s1688": (32, 16)} if is_f32 else {"s1688": (32,), "s16816": (64, 128, 32)}
    for name, depths in tiles.items():
        for depth in depths:
            yield from of_cutlass(**tf32, kernel=name, tile_k=depth)


def _of_vectors(k: int, rounds_before_bias: bool) -> Iterator[Recipe]:
    for length in _split_lengths(k, 1):
        whole, count = length or k, ceil_div(k, length or k)
        cut = {"split_length": length, "reduction": "late_bias" if length and rounds_before_bias else "f32"}
        if 16 * count <= _MOST_SHARES:
            yield {"kernel": "gemv2T", **cut}
        for lanes in (32, 16, 8, 4, 2, 64):
            runs = (1, 64) if length else (1, 64, 4, ceil_div(k, lanes))
            is_seen = lanes * count <= _MOST_SHARES or (lanes == 32 and whole <= 64)
            for run in dict.fromkeys(run for run in runs if is_seen and run < whole):
                yield {"kernel": "gemvx", "lanes": lanes, "tile_k": run, **cut}


def _split_lengths(k: int, unit: int, most: int = _MOST_SPLITS) -> list[int | None]:
    lengths = (ceil_div(ceil_div(k, count), unit) * unit for count in range(1, most + 1))
    return list(dict.fromkeys(length if length < k else None for length in lengths))
