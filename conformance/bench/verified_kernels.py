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

from zeroulp.conformance.bench.timing import count_differing
from zeroulp.conformance.bench.triton_kernels import attention, plain_rmsnorm, rmsnorm, verified
from zeroulp.conformance.observe.simulated.block import simulate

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
        return _normalise, plain_rmsnorm, inputs
    plain = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    return _attend, lambda q, k, v: plain(q, k, v), {x: torch.randn(512 // part, _HEAD).half() for x in "qkv"}


def _simulate(kernel: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    with simulate():
        return kernel(**inputs)


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def _memory(name: str) -> dict[str, float]:
    """What the whole problem takes beyond an eighth of it, over what its tensors do."""
    peaks, sizes = [], []
    for part in (8, 1):
        kernel, reference, inputs = _problem(name, part)
        str(verified(kernel, reference, inputs)[0])
        peaks.append(_peak_bytes())
        sizes.append(sum(x.nbytes for x in (*inputs.values(), next(iter(inputs.values())))))
    return {"times_the_tensors": (peaks[1] - peaks[0]) / (sizes[1] - sizes[0])}


def _times(name: str) -> dict[str, float]:
    kernel, reference, inputs = _problem(name)
    first, _ = _timed(lambda: str(verified(kernel, reference, inputs)[0]))
    verifying, simulating, mismatches = [], [], 0
    for _ in range(_RUNS):
        seconds, (_, want) = _timed(partial(verified, kernel, reference, inputs))
        verifying.append(seconds)
        seconds, got = _timed(partial(_simulate, kernel, inputs))
        simulating.append(seconds)
        mismatches += count_differing(got.numpy(), want)
    medians = {"verify": statistics.median(verifying), "simulate": statistics.median(simulating)}
    return {"first": first, **medians, "mismatches": mismatches}


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps({"memory": _memory, "times": _times}[sys.argv[2]](sys.argv[1])))
