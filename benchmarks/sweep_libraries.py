"""Checks PyTorch and Triton against the oracle at random shapes of LLMs. It needs an H100 or H200.

Exit codes: 0 if at least 95 % of each sweep's shapes are exact, 1 if not, and 3 if it cannot run.
A shape at which the library differs from itself, by the order of its atomic additions, is not counted.
"""

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import isqrt
from pathlib import Path
from random import Random
from typing import Any, Literal

import numpy as np

from zeroulp.conformance.families.attention.arrivals import possible_outputs
from zeroulp.conformance.observe.host import to_numpy
from zeroulp.conformance.observe.libraries import calls
from zeroulp.conformance.observe.libraries.calls import LibraryCall, TensorSpec
from zeroulp.conformance.observe.libraries.launches import OnGpu, torch_type
from zeroulp.conformance.observe.libraries.watching import origin, unmodelled, watch
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.matrices import SCALE_BLOCK, ceil_div, narrow
from zeroulp.simulator.models.attention.flash_plan import FlashPlan
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import get_oracle

_FEWEST_ROWS = 64  # the oracle takes about as long for fewer
_RERUNS = 20
_SCORE_COST = 1500  # the multiply-adds that take the oracle as long as one score of attention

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


def _scaled_mm(scaling: str, draw: Random) -> LibraryCall:
    (m, n, k), out_dtype = _product(draw), draw.choice(["bf16", "f16", "f32"])
    if scaling in ("block", "row_block"):  # cuBLAS refuses other heights
        m += -m % 4
    fast_accum = scaling in ("tensor", "row") and draw.random() < 0.5
    bias = out_dtype != "f32" and draw.random() < 0.75
    formats = draw.choices([("e4m3", "e4m3"), ("e5m2", "e4m3"), ("e4m3", "e5m2")], [8, 1, 1])[0]
    return calls.scaled_mm(m, n, k, scaling, out_dtype, fast_accum, bias, formats)


def _matmul(dtype: str, draw: Random) -> LibraryCall:
    return calls.matmul(*_product(draw), dtype, draw.choice(["nk", "kn"]))


_HALVES, _LAYOUTS = ("f16", "bf16"), ("nk", "kn")
_VOCABULARIES = (30522, 32001, 32003, 32100, 50257, 50265)


def _scaled_mm_to_fp8(draw: Random) -> LibraryCall:
    return calls.scaled_mm(*_product(draw), "tensor", "e4m3", draw.random() < 0.5, draw.random() < 0.5)


def _linear(types: tuple[str, ...], bias_share: float, draw: Random) -> LibraryCall:
    return calls.matmul(*_product(draw), draw.choice(types), bias=draw.random() < bias_share)


def _unaligned(draw: Random) -> LibraryCall:
    """A vocabulary's logits, or a layer with a few more inputs, outputs or both."""
    m, n, k = _product(draw)
    more_n, more_k = draw.randint(1, 7), draw.randint(1, 7)
    shapes = (
        (draw.choice(_VOCABULARIES), min(n, k)),
        (n + more_n, k),
        (n, k + more_k),
        (n + more_n, k + more_k),
    )
    return calls.matmul(
        m, *draw.choice(shapes), draw.choice(_HALVES), draw.choice(_LAYOUTS), draw.random() < 0.5
    )


def _batched(draw: Random) -> LibraryCall:
    """Attention's two products, written out, or a layer of experts."""
    (heads, _, size), keys, dtype = (
        draw.choice([*HEADS.values()]),
        _between(draw, 16, 2048),
        draw.choice(_HALVES),
    )
    queries, batch = draw.choice([1, keys, keys]), (_between(draw, 1, 4), heads)
    (m, n, k), experts = _product(draw), (draw.choice([2, 4, 8]),)
    return draw.choice(
        [
            calls.matmul(queries, keys, size, dtype, "nk", batch=batch),
            calls.matmul(queries, size, keys, dtype, "kn", batch=batch),
            calls.matmul(
                min(m, 512), min(n, 4096), min(k, 8192), dtype, draw.choice(_LAYOUTS), batch=experts
            ),
        ]
    )


