"""What a kernel is called with, and the memory that this lets it use."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.instructions.tensor_maps import ELEMENT_TYPES, MAP_BYTES
from zeroulp.simulator.ptx.state import MAX_SEGMENTS, TAG_SHIFT, TensorMap
from zeroulp.simulator.ptx.variables import PARAMETERS, Places, Region, aligned_zeros

_SWIZZLES = (0, 32, 64, 128)


class Elements(NamedTuple):
    dtype: str
    """NumPy's name, which is PyTorch's too."""
    size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""


@dataclass(frozen=True)
class Buffer:
    """A pointer into this process's memory. Its owner must outlive the launch."""

    name: str
    address: int
    start: int
    end: int
    """A kernel may use the bytes from `start` up to here."""
    is_writable: bool = True
    is_opaque: bool = False
    """It holds tensor maps, whose bytes on a GPU are others."""
    elements: Elements | None = field(default=None, compare=False)
    """Of the tensor that it points to. Only reports need them."""

    @classmethod
    def strided(
        cls,
        name: str,
        address: int,
        item_size: int,
        shape: Sequence[int],
        strides: Sequence[int],
        is_writable: bool = True,
        dtype: str = "",
    ) -> "Buffer":
        """Of a tensor, with its strides in bytes: from its lowest element to its highest."""
        if 0 in shape:
            return cls(name, address, address, address, is_writable)
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        low, high = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches)
        elements = Elements(dtype, item_size, tuple(shape), tuple(strides))
        return cls(name, address, address + low, address + high + item_size, is_writable, elements=elements)

    @classmethod
    def of_array(cls, name: str, x: Array) -> "Buffer":
        return cls.strided(
            name, x.ctypes.data, x.itemsize, x.shape, x.strides, x.flags.writeable, x.dtype.name
        )


@dataclass(frozen=True)
class TiledMap:
    """The arguments of `cuTensorMapEncodeTiled`. Each list starts with the innermost axis."""

    buffer: Buffer
    element_type: str
    """As PTX names it."""
    sizes: Sequence[int]
    strides: Sequence[int]
    """In bytes, of all axes but the first."""
    box: Sequence[int]
    swizzle_bytes: int = 0
    fills_with_nan: bool = False

    def encoded(self, base: int) -> bytes:
        room = ctypes.create_string_buffer(MAP_BYTES)
        record, axes = TensorMap.on_host(ctypes.addressof(room)), len(self.sizes)
        if (
            not (1 <= axes <= 5 and len(self.box) == axes == len(self.strides) + 1)
            or self.swizzle_bytes not in _SWIZZLES
        ):
            raise InputError(
                f"the tensor map of {self.buffer.name} needs 1 to 5 axes, and a swizzle of 0, 32, 64 or 128"
            )
        record.base, record.last_axis, record.fills_with_nan = base, axes - 1, self.fills_with_nan
        record.sizes[:axes], record.box[:axes], record.steps[:axes] = self.sizes, self.box, [1] * axes
        record.strides[: axes - 1], record.swizzle = self.strides, _SWIZZLES.index(self.swizzle_bytes)
        record.element_type = next(
            number for number, name in ELEMENT_TYPES.items() if name == self.element_type
        )
        return room.raw


class Rounded(bytes):
    """A float argument, with the number that it was rounded from."""

    value: float

    def __new__(cls, code: bytes, value: float) -> "Rounded":
        made = super().__new__(cls, code)
        made.value = value
        return made


Argument: TypeAlias = Buffer | TiledMap | bytes
"""Bytes are passed as they are."""


class Memory:
    """A launch's parameters, and its regions: each has its number in the top bits of its addresses.

    So an access past one tensor is caught even where another lies. Buffers that overlap share a region.
    """

    def __init__(self, places: Places, arguments: Sequence[Argument], reachable: Sequence[Buffer]) -> None:
        """`reachable` are further buffers, to which pointers may lie in memory or in a structure."""
        self.arguments = arguments
        self._parameters = aligned_zeros(places.parameter_bytes)
        start = PARAMETERS << TAG_SHIFT
        own = Region("its parameters", start, self._parameters.ctypes.data, places.parameter_bytes, False)
        self.regions = [Region("", 0, 0, 0, False), own, *places.memory.regions]
        given = [x.buffer if isinstance(x, TiledMap) else x for x in arguments if not isinstance(x, bytes)]
        self._tags: dict[Buffer, int] = {}
        self._add(given)
        for buffer in reachable:
            self._add([buffer])
        self.grid_barrier = 0
        if places.has_grid_barrier:
            self._counters = aligned_zeros(8)
            self._add([Buffer.of_array("the grid's barrier", self._counters)])
            self.grid_barrier = self.regions[-1].start
        if len(self.regions) > MAX_SEGMENTS:
            raise InputError(f"a kernel can reach at most {MAX_SEGMENTS:,} tensors and variables")
        for parameter, argument in zip(places.parameters, arguments, strict=True):
            value = self._bytes_of(argument)
            if len(value) != parameter.size:
                name = parameter.name.partition("#")[0]
                raise InputError(
                    f"the parameter {name:.80} has {parameter.size} bytes, but its argument has {len(value)}"
                )
            self._parameters[places.parameter_offsets[parameter.name] :][: len(value)] = np.frombuffer(
                value, np.uint8
            )

    def _add(self, buffers: Sequence[Buffer]) -> None:
        groups: list[list[Buffer]] = []
        for buffer in sorted(buffers, key=lambda x: x.start):
            if groups and buffer.start < max(x.end for x in groups[-1]):
                groups[-1].append(buffer)
            else:
                groups.append([buffer])
        for group in groups:
            tag, start, end = len(self.regions) << TAG_SHIFT, group[0].start, max(x.end for x in group)
            name = " and ".join(dict.fromkeys(x.name for x in group))
            self.regions.append(
                Region(name, tag | start, start, end - start, any(x.is_writable for x in group))
            )
            self._tags = dict.fromkeys(group, tag) | self._tags

    def _bytes_of(self, argument: Argument) -> bytes:
        if isinstance(argument, TiledMap):
            return argument.encoded(self._tags[argument.buffer] | argument.buffer.address)
        if isinstance(argument, Buffer):
            return (argument.address and self._tags[argument] | argument.address).to_bytes(8, "little")
        return argument
