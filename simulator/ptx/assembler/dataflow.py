"""Where each value of a kernel comes from, which ones are equal, and which are used."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property

from zeroulp.simulator.ptx.assembler.reaching import Effect, Reaching
from zeroulp.simulator.ptx.registers import written
from zeroulp.simulator.ptx.syntax import LABEL, Address, Group, Operand, Register, Statement, Symbol, leaves

_COMMUTING = ("add", "mul", "min", "max", "fma", "mad")
_READING = ("ld", "ldmatrix")
_ACTING = ("atom", "mbarrier", "bar", "barrier", "addc", "subc", "madc")
"""They give a result, and do more."""


def is_copy(statement: Statement) -> bool:
    return statement.opcode.startswith("mov.") and [type(x) for x in statement.operands] == [Register] * 2


class Dataflow:
    """Statements are named by their places in the list."""

    def __init__(self, statements: list[Statement]) -> None:
        self.statements = statements
        self.results = [written(x) for x in statements]

    @cached_property
    def reaching(self) -> Reaching:
        labels = {x.operands[0]: i for i, x in enumerate(self.statements) if x.opcode == LABEL}
        effects = []
        for statement, results in zip(self.statements, self.results, strict=True):
            jumps = statement.opcode.startswith(("bra", "brx")) and bool(statement.operands)
            named = leaves(statement.operands[-1]) if jumps else ()
            targets = [labels[x] for x in named if isinstance(x, Symbol) and x in labels]
            goes_on = not jumps and statement.opcode != "exit"
            effects.append(Effect([x.name for x in results], bool(statement.guard), targets, goes_on))
        return Reaching(effects)

    def writers(self, operand: Operand, index: int) -> Sequence[int]:
        return self.reaching.writers(operand.name, index) if isinstance(operand, Register) else ()

    def read(self, index: int) -> list[Register]:
        statement = self.statements[index]
        return (
            statement._replace(operands=statement.operands[1:]) if self.results[index] else statement
        ).registers

    def acts(self, index: int) -> bool:
        """Whether it matters even if no result of it is used."""
        parts = self.statements[index].parts
        return not self.results[index] or parts[0] in _ACTING or "cc" in parts

    @cached_property
    def live(self) -> set[int]:
        live = {index for index in range(len(self.statements)) if self.acts(index)}
        pending = [*live]
        while pending:
            index = pending.pop()
            new = {writer for x in self.read(index) for writer in self.writers(x, index)} - live
            live |= new
            pending += new
        return live

    def key(self, operand: Operand, index: int) -> Hashable:
        """Equal for operands that the assembler may find equal."""
        return self._key(operand, index, self._numbers)

    def _key(self, operand: Operand, index: int, numbers: list[Hashable]) -> Hashable:
        if isinstance(operand, Group | Address):
            return tuple(self._key(x, index, numbers) for x in leaves(operand))
        if not isinstance(operand, Register):
            return operand
        writers = self.writers(operand, index)
        if len(writers) != 1 or writers[0] >= len(numbers):
            return operand.name, operand.negated, *writers
        results = self.results[writers[0]]
        if len(results) == 1 and not operand.negated:
            return numbers[writers[0]]
        return numbers[writers[0]], results.index(operand), operand.negated

    @cached_property
    def _numbers(self) -> list[Hashable]:
        numbers, first, stores = list[Hashable](), dict[Hashable, int](), 0
        for index, statement in enumerate(self.statements):
            if self.acts(index):
                numbers.append(index)
                stores += statement.opcode != LABEL and not statement.opcode.startswith("bra")
                continue
            name, keys = statement.parts[0], [self._key(x, index, numbers) for x in statement.operands[1:]]
            if name == "mov" and len(self.results[index]) == len(keys) == 1:
                numbers.append(keys[0])
                continue
            ordered = (frozenset(keys[:2]), *keys[2:]) if name in _COMMUTING else tuple(keys)
            memory = stores if name in _READING and not {"param", "const", "nc"} & {*statement.parts} else 0
            numbers.append(first.setdefault((statement.opcode.replace(".rn.", "."), ordered, memory), index))
        return numbers

    @cached_property
    def _lines_by_number(self) -> dict[Hashable, set[int]]:
        lines = defaultdict(set)
        for statement, number in zip(self.statements, self._numbers, strict=True):
            lines[number].add(statement.line)
        return lines

    def equal_lines(self, index: int) -> set[int]:
        """Its own line, and those of the statements that it may have been merged with."""
        return self._lines_by_number[self._numbers[index]]
