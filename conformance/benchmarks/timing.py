"""Timing ours and a peer in turn, in one process and the same way."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from zeroulp.device.machine import import_cupy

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


def cpu_seconds(works: Sequence[Callable[[], object]], rounds: int = 5) -> list[float]:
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
