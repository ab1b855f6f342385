"""Random calls at the sizes of real LLMs, from decoding one token to a prefill of 4,096."""

from collections.abc import Callable, Mapping
from functools import partial
from random import Random

from zeroulp.conformance.observe.libraries import trials
from zeroulp.conformance.observe.libraries.trials import Trial

LAYERS = {
    "GPT-2": (768, 3072),
    "Qwen2.5 0.5B": (896, 4864),
    "Llama 3.2 1B": (2048, 8192),
    "Gemma 2B": (2048, 16384),
    "gpt-oss": (2880, 2880),
    "Phi-3 mini": (3072, 8192),
    "Gemma 2 9B": (3584, 14336),
    "Qwen2.5 7B": (3584, 18944),
    "Llama 2 7B": (4096, 11008),
    "Llama 3 8B": (4096, 14336),
    "Llama 2 13B": (5120, 13824),
    "Qwen3 32B": (5120, 25600),
    "DeepSeek-V3, an expert": (7168, 2048),
    "DeepSeek-V3": (7168, 18432),
    "Llama 3 70B": (8192, 28672),
}
"""The hidden size, and that of the MLP."""

HEADS = {
    "GPT-2": (12, 12, 64),
    "Qwen2.5 0.5B": (14, 2, 64),
    "Llama 3.2 1B": (32, 8, 64),
    "Phi-2": (32, 32, 80),
    "Phi-3 mini": (32, 32, 96),
    "Llama 2 7B": (32, 32, 128),
    "Llama 3 8B": (32, 8, 128),
    "Qwen2.5 7B": (28, 4, 128),
    "Llama 3 70B": (64, 8, 128),
    "StableLM 2 12B": (32, 8, 160),
    "Nemotron-4 340B": (96, 8, 192),
    "Gemma 2B": (8, 1, 256),
    "Gemma 2 9B": (16, 8, 256),
}
"""Query heads, KV heads and the head size."""


def _between(draw: Random, low: int, high: int) -> int:
    """Each doubling is as likely as any other."""
    return int(low * ((high + 1) / low) ** draw.random())


def _product(draw: Random, fewest_rows: int = 1) -> tuple[int, int, int]:
    hidden, mlp = draw.choice([*LAYERS.values()])
    return _between(draw, fewest_rows, 4096), *draw.choice([(hidden, hidden), (mlp, hidden), (hidden, mlp)])


def _scaled_mm(scaling: str, draw: Random) -> Trial:
    (m, n, k), out_dtype = _product(draw), draw.choice(["bf16", "f16", "f32"])
    if scaling in ("block", "row_block"):  # cuBLAS refuses other heights
        m += -m % 4
    fast_accum = scaling in ("tensor", "row") and draw.random() < 0.5
    bias = out_dtype != "f32" and draw.random() < 0.75
    formats = draw.choices([("e4m3", "e4m3"), ("e5m2", "e4m3"), ("e4m3", "e5m2")], [8, 1, 1])[0]
    return trials.scaled_mm(m, n, k, scaling, out_dtype, fast_accum, bias, formats)


def _matmul(dtype: str, draw: Random) -> Trial:
    return trials.matmul(*_product(draw), dtype, draw.choice(["nk", "kn"]))


def _int_mm(draw: Random) -> Trial:
    return trials.int_mm(*_product(draw, 17))  # PyTorch refuses fewer


def _triton_dot(draw: Random) -> Trial:
    m, n, k = _product(draw)
    formats = draw.choice([("f16", "f16"), ("bf16", "bf16"), ("e4m3", "e4m3"), ("e5m2", "e4m3")])
    fp8 = formats[1] == "e4m3"
    tile = 16 if m <= 16 else 64 if m <= 256 else 128, 64, 128 if fp8 else 64
    return trials.triton_dot(m, n, k, formats, tile, "f32", draw.choice([None, 64]) if fp8 else None)


def _flash_attention(draw: Random) -> Trial:
    (heads, kv_heads, size), dtype = draw.choice([*HEADS.values()]), draw.choice(["f16", "bf16"])
    if draw.random() < 0.5:
        batch, queries, keys, causal = _between(draw, 1, 32), 1, _between(draw, 16, 8192), False
    else:
        batch, queries, causal = _between(draw, 1, 4), _between(draw, 16, 4096), draw.random() < 0.75
        keys = queries
    return trials.flash_attention(batch, heads, kv_heads, queries, keys, size, dtype, causal)


SWEEPS: Mapping[str, Callable[[Random], Trial]] = {
    **{
        f"scaled_mm_{scaling}": partial(_scaled_mm, scaling)
        for scaling in ("tensor", "row", "block", "row_block", "block_row")
    },
    **{f"matmul_{dtype}": partial(_matmul, dtype) for dtype in ("f16", "bf16")},
    "int_mm": _int_mm,
    "triton_dot": _triton_dot,
    "flash_attention": _flash_attention,
}
