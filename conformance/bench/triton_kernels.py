"""Ordinary Triton kernels, and the program that times one of them on one core.

It runs in a process of its own, since Triton picks its interpreter when it is imported, and since a first
launch is only that once: `python -m` this module, with a kernel's name and a count of launches.
It prints JSON. With `chain` after those, the launches take turns with `chain` on the same operands.
"""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl

from zeroulp.conformance.bench.timing import count_differing, in_turn
from zeroulp.conformance.observe.simulated.block import simulate
from zeroulp.conformance.verifying.judge import judge
from zeroulp.conformance.verifying.runs import Trial
from zeroulp.conformance.verifying.verdict import Verdict
from zeroulp.simulator import chain
from zeroulp.simulator.formats import Array

_jit: Callable[[Callable[..., None]], Any] = triton.jit
_Value: TypeAlias = tl.tensor
"""Triton takes no `Any` for an annotation."""
_SIDE, _TOKENS, _HEAD, _TILE = 4096, 1024, 128, 64
_SCALE = 1.442695 * _HEAD**-0.5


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


class _Problem(NamedTuple):
    launch: Callable[..., object]
    """It takes the inputs, and then the output."""
    reference: Callable[..., Any]
    inputs: list[Any]
    output: Any


def plain_rmsnorm(x: Any, w: Any) -> Any:
    return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6) * w


def _problem(name: str) -> _Problem:
    """One launch, on f16 tensors that are already there."""
    if name == "attention":
        *inputs, out = _halves(4, _TOKENS, _HEAD)
        return _Problem(
            lambda *x: attention[(_TOKENS // _TILE,)](*x, _SCALE, _HEAD, _TILE, num_stages=2),
            lambda q, k, v: _weights(q, k) @ v,
            inputs,
            out,
        )
    if name == "matmul":
        *inputs, out = _halves(3, _TOKENS, _TOKENS)
        grid = _TOKENS // 128, _TOKENS // 128
        return _Problem(lambda *x: _matmul[grid](*x, _TOKENS, 128), torch.matmul, inputs, out)
    side = 8 if name == "start" else _SIDE
    first, second, out = _halves(3, side, _SIDE)
    if name == "softmax":
        return _Problem(lambda *x: _softmax[(side,)](*x, _SIDE, _SIDE), lambda x: x.softmax(1), [first], out)
    if name == "swiglu":
        return _Problem(
            lambda *x: _swiglu[(side * _SIDE // 1024,)](*x, side * _SIDE, 1024),
            lambda gate, up: gate * gate.sigmoid() * up,
            [first, second],
            out,
        )
    return _Problem(
        lambda *x: rmsnorm[(side,)](*x, _SIDE, 1e-6, _SIDE, num_warps=8),
        lambda x, w: plain_rmsnorm(x, w[0]),
        [first, second],
        out,
    )


def _weights(q: Any, k: Any) -> Any:
    is_later = torch.ones(_TOKENS, _TOKENS, dtype=torch.bool).triu(1)
    return (q @ k.T * (_SCALE * math.log(2))).masked_fill(is_later, -math.inf).softmax(1)


def verified(
    kernel: Callable[..., Any], reference: Callable[..., Any], inputs: dict[str, Any]
) -> tuple[Verdict, Array]:
    """The verdict, which must be that it is right, and the output that it is of."""
    trial = Trial(kernel, inputs)
    verdict, (output,) = judge(trial, trial.expected(reference))
    if verdict.status != "right":
        sys.exit(f"the verdict is {verdict.status}")
    return verdict, output.got


def _expected(name: str, problem: _Problem) -> Array:
    """The matmul's bits by `chain`. Another's depend on Triton's layouts, and are those of a verified run."""
    if name == "matmul":
        a, b = (x.numpy() for x in problem.inputs)
        return chain(a, b.T).astype(np.float16)

    def kernel(x: list[Any]) -> Any:
        problem.launch(*x, out := torch.empty_like(problem.output))
        return out

    return verified(kernel, lambda x: problem.reference(*x), {"x": problem.inputs})[1]


def _mend_interpreter() -> None:
    """Triton 3.6 takes `int` of an array of one element for a loop's bound, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def _launches(name: str, runs: int) -> dict[str, Any]:
    """The interpreter's bits are no GPU's, so of those it counts the ones that are not finite."""
    problem, times, outputs = _problem(name), [], []
    if is_interpreted := os.environ.get("TRITON_INTERPRET") == "1":
        _mend_interpreter()
    with nullcontext() if is_interpreted else simulate():
        for _ in range(runs):
            outputs.append(torch.full_like(problem.output, math.nan))
            start = time.perf_counter()
            problem.launch(*problem.inputs, outputs[-1])
            times.append(time.perf_counter() - start)
    if is_interpreted:
        return {"seconds": times, "mismatches": sum(int((~x.isfinite()).sum()) for x in outputs)}
    want = _expected(name, problem)
    return {"seconds": times, "mismatches": sum(count_differing(x.numpy(), want) for x in outputs)}


def _beside_chain(name: str, runs: int) -> dict[str, Any]:
    """Multiply-adds a second. A causal kernel does only those of the tiles that it visits."""
    problem = _problem(name)
    if name == "matmul":
        pairs, done = [(problem.inputs[0], problem.inputs[1].T)], _TOKENS**3
    else:
        q, k, v = problem.inputs
        pairs, done = (
            [(q, k), (_weights(q.float(), k.float()).half(), v.T)],
            _TOKENS * (_TOKENS + _TILE) * _HEAD,
        )
    operands = [(a.numpy(), b.contiguous().numpy()) for a, b in pairs]
    outputs = [torch.full_like(problem.output, math.nan) for _ in range(runs)]
    unused = iter(outputs)
    with simulate():
        ours, peer = in_turn(
            [lambda: problem.launch(*problem.inputs, next(unused)), lambda: [chain(*x) for x in operands]],
            runs,
        )
    want = _expected(name, problem)
    mismatches = sum(count_differing(x.numpy(), want) for x in outputs)
    for number, (a, b) in enumerate(operands):
        rows = chain(a[:: _TOKENS // 8], b, oracle="numpy")
        mismatches += sum(count_differing(x[number][:: _TOKENS // 8], rows) for x in peer.outputs)
    chained = sum(a.size * len(b) for a, b in operands)
    return {"ours": done / ours.seconds, "chain": chained / peer.seconds, "mismatches": mismatches}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    measure = _beside_chain if sys.argv[3:] == ["chain"] else _launches
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2])) | {"triton": triton.__version__}))