def _int_mm(draw: Random) -> LibraryCall:
    return calls.int_mm(*_product(draw, 17))  # PyTorch refuses fewer


def _triton_dot(draw: Random) -> LibraryCall:
    m, n, k = _product(draw)
    formats = draw.choice([("f16", "f16"), ("bf16", "bf16"), ("e4m3", "e4m3"), ("e5m2", "e4m3")])
    fp8 = formats[1] == "e4m3"
    tile = 16 if m <= 16 else 64 if m <= 256 else 128, 64, 128 if fp8 else 64
    return calls.triton_dot(m, n, k, formats, tile, "f32", draw.choice([None, 64]) if fp8 else None)


def _flash_attention(draw: Random) -> LibraryCall:
    (heads, kv_heads, size), dtype = draw.choice([*HEADS.values()]), draw.choice(["f16", "bf16"])
    if draw.random() < 0.5:
        batch, queries, keys, causal = _between(draw, 1, 32), 1, _between(draw, 16, 8192), False
    else:
        batch, queries, causal = _between(draw, 1, 4), _between(draw, 16, 4096), draw.random() < 0.75
        keys = queries
    return calls.flash_attention(batch, heads, kv_heads, queries, keys, size, dtype, causal)


def _default_prefill(draw: Random) -> LibraryCall:
    (heads, kv_heads, size), queries = draw.choice([*HEADS.values()]), _between(draw, 16, 4096)
    mask, past = draw.choice(
        [("is_causal", 0), ("is_causal", 0), ("", 0), ("causal", _between(draw, 1, 1024))]
    )
    shape = _between(draw, 1, 4), heads, kv_heads, queries, queries + past, size
    return calls.default_attention(*shape, draw.choice(_HALVES), mask)


def _default_decode(draw: Random) -> LibraryCall:
    heads, kv_heads, size = draw.choice([*HEADS.values()])
    shape = _between(draw, 1, 32), heads, kv_heads, 1, _between(draw, 16, 8192), size
    return calls.default_attention(*shape, draw.choice(_HALVES))


SWEEPS: Mapping[str, Callable[[Random], LibraryCall]] = {
    **{
        f"scaled_mm_{scaling}": partial(_scaled_mm, scaling)
        for scaling in ("tensor", "row", "block", "row_block", "block_row")
    },
    "scaled_mm_to_fp8": _scaled_mm_to_fp8,
    **{f"matmul_{dtype}": partial(_matmul, dtype) for dtype in ("f16", "bf16")},
    "linear_bias": partial(_linear, _HALVES, 1),
    "batched": _batched,
    "unaligned": _unaligned,
    **{f"linear_{dtype}": partial(_linear, (dtype,), 0.5) for dtype in ("tf32", "f32")},
    "int_mm": _int_mm,
    "triton_dot": _triton_dot,
    "flash_attention": _flash_attention,
    "default_prefill": _default_prefill,
    "default_decode": _default_decode,
}


@dataclass(frozen=True)
class Verdict:
    sweep: str
    call: str
    status: Literal["exact", "unrepeatable", "not modelled", "refused"]
    message: str = ""
    kernels: str = ""
    choices: str = ""
    part: str = ""
    """Which outputs were compared."""
    elements: int = 0
    compared: int = 0
    mismatches: int = 0


