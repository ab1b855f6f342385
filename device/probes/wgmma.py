"""Launchers of the probes of scalar instructions, `wgmma` and TMA.

Each takes its `Kernel`, contiguous CuPy arrays, and the outputs to fill.
"""

from typing import Any

import numpy as np

from zeroulp.device.arrays import view_of
from zeroulp.device.compiler import Kernel
from zeroulp.device.kernels.gemm_fp8 import GemmFp8Config
from zeroulp.device.runtime import launch
from zeroulp.device.tensor_map import tensor_map

_BARRIER_BYTES = 8
_GMMA_PARAMETERS = ("TILE_M", "TILE_N", "TILE_K", "BATCH_M", "BATCH_N", "PIPE_M", "PIPE_N")

CONVERT = Kernel("probe_scalar.cu", "convert")
ARITHMETIC = Kernel("probe_scalar.cu", "arithmetic")
TMA_IMAGE = Kernel("probe_wgmma.cu", "tma_image", (("CFG_N", 64),))


def _map(x: Any, box_rows: int, box_bytes: int) -> Any:
    return tensor_map(view_of("the operand", x, (x.dtype.name,)), box_rows, box_bytes)


def elementwise(kernel: Kernel, x: Any, *outputs: Any) -> None:
    launch(kernel, (-(-len(x) // 256),), 256, (x, np.int32(len(x)), *outputs))


def tma_image(x: Any, dump: Any) -> None:
    """x is one box, whose width in bytes is the swizzle's."""
    arguments = _map(x, len(x), x[0].nbytes), np.int32(x.nbytes), dump
    launch(TMA_IMAGE, (1,), 128, arguments, x.nbytes + _BARRIER_BYTES)


def step_kernel(a_format: str, b_format: str) -> Kernel:
    fp8 = a_format.startswith("e")
    types = f'"k{32 if fp8 else 16}.f32.{a_format}.{b_format}"'
    modifiers = '"1, 1"' if fp8 else '"1, 1, 0, 0"'
    return Kernel(
        "probe_wgmma.cu",
        "wgmma_step",
        (("CFG_N", 64), ("WGMMA_TYPES", types), ("WGMMA_MODIFIERS", modifiers)),
    )


def step(kernel: Kernel, a: Any, b: Any, c: Any, d: Any) -> None:
    """a and b are [problems, 64, 32 bytes]; c and d are [problems, 64, 64]."""
    launch(kernel, (len(a),), 128, (_map(a, 64, 32), _map(b, 64, 32), c, d), 2 * 64 * 32 + _BARRIER_BYTES)


def raw_kernel(n: int) -> Kernel:
    return Kernel("probe_wgmma.cu", "wgmma_raw", (("CFG_N", n),))


def raw(kernel: Kernel, image: Any, descriptors: Any, dump: Any) -> None:
    launch(kernel, (1,), 128, (image, np.int32(image.size), descriptors, dump), image.size)


def scaled_gmma_kernel(parameters: tuple[int, ...]) -> Kernel:
    macros = tuple((f"CFG_{name}", value) for name, value in zip(_GMMA_PARAMETERS, parameters, strict=True))
    return Kernel("probe_scaled_gmma.cu", "scaled_gmma", macros)


def scaled_gmma(kernel: Kernel, a: Any, b: Any, u: Any, v: Any, first_column: int, dump: Any) -> None:
    """u is [blocks, TILE_M], and v is [blocks, the values of a FragV]."""
    depth = a.shape[1] // len(u)
    arguments = (
        _map(a, 32, depth),
        _map(b, 32, depth),
        u,
        v,
        np.int32(len(u)),
        np.int32(first_column % 128),
        dump,
    )
    launch(kernel, (1,), 128, arguments, (len(a) + len(b)) * depth + _BARRIER_BYTES)


def schedule_kernel(config: GemmFp8Config) -> Kernel:
    names = "tile_m", "tile_n", "multicast_a", "multicast_b"
    macros = [(f"CFG_{name.upper()}", getattr(config, name)) for name in names]
    return Kernel("probe_schedule.cu", "schedule", (*macros, ("CFG_ROW_RASTER", int(config.raster == "row"))))


def schedule(config: GemmFp8Config, m: int, n: int, offsets: Any, dump: Any) -> None:
    groups, pointer = (1, np.uint64(0)) if offsets is None else (len(offsets) - 1, offsets)
    sizes = (np.int32(size) for size in (groups, m, n, config.log_band(m, n), len(dump)))
    launch(schedule_kernel(config), (7,), dump.shape[1], (pointer, *sizes, dump))
