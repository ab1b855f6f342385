"""Timing ours and a peer in turn, in one process and the same way."""

import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zeroulp.conformance.gpu_oracle import choose_oracle, predict_with
from zeroulp.device.machine import find_gpu, import_cupy, require_hopper
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.models.registry import get_model

LAUNCHES = 8  # in one graph
ROUNDS = 9
NO_TORCH = "no peer: PyTorch with CUDA is not installed"


@dataclass(frozen=True)
class Measurement:
    name: str = field(default="", kw_only=True)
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


Work = Callable[[], Any]
Benchmarks = Iterator[tuple[str, Callable[[], Measurement]]]


def hopper_cupy() -> Any:
    """CuPy, if the GPU is a Hopper. Raises `DeviceUnavailable` otherwise."""
    require_hopper(find_gpu())
    return import_cupy()


def cuda_torch() -> Any:
    """PyTorch if it is installed and sees a GPU, or else None."""
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


class Timed(NamedTuple):
    seconds: float
    outputs: list[Any]


def in_turn(works: Sequence[Work], runs: int) -> list[Timed]:
    """Run each so many times on the CPU. Gives all its outputs, and its median time after the first run."""
    outputs: list[list[Any]] = [[] for _ in works]
    seconds = np.empty((runs, len(works)))
    for run, which in np.ndindex(seconds.shape):
        start = time.perf_counter()
        outputs[which].append(works[which]())
        seconds[run, which] = time.perf_counter() - start
    return list(map(Timed, np.median(seconds[1:], axis=0).tolist(), outputs))


def medians(clock: Callable[[Any], float], works: Sequence[Any]) -> list[float]:
    """The median of what `clock` gives for each work, over rounds in which they take turns."""
    times = [[clock(work) for work in works] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def gpu_seconds(launches: Sequence[Work]) -> list[float]:
    """The median time of one launch of each, from replays of a CUDA graph. They run on the current stream."""
    cuda, torch = import_cupy().cuda, cuda_torch()
    cuda.runtime.deviceSynchronize()
    stream, graphs = cuda.Stream(non_blocking=True), []
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)) if torch else nullcontext():
        for launch in launches:
            launch()  # compiles, and fills the allocators' pools, neither of which a capture allows
            stream.synchronize()
            stream.begin_capture()
            for _ in range(LAUNCHES):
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
        return float(cuda.get_elapsed_time(start, end)) / 1000 / LAUNCHES

    return medians(replay, graphs)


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


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if "model name" in line]
    return names[0] if names else platform.machine()
