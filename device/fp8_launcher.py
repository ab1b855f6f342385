"""The launcher of `cuda/gemm_fp8.cu`, the block-scaled FP8 GEMM."""

from dataclasses import dataclass, fields
from functools import cache
from typing import Any, Literal

import numpy as np

from zeroulp.device.arrays import (
    View,
    aligned,
    empty_like,
    is_aligned,
    is_on_gpu,
    require_one_device,
    view_of,
)
from zeroulp.device.compiler import Kernel
from zeroulp.device.errors import LaunchError
from zeroulp.device.machine import find_gpu, import_cupy, require_hopper
from zeroulp.device.runtime import launch, on_stream, resident_clusters
from zeroulp.device.tensor_map import NO_MAP, tensor_map

_BLOCK = 128  # the values of K that share a scale, and so the depth of a tile
_ATOMS = (256, 224, 192, 160, 128, 96, 64)
_MAX_SHARED_BYTES = 227 * 1024
_MAX_EXTENT = 2**31 - 2**16  # tile coordinates are 32-bit, and idle partners lie past the edge
_OUT_TYPES = {"bf16": ("bfloat16", "uint16"), "f32": ("float32",)}

_PROBLEM = np.dtype(
    [("offsets", "u8"), ("groups", "i4"), ("m", "i4"), ("n", "i4"), ("log_band", "i4")]
    + [(name, "u8") for name in ("v", "out")]
    + [(name, "i8") for name in ("v_group", "v_row", "v_block", "out_row")]
    + [("k_blocks", "i4"), ("tma_columns", "i4")]
)


