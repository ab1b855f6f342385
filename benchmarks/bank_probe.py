"""Launcher of the probe that times loads from shared memory."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zeroulp.device.compiler import Kernel
from zeroulp.device.errors import LaunchError
from zeroulp.device.machine import import_cupy
from zeroulp.device.runtime import launch

SOURCE = str(Path(__file__).resolve().with_suffix(".cu"))
_WARPS, _ROUNDS, _UNROLL = 32, 256, 16
_SHARED_BYTES = 200 << 10  # so that no two blocks share a multiprocessor

KERNELS = {
    f"ldmatrix.x{words}" if matrix else f"ld{4 * words}": Kernel(
        SOURCE,
        "time_loads",
        (("CFG_MATRIX", matrix), ("CFG_WORDS", words), ("CFG_UNROLL", _UNROLL)),
    )
    for matrix in (0, 1)
    for words in (1, 2, 4)
}


def cycles_per_load(access: str, addresses: NDArray[Any]) -> NDArray[Any]:
    """Clock cycles for each warp-wide load. `addresses` is [pattern, lane], in bytes."""
    room = _SHARED_BYTES - 128 * _UNROLL
    if addresses.shape[1:] != (32,) or addresses.min() < 0 or addresses.max() >= room:
        raise LaunchError(f"addresses must be [patterns, 32], each from 0 to {room - 1}")
    cupy, patterns = import_cupy(), len(addresses)
    cycles, sink = cupy.zeros(patterns, np.int64), cupy.empty((patterns, 32 * _WARPS), np.uint32)
    lanes = cupy.asarray(np.ascontiguousarray(addresses, np.uint32))
    arguments = lanes, np.int32(_ROUNDS), np.uint32(0), cycles, sink
    launch(KERNELS[access], (patterns,), 32 * _WARPS, arguments, _SHARED_BYTES)
    return np.asarray(cycles.get() / (_WARPS * _ROUNDS * _UNROLL))
