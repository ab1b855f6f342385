"""Running the kernels on a GPU, through the driver alone."""

import ctypes
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache

from benchmarks.random_kernels.writer import Map, Writer

_MAP_TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16")
"""In the order of `CUtensorMapDataType`."""


class GpuError(RuntimeError):
    """After one, the process can use the GPU no more."""


@cache
def _driver() -> ctypes.CDLL:
    driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    if (
        driver.cuInit(0)
        or driver.cuDevicePrimaryCtxRetain(byref(context), 0)
        or driver.cuCtxSetCurrent(context)
    ):
        raise GpuError("the driver finds no GPU")
    return driver


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise GpuError(f"{name} gave error {status}")


def gpu_name() -> str:
    _call("cuDeviceGetName", name := ctypes.create_string_buffer(100), len(name), 0)
    return name.value.decode()


def load(cubin: bytes) -> c_void_p:
    _call("cuModuleLoadData", byref(module := c_void_p()), cubin)
    return module


def _upload(data: bytearray) -> c_uint64:
    _call("cuMemAlloc_v2", byref(address := c_uint64()), c_size_t(len(data)))
    _call("cuMemcpyHtoD_v2", address, bytes(data), c_size_t(len(data)))
    return address


def _encoded(map: Map, output: int) -> ctypes.Array:
    room = ctypes.create_string_buffer(256)
    encoded = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 128)
    _call(
        "cuTensorMapEncodeTiled",
        encoded,
        _MAP_TYPES.index(map.type),
        len(map.sizes),
        c_void_p(output + map.start),
        (c_uint64 * 5)(*map.sizes),
        (c_uint64 * 5)(*map.strides),
        (c_uint32 * 5)(*map.box),
        (c_uint32 * 5)(*[1] * 5),
        0,  # not interleaved
        (0, 32, 64, 128).index(map.swizzle_bytes),
        0,  # no promotion in L2
        int(map.fills_with_nan),
    )
    return encoded


def run(module: c_void_p, w: Writer) -> bytes:
    """Gives its output."""
    _call("cuModuleGetFunction", byref(function := c_void_p()), module, w.name.encode())
    buffers = [_upload(w.input), _upload(w.output)]
    arguments = [*buffers, _encoded(w.map, buffers[1].value)] if w.map else buffers
    pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    _call("cuLaunchKernel", function, w.blocks, 1, 1, w.block_size, 1, 1, 0, None, pointers, None)
    output = ctypes.create_string_buffer(len(w.output))
    _call("cuMemcpyDtoH_v2", output, buffers[1], c_size_t(len(output)))
    for buffer in buffers:
        _call("cuMemFree_v2", buffer)
    return output.raw
