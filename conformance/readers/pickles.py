"""Pickles as inert data. Nothing is imported or called: a name and a call each become a record.

Even with its names restricted, Python's unpickler lets a file exhaust its stack or memory.
"""

import pickletools
import warnings
from dataclasses import dataclass, field
from typing import Any

from zeroulp.simulator.errors import InputError

MAX_INSTRUCTIONS = 3_000_000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "INT", "LONG"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING"),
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


class _Machine:
    def __init__(self, references: list[Reference]) -> None:
        self._references = references
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, name: str, argument: Any) -> None:
        match name:
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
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
                if isinstance(self.stack[-1], list):
                    self.stack[-1].extend(values)
            case "SETITEM" | "SETITEMS":
                self._set_items(self._take(2 if name == "SETITEM" else None))
            case "BUILD":
                state = self.stack.pop()
                if isinstance(self.stack[-1], Call):
                    self.stack[-1].state = state
            case _:
                value = self._value(name, argument)
                self.stack.append(value)

    def _value(self, name: str, argument: Any) -> Any:
        if name in _LITERALS or name in _CONSTANTS:
            return _CONSTANTS.get(name, argument)
        match name:
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE" | "FROZENSET" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(name[-1]) if name[-1].isdigit() else None))
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ", 1) if name == "GLOBAL" else self._take(2)
                if all(isinstance(part, str) for part in parts):
                    return Name(*parts)
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return Call(*self._take(3 if name == "NEWOBJ_EX" else 2)[:2])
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

    def _set_items(self, flat: list[Any]) -> None:
        items = self.stack[-1].items if isinstance(self.stack[-1], Call) else self.stack[-1]
        if not isinstance(items, dict):
            raise ValueError("not a dict")
        for key, value in zip(flat[::2], flat[1::2], strict=True):
            # Other keys get a number, since hashing nested tuples can take for ever.
            items[str(key) if isinstance(key, str | int) else f"#{len(items)}"] = value
