"""CuPy arrays and PyTorch tensors, seen alike: an address, a shape, strides and a type."""

import struct
import sys
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names bfloat16 and float8_e4m3fn)
import numpy as np

from zeroulp.device.errors import LaunchError
from zeroulp.device.launch_cache import note_one_off
from zeroulp.device.machine import driver_version, import_cupy
from zeroulp.device.stand_in import STAND_IN

FLOATS = {"f16": ("float16",), "bf16": ("bfloat16", "uint16"), "f32": ("float32",)}
"""The types that stand for each format: its own first, then any that holds its codes."""
_TYPES = FLOATS | {"e4m3": ("float8_e4m3fn", "uint8")}


@dataclass(frozen=True)
class View:
    owner: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    dtype: str
    itemsize: int
    device: int

    @property
    def is_torch(self) -> bool:
        return _is_torch(self.owner)

    @property
    def format(self) -> str:
        return next(name for name, dtypes in _TYPES.items() if self.dtype in dtypes)

    def transposed(self) -> "View":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def as_cupy_codes(self) -> Any:
        """The same memory as a CuPy array of unsigned integers."""
        cupy = import_cupy()
        strides = [stride * self.itemsize for stride in self.strides]
        reaches = [(count - 1) * stride for count, stride in zip(self.shape, strides, strict=True)]
        before, size = -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + self.itemsize
        memory = cupy.cuda.UnownedMemory(self.address - before, size, self.owner, self.device)
        return cupy.ndarray(self.shape, f"u{self.itemsize}", cupy.cuda.MemoryPointer(memory, before), strides)


