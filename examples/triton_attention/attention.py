"""Attention over [heads, tokens, D] with an online softmax: a first draft with a bug, and mended."""

import torch
import triton
import triton.language as tl

TILE = 64


@triton.jit
def _attention(Q, K, V, Out, queries, keys, scale, D: tl.constexpr, TILE: tl.constexpr, MASKS: tl.constexpr):
    head, d = tl.program_id(1), tl.arange(0, D)
    m = tl.program_id(0) * TILE + tl.arange(0, TILE)
    rows = (head * queries + m[:, None]) * D + d[None, :]
    q = tl.load(Q + rows, mask=m[:, None] < queries, other=0.0)
    top = tl.full((TILE,), -float("inf"), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    sums = tl.zeros((TILE, D), tl.float32)
    for start in range(0, keys, TILE):
        n = start + tl.arange(0, TILE)
        tile = (head * keys + n[:, None]) * D + d[None, :]
        k = tl.load(K + tile, mask=n[:, None] < keys, other=0.0)
        v = tl.load(V + tile, mask=n[:, None] < keys, other=0.0)
        scores = tl.dot(q, tl.trans(k)) * scale
        if (
            MASKS
        ):  # the first draft lacks this, so a key past the end has the score 0 and a share of the softmax
            scores = tl.where(n[None, :] < keys, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp(scores - new_top[:, None])
        rescale = tl.exp(top - new_top)
        total = total * rescale + tl.sum(p, 1)
        sums = tl.dot(p.to(v.dtype), v, sums * rescale[:, None])
        top = new_top
    tl.store(Out + rows, sums / total[:, None], mask=m[:, None] < queries)


def _launch(q, k, v, masks):
    (heads, queries, d), out = q.shape, torch.empty_like(q)
    _attention[triton.cdiv(queries, TILE), heads](q, k, v, out, queries, k.shape[1], d**-0.5, d, TILE, masks)
    return out


def first_draft(q, k, v):
    return _launch(q, k, v, masks=False)


def mended(q, k, v):
    return _launch(q, k, v, masks=True)
