"""A NumPy array or a CPU tensor, as memory that a simulated kernel is given."""

import sys
from typing import Any, NamedTuple

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.ptx.arguments import Buffer


class HostArray(NamedTuple):
    buffer: Buffer
    dtype: str
    """NumPy's name, which is PyTorch's too."""
    item_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""


def is_array(x: object) -> bool:
    return isinstance(x, np.ndarray) or (
        "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)
    )


def host_array(name: str, x: Any) -> HostArray:
    if isinstance(x, np.ndarray):
        if x.dtype.hasobject or not x.dtype.isnative:
            raise InputError(
                f"{name} is of the type {x.dtype}, but must hold numbers in this machine's byte order"
            )
        return HostArray(Buffer.of_array(name, x), x.dtype.name, x.itemsize, x.shape, x.strides)
    if not is_array(x):
        raise InputError(f"{name} is a {type(x).__name__}, but must be a NumPy array or a CPU tensor")
    buffer, size = buffer_of(name, x), x.element_size()
    strides = tuple(size * stride for stride in x.stride())
    return HostArray(buffer, str(x.dtype).removeprefix("torch."), size, tuple(x.shape), strides)


def buffer_of(name: str, tensor: Any) -> Buffer:
    """From a tensor's lowest element to its highest."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(tensor, torch.Tensor)):
        raise InputError(
            f"{name} is a {type(tensor).__name__}, but a simulated Triton kernel takes PyTorch tensors"
        )
    if not tensor.is_cpu:
        raise InputError(
            f"{name} is on {tensor.device}, but a simulated kernel takes CPU tensors; "
            f"make it inside the block, or pass {name}.cpu()"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InputError(f"{name} is sparse or nested; pass the plain tensors that hold its elements")
    size, dtype = tensor.element_size(), str(tensor.dtype).removeprefix("torch.")
    strides = [x * size for x in tensor.stride()]
    buffer = Buffer.strided(name, tensor.data_ptr(), size, tensor.shape, strides, dtype=dtype)
    if buffer.end > buffer.start:
        storage = tensor.untyped_storage()
        if not buffer.address or buffer.end > storage.data_ptr() + storage.nbytes():
            raise InputError(f"{name} has no memory for its elements; pass the plain tensor that holds them")
    return buffer
