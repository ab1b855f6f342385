"""CuPy's arrays and their memory, on the host. The names and signatures are CuPy's."""

import weakref
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zeroulp.conformance.observe.simulated.session import current_session
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.arguments import Buffer
from zeroulp.simulator.ptx.variables import aligned_zeros

_POISONS = 0xFF, 0x5A
"""What new memory holds, by the seed: an element that nothing wrote cannot be right under both."""
_allocations: dict[int, Buffer] = {}
"""By the identity of the array that owns each."""


def allocations() -> list[Buffer]:
    """All that are alive. A kernel may find a pointer to any of them in a structure or in memory."""
    return list(_allocations.copy().values())


def _register(x: Array, extent: Array | None = None) -> None:
    owner = x
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if owner.flags.owndata and id(owner) not in _allocations:
        _allocations[id(owner)] = Buffer.of_array("an array", owner if extent is None else extent)
        weakref.finalize(owner, _allocations.pop, id(owner))


class Memory:
    def __init__(self, size: int) -> None:
        self.bytes = aligned_zeros(size)
        self.bytes.fill(_POISONS[current_session().seed % 2])
        _register(self.bytes, self.bytes)


class UnownedMemory(Memory):
    def __init__(self, ptr: int, size: int, owner: Any, device_id: int = -1) -> None:
        interface = {"data": (ptr, False), "shape": (size,), "typestr": "|u1", "version": 3}
        self.bytes = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


@dataclass(frozen=True)
class MemoryPointer:
    mem: Memory
    offset: int

    @property
    def ptr(self) -> int:
        return int(self.mem.bytes.ctypes.data) + self.offset

    def __add__(self, offset: int) -> "MemoryPointer":
        return MemoryPointer(self.mem, self.offset + offset)


class Device:
    id = 0
    compute_capability = "90"

    def __init__(self, device: int | None = None) -> None:
        pass

    def __enter__(self) -> "Device":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def synchronize(self) -> None:
        """A simulated launch has ended when it returns."""


class ndarray(np.ndarray[Any, Any]):
    """Its own operations are NumPy's."""

    def __new__(
        cls, shape: Any, dtype: DTypeLike = float, memptr: MemoryPointer | None = None, strides: Any = None
    ) -> "ndarray":
        if memptr is None:
            memptr = MemoryPointer(Memory(int(np.prod(shape)) * np.dtype(dtype).itemsize), 0)
        return super().__new__(cls, shape, dtype, memptr.mem.bytes, memptr.offset, strides)

    @property
    def data(self) -> MemoryPointer:  # type: ignore[override]
        _register(self)  # NumPy may have made it, as the result of an operation
        whole = Buffer.of_array("", self)
        memory = UnownedMemory(whole.start, whole.end - whole.start, self)
        return MemoryPointer(memory, whole.address - whole.start)

    @property
    def device(self) -> Device:  # type: ignore[override]
        return Device()

    def get(self, stream: Any = None, order: Any = "C") -> Array:
        return np.array(self, order=order)

    def set(self, arr: Array, stream: Any = None) -> None:
        np.copyto(self, arr, casting="no")


def on_device(x: Array) -> ndarray:
    """A dense copy in new memory. A column-major array stays so."""
    if x.flags.f_contiguous and not x.flags.c_contiguous:
        return on_device(x.T).T
    copy = ndarray(x.shape, x.dtype)
    copy.set(x)
    return copy