def _is_torch(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def is_on_gpu(x: Any) -> bool:
    if stand_in := STAND_IN.get():
        return isinstance(x, stand_in.cupy.ndarray)
    return (
        bool(x.is_cuda)
        if _is_torch(x)
        else "cupy" in sys.modules and isinstance(x, sys.modules["cupy"].ndarray)
    )


def view_of(name: str, x: Any, dtypes: tuple[str, ...], shape: tuple[int | None, ...] | None = None) -> View:
    """Check an argument's place, type and shape. None in `shape` allows any size."""
    if not is_on_gpu(x):
        if STAND_IN.get():
            raise LaunchError(f"{name} is not on the simulated GPU; pass an array of its CuPy")
        driver_version()  # where there is no GPU to move it to, say that
        import_cupy()
        raise LaunchError(f"{name} is not on the GPU; pass a CuPy array or a PyTorch CUDA tensor")
    if _is_torch(x):
        dtype = str(x.dtype).removeprefix("torch.")
        view = View(x, x.data_ptr(), tuple(x.shape), x.stride(), dtype, x.element_size(), x.device.index)
    else:
        strides = tuple(stride // x.itemsize for stride in x.strides)
        view = View(x, x.data.ptr, x.shape, strides, x.dtype.name, x.itemsize, x.device.id)
    if view.dtype not in dtypes:
        raise LaunchError(f"{name} is {view.dtype}, but must be {' or '.join(dtypes)}")
    if shape is not None and (
        len(shape) != len(view.shape)
        or any(want not in (None, got) for want, got in zip(shape, view.shape, strict=True))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise LaunchError(f"{name} has shape {list(view.shape)}, but must have [{wanted}]")
    return view


def require_one_device(*views: View | None) -> None:
    if len(devices := {view.device for view in views if view}) > 1:
        raise LaunchError(f"the arrays are on GPUs {sorted(devices)}; move them to one")


def upload(x: Any) -> Any:
    """A NumPy array's bits as a CuPy array of its type, copied on the current stream.

    A column-major matrix stays so, which spares the host a transposition. All else becomes row-major.
    """
    if x.ndim == 2 and not x.flags.c_contiguous and abs(x.strides[0]) < abs(x.strides[1]):
        return upload(x.T).T
    cupy, codes = import_cupy(), np.asarray(x, order="C").view(f"u{x.itemsize}")
    array = cupy.empty(codes.shape, codes.dtype)
    if x.size:
        array.set(codes, cupy.cuda.get_current_stream())
    return array.view(x.dtype)  # CuPy cannot make an array of an FP8 type, but it can view bytes as one


def empty_like(like: View, shape: tuple[int, ...], dtype: str) -> Any:
    """A new array of the same library as `like`, for use on CuPy's current stream."""
    cupy = import_cupy()
    note_one_off()
    if not like.is_torch:
        # CuPy cannot make an array of an FP8 type, but it can view bytes as one.
        return cupy.empty(shape, f"u{np.dtype(dtype).itemsize}").view(np.dtype(dtype))
    torch, handle = sys.modules["torch"], cupy.cuda.get_current_stream().ptr
    stream = (
        torch.cuda.ExternalStream(handle, like.device) if handle else torch.cuda.default_stream(like.device)
    )
    with torch.cuda.stream(stream):
        return torch.empty(shape, dtype=getattr(torch, dtype), device=like.owner.device)


def output_view(
    like: View, out: Any, shape: tuple[int, ...], asked: str | None, default: str, formats: tuple[str, ...]
) -> View:
    """The caller's output, checked, or else a new one of the format asked for."""
    if asked is not None and asked not in formats:
        raise LaunchError(f"out_dtype is {asked!r}, but must be one of {formats}")
    if out is None:
        out = empty_like(like, shape, _TYPES[asked or default][0])
    view = view_of(
        "out", out, tuple(dtype for name in ([asked] if asked else formats) for dtype in _TYPES[name]), shape
    )
    if 0 not in shape and shape[-1] > 1 and view.strides[-1] != 1:
        raise LaunchError(f"out has strides {list(view.strides)}, but needs contiguous rows")
    require_no_overlap("out", view)
    return view


def require_no_overlap(name: str, view: View) -> None:
    reach = 1  # each axis must step past all that the faster ones cover
    for stride, count in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if count > 1 and stride < reach and 0 not in view.shape:
            raise LaunchError(f"{name} has strides {list(view.strides)}, so its elements overlap; copy it")
        reach += (count - 1) * stride


def c_struct(layout: str, *values: Any) -> Any:
    """A struct for a kernel to take by value. `layout` is in the notation of `struct`."""
    packed = struct.pack(f"@{layout}0Q", *values)
    return np.frombuffer(packed, [("bytes", np.uint8, len(packed))])


def is_aligned(view: View) -> bool:
    """Whether rows are contiguous, in order, and start on multiples of 16 bytes."""
    extent = view.shape[-1]
    for count, stride in zip(view.shape[-2::-1], view.strides[-2::-1], strict=True):
        if count > 1 and (stride < extent or stride * view.itemsize % 16):
            return False
        extent += (count - 1) * stride
    return view.address % 16 == 0 and (view.strides[-1] == 1 or view.shape[-1] == 1)


def is_capturing() -> bool:
    """Asked only before work that a graph cannot hold."""
    note_one_off()
    return bool(import_cupy().cuda.get_current_stream().is_capturing())


def refuse_in_graph(need: str) -> None:
    """A graph would keep pointing at memory that a launcher allocated and let go."""
    if is_capturing():
        raise LaunchError(f"a CUDA graph is being captured, so {need}")


def aligned(view: View, whole_chunks: bool = False) -> View:
    """The array itself if `is_aligned`, or else a copy with padded rows, made on CuPy's current stream.

    `cp.async` needs `whole_chunks`: it touches all 16 bytes where a row ends, which could leave the array.
    """
    if is_aligned(view) and not (whole_chunks and view.shape[-1] * view.itemsize % 16):
        return view
    refuse_in_graph(f"the array of shape {list(view.shape)} cannot be copied; align and pad it to 16 bytes")
    codes, width = view.as_cupy_codes(), view.shape[-1]
    padded = import_cupy().empty((*view.shape[:-1], width + -width % 16), codes.dtype)[..., :width]
    padded[...] = codes
    return replace(view_of("a padded copy", padded, (padded.dtype.name,)), dtype=view.dtype)
