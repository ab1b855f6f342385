"""The launchers of `cuda/gemm_split_k.cu`: the f16 and bf16 GEMM, and its epilogue alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from numbers import Real
from typing import Any, Literal

import numpy as np

from zeroulp.device.arrays import (
    FLOATS,
    View,
    aligned,
    c_struct,
    output_view,
    refuse_in_graph,
    require_one_device,
    view_of,
)
from zeroulp.device.compiler import Kernel
from zeroulp.device.errors import LaunchError
from zeroulp.device.kernels.indices import indices_view, offsets_view
from zeroulp.device.kernels.tiling import MAX_EXTENT, Tiling, first_that_fits, pitch_in_chunks, require_choice
from zeroulp.device.kernels.workspace import SplitKWorkspace, stream_workspace
from zeroulp.device.launch_cache import with_launch_cache
from zeroulp.device.machine import find_gpu, import_cupy
from zeroulp.device.runtime import launch, on_stream

OutDtype = Literal["f16", "bf16", "f32"]
EPILOGUE_TILING = Tiling(stages=2)


@dataclass(frozen=True)
class _Epilogue:
    """The epilogue's checked arguments."""

    out: View
    c: View | None
    scale_bias: View | None
    alpha: float
    beta: float
    gated: bool

    @classmethod
    def check(
        cls,
        like: View,
        m: int,
        n: int,
        out: Any,
        out_dtype: str | None,
        c: Any,
        scale_bias: Any,
        alpha: float,
        beta: float,
        gated: bool,
    ) -> "_Epilogue":
        if not (isinstance(alpha, Real) and isinstance(beta, Real)):
            raise LaunchError("alpha and beta must be numbers")
        if gated and n % 2:
            raise LaunchError(f"N is {n}, but gated_silu pairs each gate with a value, so it must be even")
        reads_c = not abs(np.float32(beta)) < 2.0**-126
        if reads_c and c is None:
            raise LaunchError(f"beta is {beta}, but there is no c; pass c, or leave beta at 0")
        out_view = output_view(
            like, out, (m, n // 2 if gated else n), out_dtype, like.format, ("f16", "bf16", "f32")
        )
        c_view = view_of("c", c, FLOATS[out_view.format], (m, n)) if reads_c else None
        if c_view and c_view.strides[1] != 1:
            c_view = aligned(c_view)
        pairs = (
            None
            if scale_bias is None
            else view_of("scale_bias", scale_bias, ("float16", "bfloat16", "float32"), (m, 2))
        )
        require_one_device(like, out_view, c_view, pairs)
        return cls(out_view, c_view, pairs, alpha, beta, gated)

    def argument(self, workspace: SplitKWorkspace | None, tiling: Tiling, tiles: int, splits: int) -> Any:
        scratch = 0, 0, 0
        if splits > 1:
            workspace = workspace or stream_workspace(self.out.device)
            scratch = workspace.addresses(tiles, tiling.tile_m * tiling.tile_n, splits)
        c, pairs = self.c, self.scale_bias
        return c_struct(
            "6Q4q2f2i",
            *(view.address if view else 0 for view in (self.out, c, pairs)),
            *scratch,
            self.out.strides[0],
            c.strides[0] if c else 0,
            *(pairs.strides if pairs else (0, 0)),
            np.float32(self.alpha),
            np.float32(self.beta),
            ("f32", "f16", "bf16").index(pairs.format) if pairs else 0,
            bool(self.gated),
        )


def _candidates(m: int, narrow: bool) -> Iterator[Tiling]:
    """The fastest first. Few rows make the kernel a stream of weights, which wants a deep pipeline."""
    if narrow and m <= 16:
        best = Tiling(tile_m=16, tile_n=32, warps_m=1, warps_n=2, stages=6)
    elif narrow and m <= 64:
        best = Tiling(tile_m=64, tile_n=32, warps_m=2, warps_n=1, stages=6)
    elif m <= 16:
        best = Tiling(tile_m=16, tile_n=64, warps_m=1, warps_n=4, stages=5)
    elif m <= 64:
        best = Tiling(tile_m=64, tile_n=64, warps_m=2, warps_n=2, stages=6)
    else:
        best = Tiling(tile_m=128, tile_n=128, warps_m=2, warps_n=4, stages=3, swizzle=3)
    yield from (replace(best, stages=stages) for stages in range(best.stages, 2, -1))
    yield from (Tiling(tile_m=32, tile_n=64, warps_m=1, warps_n=2, stages=stages) for stages in (3, 2))


@cache
def choose_tiling(m: int, tile_k: int, k_groups: int, shared_limit: int, narrow: bool = False) -> Tiling:
    """`narrow` says that tiles of 64 columns would leave half of the GPU idle."""
    return first_that_fits(_candidates(m, narrow), 2 * tile_k, k_groups, shared_limit)


@cache
def gemm_kernel(tiling: Tiling, operands: str, out: str, tile_k: int, k_groups: int) -> Kernel:
    return tiling.kernel("gemm_split_k.cu", "gemm_split_k", operands, 2 * tile_k, k_groups, out=out.upper())


@cache
def epilogue_kernel(out: str) -> Kernel:
    return EPILOGUE_TILING.kernel("gemm_split_k.cu", "epilogue_alone", "f16", 32, 1, out=out.upper())


@with_launch_cache("out")
def gemm_split_k(
    a: Any,
    b: Any,
    c: Any = None,
    offsets: Any = None,
    indices: Any = None,
    scale_bias: Any = None,
    *,
    tile_k: int = 64,
    k_groups: int = 1,
    splits: int = 1,
    alpha: float = 1.0,
    beta: float = 0.0,
    gated_silu: bool = False,
    out: Any = None,
    out_dtype: OutDtype | None = None,
    tiling: Tiling | None = None,
    workspace: SplitKWorkspace | None = None,
    check_indices: bool = True,
    stream: Any = None,
) -> Any:
    """a·bᵀ in f16 or bf16 with split-K and the epilogue: on Hopper, the bits of `lmdeploy.gemm`.

    With `offsets`, `b` is [G, N, K], or a list of G matrices that may lie anywhere. Offsets and indices on
    the GPU are read back and checked, unless `check_indices` is off or a graph is being captured.
    """
    tile_k, k_groups, splits = (
        int(x) if isinstance(x, np.integer) else x for x in (tile_k, k_groups, splits)
    )
    require_choice("tile_k", tile_k, (16, 32, 64, 128, 256))
    require_choice(
        f"with tile_k {tile_k}, k_groups",
        k_groups,
        tuple(count for count in (1, 2, 4) if 16 * count <= tile_k),
    )
    require_choice("splits", splits, range(1, 65536))
    a_view = view_of("a", a, ("float16", "bfloat16"), (None, None))
    (a_rows, k), types = a_view.shape, (a_view.dtype,)
    if listed := offsets is not None and isinstance(b, list | tuple) and len(b) > 0:
        n = view_of("b[0]", b[0], types, (None, k)).shape[0]
        matrices = [view_of(f"b[{i}]", matrix, types, (n, k)) for i, matrix in enumerate(b)]
        groups = len(matrices)
    else:
        matrices = [view_of("b", b, types, (None, k) if offsets is None else (None, None, k))]
        groups, n, _ = (1, *matrices[0].shape)[-3:]
    if not (k and groups):
        raise LaunchError(f"K is {k} in {groups} groups, but both must be positive")
    splits = min(splits, -(-k // tile_k))

    with on_stream(stream, a_view):
        rows = None if indices is None else indices_view(indices, a_rows, check_indices)
        m = rows.shape[0] if rows else a_rows
        bounds = None if offsets is None else offsets_view(offsets, groups, m, check_indices)
        epilogue = _Epilogue.check(a_view, m, n, out, out_dtype, c, scale_bias, alpha, beta, gated_silu)
        require_one_device(a_view, rows, bounds, *matrices)
        if m == 0 or n == 0:
            return epilogue.out.owner
        if a_rows == 0 or m > MAX_EXTENT:
            raise LaunchError(
                f"there are {m} indices into {a_rows} rows; a needs rows, and M must be below 2^30"
            )
        gpu = find_gpu(a_view.device)
        limit, narrow = gpu.shared_bytes, 2 * groups * splits * -(-n // 64) <= gpu.multiprocessors
        tiling = (
            first_that_fits([tiling], 2 * tile_k, k_groups, limit)
            if tiling
            else choose_tiling(min(-(-m // groups), 65), tile_k, k_groups, limit, narrow)
        )
        row_tiles = m // tiling.tile_m + groups if bounds else -(-m // tiling.tile_m)
        grid, log_band = tiling.grid(row_tiles, n, splits)

        if listed:
            refuse_in_graph("b must be one array [G, N, K]")
        a_view, *matrices = (aligned(view, whole_chunks=True) for view in (a_view, *matrices))
        entries = [(view.address, pitch_in_chunks(view)) for view in matrices]
        table = import_cupy().asarray(np.array(entries, np.uint64)) if listed else None
        problem = c_struct(
            "7Qq6i",
            *(a_view.address, pitch_in_chunks(a_view), *entries[0]),
            0 if table is None else table.data.ptr,
            *(view.address if view else 0 for view in (bounds, rows)),
            2 * (0, *matrices[0].strides)[-3],
            *(groups, m, n, k, a_rows, log_band),
        )
        launch(
            gemm_kernel(tiling, a_view.format, epilogue.out.format, tile_k, k_groups),
            grid,
            tiling.threads(k_groups),
            (problem, epilogue.argument(workspace, tiling, row_tiles * -(-n // tiling.tile_n), splits)),
            tiling.shared_bytes(2 * tile_k, k_groups),
            early=True,
        )
    return epilogue.out.owner


@with_launch_cache("out")
def epilogue(
    partials: Any,
    c: Any = None,
    scale_bias: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    gated_silu: bool = False,
    out: Any = None,
    out_dtype: OutDtype | None = None,
    workspace: SplitKWorkspace | None = None,
    stream: Any = None,
) -> Any:
    """The epilogue of `gemm_split_k` on given float32 sums [splits, M, N]: the model `lmdeploy.epilogue`."""
    sums, tiling = view_of("partials", partials, ("float32",), (None, None, None)), EPILOGUE_TILING
    splits, m, n = sums.shape
    if splits == 0 or max(m, n) > MAX_EXTENT:
        raise LaunchError(f"partials has shape {list(sums.shape)}, but needs a split, and M and N below 2^30")
    with on_stream(stream, sums):
        checked = _Epilogue.check(sums, m, n, out, out_dtype, c, scale_bias, alpha, beta, gated_silu)
        if m and n:
            grid, _ = tiling.grid(-(-m // tiling.tile_m), n, splits)
            given = c_struct("Q3q2i", sums.address, *sums.strides, m, n)
            arguments = given, checked.argument(workspace, tiling, grid[0] * grid[1], splits)
            launch(
                epilogue_kernel(checked.out.format),
                grid,
                tiling.threads(1),
                arguments,
                tiling.shared_bytes(32, 1),
            )
    return checked.out.owner
