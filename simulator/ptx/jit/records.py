"""Arrays and records at symbolic addresses. Python sees the same records through ctypes."""

import ctypes
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from llvmlite import ir

from zeroulp.simulator.ptx.jit.control import span, stack_room
from zeroulp.simulator.ptx.jit.values import (
    BOOL,
    BUILDER,
    LANES,
    S64,
    U8,
    Number,
    Type,
    Value,
    as_value,
    call_llvm,
    constant,
)


def _pointer(address: Number, llvm_type: Any) -> Any:
    return BUILDER.get().inttoptr(as_value(address).to(S64).llvm, llvm_type.as_pointer())


def load(address: Number, type: Type, lanes: int = 1) -> Value:
    return Value(BUILDER.get().load(_pointer(address, type.in_llvm(lanes)), align=1), type)


def store(address: Number, x: Value) -> None:
    BUILDER.get().store(x.llvm, _pointer(address, x.llvm.type), align=1)


def _update(operation: str, address: Value, x: Number) -> Value:
    """Atomic among the host's threads. Gives what was there."""
    pointer = _pointer(address, S64.in_llvm())
    return Value(BUILDER.get().atomic_rmw(operation, pointer, as_value(x).llvm, "seq_cst"), S64)


def fetch_and_add(address: Value, step: Number) -> Value:
    return _update("add", address, step)


def lower_to(address: Value, most: Value) -> None:
    """Atomically keep the lesser of what is there and this."""
    _update("min", address, most)


def unlock(address: Value) -> None:
    """Store 0 after all earlier stores. Unlike `exchange`, it does not wait for them."""
    BUILDER.get().store_atomic(constant(0).llvm, _pointer(address, S64.in_llvm()), "release", S64.size)


def exchange(address: Value, x: int) -> Value:
    return _update("xchg", address, x)


def fill_bytes(address: Value, byte: int, size: Number) -> None:
    arguments = constant(byte, U8).llvm, as_value(size).to(S64).llvm, constant(0, BOOL).llvm
    call_llvm("llvm.memset.p0.i64", ir.VoidType(), _pointer(address, U8.in_llvm()), *arguments)


def copy_bytes(target: Value, source: Value, size: Number) -> None:
    pointers = (_pointer(address, U8.in_llvm()) for address in (target, source))
    call_llvm(
        "llvm.memmove.p0.p0.i64",
        ir.VoidType(),
        *pointers,
        as_value(size).to(S64).llvm,
        constant(0, BOOL).llvm,
    )


class Pointer:
    """To an array. No index is checked."""

    def __init__(self, address: Number, type: Type) -> None:
        self.address, self.type = as_value(address), type

    def _at(self, index: Number) -> Value:
        return self.address + as_value(index).to(S64) * self.type.size

    def __getitem__(self, index: Number) -> Value:
        """With an index for each lane, it gathers."""
        if not isinstance(index, Value) or index.lanes == 1:
            return load(self._at(index), self.type)
        indices, found = on_stack(index), Pointer(stack_room(index.lanes * self.type.size), self.type)
        for first in span(0, index.lanes, 8):
            eight = self[indices[first]].spread(8)
            for lane in range(1, 8):
                eight = eight.with_lane(lane, self[indices[first + lane]])
            store(found.address + first * self.type.size, eight)
        return load(found.address, self.type, index.lanes)

    def __setitem__(self, index: Number, x: Number) -> None:
        store(self._at(index), as_value(x, self.type).to(self.type))

    @property
    def lanes(self) -> Value:
        return load(self.address, self.type, LANES)

    @lanes.setter
    def lanes(self, x: Number) -> None:
        store(self.address, as_value(x, self.type).to(self.type).spread())


def on_stack(x: Value) -> Pointer:
    """A copy whose lanes a loop can read."""
    room = stack_room(x.lanes * x.type.size)
    store(room, x)
    return Pointer(room, x.type)


class Record:
    """Its fields are the descriptors below, in order."""

    size: ClassVar[int] = 0
    host_type: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        fields = [(name, x.host_type) for name, x in vars(cls).items() if isinstance(x, _Member)]
        cls.host_type = type(
            cls.__name__, (ctypes.Structure,), {"_layout_": "ms", "_pack_": 1, "_fields_": fields}
        )

    def __init__(self, address: Number) -> None:
        self.address = as_value(address)

    def __getitem__(self, index: Number) -> Self:
        """In an array of records that starts with this one."""
        return type(self)(self.address + as_value(index) * self.size)

    def address_of(self, field: str) -> Value:
        return self.address + int(vars(type(self))[field].offset)

    @classmethod
    def on_host(cls, address: int) -> Any:
        return cls.host_type.from_address(address)


_R = TypeVar("_R", bound=Record)


class _Member:
    host_type: Any

    def __set_name__(self, owner: type[Record], name: str) -> None:
        assert not hasattr(Record(0), name), f"{name} is taken"
        self.offset = owner.size
        owner.size += ctypes.sizeof(self.host_type)


def _host_type(type: Type) -> Any:
    return np.ctypeslib.as_ctypes_type(np.dtype(f"{type.kind.replace('s', 'i')}{type.size}"))


class Field(_Member):
    """A number, which is read as 64 bits wide."""

    def __init__(self, type: Type = S64) -> None:
        self.type, self.host_type = type, _host_type(type)

    def __get__(self, record: Record, owner: object = None) -> Value:
        return load(record.address + self.offset, self.type).to(S64)

    def __set__(self, record: Record, x: Number) -> None:
        store(record.address + self.offset, as_value(x).to(self.type))


class Fields(_Member):
    def __init__(self, count: int, type: Type = S64) -> None:
        self.type, self.host_type = type, _host_type(type) * count

    def __get__(self, record: Record, owner: object = None) -> Pointer:
        return Pointer(record.address + self.offset, self.type)


class Inner(_Member, Generic[_R]):
    """A record within this one, or the first of several."""

    def __init__(self, kind: type[_R], count: int | None = None) -> None:
        self.kind, self.host_type = kind, kind.host_type * count if count else kind.host_type

    def __get__(self, record: Record, owner: object = None) -> _R:
        return self.kind(record.address + self.offset)


class Link(_Member, Generic[_R]):
    """The address of another record, whose class may be defined later."""

    host_type = ctypes.c_int64

    def __init__(self, kind: Callable[[], type[_R]]) -> None:
        self.kind = kind

    def __get__(self, record: Record, owner: object = None) -> _R:
        return self.kind()(load(record.address + self.offset, S64))

    def __set__(self, record: Record, other: _R) -> None:
        store(record.address + self.offset, other.address)
