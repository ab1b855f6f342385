"""The launcher of `cuda/gemm_fp8.cu`, the block-scaled FP8 GEMM."""

from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import Any, Literal

from zeroulp.device.arrays import aligned, c_struct, is_aligned, output_view, require_one_device, view_of
from zeroulp.device.compiler import Kernel
from zeroulp.device.errors import LaunchError
from zeroulp.device.kernels.indices import offsets_view
from zeroulp.device.kernels.tiling import require_choice
from zeroulp.device.launch_cache import with_launch_cache
from zeroulp.device.machine import find_gpu, require_hopper
from zeroulp.device.runtime import launch, on_stream, resident_clusters
from zeroulp.device.tensor_map import NO_MAP, tensor_map

_BLOCK = 128  # the values of K that share a scale, and so the depth of a tile
_ATOMS = (256, 224, 192, 160, 128, 96, 64)
_MAX_SHARED_BYTES = 227 * 1024
_HALF_L2_BYTES = 25 << 20
_MAX_EXTENT = 2**31 - 2**16  # tile coordinates are 32-bit, and idle partners lie past the edge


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
    in_flight: int = 0
    """0 is LMDeploy's loop, which drains the tensor cores at each block of K. With 1 or 2, so many
    products roll along all of K."""
    max_blocks: int | None = None
    """Leaves multiprocessors free for other work."""

    def __post_init__(self) -> None:
        allowed: dict[str, Any] = {
            "tile_m": (64, 128, 256),
            "tile_n": (32, *_ATOMS[::-1]),
            "in_flight": (0, 1, 2),
            "stages": range(2, 17),
            "raster": ("row", "column"),
            "swizzle": range(6),
            "max_blocks": range(1, 2**31),
        }
        for field in fields(self):
            if (value := getattr(self, field.name)) is not field.default:
                require_choice(field.name, value, allowed.get(field.name, (1, 2)))
        if self.tile_m // self._team_warpgroups % (64 * self.batch_m * self.pipe_m):
            raise LaunchError("batch_m · pipe_m may be 2 only where tile_m is 256, and never more")
        if self.in_flight and self.teams * self.batch_m * self.batch_n * self.pipe_m * self.pipe_n > 1:
            raise LaunchError("in_flight needs teams=1, and no batch or pipe")
        if self.in_flight == 2 and max(self.tile_m, self.tile_n) > 128:
            raise LaunchError(
                "two products in flight have registers for tiles up to 128 × 128; set in_flight to 1"
            )
        if not self.in_flight and self.tile_n / (self.batch_n * self.pipe_n) not in _ATOMS:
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

    @property
    def _ring_bytes(self) -> int:
        stage = (self.tile_m + self.tile_n) * _BLOCK + 640 * -(-self.tile_m // 128)  # operands, then scales
        return self.stages * stage + 128

    @property
    def boxes(self) -> int:
        """The 1 KiB boxes through which each warp stores bf16: for all its share of a tile, if they fit."""
        room = (_MAX_SHARED_BYTES - self._ring_bytes) // (self.threads // 32 - 4) // 1024
        return max(min(self.tile_m // self._team_warpgroups // 64 * self.tile_n // 32, room), 1)

    @property
    def box_columns(self) -> int:
        return 64 if self.in_flight and self.tile_n % 64 == 0 and self.boxes > 1 else 32

    def shared_bytes(self, out_dtype: str) -> int:
        return self._ring_bytes + (self.threads // 32 - 4) * (32 if out_dtype == "f32" else 1024 * self.boxes)

    def log_band(self, m: int, n: int) -> int:
        tiles = -(-m // self.tile_m) if self.raster == "row" else -(-n // self.tile_n)
        return min(self.swizzle, sum(tiles >= threshold for threshold in (2, 3, 6, 12, 24)))


_rolling = partial(GemmFp8Config, teams=1, in_flight=2)
COSTS = {
    _rolling(tile_m=128, tile_n=256, stages=4, in_flight=1, multicast_b=2): 0.77,
    _rolling(tile_m=128, tile_n=192, stages=5, in_flight=1, multicast_b=2): 0.595,
    _rolling(tile_m=128, tile_n=128, stages=6, swizzle=0): 0.41,
    _rolling(tile_m=64, tile_n=128, stages=8, raster="row"): 0.25,
    _rolling(tile_m=64, tile_n=64, stages=12, raster="row"): 0.16,
    _rolling(tile_m=64, tile_n=32, stages=16, raster="row"): 0.13,
}
"""The microseconds in which a block of an H200 gets 128 further along K."""
_SHORT_K, _SHARING_STAGES = 2048, 6


def default_config(m: int, n: int, k: int, groups: int, multiprocessors: int) -> GemmFp8Config:
    """The one that takes the least time for its whole rounds of tiles."""

    def adapted(config: GemmFp8Config) -> GemmFp8Config:
        if groups > 1:
            # A group's weights come from memory, so all the tiles that need a piece of them run at once.
            # Pairs of tiles along M would often leave one idle. Only 192 columns gain from pairs along N.
            return replace(
                config, raster="row", swizzle=3, multicast_a=1 + (config.tile_n == 192), multicast_b=1
            )
        if config.tile_m == config.tile_n == 64 and k <= _SHORT_K:
            return replace(
                config, stages=_SHARING_STAGES
            )  # so that the next launch can start beside this one
        return config

    def time(listed: GemmFp8Config) -> float:
        config = adapted(listed)
        # On average a group leaves its last row of tiles half empty.
        down = max(-(-m // (config.tile_m * config.multicast_b)) + groups // 2, min(groups, m))
        blocks = (
            down * config.multicast_b * -(-n // (config.tile_n * config.multicast_a)) * config.multicast_a
        )
        return -(-blocks // multiprocessors) * COSTS[listed]

    fitting = [config for config in COSTS if config.multicast_b <= multiprocessors]
    return adapted(min(fitting, key=time))


def _relies_on_placement(config: GemmFp8Config, m: int, n: int, k: int, multiprocessors: int) -> bool:
    """Whether neighbouring blocks of one wave share weights that L2 cannot hold twice.

    L2 has two halves, and data that both read takes room in both. Neighbours land in the same half, unless
    the blocks start one by one as those of the launch before end. That costs more than an early start saves.
    """
    down, across = -(-m // config.tile_m), -(-n // config.tile_n)
    is_alone = config.multicast_a == config.multicast_b == 1  # a cluster is always placed together
    return is_alone and down > 1 and down * across <= multiprocessors and n * k > _HALF_L2_BYTES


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
    macros |= {"boxes": config.boxes * 32 // config.box_columns, "box_columns": config.box_columns}
    return Kernel(
        "gemm_fp8.cu", "gemm_fp8", tuple((f"CFG_{name.upper()}", int(v)) for name, v in macros.items())
    )


@with_launch_cache("out")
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
    check_indices: bool = True,
    stream: Any = None,
) -> Any:
    """Block-scaled a·bᵀ on a Hopper GPU, with the bits of the model `lmdeploy.gemm_fp8`.

    `a` [M, K] and `b` [N, K] are e4m3, or uint8 codes. `scale_a` [M, K/128] and `scale_b` [N/128, K/128]
    are float32, sizes rounded up. With `offsets`, `b` and `scale_b` lead with a group axis. All may be CuPy
    arrays or PyTorch tensors with any strides; what TMA cannot read in place is copied first. It reads
    row-major `a` and `b` and a column-major `scale_a`, with pitches that are multiples of 16 bytes.
    Offsets on the GPU are read back and checked, unless `check_indices` is off or a graph is being captured.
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
    require_hopper(gpu := find_gpu(a_view.device))
    config = config or default_config(m, n, k, groups, gpu.multiprocessors)

    with on_stream(stream, a_view):
        bounds = offsets_view(offsets, groups, m, check_indices) if grouped else None
        out_view = output_view(a_view, out, (m, n), out_dtype, "bf16", ("bf16", "f32"))
        require_one_device(a_view, b_view, u, v, out_view, bounds)
        if m == 0 or n == 0:
            return out_view.owner
        out_type = out_view.format
        kernel, shared_bytes = kernel_for(config, out_type), config.shared_bytes(out_type)
        a_view, b_view, u = aligned(a_view), aligned(b_view), aligned(u.transposed())

        # TMA writes whole groups of 16 bytes, so a row that ends inside one is finished with plain stores.
        by_tma = out_type == "bf16" and is_aligned(out_view)
        tma_columns = 0 if not by_tma else n if n % 8 else n + config.tile_n
        # TMA is slow to fill in zeros. The rows that it then leaves out give outputs which are never stored.
        a_rows = config.tile_m if config.multicast_a > 1 else min(config.tile_m, m)
        extent = bounds.address if bounds else 0, groups, m, n, config.log_band(m, n)
        strides = *(0, *v.strides)[-3:], out_view.strides[0]
        problem = *extent, v.address, out_view.address, *strides, k_blocks, a_rows, tma_columns
        holds_next = groups == 1 and _relies_on_placement(config, m, n, k, gpu.multiprocessors)
        arguments = (
            tensor_map(a_view, a_rows // config.multicast_a, _BLOCK),
            tensor_map(b_view, config.tile_n // config.multicast_b, _BLOCK),
            tensor_map(u, 1, 4 * (min(config.tile_m, 128) + 4)),
            tensor_map(out_view, 16, 2 * config.box_columns) if by_tma else NO_MAP,
            c_struct("Q4i2Q4q4i", *problem, holds_next),
        )

        cluster = config.multicast_a * config.multicast_b
        most_down = -(-m // (config.tile_m * config.multicast_b)) + groups - 1
        clusters = min(
            most_down * -(-n // (config.tile_n * config.multicast_a)),
            resident_clusters(kernel, gpu, cluster, config.threads, shared_bytes),
            max((config.max_blocks or gpu.multiprocessors) // cluster, 1),
        )
        launch(kernel, (clusters * cluster,), config.threads, arguments, shared_bytes, early=True)
    return out_view.owner
