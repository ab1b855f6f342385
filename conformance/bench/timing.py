"""Timing ours and a peer in turn, in one process and the same way."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.conformance.gpu_oracle import choose_oracle, predict_with
from zeroulp.device.machine import find_gpu, import_cupy
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.models.registry import get_model

LAUNCHES = 8  # in one graph
ROUNDS = 9


@dataclass(frozen=True)
class Measurement:
    name: str
    unit: str = ""
    ours: float | None = None
    peer: float | None = None
    peer_name: str = ""
    mismatches: int | None = None
    """Outputs of the timed work that differ from the oracle; for the oracle, from its NumPy definition."""
    hardware: str = ""
    note: str = ""
    roofline: dict[str, float] | None = None
    """Of a kernel's launch: `operations`, the least `bytes` that it moves, and `seconds`."""


@dataclass(frozen=True)
class Benchmark:
    name: str
    measure: Callable[[str], Measurement]


def cuda_torch() -> Any:
    """PyTorch if it is installed and sees a GPU, or else None."""
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


def cpu_seconds(works: Sequence[Callable[[], object]], rounds: int = 7) -> list[float]:
    """The median time of each, after one run to warm up."""

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    times = [[seconds(work) for work in works] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def gpu_seconds(launches: Sequence[Callable[[], object]], per_graph: int = LAUNCHES) -> list[float]:
    """The median time of one launch of each, from replays of a CUDA graph. They run on the current stream."""
    cuda, torch = import_cupy().cuda, cuda_torch()
    cuda.runtime.deviceSynchronize()
    stream, graphs = cuda.Stream(non_blocking=True), []
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)) if torch else nullcontext():
        for launch in launches:
            launch()  # compiles, and fills the allocators' pools, neither of which a capture allows
            stream.synchronize()
            stream.begin_capture()
            for _ in range(per_graph):
                launch()
            graphs.append(stream.end_capture())

    def replay(graph: Any) -> float:
        start, end = cuda.Event(), cuda.Event()
        # A card under sustained load lowers its clock. The pause gives every replay the same start, and the
        # first replay keeps the GPU busy while the host queues the timed one.
        time.sleep(0.05)
        graph.launch(stream)
        start.record(stream)
        graph.launch(stream)
        end.record(stream)
        end.synchronize()
        return float(cuda.get_elapsed_time(start, end)) / 1000 / per_graph

    times = [[replay(graph) for graph in graphs] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def copy_bytes_a_second() -> float:
    """Bytes read and written by the fastest `cudaMemcpyAsync` that we can find. In a graph it is slower."""
    cupy, rates = import_cupy(), []
    for size in (1 << 29, 1 << 30, 1 << 31):
        source, target, times = cupy.ones(size, np.uint8), cupy.empty(size + (3 << 20), np.uint8), []
        for _ in range(ROUNDS):
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            for launch in range(1 + LAUNCHES):
                target.data.copy_from_device_async(source.data, size)
                (end if launch else start).record()
            end.synchronize()
            times.append(cupy.cuda.get_elapsed_time(start, end) / 1000 / LAUNCHES)
        rates.append(2 * size / statistics.median(times))
    return float(max(rates))


def predicted(model: str, tensors: Mapping[str, Array], **params: Any) -> Array:
    outputs, _ = predict_with(choose_oracle(), get_model(model).bind(tensors, params).predict)
    return outputs["out"]


def count_differing(got: Array, want: Array) -> int:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return want.size
    return int(np.count_nonzero(bits(got) != bits(want)))


def kernel_beside_torch(
    name: str,
    unit: str,
    operations: float,
    moved_bytes: float,
    ours: Callable[[], object],
    peer_name: str,
    make_peer: Callable[[Any], Callable[[], object]],
    out: Any,
    want: Array,
) -> Measurement:
    """A unit of GB/s counts the bytes, and any other the operations. `out` must come to equal `want`."""
    launches, note = [ours], "no peer: PyTorch with CUDA is not installed"
    if torch := cuda_torch():
        try:
            (peer := make_peer(torch))()
        except (RuntimeError, ValueError):
            note = f"no peer: PyTorch {torch.__version__} refuses this call"
        else:
            launches, note = [ours, peer], ""
    times, work = gpu_seconds(launches), moved_bytes / 1e9 if unit == "GB/s" else operations / 1e12
    rate, peer_rate, *_ = *(work / seconds for seconds in times), None
    roofline = {"operations": operations, "bytes": moved_bytes, "seconds": times[0]}
    mismatches = count_differing(bits(out.get()), bits(want))
    peer_name = "" if note else f"{peer_name} {torch.__version__}"
    return Measurement(name, unit, rate, peer_rate, peer_name, mismatches, find_gpu().name, note, roofline)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next(
        (line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine()
    )
