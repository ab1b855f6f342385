"""The program that measures `verify` of one kernel, in a process of its own. It prints JSON."""

import json
import math
import resource
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from zeroulp.conformance.bench.triton_kernels import attention, rmsnorm
from zeroulp.conformance.observe.simulated.block import simulate
from zeroulp.conformance.verifying.judge import judge
from zeroulp.conformance.verifying.runs import Trial
from zeroulp.conformance.verifying.verdict import Verdict

_WIDTH, _HEAD, _TILE, _RUNS = 4096, 128, 64, 3


def _normalise(x: Any, w: Any) -> Any:
    rmsnorm[(len(x),)](x, w, y := torch.empty_like(x), _WIDTH, 1e-6, _WIDTH, num_warps=8)
    return y


def _attend(q: Any, k: Any, v: Any) -> Any:
    scale = math.log2(math.e) / math.sqrt(_HEAD)
    attention[(len(q) // _TILE,)](q, k, v, out := torch.empty_like(q), scale, _HEAD, _TILE, num_stages=2)
    return out


def _problem(name: str, part: int = 1) -> tuple[Callable[..., Any], Callable[..., Any], dict[str, Any]]:
    if name == "rmsnorm":
        inputs = {"x": torch.randn(1024 // part, _WIDTH).half(), "w": torch.randn(_WIDTH).half()}
        return _normalise, lambda x, w: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6) * w, inputs
    plain = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    return _attend, lambda q, k, v: plain(q, k, v), {x: torch.randn(512 // part, _HEAD).half() for x in "qkv"}


def _verify(kernel: Callable[..., Any], reference: Callable[..., Any], inputs: dict[str, Any]) -> Verdict:
    trial = Trial(kernel, inputs)
    verdict = judge(trial, trial.expected(reference))[0]
    if verdict.status != "right":
        sys.exit(f"the verdict is {verdict.status}")
    return verdict


def _simulate(kernel: Callable[..., Any], inputs: dict[str, Any]) -> None:
    with simulate():
        kernel(**inputs)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def _memory(name: str) -> dict[str, float]:
    """What the whole problem takes beyond an eighth of it, over what its tensors do."""
    peaks, sizes = [], []
    for part in (8, 1):
        kernel, reference, inputs = _problem(name, part)
        str(_verify(kernel, reference, inputs))
        peaks.append(_peak_bytes())
        sizes.append(sum(x.nbytes for x in (*inputs.values(), next(iter(inputs.values())))))
    return {"times_the_tensors": (peaks[1] - peaks[0]) / (sizes[1] - sizes[0])}


def _times(name: str) -> dict[str, float]:
    kernel, reference, inputs = _problem(name)
    first = _seconds(lambda: str(_verify(kernel, reference, inputs)))
    verified, simulated = [], []
    for _ in range(_RUNS):
        verified.append(_seconds(partial(_verify, kernel, reference, inputs)))
        simulated.append(_seconds(partial(_simulate, kernel, inputs)))
    return {"first": first, "verify": statistics.median(verified), "simulate": statistics.median(simulated)}


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps({"memory": _memory, "times": _times}[sys.argv[2]](sys.argv[1])))
