"""A kernel's statements beside its machine code, and the changes and doubts that follow from the two."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from zeroulp.simulator.ptx.assembler.dataflow import Dataflow, is_copy
from zeroulp.simulator.ptx.assembler.listing import Instruction, Listing, is_constant
from zeroulp.simulator.ptx.forms import FLOATS, TYPES
from zeroulp.simulator.ptx.syntax import Immediate, Operand, Register, Statement

_OPERAND_COUNTS = {
    **dict.fromkeys(("neg", "abs", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos"), 2),
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max"), 3),
    **dict.fromkeys(("fma", "mad", "selp"), 4),
}
ONES = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000, "f64": 0x3FF << 52}
ONES |= {f"{name}x2": ONES[name] * 0x10001 for name in ("f16", "bf16")}
SIGNS = {name: 0x80008000 if name.endswith("x2") else 1 << TYPES[name].bits - 1 for name in FLOATS}


class Arithmetic(NamedTuple):
    """A float instruction's opcode."""

    name: str
    type: str
    modifiers: frozenset[str]

    @property
    def ftz(self) -> str:
        return ".ftz" if "ftz" in self.modifiers else ""

    @property
    def is_open(self) -> bool:
        """With no rounding mode, PTX lets the assembler fuse it."""
        return self.modifiers <= {"ftz", "sat"}

    @property
    def is_approximate(self) -> bool:
        return self.type == "f32" and bool(self.modifiers & {"approx", "full"})

    def machine(self, operation: str) -> str:
        """The name of `ADD`, `MUL` or `FMA` for its type."""
        return {"f32": f"F{operation}", "f64": f"D{operation}"}.get(self.type, f"H{operation}2")


@cache
def _arithmetic(opcode: str, operand_count: int) -> Arithmetic | None:
    name, *modifiers = opcode.split(".")
    if modifiers and modifiers[-1] in FLOATS and _OPERAND_COUNTS.get(name) == operand_count:
        return Arithmetic(name, modifiers[-1], frozenset(modifiers[:-1]))
    return None


def float32(code: int) -> float:
    return float(np.uint32(code & 0xFFFFFFFF).view(np.float32))


def immediate(x: float) -> Immediate:
    """The nearest float32."""
    with np.errstate(over="ignore"):
        return Immediate(0x7FFFFFFF if math.isnan(x) else int(np.float32(x).view(np.uint32)), 32)


class Origin(NamedTuple):
    """How an operand comes about."""

    passed_by: list[int]
    """The statements that only copy or negate it."""
    makers: list[int]


