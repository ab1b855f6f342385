"""Tensor maps: how TMA is told about an array."""

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np

from zeroulp.device.arrays import View
from zeroulp.device.machine import import_cupy
from zeroulp.device.runtime import checked, import_driver
from zeroulp.device.stand_in import STAND_IN

_BY_VALUE = np.dtype([("opaque", np.uint8, 128)])  # CuPy passes a one-element record array by value
NO_MAP = np.zeros(1, _BY_VALUE)


def tensor_map(view: View, box_rows: int, box_bytes: int) -> Any:
    """A map over an aligned matrix, or stack of matrices, with boxes swizzled where their width allows."""
    shape = (1, 1, *view.shape)[-3:]
    matrix_stride, row_stride, _ = (0, 0, *(stride * view.itemsize for stride in view.strides))[-3:]
    # An axis of one element may have any stride in an array, but not in a map.
    if shape[1] == 1:
        row_stride = (shape[2] * view.itemsize + 15) // 16 * 16
    if shape[0] == 1:
        matrix_stride = shape[1] * row_stride
    encode = stand_in.encode_map if (stand_in := STAND_IN.get()) else _encode
    return encode(view.address, view.itemsize, shape, (row_stride, matrix_stride), box_rows, box_bytes)


@lru_cache(maxsize=1024)
def _encode(
    address: int,
    itemsize: int,
    shape: tuple[int, ...],
    strides: tuple[int, int],
    box_rows: int,
    box_bytes: int,
) -> Any:
    driver = import_driver()
    runtime = import_cupy().cuda.runtime
    runtime.setDevice(runtime.getDevice())  # the driver call needs a context, which a new thread lacks
    swizzle = f"{box_bytes}B" if box_bytes in (32, 64, 128) else "NONE"
    result = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
        3,
        address,
        [driver.cuuint64_t(size) for size in reversed(shape)],
        [driver.cuuint64_t(stride) for stride in strides],
        [driver.cuuint32_t(size) for size in (box_bytes // itemsize, box_rows, 1)],
        [driver.cuuint32_t(1)] * 3,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    encoded = checked(*result)
    return np.frombuffer(ctypes.string_at(encoded.getPtr(), 128), _BY_VALUE).copy()
