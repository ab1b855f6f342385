"""Arrays brought to the host and back, with their bits intact."""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np

from zeroulp.device.arrays import upload
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, find_format
from zeroulp.simulator.models.codes import E2M1_PAIR


def to_numpy(name: str, x: Any) -> Array:
    """A NumPy, CuPy or PyTorch array as NumPy, in the same order in memory."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(x, torch.Tensor):
        if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise InputError(
                f"{name} is of the tensor subclass {type(x).__name__}, whose values only its code can give; "
                "pass the plain tensors that it wraps"
            )
        x = x.detach().resolve_neg().cpu()
        if fmt := find_format(x.dtype):  # NumPy knows bf16 and FP8 only through ml_dtypes
            return np.asarray(x.view(getattr(torch, f"int{8 * x.element_size()}")).numpy().view(fmt.dtype))
        if str(x.dtype) == "torch.float4_e2m1fn_x2":
            return np.asarray(x.view(torch.uint8).numpy().view(E2M1_PAIR))
        try:
            return np.asarray(x.numpy())
        except TypeError:
            raise InputError(
                f"{name} is {x.dtype}, which is not supported; unpack it to one code a byte"
            ) from None
    if cupy and isinstance(x, cupy.ndarray):
        slowest_first = np.argsort([-abs(stride) for stride in x.strides], kind="stable").tolist()
        codes = x.view(f"u{x.itemsize}").transpose(slowest_first).get()
        return np.asarray(codes.view(x.dtype).transpose(np.argsort(slowest_first)))
    try:
        array = np.asarray(x)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.dtype.kind in "OSUMmc":
        raise InputError(f"{name} is not an array of real numbers; pass a NumPy, CuPy or PyTorch array")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def from_numpy(x: Array, library: str, torch_on_cpu: bool = False) -> Any:
    """As an array of "cupy" or "torch", neither of which takes the types of ml_dtypes as they are."""
    if library == "cupy":
        return upload(x)
    torch = import_module(library)
    codes = torch.from_numpy(np.array(x.view(f"i{x.itemsize}"), order="C"))
    return (codes if torch_on_cpu else codes.cuda()).view(getattr(torch, x.dtype.name))


def all_to_cupy(x: Mapping[str, Array]) -> dict[str, Any]:
    return {name: upload(array) for name, array in x.items()}
