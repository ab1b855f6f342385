"""The block shape that the `mma.sync` kernels share, and the grid that covers a problem with it."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from zeroulp.device.arrays import View
from zeroulp.device.compiler import PORTABLE, Kernel
from zeroulp.device.errors import LaunchError

MAX_EXTENT = 2**30 - 2**16  # coordinates, and K in bytes, are 32-bit
_MAX_GRID_YZ = 65535


def require_choice(name: str, value: Any, choices: Any) -> None:
    if type(value) is not type(choices[0]) or value not in choices:
        rule = f"{choices[0]} to {choices[-1]}" if isinstance(choices, range) else f"one of {choices}"
        raise LaunchError(f"{name} is {value!r}, but must be {rule}")


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """How a kernel cuts up M and N. No field changes a bit of the result."""

    tile_m: int = 64
    tile_n: int = 64
    warps_m: int = 2
    warps_n: int = 2
    stages: int = 3
    swizzle: int = 0
    """Neighbouring blocks take a band of up to 2^swizzle column tiles."""

    def __post_init__(self) -> None:
        tiles, warps = (16, 32, 64, 128, 256), (1, 2, 4, 8)
        for field, choices in zip(
            fields(self), (tiles, tiles, warps, warps, range(2, 17), range(6)), strict=True
        ):
            require_choice(field.name, getattr(self, field.name), choices)
        rows, columns = self.tile_m // self.warps_m, self.tile_n // self.warps_n
        if min(rows, columns) < 16 or rows * columns > 64 * 64 or self.threads(1) * 4 < self.tile_n:
            raise LaunchError(f"a warp's share is {rows} × {columns}; keep it from 16 × 16 to 4096 elements")

    def threads(self, k_groups: int) -> int:
        return 32 * self.warps_m * self.warps_n * k_groups

    def shared_bytes(self, depth_bytes: int, k_groups: int) -> int:
        ring = self.stages * (self.tile_m + self.tile_n) * depth_bytes
        return max(ring, k_groups * self.tile_m * (self.tile_n + 8) * 4)

    def fits(self, depth_bytes: int, k_groups: int, shared_limit: int) -> bool:
        threads = self.threads(k_groups)
        has_runs = 4 * threads <= self.tile_m * self.tile_n
        return threads <= 512 and has_runs and self.shared_bytes(depth_bytes, k_groups) <= shared_limit

    def kernel(
        self, file: str, name: str, mma: str, depth_bytes: int, k_groups: int, **macros: str
    ) -> Kernel:
        shape = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "swizzle"}
        sizes = {
            "depth_bytes": depth_bytes,
            "k_groups": k_groups,
            "shared_bytes": self.shared_bytes(depth_bytes, k_groups),
        }
        defines = {**shape, **sizes, "mma": f"Mma{mma.upper()}", **macros}
        return Kernel(
            file, name, tuple((f"CFG_{key.upper()}", value) for key, value in defines.items()), PORTABLE
        )

    def grid(self, row_tiles: int, n: int, depth: int) -> tuple[tuple[int, int, int], int]:
        """The grid, and the log of its band's width."""
        column_tiles = -(-n // self.tile_n)
        log_band = min(self.swizzle, column_tiles.bit_length() - 1)
        bands = -(-column_tiles >> log_band)
        if max(bands, depth) > _MAX_GRID_YZ:
            raise LaunchError(
                f"{bands} bands of columns and {depth} splits or batches: the limit of each is 65535"
            )
        return (row_tiles << log_band, bands, depth), log_band


def first_that_fits(
    candidates: Iterable[Tiling], depth_bytes: int, k_groups: int, shared_limit: int
) -> Tiling:
    for tiling in candidates:
        if tiling.fits(depth_bytes, k_groups, shared_limit):
            return tiling
    raise LaunchError(
        f"with {k_groups} K groups this tiling needs over 512 threads, over a thread for four outputs, "
        f"or over {shared_limit} bytes of shared memory; use fewer warps or stages"
    )


def pitch_in_chunks(view: View) -> int:
    """An aligned operand's row pitch in units of 16 bytes, in which the kernels count with 32 bits."""
    rows = view.shape[-2]
    pitch = view.strides[-2] * view.itemsize // 16 if rows > 1 else 0
    if rows * pitch >= 2**32 or max(view.shape) > MAX_EXTENT:
        raise LaunchError(f"an operand of shape {list(view.shape)} spans over 64 GiB or 2^30 rows; cut it up")
    return pitch
