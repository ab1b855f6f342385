"""CuPy's `RawKernel` and `RawModule`, simulated. The names and signatures are CuPy's."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from zeroulp.conformance.observe.simulated.cuda_kernels import CudaKernel, CudaModule, Sizes
from zeroulp.conformance.observe.simulated.cuda_signature import Parameter
from zeroulp.conformance.observe.simulated.cupy_memory import (
    MemoryPointer,
    UnownedMemory,
    allocations,
    ndarray,
)
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.ptx.arguments import Buffer

_FORCED = "-ftz=true", "-arch=sm_90"
"""CuPy appends these, whatever its caller passes."""
_OVERRULED = re.compile(r"--?(ftz|arch|gpu-architecture)=.*")
_KEPT_MODULES = 32


@lru_cache(_KEPT_MODULES)
def _compiled(code: str, names: tuple[str, ...], options: tuple[str, ...]) -> CudaModule:
    kept = [option for option in options if not _OVERRULED.fullmatch(option)]
    return CudaModule(code, names, [*kept, *_FORCED])


class RawKernel:
    """It compiles at its first call."""

    max_dynamic_shared_size_bytes = 48 << 10

    def __init__(
        self, code: str, name: str, options: Sequence[str] = (), backend: str = "nvrtc", **_: Any
    ) -> None:
        self.code, self.name, self.options, self.backend = code, name, tuple(options), backend

    @cached_property
    def kernel(self) -> CudaKernel:
        return _compiled(self.code, (self.name,), self.options).kernel(self.name)

    def compile(self, log_stream: Any = None) -> None:
        _ = self.kernel

    def __call__(
        self, grid: Sizes, block: Sizes, args: Sequence[Any], *, shared_mem: int = 0, stream: Any = None
    ) -> None:
        __tracebackhide__ = True
        if shared_mem > self.max_dynamic_shared_size_bytes:
            raise InputError(f"shared_mem is {shared_mem:,}; set max_dynamic_shared_size_bytes to that first")
        values = list(map(_as_cupy_passes, self.kernel.parameters, args))
        self.kernel(
            grid, block, [*values, *args[len(values) :]], shared_mem=shared_mem, reachable=allocations()
        )


def _as_cupy_passes(parameter: Parameter, value: Any) -> Any:
    """CuPy knows no parameter's type. A Python number gets 64 bits, of which an `int` takes the low ones."""
    if isinstance(value, ndarray) and parameter.may_be_pointer:
        return Buffer.of_array(parameter.label, value)
    if (
        isinstance(value, np.ndarray)
        and parameter.may_be_pointer
        and (parameter.is_pointer or value.size > 1)
    ):
        raise InputError(f"{parameter} got a NumPy array, which a GPU cannot read; pass cupy.asarray of it")
    if isinstance(value, MemoryPointer):
        value = value.ptr
    if isinstance(value, np.integer) and value.nbytes > parameter.size:
        value = int(value)
    if type(value) is int and parameter.is_pointer:
        return _address(parameter, value)
    if type(value) is int and not (parameter.scalar is not None and parameter.scalar.kind in "biu"):
        return np.int64(value)
    return np.float64(value) if type(value) is float else value


def _address(parameter: Parameter, address: int) -> np.uint64:
    if address and not any(x.start <= address <= x.end for x in allocations()):
        raise InputError(
            f"{parameter} got an address in no CuPy array, so its bounds are unknown; "
            "for a tensor, pass cupy.asarray(tensor)"
        )
    return np.uint64(address)


class RawModule:
    def __init__(
        self,
        *,
        code: str | None = None,
        path: str | None = None,
        options: Sequence[str] = (),
        name_expressions: Sequence[str] | None = None,
        **_: Any,
    ) -> None:
        if code is None:
            raise InputError(f"the file {path} cannot be simulated; pass its CUDA C++ as code")
        self.code, self.options, self.name_expressions = code, tuple(options), tuple(name_expressions or ())

    @cached_property
    def module(self) -> CudaModule:
        return _compiled(self.code, self.name_expressions, self.options)

    def compile(self, log_stream: Any = None) -> None:
        _ = self.module

    def get_function(self, name: str) -> RawKernel:
        function = RawKernel(self.code, name, self.options)
        function.kernel = self.module.kernel(name)
        return function

    def get_global(self, name: str) -> MemoryPointer:
        room = self.module.variable(name)
        return MemoryPointer(UnownedMemory(room.ctypes.data, room.size, room), 0)
