"""The special function unit against the model `sfu`: a sample when replayed, and every input when live."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal, get_args

import numpy as np

from zeroulp.conformance.compare import compare
from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.harness import Harness
from zeroulp.conformance.results import Result
from zeroulp.device.machine import find_gpu, import_cupy
from zeroulp.device.probes import mma
from zeroulp.simulator.formats import F32, Array, bits
from zeroulp.simulator.models.elementwise.sfu import sfu, sfu_float64
from zeroulp.simulator.oracles import Oracle

Op = Literal["ex2.approx.ftz", "rcp.approx.ftz", "exp2f", "expf", "lg2.approx.ftz", "logf"]
"""Those that the probe gives, in its order."""
OPS: tuple[Op, ...] = get_args(Op)
_PART = 1 << 21


def sample() -> Tensors:
    """Any bits, the useful range, and both sides of whole numbers and of where results leave the range."""
    draws = Draws("sfu")
    edges = np.array([*range(-152, 130), 88.72284, -87.33655, -103.97208, 2.0**126, 2.0**-126], np.float32)
    beside = (bits(edges)[:, None] + np.arange(3, dtype=np.uint32) - 1).ravel().view(np.float32)
    anything = draws.integers((1024,), 0, 2**32 - 1).astype(np.uint32).view(np.float32)
    return {"x": np.concatenate([special_values(F32), beside, anything, draws.floats((2048,), -26, 7)])}


def _launch(gpu: Harness, x: Tensors) -> None:
    mma.sfu(gpu.upload(x["x"]), gpu.output("out", (len(OPS), len(x["x"])), np.float32))


def _predict(x: Tensors, oracle: Oracle) -> Tensors:
    return {"out": np.stack([sfu(x["x"], op=op, oracle=oracle) for op in OPS])}


def _on_gpu(device: int, first: int, count: int) -> Array:
    cupy = import_cupy()
    with cupy.cuda.Device(device):
        out = cupy.empty((len(OPS), count), np.float32)
        out.view(np.uint32).fill(0xFFC0DEAD)  # no result has these bits
        mma.sfu(first, out)
        host = np.frombuffer(cupy.cuda.alloc_pinned_memory(out.nbytes), np.float32, out.size)
        return np.asarray(out.get(out=host.reshape(out.shape)))


def every_input(oracle: Oracle) -> Iterator[Result]:
    device = find_gpu().index

    def part(first: int) -> Result:
        x = (np.arange(_PART, dtype=np.uint32) + np.uint32(first)).view(np.float32)
        names = [f"{op} from {first:#010x} on" for op in OPS]
        got = dict(zip(names, _on_gpu(device, first, _PART), strict=True))
        want = {name: oracle.sfu(op, x) for name, op in zip(names, OPS, strict=True)}
        return compare(Result("", "sfu", "error", "gpu"), got, want)

    with ThreadPoolExecutor(oracle.threads) as pool:
        yield from pool.map(part, range(0, 1 << 32, _PART))


def measure_tables() -> dict[str, Array]:
    """This GPU's results for the 2^23 inputs in [1, 2), as bits."""
    results = _on_gpu(find_gpu().index, 0x3F800000, 1 << 23).view(np.int32)
    return {"ex2": results[0], "rcp": results[1]}


def cases() -> Iterator[Case]:
    yield Case(
        "sfu/all_inputs",
        "ex2, rcp, lg2, exp2f, expf and logf: all 2^32 inputs when live, and a sample when replayed",
        "sfu",
        mma.SFU,
        sample,
        partial(_launch),
        _predict,
        lambda x: np.stack([sfu_float64(x["x"], op=op) for op in OPS]),
        exhaustive=every_input,
    )
