"""Branches, loops and variables in the function that is being written. Each body is run once, to emit it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from zeroulp.simulator.ptx.jit.values import BOOL, BUILDER, S64, Number, Value, as_value, intrinsic


def _on_stack(llvm_type: Any) -> Any:
    builder = BUILDER.get()
    with builder.goto_entry_block():
        return builder.alloca(llvm_type)


def stack_room(size: int) -> Value:
    """The address of so many bytes, which last until the function returns."""
    room = _on_stack(S64.in_llvm(max(size // 8, 2)))
    room.align = 64
    return Value(BUILDER.get().ptrtoint(room, S64.in_llvm()), S64)


class Variable:
    """A value that branches and loops may change."""

    def __init__(self, first: Number) -> None:
        first = as_value(first)
        self._type, self._lanes, self._room = first.type, first.lanes, _on_stack(first.llvm.type)
        self.now = first

    @property
    def now(self) -> Value:
        return Value(BUILDER.get().load(self._room), self._type)

    @now.setter
    def now(self, x: Number) -> None:
        BUILDER.get().store(as_value(x, self._type).to(self._type).spread(self._lanes).llvm, self._room)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """An integer holds if it is not 0."""
    with BUILDER.get().if_then((condition if condition.type == BOOL else condition != 0).llvm):
        yield


def give(result: Number = 0) -> None:
    """Return from the function."""
    builder = BUILDER.get()
    builder.ret(as_value(result).to(S64).llvm)
    builder.position_at_end(builder.append_basic_block("dead"))


class Loop:
    """`with Loop() as loop` repeats its body until that ends it."""

    def __enter__(self) -> "Loop":
        builder = BUILDER.get()
        self._start, self._end = builder.append_basic_block("loop"), builder.append_basic_block("end")
        builder.branch(self._start)
        builder.position_at_end(self._start)
        return self

    def __exit__(self, *error: object) -> None:
        BUILDER.get().branch(self._start)
        BUILDER.get().position_at_end(self._end)

    def end_if(self, condition: Value) -> None:
        with when(condition):
            BUILDER.get().branch(self._end)


def span(start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
    """As `range`, for a `for` statement that becomes a loop."""
    counter = Variable(as_value(start).to(S64))
    with Loop() as loop:
        index = counter.now
        loop.end_if(index >= stop)
        counter.now = index + step
        yield index


def first_lane(mask: Value) -> Value:
    return intrinsic("cttz", mask)


def each_lane(mask: Value) -> Iterator[Value]:
    """The bits that are set, from the lowest up."""
    left = Variable(mask)
    with Loop() as loop:
        lanes = left.now
        loop.end_if(lanes == 0)
        left.now = lanes & lanes - 1
        yield first_lane(lanes)