class Evidence:
    def __init__(self, statements: list[Statement], listing: Callable[[], str]) -> None:
        self.statements, self.flow, self._listing = statements, Dataflow(statements), listing
        self.arithmetic: dict[int, Arithmetic] = {}
        for index, statement in enumerate(statements):
            found = _arithmetic(statement.opcode, len(statement.operands))
            if found and isinstance(statement.operands[0], Register):
                self.arithmetic[index] = found
        self.constants: dict[int, int] = {}
        """The code of each result that is known."""
        self.late_constants: set[int] = set()
        """Those that come through a call. The assembler may find them only after it has fused."""
        self.before: dict[int, list[Statement]] = defaultdict(list)
        self.instead: dict[int, Statement] = {}
        self.after: dict[int, list[Statement]] = defaultdict(list)
        self.joined: dict[int, list[int]] = {}
        """For a statement, the products that became part of it."""
        self.true_lines: dict[int, int] = {}
        """By their numbers, for machine instructions that give the result of another line than their own."""
        self.doubts: dict[int, str] = {}

    @cached_property
    def listing(self) -> Listing:
        """The disassembler runs only when this is first used."""
        return Listing(self._listing())

    def doubt(self, index: int, reason: str) -> None:
        if index in self.flow.live:
            self.doubts.setdefault(index, reason)

    def test(self, index: int, kind: str, *values: Operand) -> list[Statement]:
        """One of `instructions.doubts`, which doubts a statement only in a launch where it matters."""
        opcode, line = f"doubt.{kind}.{self.arithmetic[index].type}", Immediate(self.statements[index].line)
        return [self.like(index, opcode, line, *values)] if index in self.flow.live else []

    def like(self, index: int, opcode: str, *operands: Operand) -> Statement:
        """A new statement with the guard and the place of another."""
        return self.statements[index]._replace(opcode=opcode, operands=operands)

    def lower(self, index: int, opcode: str, *sources: Operand) -> None:
        """Change a statement so that all later reading sees the change."""
        self.statements[index] = self.like(index, opcode, self.statements[index].operands[0], *sources)
        if found := _arithmetic(opcode, len(sources) + 1):
            self.arithmetic[index] = found
        else:
            del self.arithmetic[index]

    def code(self, index: int, *names: str) -> list[Instruction]:
        """Its machine instructions of these kinds. If it has none, those of the statements equal to it."""
        return self.on_lines([self.statements[index].line], names) or self.on_lines(
            self.flow.equal_lines(index), names
        )

    def on_lines(self, lines: Collection[int], names: Collection[str]) -> list[Instruction]:
        found = (x for line in lines for x in self.listing.on_line.get(line, ()) if x.name in names)
        return [x for x in found if not x.is_constant and not (x.name == "HADD2" and "F32" in x.modifiers)]

    def constant(self, operand: Operand, index: int, type: str) -> int | None:
        """Its code, if it always has the same."""
        if not isinstance(operand, Immediate):
            codes = {self.constants.get(writer) for writer in self.flow.writers(operand, index)}
            return codes.pop() if len(codes) == 1 else None
        if type == "f32" and operand.float_bits == 64:
            return immediate(float(np.uint64(operand.code).view(np.float64))).code
        is_code = operand.float_bits == TYPES[type].bits or not (operand.float_bits or type in ("f32", "f64"))
        return operand.code % (1 << TYPES[type].bits) if is_code else None

    def passed_on(self, index: int) -> tuple[Operand, bool] | None:
        """The source of a move, a negation or a product with ±1, and whether its sign changes."""
        statement, own = self.statements[index], self.arithmetic.get(index)
        if is_copy(statement):
            return statement.operands[1], False
        if own and own.name == "neg":
            return statement.operands[1], True
        if own and own.name == "mul" and "sat" not in own.modifiers:
            for x, other in (statement.operands[1:], statement.operands[:0:-1]):
                if (code := self.constant(other, index, own.type)) in (
                    ONES[own.type],
                    ONES[own.type] | SIGNS[own.type],
                ):
                    return x, code != ONES[own.type]
        return None

    def origin(self, operand: Operand, index: int) -> Origin:
        found, seen, pending = Origin([], []), set[int](), [*self.flow.writers(operand, index)]
        while pending:
            if (writer := pending.pop()) not in seen:
                seen.add(writer)
                source = self.passed_on(writer)
                earlier = self.flow.writers(source[0], writer) if source else ()
                (found.passed_by if earlier else found.makers).append(writer)
                pending += earlier
        return found

    def comes_from(self, instruction: Instruction, operand: str, origin: Origin) -> bool:
        """Whether a machine instruction's operand may be computed on the lines of this origin."""
        writers, statements = self.listing.writers(instruction, operand), (*origin.makers, *origin.passed_by)
        if any(x.bits == 16 for index in origin.makers for x in self.flow.results[index]):
            writers = [x for x in writers if not x.is_of_pairs]  # two statements in one, on neither's line
        lines = {self.true_lines.get(x.number, x.line) for x in writers}
        return any(not lines.isdisjoint(self.flow.equal_lines(x)) for x in statements)

    def holds(self, instruction: Instruction, operand: str, value: Operand, index: int) -> bool:
        """Whether a machine instruction's operand may be this operand of a statement."""
        if self.constant(value, index, self.arithmetic[index].type) is None:
            return self.comes_from(instruction, operand, self.origin(value, index))
        return is_constant(operand) or any(x.is_constant for x in self.listing.writers(instruction, operand))
