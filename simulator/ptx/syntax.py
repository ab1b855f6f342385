"""PTX as records."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from zeroulp.simulator.errors import InputError


@dataclass(frozen=True, slots=True)
class Register:
    name: str
    """Unique in a kernel, whatever its scopes and calls."""
    bits: int
    """1 for a predicate."""
    negated: bool = field(default=False, compare=False)


@dataclass(frozen=True, slots=True)
class Special:
    """A register such as `%tid.x`."""

    name: str


@dataclass(frozen=True, slots=True)
class Immediate:
    code: int
    """An integer, or the bits of a float."""
    float_bits: int = 0
    """32 or 64 for a float."""
    unrounded: float | None = field(default=None, compare=False)
    """Of one that the assembler worked out."""


@dataclass(frozen=True, slots=True)
class Symbol:
    """A variable, a label or a function."""

    name: str
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Group:
    """Operands in braces, in a call's brackets, or on both sides of a bar."""

    items: tuple["Operand", ...]


@dataclass(frozen=True, slots=True)
class Address:
    base: "Operand"
    offset: int = 0
    coordinates: Group = Group(())


@dataclass(frozen=True, slots=True)
class Sink:
    """The `_` that stands for a result which is not wanted."""


Operand: TypeAlias = Register | Special | Immediate | Symbol | Group | Address | Sink


def leaves(operand: Operand) -> Iterator[Operand]:
    """In the order in which an instruction's handler finds them."""
    if isinstance(operand, Group):
        for item in operand.items:
            yield from leaves(item)
    elif isinstance(operand, Address):
        yield from (operand.base, Immediate(operand.offset), *leaves(operand.coordinates))
    else:
        yield operand


class Source(NamedTuple):
    """A line of the program that the PTX was compiled from."""

    file: int
    line: int
    inlined_at: "Source | None" = None


class Statement(NamedTuple):
    opcode: str
    """With its modifiers, as in `add.rn.f32`."""
    operands: tuple[Operand, ...]
    guard: Register | None = None
    line: int = 0
    """In the PTX."""
    source: Source | None = None

    @property
    def parts(self) -> list[str]:
        return self.opcode.split(".")

    @property
    def registers(self) -> list[Register]:
        found = (x for operand in self.operands for x in leaves(operand))
        return [x for x in (self.guard, *found) if isinstance(x, Register)]


LABEL = ":"
"""The opcode of a statement that only names a place, which is its one operand."""


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    item_size: int
    size: int
    """0 for an array whose size comes with the launch."""
    alignment: int
    type: str = "b8"
    initial: tuple[Operand, ...] = ()


@dataclass
class Function:
    name: str
    is_entry: bool
    results: list[Variable | Register]
    parameters: list[Variable | Register]
    attributes: dict[str, tuple[int, ...]]
    """Such as `reqntid`."""
    body: list[Statement] | None = None
    """None for one that is only declared."""
    variables: list[Variable] = field(default_factory=list)
    branch_tables: dict[str, Group] = field(default_factory=dict)


@dataclass
class Module:
    target: str = ""
    files: dict[int, str] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    """Of those files that were compiled from memory."""
    variables: list[Variable] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)

    def place(self, statement: Statement) -> str:
        """Its line in the user's source, with the calls that it was inlined by, and in the PTX."""
        lines, source = [], statement.source
        while source:
            if source.line and source.file in self.files:
                lines.append(f"{self.files[source.file]}:{source.line}")
            source = source.inlined_at
        in_ptx = f"{statement.opcode:.80}, line {statement.line} of the PTX"
        return f"{', called from '.join(lines)} ({in_ptx})" if lines else in_ptx


class PtxError(InputError):
    """The text is not PTX, or is PTX that the executor does not run."""
