"""The launcher of the int8 GEMMs with an epilogue visitor: with `mma.sync`, and on Hopper with `wgmma`."""

from dataclasses import replace
from functools import cache
from typing import Any, Literal

from zeroulp.device.arrays import FLOATS, View, aligned, c_struct, output_view, require_one_device, view_of
from zeroulp.device.compiler import Kernel
from zeroulp.device.errors import LaunchError
from zeroulp.device.kernels.tiling import MAX_EXTENT, Tiling, first_that_fits, pitch_in_chunks, require_choice
from zeroulp.device.launch_cache import with_launch_cache
from zeroulp.device.machine import Gpu, find_gpu
from zeroulp.device.runtime import launch, on_stream
from zeroulp.device.tensor_map import tensor_map

DEPTH = 128
_MAX_K = 2**17 - 1  # beyond it a sum could leave int32
_VISITORS = {"visitor": "ScalesFirst", "sm90": "ColumnThenRow"}
LARGE = Tiling(tile_m=128, tile_n=256, warps_m=2, warps_n=4, stages=3, swizzle=3)
MEDIUM = replace(LARGE, tile_n=128, warps_n=2)  # for GPUs with less shared memory
_WGMMA_SHARED_BYTES = (
    4 * (LARGE.tile_m + LARGE.tile_n) * DEPTH + 8 * 16 * 64 * 4 + 128
)  # stages, strips, barriers
SMALL = Tiling(stages=4, swizzle=3)


def choose_tiling(batches: int, m: int, n: int, gpu: Gpu) -> Tiling | Literal["wgmma"]:
    tiles = batches * -(-m // LARGE.tile_m) * -(-n // LARGE.tile_n)
    fills_the_gpu = m > 64 and tiles > gpu.multiprocessors // 2
    if fills_the_gpu and gpu.capability == (9, 0) and tiles < 2**30:
        return "wgmma"
    return first_that_fits([LARGE, MEDIUM, SMALL] if fills_the_gpu else [SMALL], DEPTH, 1, gpu.shared_bytes)


@cache
def kernel_for(tiling: Tiling | Literal["wgmma"], variant: str, out: str) -> Kernel:
    macros = {"out": out.upper(), "visitor": _VISITORS[variant]}
    if isinstance(tiling, Tiling):
        return tiling.kernel("gemm_int8.cu", "gemm_int8", "i8", DEPTH, 1, **macros)
    defines = {**macros, "shared_bytes": str(_WGMMA_SHARED_BYTES)}.items()
    return Kernel("gemm_int8_wgmma.cu", "gemm_int8", tuple((f"CFG_{name.upper()}", x) for name, x in defines))


@with_launch_cache("out")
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
    tiling: Tiling | Literal["wgmma"] | None = None,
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
    if isinstance(tiling, Tiling):
        tiling = first_that_fits([tiling], DEPTH, 1, gpu.shared_bytes)
    elif tiling is None:
        tiling = choose_tiling(batches, m, n, gpu)
    elif tiling != "wgmma":
        raise LaunchError(f"tiling is {tiling!r:.60}, but must be a Tiling, 'wgmma' or None")

    with on_stream(stream, a_view):
        result = output_view(
            a_view, out, (*counts, m, n), out_dtype, add.format if add else "bf16", tuple(FLOATS)
        )
        if add and add.format != result.format:
            raise LaunchError(f"bias is {add.format}, but must have the output's type, {result.format}")
        require_one_device(a_view, b_view, u, v, add, result)
        if 0 in result.shape:
            return result.owner
        vectors = c_struct(
            "Qqq" * 3,
            *(u.address, *(0, *u.strides)[-3:-1]),
            *(v.address, *(0, *v.strides)[-3:-1]),
            *((add.address, *(0, *add.strides)[-2:]) if add else (0, 0, 0)),
        )
        kernel = kernel_for(tiling, variant, result.format)
        if isinstance(tiling, Tiling):
            _launch_mma(kernel, tiling, a_view, b_view, result, vectors)
        else:
            _launch_wgmma(kernel, gpu, a_view, b_view, result, vectors)
    return result.owner


def _launch_mma(kernel: Kernel, tiling: Tiling, a: View, b: View, out: View, vectors: Any) -> None:
    (batches, m, n), (a, b) = (1, *out.shape)[-3:], (_aligned_batch(view, True) for view in (a, b))
    grid, log_band = tiling.grid(-(-m // tiling.tile_m), n, batches)
    strides = [stride for view in (a, b) for stride in ((0, *view.strides)[-3], 16 * pitch_in_chunks(view))]
    addresses, out_strides = (a.address, b.address, out.address), (0, *out.strides)[-3:-1]
    problem = c_struct("3Q6q4i", *addresses, *strides, *out_strides, m, n, a.shape[-1], log_band)
    launch(kernel, grid, tiling.threads(1), (problem, vectors), tiling.shared_bytes(DEPTH, 1))


def _launch_wgmma(kernel: Kernel, gpu: Gpu, a: View, b: View, out: View, vectors: Any) -> None:
    (batches, m, n), (a, b) = (1, *out.shape)[-3:], (_aligned_batch(view, False) for view in (a, b))
    tiles = batches * -(-m // LARGE.tile_m) * -(-n // LARGE.tile_n)
    if max(m, n, tiles) > MAX_EXTENT:
        raise LaunchError(f"the output has shape {list(out.shape)}; M, N and its tiles must be below 2^30")
    sizes = batches, len(a.shape) > 2, len(b.shape) > 2, -(-a.shape[-1] // DEPTH)
    problem = c_struct("Q4iQ2q4i", 0, 1, m, n, LARGE.swizzle, out.address, *(0, *out.strides)[-3:-1], *sizes)
    arguments = tensor_map(a, LARGE.tile_m, DEPTH), tensor_map(b, LARGE.tile_n, DEPTH), problem, vectors
    launch(kernel, (min(tiles, gpu.multiprocessors),), 384, arguments, _WGMMA_SHARED_BYTES, early=True)


def _batched(name: str, x: Any, dtypes: tuple[str, ...], shape: tuple[int | None, ...]) -> View:
    view = view_of(name, x, dtypes)
    if shape[1:] == (1,) and len(view.shape) == 1:  # scales as a plain vector
        return replace(
            view_of(name, x, dtypes, shape[:1]), shape=(*view.shape, 1), strides=(*view.strides, 0)
        )
    return view_of(name, x, dtypes, (None, *shape) if len(view.shape) > len(shape) else shape)


def _aligned_batch(view: View, whole_chunks: bool) -> View:
    """As `aligned`, but a matrix that a stride of 0 repeats is not copied for each of the batch."""
    if len(view.shape) == 3 and view.strides[0] == 0:
        view = replace(view, shape=view.shape[1:], strides=view.strides[1:])
    return aligned(view, whole_chunks)
