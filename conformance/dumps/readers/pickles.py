"""Pickles as inert data. Nothing is imported or called: a name and a call each become a record.

Even with its names restricted, Python's unpickler lets a file exhaust its stack or memory.
"""

import os
import pickletools
import warnings
from dataclasses import dataclass, field
from typing import Any

from zeroulp.conformance.dumps.readers.base import MAX_ENTRIES
from zeroulp.simulator.errors import InputError

MAX_INSTRUCTIONS = 3_000_000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "INT", "LONG", "LONG4", "FLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "STRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


@dataclass(frozen=True)
class Name:
    module: str
    name: str


@dataclass(eq=False, repr=False)
class Call:
    """An object as a pickle would have built it."""

    function: Any
    arguments: Any
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    """What was set in it by key, or appended to it."""
    is_new: bool = False
    """It is a new instance of a class, and not what some function returns."""


@dataclass(eq=False, repr=False)
class Reference:
    """To something kept outside the pickle."""

    to: Any


def read_pickle(file: Any, references: list[Reference] | None = None) -> Any:
    """The next pickle of a file whose `read` allocates no more than is there. It adds to `references`."""
    machine = _Machine([] if references is None else references)
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd escapes in damaged text
            for count, (instruction, argument, _) in enumerate(pickletools.genops(file)):
                if count > MAX_INSTRUCTIONS:
                    raise InputError(
                        f"its pickle is over the limit of {MAX_INSTRUCTIONS:,} instructions; "
                        "save only the tensors that are needed"
                    )
                machine.step(instruction.name, argument)
        return machine.stack.pop()
    except InputError:
        raise
    except (ValueError, LookupError, OverflowError):
        raise InputError("its pickle is truncated or damaged; write or copy it again") from None


def read_pickles(file: Any) -> Any:
    """The object in a file, or a list of them where `pickle.dump` was called more than once."""
    objects = [read_pickle(file)]
    while file.read(1):
        if len(objects) == MAX_ENTRIES:
            raise InputError(f"it is over the limit of {MAX_ENTRIES:,} pickles; save only what is needed")
        file.seek(-1, os.SEEK_CUR)
        objects.append(read_pickle(file))
    return objects if len(objects) > 1 else objects[0]


class _Machine:
    def __init__(self, references: list[Reference]) -> None:
        self._references = references
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, name: str, argument: Any) -> None:
        match name:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                self._below_marks.append(self.stack)
                self.stack = []
            case "POP" | "POP_MARK":
                self._take(1 if name == "POP" else None)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._take(1 if name == "APPEND" else None)
                self._append(values)
            case "SETITEM" | "SETITEMS":
                self._set_items(self._take(2 if name == "SETITEM" else None))
            case "DICT":
                flat = self._take(None)
                self.stack.append({})
                self._set_items(flat)
            case "BUILD":
                state = self.stack.pop()
                if not isinstance(self.stack[-1], Call):
                    raise ValueError("not an object")
                self.stack[-1].state = state
            case _:
                value = self._value(name, argument)
                self.stack.append(value)

    def _value(self, name: str, argument: Any) -> Any:
        if name in _LITERALS or name in _CONSTANTS:
            return _CONSTANTS.get(name, argument)
        match name:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE" | "FROZENSET" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(name[-1]) if name[-1].isdigit() else None))
            case "LIST":
                return self._take(None)
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ", 1) if name == "GLOBAL" else self._take(2)
                if all(isinstance(part, str) for part in parts):
                    return Name(*parts)
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *keywords = self._take(3 if name == "NEWOBJ_EX" else 2)
                items = keywords[0] if keywords and isinstance(keywords[0], dict) else {}
                return Call(function, arguments, items=items, is_new=name != "REDUCE")
            case "BINPERSID":
                self._references.append(Reference(self.stack.pop()))
                return self._references[-1]
        raise ValueError(name)

    def _take(self, count: int | None) -> list[Any]:
        """So many values, or all since the last mark."""
        if count is None:
            values, self.stack = self.stack, self._below_marks.pop()
            return values
        return [self.stack.pop() for _ in range(count)][::-1]

    def _append(self, values: list[Any]) -> None:
        match self.stack[-1]:
            case list() as target:
                target.extend(values)
            case Call(items=items):
                items.update(enumerate(values, len(items)))
            case _:
                raise ValueError("not a list")

    def _set_items(self, flat: list[Any]) -> None:
        items = self.stack[-1].items if isinstance(self.stack[-1], Call) else self.stack[-1]
        if not isinstance(items, dict):
            raise ValueError("not a dict")
        for key, value in zip(flat[::2], flat[1::2], strict=True):
            # Other keys get a number, since hashing nested tuples can take for ever.
            name = str(key) if isinstance(key, str | int) else f"#{len(items)}"
            while name in items:  # as 1 and "1" would be
                name += f"#{len(items)}"
            items[name] = value
