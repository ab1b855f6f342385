"""A Triton launch's arguments, as the parameters of its PTX."""

import ctypes
import gc
import operator
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from triton.runtime.jit import TensorWrapper

from zeroulp.conformance.observe.simulated.host_arrays import buffer_of
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.ptx.arguments import Argument, Buffer, Rounded, TiledMap
from zeroulp.simulator.ptx.instructions.tensor_maps import ELEMENT_TYPES

_INTEGER_BYTES = {f"{sign}{bits}": -(-bits // 8) for sign in "iu" for bits in (1, 8, 16, 32, 64)}
_SWIZZLE_BYTES = (0, 32, 64, 128)
_LOWEST_ADDRESS, _ADDRESS_END = 1 << 22, 1 << 48
_SPECIALISED_ALIGNMENT = 16


class Arguments:
    """`signature` gives Triton's type for each name, and `descriptors` its metadata for each descriptor."""

    def __init__(
        self, signature: Mapping[Any, Any], values: Sequence[Any], descriptors: Iterable[Any] = ()
    ) -> None:
        if len(values) != len(signature):
            raise InputError(f"the kernel takes {len(signature)} arguments, but got {len(values)}")
        self.parameters: list[Argument] = []
        self.doubts: list[str] = []
        self._descriptors, self._words = iter(descriptors), dict[str, Any]()
        for (name, kind), value in zip(signature.items(), values, strict=True):
            self._add(str(name), kind, value)
        self.reachable = _pointed_at(self._words)

    def _add(self, name: str, kind: Any, value: Any) -> None:
        if isinstance(kind, tuple):
            for index, (item_kind, item) in enumerate(zip(kind, value, strict=True)):
                self._add(f"{name}[{index}]", item_kind, item)
        elif kind.startswith("tensordesc"):
            self._add_descriptor(name, value, next(self._descriptors, None))
        elif kind.startswith("*") and not isinstance(value, int | None):
            self.parameters.append(self._buffer(name, value))
        elif kind.startswith("*"):
            self._add(name, "u64", value or 0)
        elif kind != "constexpr":
            self.parameters.append(encoded := _scalar(name, kind, value))
            if _INTEGER_BYTES.get(kind) == 8:
                self._words[name] = np.frombuffer(encoded, np.int64)

    def _add_descriptor(self, name: str, descriptor: Any, layout: Mapping[str, Any] | None) -> None:
        shape, strides = tuple(descriptor.shape), tuple(descriptor.strides)
        rounds = getattr(descriptor, "round_f32_to_tf32", None)
        if layout is None:  # before Hopper, Triton compiles it to plain loads
            flags = (descriptor.padding == "nan", *([] if rounds is None else [rounds]))
            self._add(name, "*", descriptor.base)
            self._add(name, ("i64",) * 2 * len(shape) + ("i1",) * len(flags), shape + strides + flags)
        elif rounds or layout["fp4_padded"] or layout.get("is_im2col"):
            raise InputError(
                f"the descriptor {name} rounds to tf32, pads fp4 or is im2col, none of which is modelled"
            )
        else:
            tiled = TiledMap(
                self._buffer(name, descriptor.base),
                ELEMENT_TYPES[layout["elem_type"]],
                sizes=shape[::-1],
                strides=[stride * layout["elem_size"] for stride in strides[-2::-1]],
                box=layout["block_size"][::-1],
                swizzle_bytes=_SWIZZLE_BYTES[layout["swizzle"]],
                fills_with_nan=descriptor.padding == "nan",
            )
            self.parameters.append(tiled)
        self._add(name, ("i32",) * len(shape) + ("i64",) * len(shape), shape + strides)

    def _buffer(self, name: str, value: Any) -> Buffer:
        tensor = value.base if isinstance(value, TensorWrapper) else value
        buffer = buffer_of(name, tensor)
        if tensor.untyped_storage().data_ptr() % _SPECIALISED_ALIGNMENT:
            self.doubts.append(
                f"The storage of {name} is not aligned as a GPU's would be, so Triton compiled other code; "
                "pass a clone of it."
            )
        if _holds_words(tensor):
            self._words[name] = _words_in(buffer)
        return buffer


def buffers_in(values: Mapping[str, Any]) -> list[Buffer]:
    """All that a kernel could write, if it were called with these."""
    tensors = [pair for name, value in values.items() for pair in _tensors_in(name, value)]
    words = {name: _words_in(buffer_of(name, x)) for name, x in tensors if _holds_words(x)}
    words |= {name: np.array([x % 2**63]) for name, x in values.items() if isinstance(x, int) and x >= 2**31}
    return [buffer_of(name, x) for name, x in tensors] + _pointed_at(words)


def _tensors_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _tensors_in(f"{name}[{index}]", item)
    elif isinstance(value, TensorWrapper) or hasattr(value, "block_shape"):
        yield from _tensors_in(name, value.base)
    elif hasattr(value, "data_ptr"):
        yield name, value


def _scalar(name: str, kind: str, value: Any) -> bytes:
    """Rounded as Triton's launcher rounds it, which cuts a bf16 short."""
    if size := _INTEGER_BYTES.get(kind):
        return int(operator.index(value) % 256**size).to_bytes(size, "little")
    if kind in ("fp32", "f32", "bf16"):
        return Rounded(bytes(ctypes.c_float(value))[2 if kind == "bf16" else 0 :], value)
    if kind in ("fp16", "fp64"):
        return struct.pack("<e" if kind == "fp16" else "<d", value)
    raise InputError(f"{name} has Triton's type {kind}, which a simulated kernel cannot take")


def _holds_words(tensor: Any) -> bool:
    return str(tensor.dtype) in ("torch.int64", "torch.uint64")


def _words_in(buffer: Buffer) -> Any:
    return np.ctypeslib.as_array(
        (ctypes.c_int64 * ((buffer.end - buffer.start) // 8)).from_address(buffer.start)
    )


def _pointed_at(words: Mapping[str, Any]) -> list[Buffer]:
    """The storages of live tensors into which these 64-bit integers point, and so on from those."""
    found, pending, storages = list[Buffer](), list(words.items()), None
    while pending:
        name, values = pending.pop()
        addresses = np.sort(values[(values >= _LOWEST_ADDRESS) & (values < _ADDRESS_END)])
        if not addresses.size:
            continue
        storages = dict(_live_storages()) if storages is None else storages
        for start, end in [x for x in storages if np.ptp(np.searchsorted(addresses, x))]:
            found.append(Buffer(f"a tensor that {name} points to", start, start, end))
            if storages.pop((start, end)):
                pending.append((name, _words_in(found[-1])))
    return found


def _live_storages() -> Iterator[tuple[tuple[int, int], bool]]:
    """The bounds of each, and whether it holds 64-bit integers."""
    if torch := sys.modules.get("torch"):
        for x in gc.get_objects():
            if type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and torch._C._has_storage(x):
                try:
                    start = x.untyped_storage().data_ptr()
                except RuntimeError:  # a tracer's tensor, with no memory
                    continue
                if start:
                    yield (start, start + x.untyped_storage().nbytes()), _holds_words(x)
