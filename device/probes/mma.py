"""Launchers of the probes of `mma.sync`, its layouts and the special function unit. See `probes`."""

from dataclasses import replace
from typing import Any

import numpy as np

from zeroulp.device.compiler import PORTABLE, Kernel
from zeroulp.device.kernels.tiling import Tiling
from zeroulp.device.runtime import launch

SFU = Kernel("probe_sfu.cu", "sfu", target=PORTABLE)


def kernel_for(name: str, operands: str = "i8", tiling: Tiling | None = None, k_groups: int = 1) -> Kernel:
    kernel = (tiling or Tiling()).kernel("probe_mma.cu", name, operands, 32 * k_groups, k_groups)
    return replace(kernel, target="sm_90a") if name == "matrix_moves" else kernel  # stmatrix is Hopper's


def sfu(x: Any, out: Any) -> None:
    """out is [6, count]: ex2, rcp, exp2f, expf, lg2, logf. An integer x means the bit patterns from x on."""
    source = (np.uint64(0), np.uint32(x)) if isinstance(x, int) else (x, np.uint32(0))
    launch(SFU, (-(-out.shape[1] // 256),), 256, (*source, np.uint32(out.shape[1]), out))


def mma_raw(kernel: Kernel, a: Any, b: Any, c: Any, d: Any) -> None:
    launch(kernel, (len(a),), 32, (a, b, c, d))


def matrix_moves(x: Any, out: Any) -> None:
    launch(kernel_for("matrix_moves"), (1,), 32, (x, out), x.nbytes)


def rearrangement(tiling: Tiling, k_groups: int, image: Any, runs: Any) -> None:
    kernel = kernel_for("rearrangement", "i8", tiling, k_groups)
    launch(kernel, (1,), tiling.threads(k_groups), (image, runs), image.nbytes)


def block_order(log_band: int, dump: Any) -> None:
    launch(kernel_for("block_order"), dump.shape[:2], 1, (np.int32(log_band), dump))