def check_shape(sweep: str, index: int, seed: int, budget: float) -> Verdict:
    """`budget` is the oracle's, in multiply-adds."""
    import torch

    draw = Random(f"{seed}/{sweep}/{index}")
    call = SWEEPS[sweep](draw)
    torch.manual_seed(draw.getrandbits(63))
    x = {name: _random(name, spec) for name, spec in call.tensors.items()}
    try:
        out, kernels, choices = watch(call, x)
    except RuntimeError as error:
        return Verdict(sweep, str(call), "refused", f"the library refused it: {error!s:.100}")
    some = some_heads if "q" in x else some_batches if out.ndim > 2 else some_tiles
    part, words = some({**x, "out": out}, draw, budget)
    inputs = {name: to_numpy(name, tensor) for name, tensor in part.items()}
    got, model, params = inputs.pop("out"), get_model(call.model), {**call.params, **choices}
    if "q" in x:  # the choices follow from the whole call's shape
        whole = Problem(model, {name: spec.stand_in() for name, spec in call.tensors.items()}, params).plan
        plan = replace(whole, **inputs, limits=whole.limits[-got.shape[2] :])
        want = plan.run()
    else:
        want = model.function(**inputs, **params, oracle=get_oracle())
    mismatches = int(np.count_nonzero(bits(got) != bits(want)))
    status: Any = "not modelled" if mismatches else "exact"
    message = unmodelled(kernels) if mismatches else ""
    if mismatches and "q" in x and _is_another_order(plan, got, want):
        runs = len({to_numpy("out", call.launch(x)).tobytes() for _ in range(_RERUNS)})
        if runs > 1:
            status = "unrepeatable"
            message = f"other atomic orders give the bits, and {_RERUNS} runs gave {runs} results"
    return Verdict(
        sweep,
        str(call),
        status,
        message,
        kernels,
        ", ".join(f"{name}={value}" for name, value in choices.items()),
        words,
        out.numel(),
        got.size,
        mismatches,
    )


