"""The FP8, split-K and int8 GEMMs beside PyTorch's."""

from collections.abc import Callable
from functools import partial
from itertools import cycle, pairwise
from typing import Any

import numpy as np

from zeroulp.conformance.bench import timing
from zeroulp.conformance.bench.inputs import fp8_problem, grouped_fp8_problem, halves, int8_problem
from zeroulp.conformance.bench.timing import Measurement, Work, hopper_cupy, predicted
from zeroulp.conformance.observe.host import all_to_cupy
from zeroulp.device import gemm_fp8, gemm_int8, gemm_split_k
from zeroulp.device.machine import find_gpu, import_cupy
from zeroulp.simulator.formats import Array, bits

FP8_SHAPES = (4096, 4096, 4096), (4096, 7168, 2048), (4096, 4096, 7168), (8192, 8192, 8192), (128, 4096, 7168)


def _beside_torch(
    x: dict[str, Array], want: Array, ours: Work, out: Any, peer: Callable[[Any], Work], name: str, unit: str
) -> Measurement:
    """Time `ours`, which must make `out` equal `want`, and the call that `peer` makes from PyTorch."""
    launches, peer_name, note = [ours], "", timing.NO_TORCH
    if torch := timing.cuda_torch():
        try:
            (theirs := peer(torch))()
        except (RuntimeError, ValueError):
            note = f"no peer: PyTorch {torch.__version__} refuses this call"
        else:
            launches, peer_name, note = [ours, theirs], f"{name} {torch.__version__}", ""
    times = timing.gpu_seconds(launches)
    operations = 2 * want.size * x["a"].shape[1]
    moved_bytes = want.nbytes + sum(array.nbytes for array in x.values())
    work = moved_bytes / 1e9 if unit == "GB/s" else operations / 1e12
    mismatches = timing.count_differing(bits(out.get()), bits(want))
    roofline = {"operations": operations, "bytes": moved_bytes, "seconds": times[0]}
    peer_rate = work / times[1] if peer_name else None
    return Measurement(
        unit, work / times[0], peer_rate, peer_name, mismatches, find_gpu().name, note, roofline
    )


def fp8_on_gpu(x: dict[str, Array]) -> dict[str, Any]:
    """With scale_a column-major, which PyTorch demands. Both kernels read the same memory."""
    cupy = import_cupy()
    arrays = {name: cupy.asarray(bits(x[name])) for name in ("a", "b")}
    return arrays | {"scale_a": cupy.asarray(x["scale_a"].T.copy()).T, "scale_b": cupy.asarray(x["scale_b"])}


def torch_scaled_mm(arrays: dict[str, Any], torch: Any) -> Work:
    a, b, u, v = (torch.from_dlpack(array) for array in arrays.values())
    a, b = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn)
    return partial(torch._scaled_mm, a, b.T, u, v.T, out_dtype=torch.bfloat16)


def _fp8(m: int, n: int, k: int) -> Measurement:
    cupy, x = hopper_cupy(), fp8_problem(m, n, k)
    arrays, out = fp8_on_gpu(x), cupy.zeros((m, n), np.uint16)
    ours, want = partial(gemm_fp8, **arrays, out=out), predicted("lmdeploy.gemm_fp8", x)
    return _beside_torch(x, want, ours, out, partial(torch_scaled_mm, arrays), "torch._scaled_mm", "TFLOP/s")


def _grouped_fp8(groups: int, m: int, n: int, k: int) -> Measurement:
    cupy, x = hopper_cupy(), grouped_fp8_problem(groups, m, n, k)
    arrays, out = fp8_on_gpu(x), cupy.zeros((m, n), np.uint16)

    def peer(torch: Any) -> Work:
        calls = []
        for group, (start, end) in enumerate(pairwise(x["offsets"].tolist())):
            a, scale_a = arrays["a"][start:end], cupy.asarray(x["scale_a"][start:end].T.copy()).T
            own = {"a": a, "b": arrays["b"][group], "scale_a": scale_a, "scale_b": arrays["scale_b"][group]}
            calls.append(torch_scaled_mm(own, torch))
        return lambda: [call() for call in calls]

    ours = partial(gemm_fp8, **arrays, offsets=cupy.asarray(x["offsets"]), out=out)
    want = predicted("lmdeploy.gemm_fp8", x)
    return _beside_torch(x, want, ours, out, peer, "a loop of torch._scaled_mm", "TFLOP/s")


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
    return _beside_torch(x, want, ours, out, partial(torch_matmul, a, weights), "torch.matmul", "GB/s")


def torch_int_mm(arrays: dict[str, Any], torch: Any) -> Work:
    return partial(torch._int_mm, torch.from_dlpack(arrays["a"]), torch.from_dlpack(arrays["b"]).T)


def _int8(size: int) -> Measurement:
    cupy, x = hopper_cupy(), int8_problem(size)
    arrays, out = all_to_cupy(x), cupy.zeros((size, size), np.uint16)
    ours, want = partial(gemm_int8, **arrays, out=out), predicted("sglang.gemm_int8", x)
    return _beside_torch(x, want, ours, out, partial(torch_int_mm, arrays), "torch._int_mm", "TOP/s")


def benchmarks() -> timing.Benchmarks:
    for m, n, k in FP8_SHAPES:
        yield f"gemm_fp8/{m}x{n}x{k}", partial(_fp8, m, n, k)
    for groups, m, n, k in ((8, 4096, 4096, 4096), (64, 8192, 2048, 4096)):
        yield f"gemm_fp8/{groups}_groups_{m}x{n}x{k}", partial(_grouped_fp8, groups, m, n, k)
    for m, n, k, tile_k, k_groups, splits in (
        (16, 4096, 7168, 128, 1, 2),
        (16, 4096, 7168, 256, 2, 1),
        (64, 4096, 14336, 256, 2, 2),
        (64, 4096, 14336, 256, 4, 1),
    ):
        name = f"split_k/{m}x{n}x{k}_{splits}_splits_{k_groups}_groups"
        yield name, partial(_split_k, m, n, k, tile_k=tile_k, k_groups=k_groups, splits=splits)
    yield "gemm_int8/4096x4096x4096", partial(_int8, 4096)
