"""The launcher of `cuda/gemm_int8.cu`, the int8 GEMM with an epilogue visitor."""

from dataclasses import replace
from functools import cache
from typing import Any, Literal

from zeroulp.device.arrays import FLOATS, View, aligned, output_view, record, require_one_device, view_of
from zeroulp.device.compiler import Kernel
from zeroulp.device.errors import LaunchError
from zeroulp.device.machine import find_gpu
from zeroulp.device.runtime import launch, on_stream
from zeroulp.device.tiling import Tiling, first_that_fits, pitch_in_chunks, require_choice

DEPTH = 128
_MAX_K = 2**17 - 1  # beyond it a sum could leave int32
_VISITORS = {"visitor": "ScalesFirst", "sm90": "ColumnThenRow"}
LARGE = Tiling(tile_m=128, tile_n=256, warps_m=2, warps_n=4, stages=3, swizzle=3)
MEDIUM = replace(LARGE, tile_n=128, warps_n=2)  # for GPUs with less shared memory
SMALL = Tiling(stages=4, swizzle=3)


def choose_tiling(batches: int, m: int, n: int, multiprocessors: int, shared_limit: int) -> Tiling:
    fills_the_gpu = m > 64 and batches * -(-m // LARGE.tile_m) * -(-n // LARGE.tile_n) > multiprocessors // 2
    return first_that_fits([LARGE, MEDIUM, SMALL] if fills_the_gpu else [SMALL], DEPTH, 1, shared_limit)


@cache
def kernel_for(tiling: Tiling, variant: str, out: str) -> Kernel:
    return tiling.kernel(
        "gemm_int8.cu", "gemm_int8", "i8", DEPTH, 1, out=out.upper(), visitor=_VISITORS[variant]
    )


def gemm_int8(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    *,
    variant: Literal["visitor", "sm90"] = "visitor",
    out: Any = None,
    out_dtype: Literal["f16", "bf16", "f32"] | None = None,
    tiling: Tiling | None = None,
    stream: Any = None,
) -> Any:
    """int8 a·bᵀ with float32 scales [M, 1] and [N, 1], and a bias [N]: the model `sglang.gemm_int8`.

    Any argument may lead with a batch axis of any stride; one without it serves the whole batch.
    The output's type defaults to the bias's, or else to bf16.
    """
    require_choice("variant", variant, tuple(_VISITORS))
    a_view = _batched("a", a, ("int8",), (None, None))
    m, k = a_view.shape[-2:]
    b_view = _batched("b", b, ("int8",), (None, k))
    n = b_view.shape[-2]
    u, v = (
        _batched("scale_a", scale_a, ("float32",), (m, 1)),
        _batched("scale_b", scale_b, ("float32",), (n, 1)),
    )
    add = None if bias is None else _batched("bias", bias, ("float16", "bfloat16", "float32"), (n,))
    counts = {
        view.shape[0]
        for view, axes in ((a_view, 3), (b_view, 3), (u, 3), (v, 3), (add, 2))
        if view and len(view.shape) == axes
    }
    if add and len(add.shape) > 1 and all(len(view.shape) < 3 for view in (a_view, b_view, u, v)):
        raise LaunchError(
            f"bias has shape {list(add.shape)}, but must have [{n}] where nothing else is batched"
        )
    if len(counts) > 1:
        raise LaunchError(f"the batch axes have sizes {sorted(counts)}; they must agree")
    if not 0 < k <= _MAX_K:
        raise LaunchError(f"K is {k}, but must be 1 to {_MAX_K}, so that no sum can overflow int32")
    batches, gpu = max(counts, default=1), find_gpu(a_view.device)
    if tiling:
        tiling = first_that_fits([tiling], DEPTH, 1, gpu.shared_bytes)
    else:
        tiling = choose_tiling(batches, m, n, gpu.multiprocessors, gpu.shared_bytes)

    with on_stream(stream, a_view):
        result = output_view(
            a_view, out, (*counts, m, n), out_dtype, add.format if add else "bf16", tuple(FLOATS)
        )
        if add and add.format != result.format:
            raise LaunchError(f"bias is {add.format}, but must have the output's type, {result.format}")
        require_one_device(a_view, b_view, u, v, add, result)
        if 0 in result.shape:
            return result.owner
        a_view, b_view = _aligned_batch(a_view), _aligned_batch(b_view)
        grid, log_band = tiling.grid(-(-m // tiling.tile_m), n, batches)
        strides = [
            stride
            for view in (a_view, b_view)
            for stride in ((0, *view.strides)[-3], 16 * pitch_in_chunks(view))
        ]
        problem = record(
            "3Q6q4i",
            a_view.address,
            b_view.address,
            result.address,
            *strides,
            *(0, *result.strides)[-3:-1],
            m,
            n,
            k,
            log_band,
        )
        vectors = record(
            "Qqq" * 3,
            *(u.address, *(0, *u.strides)[-3:-1]),
            *(v.address, *(0, *v.strides)[-3:-1]),
            *((add.address, *(0, *add.strides)[-2:]) if add else (0, 0, 0)),
        )
        kernel = kernel_for(tiling, variant, result.format)
        launch(kernel, grid, tiling.threads(1), (problem, vectors), tiling.shared_bytes(DEPTH, 1))
    return result.owner


def _batched(name: str, x: Any, dtypes: tuple[str, ...], shape: tuple[int | None, ...]) -> View:
    view = view_of(name, x, dtypes)
    if shape[1:] == (1,) and len(view.shape) == 1:  # scales as a plain vector
        return replace(
            view_of(name, x, dtypes, shape[:1]), shape=(*view.shape, 1), strides=(*view.strides, 0)
        )
    return view_of(name, x, dtypes, (None, *shape) if len(view.shape) > len(shape) else shape)


def _aligned_batch(view: View) -> View:
    """As `aligned`, but a matrix that a stride of 0 repeats is not copied for each of the batch."""
    if len(view.shape) == 3 and view.strides[0] == 0:
        view = replace(view, shape=view.shape[1:], strides=view.strides[1:])
    return aligned(view, whole_chunks=True)
