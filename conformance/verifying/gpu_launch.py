"""A simulated launch's cubin on a real GPU, through the driver alone."""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from zeroulp.conformance.observe.simulated.session import Call
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import Gpu, find_gpu, require_hopper
from zeroulp.device.runtime import import_driver
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.arguments import Argument, Buffer, TiledMap

Span = tuple[int, int]
"""Of the host's memory."""
_ALIGNMENT = 1024
_MAP_TYPES = {"u": "UINT", "s": "INT", "f": "FLOAT", "bf": "BFLOAT"}


class GpuFault(Exception):
    """The kernel started, and did not finish."""


def _ask(function: str, *arguments: Any) -> Any:
    """What a function of the driver gives: one value, or a list of several."""
    status, *values = getattr(import_driver(), function)(*arguments)
    if int(status):
        raise DeviceUnavailable(f"{function} gave {status.name}")
    return values[0] if len(values) == 1 else values


def hopper() -> Gpu:
    """This thread's GPU if it has one, and otherwise the first."""
    gpu = find_gpu(0)
    if int(_ask("cuCtxGetCurrent")):
        gpu = find_gpu(int(_ask("cuCtxGetDevice")))
    require_hopper(gpu)
    return gpu


@contextmanager
def _current(gpu: Gpu) -> Iterator[None]:
    """The context is kept for the rest of the process, since making one takes a second."""
    _ask("cuCtxPushCurrent", _ask("cuDevicePrimaryCtxRetain", _ask("cuDeviceGet", gpu.index)))
    try:
        yield
    finally:
        import_driver().cuCtxPopCurrent()


def _encoded_map(tiled: TiledMap, address: int) -> bytes:
    driver, kind = import_driver(), tiled.element_type.rstrip("0123456789")
    element = _MAP_TYPES[kind] + tiled.element_type.removeprefix(kind)
    swizzle = f"{tiled.swizzle_bytes}B" if tiled.swizzle_bytes else "NONE"
    fill = "NAN_REQUEST_ZERO_FMA" if tiled.fills_with_nan else "NONE"
    encoded = _ask(
        "cuTensorMapEncodeTiled",
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        len(tiled.sizes),
        address,
        [driver.cuuint64_t(x) for x in tiled.sizes],
        [driver.cuuint64_t(x) for x in tiled.strides or [0]],
        [driver.cuuint32_t(x) for x in tiled.box],
        [driver.cuuint32_t(1) for _ in tiled.box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        getattr(driver.CUtensorMapFloatOOBfill, f"CU_TENSOR_MAP_FLOAT_OOB_FILL_{fill}"),
    )
    return ctypes.string_at(encoded.getPtr(), 128)


def _parameter(argument: Argument, places: Mapping[Span, int]) -> bytes:
    def on_gpu(x: Buffer) -> int:
        found = (at + x.address - start for (start, end), at in places.items() if start <= x.start < end)
        return next(found, x.address)  # an empty tensor is never accessed

    if isinstance(argument, TiledMap):
        return _encoded_map(argument, on_gpu(argument.buffer))
    return on_gpu(argument).to_bytes(8, "little") if isinstance(argument, Buffer) else argument


def _configuration(call: Call) -> Any:
    driver = import_driver()
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*call.grid, 1, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = (*call.block, 1, 1, 1)[:3]
    config.sharedMemBytes = call.shared_bytes
    if call.cluster:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sizes = attribute.value.clusterDim
        sizes.x, sizes.y, sizes.z = (*call.cluster, 1, 1)[:3]
        config.attrs, config.numAttrs = [attribute], 1
    return config


def _start(call: Call, module: Any, places: Mapping[Span, int]) -> None:
    function = _ask("cuModuleGetFunction", module, call.kernel.symbol.encode())
    for name, value in (
        ("MAX_DYNAMIC_SHARED_SIZE_BYTES", call.shared_bytes),
        ("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1),
    ):
        attribute = getattr(import_driver().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        _ask("cuFuncSetAttribute", function, attribute, value)
    values = [ctypes.create_string_buffer(bytes(_parameter(x, places))) for x in call.arguments]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    _ask("cuLaunchKernelEx", _configuration(call), function, ctypes.addressof(pointers), 0)


def launch(gpu: Gpu, call: Call, memory: Mapping[Span, Array], variables: Mapping[str, Array]) -> None:
    """On copies of the host's memory, which are replaced by what the GPU leaves in them."""
    driver = import_driver()
    with _current(gpu), ExitStack() as stack:
        module = _ask("cuModuleLoadData", call.kernel.cubin)
        stack.callback(driver.cuModuleUnload, module)
        for name, held in variables.items():
            status, address, size = driver.cuModuleGetGlobal(module, name.encode())
            if not int(status):  # else the assembler has dropped it
                _ask("cuMemcpyHtoD", address, held.ctypes.data, min(size, held.size))
        places = {}
        for span, held in memory.items():
            stack.callback(driver.cuMemFree, room := _ask("cuMemAlloc", held.size + _ALIGNMENT))
            places[span] = int(room) + (span[0] - int(room)) % _ALIGNMENT
            _ask("cuMemcpyHtoD", places[span], held.ctypes.data, held.size)
        _start(call, module, places)
        if int(status := driver.cuStreamSynchronize(0)[0]):
            raise GpuFault(status.name)
        for span, held in memory.items():
            _ask("cuMemcpyDtoH", held.ctypes.data, places[span], held.size)
