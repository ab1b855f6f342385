"""The split-K and int8 GEMMs beside PyTorch's, and how any GEMM is set beside its peers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from zeroulp.conformance.bench import timing
from zeroulp.conformance.bench.inputs import halves, int8_problem
from zeroulp.conformance.bench.timing import Measurement, Work, hopper_cupy, predicted
from zeroulp.conformance.observe.host import all_to_cupy
from zeroulp.device import gemm_int8, gemm_split_k
from zeroulp.device.machine import find_gpu
from zeroulp.simulator.formats import Array, bits

_NO_PEER = "no peer is installed that takes this call"


class Peer(NamedTuple):
    name: str
    work: Work
    bits: Callable[[], Array] | None = None
    """Of its last output, if that should equal ours."""


def torch_peer(name: str, make: Callable[[Any], Work]) -> Iterator[Peer]:
    """The call that `make` makes from PyTorch, unless that is missing or refuses it."""
    if torch := timing.cuda_torch():
        with suppress(RuntimeError, ValueError):
            (work := make(torch))()
            yield Peer(f"{name} {torch.__version__}", work)


def beside_peers(
    x: dict[str, Array], want: Array, ours: Work, out: Any, peers: Sequence[Peer], unit: str
) -> Measurement:
    """Time `ours`, which must make `out` equal `want`, in turn with the peers. The fastest is reported."""
    seconds, *others = timing.gpu_seconds([ours, *(peer.work for peer in peers)])
    operations = 2 * want.size * x["a"].shape[1]
    moved_bytes = want.nbytes + sum(array.nbytes for array in x.values())
    work = moved_bytes / 1e9 if unit == "GB/s" else operations / 1e12
    mismatches = timing.count_differing(bits(out.get()), bits(want))
    ranked = sorted((time, peer.name) for time, peer in zip(others, peers, strict=True))
    notes = [f"{name}: {work / time:.0f}" for time, name in ranked[1:]] if peers else [_NO_PEER]
    for peer in peers:
        if peer.bits:
            notes.append(f"{timing.count_differing(peer.bits(), bits(want))} outputs of {peer.name} differ")
    rate, name = (work / ranked[0][0], ranked[0][1]) if peers else (None, "")
    roofline = {"operations": operations, "bytes": moved_bytes, "seconds": seconds}
    return Measurement(
        unit, work / seconds, rate, name, mismatches, find_gpu().name, "; ".join(notes), roofline
    )


def in_rotation(function: Callable[[Any], object], weights: list[Any]) -> Work:
    """Each launch of a graph reads another copy of the weights. Together they are many times the cache."""
    turns = cycle(weights)
    return lambda: function(next(turns))


def torch_matmul(a: Any, weights: list[Any], torch: Any) -> Work:
    return in_rotation(partial(torch.matmul, torch.from_dlpack(a)), [torch.from_dlpack(w).T for w in weights])


def _split_k(m: int, n: int, k: int, **params: Any) -> Measurement:
    cupy, x = hopper_cupy(), {"a": halves((m, k)), "b": halves((n, k))}
    a, out = cupy.asarray(x["a"]), cupy.zeros((m, n), np.float16)
    weights = [cupy.asarray(x["b"]) for _ in range(timing.LAUNCHES)]
    ours = in_rotation(partial(gemm_split_k, a, out=out, **params), weights)
    want = predicted("lmdeploy.gemm", x, **params)
    return beside_peers(
        x, want, ours, out, [*torch_peer("torch.matmul", partial(torch_matmul, a, weights))], "GB/s"
    )


def torch_int_mm(arrays: dict[str, Any], torch: Any) -> Work:
    return partial(torch._int_mm, torch.from_dlpack(arrays["a"]), torch.from_dlpack(arrays["b"]).T)


def _int8(size: int) -> Measurement:
    cupy, x = hopper_cupy(), int8_problem(size)
    arrays, out = all_to_cupy(x), cupy.zeros((size, size), np.uint16)
    ours, want = partial(gemm_int8, **arrays, out=out), predicted("sglang.gemm_int8", x)
    return beside_peers(
        x, want, ours, out, [*torch_peer("torch._int_mm", partial(torch_int_mm, arrays))], "TOP/s"
    )


def benchmarks() -> timing.Benchmarks:
    for m, n, k, tile_k, k_groups, splits in (
        (16, 4096, 7168, 128, 1, 2),
        (16, 4096, 7168, 256, 2, 1),
        (64, 4096, 14336, 256, 2, 2),
        (64, 4096, 14336, 256, 4, 1),
    ):
        name = f"split_k/{m}x{n}x{k}_{splits}_splits_{k_groups}_groups"
        yield name, partial(_split_k, m, n, k, tile_k=tile_k, k_groups=k_groups, splits=splits)
    yield "gemm_int8/4096x4096x4096", partial(_int8, 4096)
