"""A block-scaled FP8 GEMM in Triton, as first written and as mended.

It began as an f16 GEMM, whose last step cast the sums to f16. The output later became bf16 and the cast
stayed. Triton converts on a store without a word, so each result is rounded twice, and overflows at 65,504.
"""

import torch
import triton
import triton.language as tl

TILE_M, TILE_N = 64, 64


@triton.jit(do_not_specialize=["m", "n"])
def kernel(a, b, scale_a, scale_b, out, m, n, k, CAST: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr):
    rows = tl.program_id(0) * TM + tl.arange(0, TM)
    cols = tl.program_id(1) * TN + tl.arange(0, TN)
    i, j, blocks = rows % m, cols % n, tl.cdiv(k, 128)
    total = tl.zeros((TM, TN), tl.float32)
    for block in range(blocks):
        ks = block * 128 + tl.arange(0, 128)
        x = tl.load(a + i[:, None] * k + ks[None, :], ks[None, :] < k, 0.0)
        w = tl.load(b + j[None, :] * k + ks[:, None], ks[:, None] < k, 0.0)
        u = tl.load(scale_a + i * blocks + block)
        v = tl.load(scale_b + j // 128 * blocks + block)
        total += tl.dot(x, w) * (u[:, None] * v[None, :])  # Triton fuses the sum with the product
    inside = (rows[:, None] < m) & (cols[None, :] < n)
    tl.store(out + rows[:, None] * n + cols[None, :], total.to(CAST), inside)


def launch(a, b, scale_a, scale_b, cast):
    (m, k), n = a.shape, len(b)
    out = torch.empty(m, n, dtype=torch.bfloat16, device=a.device)
    grid = triton.cdiv(m, TILE_M), triton.cdiv(n, TILE_N)
    kernel[grid](a, b, scale_a, scale_b, out, m, n, k, cast, TILE_M, TILE_N)
    return out


def first_draft(a, b, scale_a, scale_b):
    return launch(a, b, scale_a, scale_b, tl.float16)


def mended(a, b, scale_a, scale_b):
    return launch(a, b, scale_a, scale_b, tl.bfloat16)