def _is_another_order(plan: FlashPlan, got: Array, want: Array) -> bool:
    """Whether each query that differs has the bits of some order of its warps' atomic additions."""
    steps = replace(plan.steps, form=get_oracle())

    def is_possible(b: int, h: int, row: int) -> bool:
        kv, at = (b, h // plan.group), np.s_[row : row + 1]
        possible = possible_outputs(steps, plan.q[b, h, at], plan.k[kv], plan.v[kv], plan.limits[at])
        return bool((bits(narrow(possible, plan.out_dtype)) == bits(got[b, h, at])).all(axis=2).any())

    return steps.key_warps > 2 and all(
        is_possible(*at) for at in np.argwhere((bits(got) != bits(want)).any(axis=3))
    )


def _random(name: str, spec: TensorSpec) -> Any:
    import torch

    if spec.dtype == "int8":
        return torch.randint(-128, 128, spec.shape, dtype=torch.int8, device="cuda")
    if name.startswith("scale"):
        return (1 + 3 * torch.rand(spec.shape, device="cuda")) / 512
    values = torch.randn(
        spec.shape, dtype=torch.float32 if spec.dtype == "f32" else torch.float16, device="cuda"
    )
    return (values * 32 if spec.dtype.startswith("e") else values).to(torch_type(spec.dtype))


def _some(draw: Random, count: int, total: int) -> list[int]:
    """With the last, which is the ragged one."""
    return [*sorted(draw.sample(range(total - 1), min(count, total) - 1)), total - 1]


def some_tiles(x: OnGpu, draw: Random, budget: float) -> tuple[OnGpu, str]:
    """A smaller product, of whole blocks of rows and columns, so that block scales keep their meaning."""
    import torch

    (m, k), n, side = x["a"].shape, len(x["b"]), SCALE_BLOCK
    tiles = int(budget / (k * side * min(max(m, _FEWEST_ROWS), side)))
    tall = min(ceil_div(m, side), max(isqrt(tiles), tiles // ceil_div(n, side), 2))
    rows, cols = _some(draw, tall, ceil_div(m, side)), _some(draw, max(tiles // tall, 2), ceil_div(n, side))

    def take(tensor: Any, blocks: list[int], size: int) -> Any:
        if len(tensor) == 1:
            return tensor
        step = side if len(tensor) == size else 1
        return torch.cat([tensor[block * step : (block + 1) * step] for block in blocks])

    part = {name: take(x[name], *((rows, m) if name in ("a", "scale_a", "out") else (cols, n))) for name in x}
    part["out"] = take(part["out"].T, cols, n).T
    return part, f"in blocks of {side}, rows {rows} and columns {cols}"


def some_batches(x: OnGpu, draw: Random, budget: float) -> tuple[OnGpu, str]:
    flat = {name: tensor.flatten(end_dim=-3) for name, tensor in x.items()}
    (count, m, k), n = flat["a"].shape, flat["b"].shape[1]
    chosen = _some(draw, max(int(budget / (max(m, _FEWEST_ROWS) * n * k)), 1), count)
    return {name: tensor[chosen] for name, tensor in flat.items()}, f"batches {chosen}"


def some_heads(x: OnGpu, draw: Random, budget: float) -> tuple[OnGpu, str]:
    """Some KV heads, each as a sequence of its own, with their last queries."""
    (batch, heads, queries, size), (_, kv_heads, keys, _) = x["q"].shape, x["k"].shape
    group, rows = heads // kv_heads, int(budget / (keys * _SCORE_COST))
    last = min(queries, max(rows // group, 1))
    chosen = _some(draw, max(rows // max(group * last, _FEWEST_ROWS), 1), batch * kv_heads)
    part = {name: t.reshape(batch * kv_heads, -1, t.shape[2], size)[chosen] for name, t in x.items()}
    part |= {name: part[name][:, :, -last:] for name in ("q", "out")}
    return part, f"the last {last} queries of KV heads {chosen}, counted through the batch"


def summarise(verdicts: list[Verdict]) -> bool:
    exact = [verdict for verdict in verdicts if verdict.status == "exact"]
    whole = sum(verdict.compared == verdict.elements for verdict in exact)
    compared, elements = sum(v.compared for v in verdicts), sum(v.elements for v in verdicts)
    print(
        f"{verdicts[0].sweep}: {len(exact)} of {len(verdicts)} exact, {whole} of them compared whole; "
        f"{compared:,} of {elements:,} outputs compared"
    )
    for verdict in verdicts:
        if verdict.status != "exact":
            print(f"  {verdict.call}\n    {verdict.status}: {verdict.message}")
    return 100 * len(exact) >= 95 * sum(verdict.status != "unrepeatable" for verdict in verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", help=f"any of {', '.join(SWEEPS)}; by default all")
    parser.add_argument("--shapes", type=int, default=100, help="in each sweep")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--gmac", type=float, default=10, help="billions of multiply-adds to check a shape with"
    )
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--log", type=Path, default=os.devnull, help="gets a line of JSON for each shape")
    options = parser.parse_args()
    sweeps = list(dict.fromkeys(options.sweeps or SWEEPS))
    if not set(sweeps) <= set(SWEEPS):
        parser.error(f"the sweeps are {', '.join(SWEEPS)}")
    if min(options.shapes, options.processes) < 1 or not 0 < options.gmac <= 1e6:
        parser.error("--shapes and --processes must be at least 1, and --gmac above 0 and at most a million")
    try:
        for text in {", ".join(origin(SWEEPS[sweep](Random())).values()) for sweep in sweeps}:
            print(text)
    except DeviceUnavailable as error:
        print(error, file=sys.stderr)
        return 3

    threads = str(max((os.cpu_count() or 1) // options.processes, 1))
    os.environ.update(ZEROULP_THREADS=threads, OMP_NUM_THREADS=threads, OPENBLAS_NUM_THREADS=threads)
    work = [(sweep, index) for index in range(options.shapes) for sweep in sweeps]
    check, verdicts = partial(check_shape, seed=options.seed, budget=options.gmac * 1e9), []
    pool = ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"))
    with pool, options.log.open("w") as log:
        for verdict in pool.map(check, *zip(*work, strict=True)):
            print(json.dumps(asdict(verdict)), file=log, flush=True)
            verdicts.append(verdict)
    passed = [summarise([verdict for verdict in verdicts if verdict.sweep == sweep]) for sweep in sweeps]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
