"""What PyTorch tells a launcher inside the block: there is one H100, and every CPU tensor is on it.

PyTorch's own code gets the truth, so it stays on its CPU paths and caches nothing false. So does ours.
"""

import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.utils import _triton as about_triton

from zeroulp.conformance.observe.simulated.h100 import H100
from zeroulp.conformance.observe.simulated.patches import SharedPatches, patched
from zeroulp.simulator.errors import InputError

_TOLD_THE_TRUTH = ("torch", "zeroulp")
_CUDA_VERSION = "12.8"


def _is_told_the_truth(caller: FrameType) -> bool:
    return str(caller.f_globals.get("__name__")).partition(".")[0] in _TOLD_THE_TRUTH


class SimulatedDevice(str):
    """A tensor's `device`: `cuda:0` to Python code, and the text "cpu" to PyTorch's C++, in any thread."""

    type, index = "cuda", 0  # type: ignore[assignment]
    __class__ = torch.device

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, torch.device) and other in (_CUDA, _CPU))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_CUDA)

    def __str__(self) -> str:
        return str(_CUDA)

    def __format__(self, spec: str) -> str:
        return format(str(_CUDA), spec)

    def __repr__(self) -> str:
        return repr(_CUDA)

    def __reduce_ex__(self, protocol: object) -> str:
        return "DEVICE"

    def __enter__(self) -> "SimulatedDevice":
        return self

    def __exit__(self, *error: object) -> None:
        pass


DEVICE, _CUDA, _CPU = SimulatedDevice("cpu"), torch.device("cuda", 0), torch.device("cpu")


def names_a_gpu(device: object) -> bool:
    """For a `device` argument, in which a number means a GPU too."""
    if device is DEVICE or isinstance(device, bool):
        return False
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return isinstance(device, int) or (isinstance(device, torch.device) and device.type == "cuda")


class _TensorAttribute:
    """Replaces the value that an attribute has on CPU tensors."""

    def __init__(self, name: str, on_cpu: object, instead: object) -> None:
        self._real, self._on_cpu, self._instead = getattr(torch.Tensor, name), on_cpu, instead

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        real = self._real.__get__(tensor, owner)
        if tensor is None or _is_told_the_truth(sys._getframe(1)):
            return real
        with torch._C.DisableTorchFunction():
            return self._instead if real == self._on_cpu and tensor.is_cpu else real

    def __set__(self, tensor: Any, value: object) -> None:
        self._real.__set__(tensor, value)


def _get_device(tensor: Any) -> int:
    real = int(torch._C.TensorBase.get_device(tensor))
    return real if _is_told_the_truth(sys._getframe(1)) else max(real, 0)


class _ModuleAttribute:
    """Leaves the module's own names as they are, and gives way to what a test's mock puts there."""

    def __init__(self, module: ModuleType, name: str, stand_in: Any) -> None:
        self._name, self._real = name, getattr(module, name)
        self._stand_in = _only_in_blocks(stand_in, self._real) if callable(stand_in) else stand_in

    def __get__(self, module: ModuleType, owner: type | None = None) -> Any:
        present = vars(module).get(self._name, self._real)
        return (
            present if present is not self._real or _is_told_the_truth(sys._getframe(1)) else self._stand_in
        )

    def __set__(self, module: ModuleType, value: object) -> None:
        vars(module)[self._name] = self._real if value is self._stand_in else value

    def __delete__(self, module: ModuleType) -> None:
        del vars(module)[self._name]


def _only_in_blocks(stand_in: Callable[..., Any], real: Any) -> Any:
    """What `from torch.cuda import ...` takes inside a block is the real thing after it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if PATCHES.are_applied else real)(*args, **kwargs)

    if not isinstance(real, type):
        return functools.wraps(real)(call)
    kinds = (real, stand_in) if isinstance(stand_in, type) else (real,)

    class Either(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, kinds)

    return Either(real.__name__, (), {})


@contextmanager
def _standing_in(module: ModuleType, stand_ins: Mapping[str, Any]) -> Iterator[None]:
    names = {
        name: _ModuleAttribute(module, name, x) for name, x in stand_ins.items() if hasattr(module, name)
    }
    before = type(module)
    module.__class__ = type(before.__name__, (before,), names)
    try:
        yield
    finally:
        module.__class__ = before


@contextmanager
def _standing_in_torch(stand_ins: Mapping[str, Any]) -> Iterator[None]:
    """This module must keep its class: Triton asks for exactly a module where a kernel names `torch`."""
    real, find_other = {name: vars(torch).pop(name) for name in stand_ins}, torch.__getattr__
    instead = {name: _only_in_blocks(x, real[name]) for name, x in stand_ins.items()}

    def find(name: str) -> Any:
        if name not in real:
            return find_other(name)
        return (real if _is_told_the_truth(sys._getframe(1)) else instead)[name]

    try:
        with patched(torch, "__getattr__", find):
            yield
    finally:
        vars(torch).update(real)


def _giving(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class _Event:
    """Its times are the CPU's."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._seconds = 0.0

    def record(self, stream: object = None) -> "_Event":
        self._seconds = time.perf_counter()
        return self

    def elapsed_time(self, end: "_Event") -> float:
        return 1000 * (end._seconds - self._seconds)

    query = _giving(True)
    synchronize = wait = _giving(None)


