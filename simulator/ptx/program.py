"""A linked kernel as a table of handlers and operand words, with a place for every register and variable."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.instructions.table import Handler, handler
from zeroulp.simulator.ptx.instruments import Rules, watched_handler
from zeroulp.simulator.ptx.jit.values import ALL_LANES
from zeroulp.simulator.ptx.linking import Linked
from zeroulp.simulator.ptx.operands import FormError, shape_of
from zeroulp.simulator.ptx.registers import register_offsets, with_touches
from zeroulp.simulator.ptx.syntax import (
    LABEL,
    Address,
    Immediate,
    Operand,
    Register,
    Statement,
    Symbol,
    leaves,
)
from zeroulp.simulator.ptx.variables import Places


@dataclass(frozen=True)
class Program:
    linked: Linked
    places: Places
    arch: str
    statements: list[Statement]
    """One for each row of `code`."""
    code: Array
    """The fields of an `Instruction` in each row."""
    words: Array
    register_bytes: int
    is_ordered: bool
    """Its blocks may see each other's progress."""

    @cached_property
    def multiplies_matrices(self) -> bool:
        return any(x.parts[0] in ("mma", "wgmma") for x in self.statements)


def assemble(linked: Linked, places: Places, arch: str, rules: Rules | None = None) -> Program:
    """Refuses what it cannot run."""
    labelled = with_touches(rules.rewritten(linked.statements) if rules else linked.statements)
    offsets, register_bytes = register_offsets(labelled)
    statements, labels = list[Statement](), dict[str, int]()
    for statement in labelled:
        if statement.opcode == LABEL:
            labels[statement.operands[0].name] = len(statements)  # type: ignore[union-attr]
        else:
            statements.append(statement)
    handlers, rows, words = list[Handler](), [], list[int]()
    for statement in statements:
        try:
            form = statement.opcode, tuple(map(shape_of, statement.operands)), arch
            rule = rules.rule_for(statement) if rules else None
            handlers.append(watched_handler(rule, *form) if rule else handler(*form))
            guard = statement.guard
            rows.append(
                (
                    0,
                    len(words),
                    offsets[guard.name] if guard else 0,
                    ALL_LANES if guard and guard.negated else 0,
                )
            )
            words += _words(statement, offsets, labels, places)
        except FormError as error:
            linked.refuse(statement, str(error))
    code, packed = np.array(rows, np.int64), np.array([word % 2**64 for word in [*words, 0]], np.uint64)
    addresses = {found: found.routine.compiled() for found in {*handlers}}
    code[:, 0], code[:, 1] = [addresses[found] for found in handlers], packed.ctypes.data + 8 * code[:, 1]
    return Program(
        linked, places, arch, statements, code, packed, register_bytes, any(x.is_ordered for x in addresses)
    )


def _words(
    statement: Statement, offsets: dict[str, int], labels: dict[str, int], places: Places
) -> Iterator[int]:
    jumps_to = statement.operands[-1:] if statement.opcode.startswith(("bra", "brx")) else ()
    for operand in statement.operands:
        for leaf in leaves(operand):
            if jumps_to and operand is jumps_to[0]:
                if not isinstance(leaf, Symbol) or leaf.name not in labels:
                    raise FormError("it jumps to no label of its function")
                yield labels[leaf.name]
            elif isinstance(leaf, Symbol):
                yield places.address(leaf.name, _is_generic(statement, operand)) + leaf.offset
            elif isinstance(leaf, Register):
                yield offsets[leaf.name]
            else:
                yield leaf.code if isinstance(leaf, Immediate) else 0


def _is_generic(statement: Statement, operand: Operand) -> bool:
    """Whether it is an address in an instruction that names neither shared nor local memory."""
    return isinstance(operand, Address) and not any(
        part.startswith(("shared", "local")) for part in statement.parts
    )
