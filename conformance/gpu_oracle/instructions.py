"""The launchers of `cuda/oracle.cu`. Each mirrors its definition, and leaves its result on the GPU."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.conformance.gpu_oracle.arrays import GpuArray
from zeroulp.device.arrays import c_struct
from zeroulp.device.compiler import Kernel
from zeroulp.device.runtime import launch
from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.arithmetic.tensor_core import TF32_IGNORED_BITS
from zeroulp.simulator.formats import F16, F32, Format, get_format

_THREADS, _TILE = 256, 64


class _OracleKernel(Kernel):
    @property
    def sources(self) -> dict[str, str]:
        return {self.file: (Path(__file__).parent / "cuda" / self.file).read_text(encoding="utf-8")}


KERNELS = {
    name: _OracleKernel("oracle.cu", name, target="sm_75")
    for name in ("chain", "exact_sums", "multiply_add", "round_to")
}


def takes(core: TensorCore) -> bool:
    return not (core.widened or core.kind)


def chain(a: GpuArray, b: GpuArray, c: Any, core: TensorCore, out: GpuArray | None = None) -> GpuArray:
    fmt = core.accumulator
    places = core.aligned_bits, core.kept_bits, core.floor_exponent, fmt.min_exponent, fmt.bias
    step = c_struct("7i", core.products, *places, fmt == F16)
    start = None if c is None else _floats(c)
    return _product(
        "chain", a, b, out or np.float32, _matrix(start), _format(a.dtype), _format(b.dtype), step
    )


def exact_sums(a: GpuArray, b: GpuArray, out: GpuArray | None = None) -> GpuArray:
    return _product("exact_sums", a, b, out or np.int32)


def fma(a: Any, b: Any, c: Any, *, ftz: bool = False, out: GpuArray | None = None) -> GpuArray:
    """The operands broadcast to a matrix."""
    operands = [_floats(x) if np.shape(x) else np.float32(x) for x in (a, b, c)]
    arguments = [
        c_struct("Qqqf", *_place(x), 0) if isinstance(x, GpuArray) else c_struct("Qqqf", *_place(None), x)
        for x in operands
    ]
    out = out or GpuArray.empty(np.broadcast_shapes(*(x.shape for x in operands)), np.float32)
    return _elementwise("multiply_add", out, *arguments, np.int32(ftz))


def round_to(x: Any, fmt: Format | str, *, saturate: bool = False, out: GpuArray | None = None) -> GpuArray:
    """From float32 to f16, bf16, e4m3 or e5m2."""
    fmt, x = get_format(fmt), _floats(x)
    overflow = np.uint32(fmt.largest_code if saturate else fmt.infinity_code or fmt.nan_code or 0)
    out = out or GpuArray.empty(x.shape, fmt.dtype)
    return _elementwise("round_to", out, _matrix(x), _format(fmt.dtype), overflow)


def _product(name: str, a: GpuArray, b: GpuArray, out: GpuArray | type, *rest: Any) -> GpuArray:
    (m, k), (n, _) = a.shape, b.shape
    out = out if isinstance(out, GpuArray) else GpuArray.empty((m, n), out)
    arguments = *map(_matrix, (out, a, b)), *map(np.int32, (m, n, k)), *rest
    launch(KERNELS[name], (-(-m // _TILE) * -(-n // _TILE),), _THREADS, arguments)
    return out


def _elementwise(name: str, out: GpuArray, *rest: Any) -> GpuArray:
    m, n = out.shape
    launch(KERNELS[name], (-(-m * n // _THREADS),), _THREADS, (_matrix(out), np.int32(m), np.int32(n), *rest))
    return out


def _floats(x: Any) -> GpuArray:
    return x if isinstance(x, GpuArray) else GpuArray.of(np.asarray(x, np.float32))


def _place(x: GpuArray | None) -> tuple[int, ...]:
    """The address, and the bytes from row to row and column to column. An axis of length 1 broadcasts."""
    if x is None:
        return 0, 0, 0
    strides = [stride * (size > 1) for size, stride in zip(x.shape, x.codes.strides, strict=True)]
    return x.codes.data.ptr, *(0, *strides)[-2:]


def _matrix(x: GpuArray | None) -> Any:
    return c_struct("Qqq", *_place(x))


@cache
def _format(dtype: np.dtype[Any]) -> Any:
    fmt = get_format(dtype)
    fields = TF32_IGNORED_BITS * (fmt == F32), fmt.exponent_bits, fmt.fraction_bits, fmt.min_exponent
    return c_struct(
        "5i3I", dtype.itemsize, *fields, fmt.largest_code, fmt.infinity_code or 0, fmt.nan_code or 0
    )