class _Stream(nullcontext[None]):
    """A launch has ended when it returns, so there is nothing to wait for."""

    cuda_stream, device_index, device = 0, 0, DEVICE

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def record_event(self, event: _Event | None = None) -> _Event:
        return (event or _Event()).record()

    query = _giving(True)
    synchronize = wait_event = wait_stream = _giving(None)


def _refuse_graphs(*args: object, **kwargs: object) -> None:
    raise InputError("CUDA graphs are not simulated; call the kernels directly")


def _generator(device: object = "cpu") -> Any:
    return torch.Generator("cpu" if names_a_gpu(device) else device)


def _load(file: object, map_location: object = None, *args: Any, **kwargs: Any) -> Any:
    return torch.load(file, "cpu" if names_a_gpu(map_location) else map_location, *args, **kwargs)


_NOTHING, _NO_GUARD, _STREAM = _giving(None), _giving(nullcontext()), _giving(_Stream())
_IN_BOTH = {
    "is_available": _giving(True),
    "device_count": _giving(1),
    "current_stream": _STREAM,
    **dict.fromkeys(("synchronize", "empty_cache", "set_stream", "reset_peak_memory_stats"), _NOTHING),
    **dict.fromkeys(
        ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), _giving(0)
    ),
}
_IN_CUDA = {
    "current_device": _giving(0),
    "get_device_properties": _giving(H100),
    "get_device_name": _giving(H100.name),
    "get_device_capability": _giving((H100.major, H100.minor)),
    "mem_get_info": _giving((H100.total_memory, H100.total_memory)),
    "default_stream": _STREAM,
    "Stream": _Stream,
    "Event": _Event,
    **dict.fromkeys(("is_initialized", "is_bf16_supported", "is_tf32_supported"), _giving(True)),
    "is_current_stream_capturing": _giving(False),
    **dict.fromkeys(("init", "set_device"), _NOTHING),
    **dict.fromkeys(("device", "device_of", "stream", "_DeviceGuard"), _NO_GUARD),
    **dict.fromkeys(("manual_seed", "manual_seed_all"), torch.default_generator.manual_seed),
    **dict.fromkeys(("CUDAGraph", "graph"), _refuse_graphs),
}
_IN_ACCELERATOR = {
    "current_accelerator": _giving(torch.device("cuda")),
    "current_device_index": _giving(0),
    "set_device_index": _NOTHING,
    "device_index": _NO_GUARD,
}
_IN_NVTX = {"range": _NO_GUARD, **dict.fromkeys(("range_push", "range_pop", "mark"), _NOTHING)}
_ABOUT_TRITON = dict.fromkeys(
    (
        "has_triton",
        "has_triton_tma",
        "has_triton_tma_device",
        "has_triton_stable_tma_api",
        "has_triton_tensor_descriptor_host_tma",
    ),
    about_triton.has_triton_package,
)


def _patches() -> Iterator[AbstractContextManager[Any]]:
    yield patched(torch.Tensor, "device", _TensorAttribute("device", _CPU, DEVICE))
    yield patched(torch.Tensor, "is_cuda", _TensorAttribute("is_cuda", False, True))
    yield patched(torch.Tensor, "get_device", _get_device)
    yield _standing_in_torch({"Generator": _generator, "load": _load})
    yield _standing_in(torch.version, {"cuda": torch.version.cuda or _CUDA_VERSION, "hip": None})
    yield _standing_in(torch.cuda, _IN_BOTH | _IN_CUDA)
    yield _standing_in(torch.cuda.nvtx, _IN_NVTX)
    yield _standing_in(about_triton, _ABOUT_TRITON)
    yield _standing_in(torch.accelerator, _IN_BOTH | _IN_ACCELERATOR)


PATCHES = SharedPatches(_patches)
