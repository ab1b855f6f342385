"""One random call of a sweep: run it, and compare as much of its output as the budget allows."""

from dataclasses import dataclass
from math import isqrt
from random import Random
from typing import Any, Literal

import numpy as np

from zeroulp.conformance.observe.host import to_numpy
from zeroulp.conformance.observe.libraries.calls import OnGpu, torch_type
from zeroulp.conformance.observe.libraries.shapes import SWEEPS
from zeroulp.conformance.observe.libraries.trials import Spec
from zeroulp.conformance.observe.libraries.watching import unmodelled, watch
from zeroulp.simulator.formats import bits
from zeroulp.simulator.models.matrices import SCALE_BLOCK, ceil_div
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import get_oracle

_FEWEST_ROWS = 64  # the oracle takes about as long for fewer
_SCORE_COST = 1500  # the multiply-adds that take the oracle as long as one score of attention


@dataclass(frozen=True)
class Verdict:
    sweep: str
    call: str
    status: Literal["exact", "not modelled", "refused"]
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
    trial = SWEEPS[sweep](draw)
    torch.manual_seed(draw.getrandbits(63))
    x = {name: _random(name, spec) for name, spec in trial.tensors.items()}
    try:
        out, kernels, choices = watch(trial, x)
    except RuntimeError as error:
        return Verdict(sweep, str(trial), "refused", f"the library refused it: {error!s:.100}")
    part, words = (some_heads if "q" in x else some_tiles)({**x, "out": out}, draw, budget)
    inputs = {name: to_numpy(name, tensor) for name, tensor in part.items()}
    got, params = inputs.pop("out"), {**trial.params, **choices}
    want = get_model(trial.model).function(**inputs, **params, oracle=get_oracle())
    mismatches = int(np.count_nonzero(bits(got) != bits(want)))
    return Verdict(
        sweep,
        str(trial),
        "not modelled" if mismatches else "exact",
        unmodelled(kernels) if mismatches else "",
        kernels,
        ", ".join(f"{name}={value}" for name, value in choices.items()),
        words,
        out.numel(),
        got.size,
        mismatches,
    )


def _random(name: str, spec: Spec) -> Any:
    import torch

    if spec.dtype == "int8":
        return torch.randint(-128, 128, spec.shape, dtype=torch.int8, device="cuda")
    if name.startswith("scale"):
        return (1 + 3 * torch.rand(spec.shape, device="cuda")) / 512
    values = torch.randn(spec.shape, dtype=torch.float16, device="cuda")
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


def some_heads(x: OnGpu, draw: Random, budget: float) -> tuple[OnGpu, str]:
    """Some KV heads, each as a sequence of its own, with their last queries."""
    (batch, heads, queries, size), (_, kv_heads, keys, _) = x["q"].shape, x["k"].shape
    group, rows = heads // kv_heads, int(budget / (keys * _SCORE_COST))
    last = min(queries, max(rows // group, 1))
    chosen = _some(draw, max(rows // max(group * last, _FEWEST_ROWS), 1), batch * kv_heads)
    part = {name: t.reshape(batch * kv_heads, -1, t.shape[2], size)[chosen] for name, t in x.items()}
    part |= {name: part[name][:, :, -last:] for name in ("q", "out")}
    return part, f"the last {last} queries of KV heads {chosen}, counted through the batch"