@dataclass(frozen=True, kw_only=True)
class GemmFp8Config:
    """How the kernel cuts up and orders its work. No field changes a bit of the result."""

    tile_m: int = 128
    tile_n: int = 96
    stages: int = 5
    teams: int = 2
    multicast_a: int = 1
    """2 pairs up blocks that share their rows of A. Likewise `multicast_b`."""
    multicast_b: int = 1
    raster: Literal["row", "column"] = "column"
    swizzle: int = 3
    """Tiles are walked in bands up to 2^swizzle wide."""
    batch_m: int = 1
    batch_n: int = 1
    pipe_m: int = 1
    pipe_n: int = 1
    max_blocks: int | None = None
    """Leaves multiprocessors free for other work."""

    def __post_init__(self) -> None:
        allowed: dict[str, Any] = {
            "tile_m": (64, 128, 256),
            "tile_n": _ATOMS[::-1],
            "stages": range(2, 17),
            "raster": ("row", "column"),
            "swizzle": range(6),
            "max_blocks": range(1, 2**31),
        }
        for field in fields(self):
            value, choices = getattr(self, field.name), allowed.get(field.name, (1, 2))
            if value is not field.default and not (type(value) is type(choices[0]) and value in choices):
                rule = f"{choices[0]} to {choices[-1]}" if isinstance(choices, range) else f"one of {choices}"
                raise LaunchError(f"{field.name} is {value!r}, but must be {rule}")
        if self.tile_m // self._team_warpgroups % (64 * self.batch_m * self.pipe_m):
            raise LaunchError("batch_m · pipe_m may be 2 only where tile_m is 256, and never more")
        if self.tile_n / (self.batch_n * self.pipe_n) not in _ATOMS:
            raise LaunchError(f"tile_n / (batch_n · pipe_n) must be the width of an atom: {_ATOMS}")
        accumulators = self.tile_m // self._team_warpgroups * self.tile_n // 128
        if self.threads == 640 and accumulators > 48:
            raise LaunchError("four math warpgroups have registers for tiles up to 128 × 96; set teams to 1")
        if (needed := self.shared_bytes("f32")) > _MAX_SHARED_BYTES:
            raise LaunchError(f"this tile needs {needed} bytes of shared memory; use fewer stages")

    @property
    def _team_warpgroups(self) -> int:
        return 1 if self.tile_m == 64 else 2

    @property
    def threads(self) -> int:
        return 128 * (self.teams * self._team_warpgroups + 1)

    def shared_bytes(self, out_dtype: str) -> int:
        stage = (self.tile_m + self.tile_n) * _BLOCK + 640 * -(-self.tile_m // 128)  # operands, then scales
        warp_boxes = 32 if out_dtype == "f32" else 16 * 2 * self.tile_n // (self.batch_n * self.pipe_n)
        return self.stages * stage + (self.threads // 32 - 4) * warp_boxes + 128

    def log_band(self, m: int, n: int) -> int:
        tiles = -(-m // self.tile_m) if self.raster == "row" else -(-n // self.tile_n)
        return min(self.swizzle, sum(tiles >= threshold for threshold in (2, 3, 6, 12, 24)))


_DEFAULT = GemmFp8Config()


@cache
def kernel_for(config: GemmFp8Config, out_dtype: str) -> Kernel:
    if (needed := config.shared_bytes(out_dtype)) > _MAX_SHARED_BYTES:
        raise LaunchError(
            f"this tile needs {needed} bytes of shared memory for {out_dtype}; use fewer stages"
        )
    at_run_time = ("raster", "swizzle", "max_blocks")
    macros = {
        field.name: getattr(config, field.name) for field in fields(config) if field.name not in at_run_time
    }
    macros |= {"row_raster": config.raster == "row", "float_out": out_dtype == "f32", "shared_bytes": needed}
    return Kernel(
        "gemm_fp8.cu", "gemm_fp8", tuple((f"CFG_{name.upper()}", int(v)) for name, v in macros.items())
    )


def gemm_fp8(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    offsets: Any = None,
    *,
    out: Any = None,
    out_dtype: Literal["bf16", "f32"] | None = None,
    config: GemmFp8Config | None = None,
    stream: Any = None,
) -> Any:
    """Block-scaled a·bᵀ on a Hopper GPU, with the bits of the model `lmdeploy.gemm_fp8`.

    `a` [M, K] and `b` [N, K] are e4m3, or uint8 codes. `scale_a` [M, K/128] and `scale_b` [N/128, K/128]
    are float32, sizes rounded up. With `offsets`, `b` and `scale_b` lead with a group axis. All may be CuPy
    arrays or PyTorch tensors with any strides; what TMA cannot read in place is copied first. It reads
    row-major `a` and `b` and a column-major `scale_a`, with pitches that are multiples of 16 bytes.
    The launch is asynchronous. Returns `out`, or a new array of `a`'s library, bf16 by default.
    """
    fp8, grouped = ("float8_e4m3fn", "uint8"), offsets is not None
    a_view = view_of("a", a, fp8, (None, None))
    m, k = a_view.shape
    b_view = view_of("b", b, fp8, (None, None, k) if grouped else (None, k))
    *group_axis, n, _ = b_view.shape
    groups, k_blocks = group_axis[0] if grouped else 1, -(-k // _BLOCK)
    u = view_of("scale_a", scale_a, ("float32",), (m, k_blocks))
    v = view_of("scale_b", scale_b, ("float32",), (*group_axis, -(-n // _BLOCK), k_blocks))
    if not (k and groups) or max(m, n, k) > _MAX_EXTENT:
        raise LaunchError(
            f"M, N, K are {m}, {n}, {k} in {groups} groups; K and groups must be positive, and all below 2^31"
        )
    if out_dtype not in (None, *_OUT_TYPES):
        raise LaunchError(f"out_dtype is {out_dtype!r}, but must be 'bf16' or 'f32'")
    gpu, config = find_gpu(a_view.device), config or _DEFAULT
    require_hopper(gpu)

    with on_stream(stream, a_view):
        if out is None:
            out = empty_like(a_view, (m, n), _OUT_TYPES[out_dtype or "bf16"][0])
        out_view = _output_view(out, m, n, out_dtype)
        offsets_view = _offsets_view(offsets, groups, m) if grouped else None
        require_one_device(a_view, b_view, u, v, out_view, offsets_view)
        if m == 0 or n == 0:
            return out
        out_type = "f32" if out_view.itemsize == 4 else "bf16"
        kernel, shared_bytes = kernel_for(config, out_type), config.shared_bytes(out_type)
        a_view, b_view, u = aligned(a_view), aligned(b_view), aligned(u.transposed())

        # TMA writes whole groups of 16 bytes, so a row that ends inside one is finished with plain stores.
        by_tma = out_type == "bf16" and is_aligned(out_view)
        tma_columns = 0 if not by_tma else n if n % 8 else n + config.tile_n
        extent = offsets_view.address if offsets_view else 0, groups, m, n, config.log_band(m, n)
        strides = *(0, *v.strides)[-3:], out_view.strides[0]
        problem = *extent, v.address, out_view.address, *strides, k_blocks, tma_columns
        arguments = (
            tensor_map(a_view, config.tile_m // config.multicast_a, _BLOCK),
            tensor_map(b_view, config.tile_n // config.multicast_b, _BLOCK),
            tensor_map(u, 1, 4 * (min(config.tile_m, 128) + 4)),
            tensor_map(out_view, 16, 64) if by_tma else NO_MAP,
            np.array([problem], _PROBLEM),
        )

        cluster = config.multicast_a * config.multicast_b
        most_down = -(-m // (config.tile_m * config.multicast_b)) + groups - 1
        clusters = min(
            most_down * -(-n // (config.tile_n * config.multicast_a)),
            resident_clusters(kernel, gpu, cluster, config.threads, shared_bytes),
            max((config.max_blocks or gpu.multiprocessors) // cluster, 1),
        )
        launch(kernel, (clusters * cluster,), config.threads, arguments, shared_bytes)
    return out


def _output_view(out: Any, m: int, n: int, out_dtype: str | None) -> View:
    dtypes = _OUT_TYPES[out_dtype] if out_dtype else _OUT_TYPES["bf16"] + _OUT_TYPES["f32"]
    view = view_of("out", out, dtypes, (m, n))
    if m and ((n > 1 and view.strides[1] != 1) or (m > 1 and abs(view.strides[0]) < n)):
        raise LaunchError(
            f"out has strides {list(view.strides)}, but needs contiguous rows that do not overlap"
        )
    return view


def _offsets_view(offsets: Any, groups: int, m: int) -> View:
    """Host offsets are checked and uploaded. Those on the GPU are not read back: the kernel clamps them."""
    if not is_on_gpu(offsets):
        host = np.asarray(offsets)
        if host.dtype.kind not in "iu" or host.shape != (groups + 1,):
            raise LaunchError(
                f"{groups} groups need {groups + 1} integer offsets, not {host.dtype} {list(host.shape)}"
            )
        if host[0] != 0 or host[-1] != m or (host[1:] < host[:-1]).any():
            raise LaunchError(f"offsets must run from 0 to M = {m} and never fall, but are {host}")
        offsets = import_cupy().asarray(host.astype(np.int32))
    return aligned(view_of("offsets", offsets, ("int32",), (groups + 1,)))
