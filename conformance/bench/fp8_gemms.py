"""The block-scaled FP8 GEMM beside the faster of DeepGEMM and PyTorch."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from zeroulp.conformance.bench import timing
from zeroulp.conformance.bench.gemms import Peer, beside_peers, in_rotation, torch_peer
from zeroulp.conformance.bench.inputs import fp8_problem, grouped_fp8_problem
from zeroulp.conformance.bench.timing import Measurement, Work, hopper_cupy, predicted
from zeroulp.conformance.observe.libraries import launches
from zeroulp.device import gemm_fp8
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import import_cupy
from zeroulp.simulator.formats import Array, bits

SHAPES = (
    *((4096, 4096, 4096), (4096, 7168, 2048), (4096, 4096, 7168), (8192, 8192, 8192), (4096, 2112, 7168)),
    *((512, 4096, 7168), (128, 4096, 7168), (64, 7168, 2048), (16, 4096, 7168)),
)
GROUPED_SHAPES = (8, 4096, 4096, 4096), (64, 8192, 2048, 4096)
_DECODING_ROWS = 128


def fp8_on_gpu(x: dict[str, Array]) -> dict[str, Any]:
    """With scale_a column-major, which the peers want. All kernels read the same memory."""
    cupy = import_cupy()
    arrays = {name: cupy.asarray(bits(x[name])) for name in ("a", "b")}
    return arrays | {"scale_a": cupy.asarray(x["scale_a"].T.copy()).T, "scale_b": cupy.asarray(x["scale_b"])}


def _as_tensors(arrays: dict[str, Any], torch: Any) -> list[Any]:
    a, b, u, v = (torch.from_dlpack(array) for array in arrays.values())
    return [a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn), u, v]


def torch_scaled_mm(arrays: dict[str, Any], torch: Any) -> Work:
    a, b, u, v = _as_tensors(arrays, torch)
    return partial(torch._scaled_mm, a, b.T, u, v.T, out_dtype=torch.bfloat16)


def deep_gemm_peer(copies: list[dict[str, Any]], offsets: Array | None = None) -> Iterator[Peer]:
    """Where it is installed. Its groups are padded to whole tiles beforehand, which is not timed."""
    if not ((torch := timing.cuda_torch()) and find_spec("deep_gemm")):
        return
    try:
        (peer := _deep_gemm(torch, copies, offsets)).work()
    except (ImportError, OSError, RuntimeError, AssertionError) as error:
        raise DeviceUnavailable(f"DeepGEMM fails ({error}); repair it, or uninstall it") from error
    yield peer


def _deep_gemm(torch: Any, copies: list[dict[str, Any]], offsets: Array | None) -> Peer:
    import deep_gemm

    calls, rows = [], slice(None)
    for arrays in copies:
        a, b, u, v = _as_tensors(arrays, torch)
        if offsets is None:
            out = a.new_zeros((len(a), len(b)), dtype=torch.bfloat16)
            calls.append(partial(deep_gemm.fp8_gemm_nt, (a, u), (b, v), out))
        else:
            padded, groups, rows = launches.padded_groups(a, u, offsets.tolist())
            out = a.new_zeros((len(groups), b.shape[1]), dtype=torch.bfloat16)
            calls.append(partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, padded, (b, v), out, groups))
    return Peer(
        f"DeepGEMM {deep_gemm.__version__}",
        in_rotation(lambda call: call(), calls),
        lambda: out[rows].view(torch.uint16).cpu().numpy(),
    )


def _dense(m: int, n: int, k: int, copies: int = 1) -> Measurement:
    """With several copies of the weights, each launch reads the next."""
    cupy, x = hopper_cupy(), fp8_problem(m, n, k)
    arrays, out = fp8_on_gpu(x), cupy.zeros((m, n), np.uint16)
    rotated = [arrays | {"b": arrays["b"].copy()} for _ in range(copies)]

    def by_torch(torch: Any) -> Work:
        return in_rotation(lambda call: call(), [torch_scaled_mm(own, torch) for own in rotated])

    ours = in_rotation(lambda own: gemm_fp8(**own, out=out), rotated)
    peers = [*deep_gemm_peer(rotated), *torch_peer("torch._scaled_mm", by_torch)]
    return beside_peers(x, predicted("lmdeploy.gemm_fp8", x), ours, out, peers, "TFLOP/s")


def _grouped(groups: int, m: int, n: int, k: int) -> Measurement:
    cupy, x = hopper_cupy(), grouped_fp8_problem(groups, m, n, k)
    arrays, out = fp8_on_gpu(x), cupy.zeros((m, n), np.uint16)
    ours = partial(gemm_fp8, **arrays, offsets=cupy.asarray(x["offsets"]), out=out)
    peers = [*deep_gemm_peer([arrays], x["offsets"])]
    return beside_peers(x, predicted("lmdeploy.gemm_fp8", x), ours, out, peers, "TFLOP/s")


def benchmarks() -> timing.Benchmarks:
    for m, n, k in SHAPES:
        yield f"gemm_fp8/{m}x{n}x{k}", partial(_dense, m, n, k)
    for m, n, k in (shape for shape in SHAPES if shape[0] <= _DECODING_ROWS):
        yield f"gemm_fp8/{m}x{n}x{k}_uncached", partial(_dense, m, n, k, timing.LAUNCHES)
    for groups, m, n, k in GROUPED_SHAPES:
        yield f"gemm_fp8/{groups}_groups_{m}x{n}x{k}", partial(_grouped, groups, m, n, k)
