"""Ordinary Triton kernels, and the program that times one of them on one core.

It runs in a process of its own, since Triton picks its interpreter when it is imported, and since a first
launch is only that once: `python -m` this module, with a kernel's name and a count of launches.
It prints JSON.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

from zeroulp.conformance.observe.simulated.block import simulate

_jit: Callable[[Callable[..., None]], Any] = triton.jit
_Value: TypeAlias = tl.tensor
"""Triton takes no `Any` for an annotation."""
_SIDE, _TOKENS, _HEAD, _TILE = 4096, 1024, 128, 64


@_jit
def rmsnorm(x: _Value, w: _Value, y: _Value, n: _Value, eps: _Value, block: tl.constexpr) -> None:
    row, cols = tl.program_id(0), tl.arange(0, block)
    values = tl.load(x + row * n + cols, mask=cols < n, other=0.0).to(tl.float32)
    weights = tl.load(w + cols, mask=cols < n, other=0.0).to(tl.float32)
    tl.store(
        y + row * n + cols, values * tl.rsqrt(tl.sum(values * values, 0) / n + eps) * weights, mask=cols < n
    )


@_jit
def _softmax(x: _Value, y: _Value, n: _Value, block: tl.constexpr) -> None:
    row, cols = tl.program_id(0), tl.arange(0, block)
    values = tl.load(x + row * n + cols, mask=cols < n, other=-float("inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values, 0))
    tl.store(y + row * n + cols, powers / tl.sum(powers, 0), mask=cols < n)


@_jit
def _swiglu(gate: _Value, up: _Value, y: _Value, n: _Value, block: tl.constexpr) -> None:
    i = tl.program_id(0) * block + tl.arange(0, block)
    g, u = tl.load(gate + i, mask=i < n).to(tl.float32), tl.load(up + i, mask=i < n).to(tl.float32)
    tl.store(y + i, g * tl.sigmoid(g) * u, mask=i < n)


@_jit
def attention(
    q: _Value, k: _Value, v: _Value, out: _Value, scale: _Value, head: tl.constexpr, tile: tl.constexpr
) -> None:
    m, d = tl.program_id(0) * tile + tl.arange(0, tile), tl.arange(0, head)
    queries = tl.load(q + m[:, None] * head + d[None, :])
    top, total = tl.full((tile,), -float("inf"), tl.float32), tl.zeros((tile,), tl.float32)
    sums = tl.zeros((tile, head), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * tile, tile):
        n = start + tl.arange(0, tile)
        scores = tl.dot(queries, tl.trans(tl.load(k + n[:, None] * head + d[None, :]))) * scale
        scores = tl.where(m[:, None] >= n[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, rescale = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = tl.load(v + n[:, None] * head + d[None, :])
        total, sums = (
            total * rescale + tl.sum(p, 1),
            tl.dot(p.to(values.dtype), values, sums * rescale[:, None]),
        )
        top = new_top
    tl.store(out + m[:, None] * head + d[None, :], sums / total[:, None])


@_jit
def _matmul(a: _Value, b: _Value, c: _Value, n: _Value, tile: tl.constexpr) -> None:
    rows, cols = tl.program_id(0) * tile + tl.arange(0, tile), tl.program_id(1) * tile + tl.arange(0, tile)
    sums, ks = tl.zeros((tile, tile), tl.float32), tl.arange(0, 64)
    for start in range(0, n, 64):
        x = tl.load(a + rows[:, None] * n + (start + ks)[None, :])
        sums = tl.dot(x, tl.load(b + (start + ks)[:, None] * n + cols[None, :]), sums)
    tl.store(c + rows[:, None] * n + cols[None, :], sums)


def _halves(count: int, *shape: int) -> list[Any]:
    return [torch.randn(shape).half() for _ in range(count)]


def _call(name: str) -> Callable[[], object]:
    """One launch, on f16 tensors that are already there."""
    if name == "attention":
        x = _halves(4, _TOKENS, _HEAD)
        return lambda: attention[(_TOKENS // _TILE,)](*x, 1.442695 * _HEAD**-0.5, _HEAD, _TILE, num_stages=2)
    if name == "matmul":
        x = _halves(3, _TOKENS, _TOKENS)
        return lambda: _matmul[_TOKENS // 128, _TOKENS // 128](*x, _TOKENS, 128)
    side = 8 if name == "start" else _SIDE
    x = _halves(3, side, _SIDE)
    if name == "softmax":
        return lambda: _softmax[(side,)](*x[:2], _SIDE, _SIDE)
    if name == "swiglu":
        return lambda: _swiglu[(side * _SIDE // 1024,)](*x, side * _SIDE, 1024)
    return lambda: rmsnorm[(side,)](*x, _SIDE, 1e-6, _SIDE, num_warps=8)


def _mend_interpreter() -> None:
    """Triton 3.6 takes `int` of an array of one element for a loop's bound, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def _seconds(name: str, runs: int) -> list[float]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    call, times = _call(name), []
    if is_interpreted := os.environ.get("TRITON_INTERPRET") == "1":
        _mend_interpreter()
    with nullcontext() if is_interpreted else simulate():
        for _ in range(runs):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return times


if __name__ == "__main__":
    print(json.dumps({"seconds": _seconds(sys.argv[1], int(sys.argv[2])), "triton": triton.__version__}))
