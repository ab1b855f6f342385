"""An instruction's operands, as its handler sees them: a value for each lane."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from zeroulp.simulator.ptx import syntax
from zeroulp.simulator.ptx.jit.control import each_lane, when
from zeroulp.simulator.ptx.jit.records import Pointer, on_stack
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import (
    ALL_LANES,
    BOOL,
    F32,
    F64,
    S64,
    U32,
    U64,
    Type,
    Value,
    flags_of,
    mask_of,
)
from zeroulp.simulator.ptx.special_registers import special_register
from zeroulp.simulator.ptx.state import Warp


class FormError(Exception):
    """The executor has no such form of an instruction. The message says what it lacks."""


@dataclass(frozen=True)
class Frame:
    """What a handler is called with."""

    warp: Warp
    registers: Value
    words: Pointer
    mask: Value
    """The lanes that execute it."""


def shape_of(operand: syntax.Operand) -> syntax.Operand:
    """Without what a handler finds in the operand words, so that one handler serves all of a shape."""
    match operand:
        case syntax.Register(_, bits, negated):
            return syntax.Register("!" if negated else "", bits if bits == 1 else max(bits, 32))
        case syntax.Immediate(_, float_bits):
            return syntax.Immediate(0, float_bits)
        case syntax.Symbol():
            return syntax.Immediate(0)
        case syntax.Group(items):
            return syntax.Group(tuple(map(shape_of, items)))
        case syntax.Address(base, _, coordinates):
            return syntax.Address(shape_of(base), 0, syntax.Group(tuple(map(shape_of, coordinates.items))))
    return operand


class Operand:
    def __init__(self, frame: Frame, shape: syntax.Operand, words: Iterator[int]) -> None:
        """`words` numbers the leaves, and this operand takes as many as it has."""
        self._frame, self.shape = frame, shape
        self._parts: list[Operand] = []
        if isinstance(shape, syntax.Group):
            self._parts = [Operand(frame, item, words) for item in shape.items]
        elif isinstance(shape, syntax.Address):
            parts = shape.base, syntax.Immediate(0), shape.coordinates
            self._parts = [Operand(frame, part, words) for part in parts]
        else:
            self.number = next(words)
            self._word = frame.words[self.number]  # read here, where it stays out of loops

    @property
    def is_sink(self) -> bool:
        return isinstance(self.shape, syntax.Sink)

    @property
    def is_group(self) -> bool:
        return isinstance(self.shape, syntax.Group)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.shape, syntax.Immediate)

    @property
    def is_constant_address(self) -> bool:
        return isinstance(self.shape, syntax.Address) and self._parts[0].is_constant

    @property
    def bits(self) -> int:
        """Of a register's lanes: 1, 32 or 64. Otherwise 0."""
        return self.shape.bits if isinstance(self.shape, syntax.Register) else 0

    def items(self, *counts: int) -> list["Operand"]:
        """Those of a group, or else itself. There must be one of these counts of them, if any is given."""
        found = self._parts if self.is_group else [self]
        if counts and len(found) not in counts:
            raise FormError(f"it has {len(found)} registers where it needs {' or '.join(map(str, counts))}")
        return found

    @property
    def constant(self) -> Value:
        if not self.is_constant:
            raise FormError("it has no constant where it needs one")
        return self._word

    @property
    def offset(self) -> Value:
        """Of a register in its warp's."""
        return self._word

    @property
    def leaves(self) -> list["Operand"]:
        return (
            [leaf for part in self._parts for leaf in part.leaves] if self._parts or self.is_group else [self]
        )

    @property
    def slot(self) -> Pointer:
        """A register's lanes."""
        if self.bits not in (1, 32, 64):
            raise FormError("it has no register of up to 64 bits where it needs one")
        return Pointer(self._frame.registers + self._word, U64 if self.bits == 64 else U32)

    def _require_slot(self, type: Type) -> Pointer:
        slot = self.slot
        if (self.bits == 1) != (type == BOOL) or type.bits > self.bits:
            raise FormError(f"it has a register of {self.bits} bits where it needs {type.bits}")
        return slot

    def read(self, type: Type) -> Value:
        """A wider register gives its low bits."""
        match self.shape:
            case syntax.Immediate(_, float_bits):
                return _constant_as(self.constant, float_bits, type).spread()
            case syntax.Special(name):
                if (found := special_register(name, self._frame.warp)) is None:
                    raise FormError(f"the register {name:.40} is not declared, or is not modelled")
                return found.to(type.unsigned).view(type).spread()
            case syntax.Register("!", 1) if type == BOOL:
                return ~flags_of(self.slot[0])
        slot = self._require_slot(type)
        return flags_of(slot[0]) if type == BOOL else slot.lanes.to(type.unsigned).view(type)

    def read_lane(self, type: Type, lane: Value) -> Value:
        if not self.bits:
            return self.read(type)[lane]
        return self._require_slot(type)[lane].to(type.unsigned).view(type)

    def write(self, x: Value) -> None:
        """In the lanes that execute. A wider register gets the sign of a signed value."""
        if self.is_sink:
            return
        slot, mask = self._require_slot(x.type), self._frame.mask
        if x.type == BOOL:
            slot[0] = slot[0] & ~mask | mask_of(x) & mask
            return
        x = _extended(x, slot.type)
        with when(mask == ALL_LANES):  # much quicker on a CPU without masked stores
            slot.lanes = x
        with when(mask != ALL_LANES):
            _write_some(slot.type)(slot.address, on_stack(x.spread()).address, mask)

    def write_lane(self, lane: Value, x: Value) -> None:
        if not self.is_sink:
            slot = self._require_slot(x.type)
            slot[lane] = _extended(x, slot.type)

    def address(self) -> Value:
        """A 32-bit base wraps, as shared addresses do."""
        if not isinstance(self.shape, syntax.Address):
            raise FormError("it has no address in brackets where it needs one")
        base, offset, _ = self._parts
        if base.bits == 32:
            return (base.read(U32) + offset.constant.to(U32)).to(S64)
        return base.read(S64) + offset.constant

    @property
    def coordinates(self) -> list["Operand"]:
        return self._parts[2].items() if isinstance(self.shape, syntax.Address) else []


@cache
def _write_some(type: Type) -> Routine:
    def write_some(slot: Value, values: Value, mask: Value) -> None:
        for lane in each_lane(mask):
            Pointer(slot, type)[lane] = Pointer(values, type)[lane]

    return Routine(write_some)


def _extended(x: Value, type: Type) -> Value:
    return (x.code if x.type.kind == "f" else x).to(type)


def _constant_as(word: Value, float_bits: int, type: Type) -> Value:
    if type == BOOL:
        return word != 0
    if type.kind != "f" or float_bits == type.bits:
        return word.to(type.unsigned).view(type)
    if not float_bits:
        return word.to(type)
    return word.to(Type("u", float_bits)).view(F32 if float_bits == 32 else F64).to(type)
