"""The arguments and results of inlined calls, moved from `.param` to registers as the assembler does."""

from collections import defaultdict
from collections.abc import Iterator

from zeroulp.simulator.ptx.forms import TYPES
from zeroulp.simulator.ptx.linking import Linked
from zeroulp.simulator.ptx.syntax import Address, Immediate, Operand, Register, Statement, Symbol, leaves

_PREFIX = "argument:"


def is_argument(operand: Operand) -> bool:
    """Whether it is one of the registers made here."""
    return isinstance(operand, Register) and operand.name.startswith(_PREFIX)


def _accesses(statement: Statement) -> list[tuple[str, int, int, Operand]]:
    """The variable, offset, bits and operand of each value, if it plainly loads or stores some."""
    parts = statement.parts
    if parts[0] not in ("ld", "st") or parts[-1] not in TYPES or len(statement.operands) != 2:
        return []
    values, address = statement.operands if parts[0] == "ld" else reversed(statement.operands)
    bits = TYPES[parts[-1]].bits
    fit = all(
        isinstance(x, Immediate) or (isinstance(x, Register) and x.bits == bits) for x in leaves(values)
    )
    if not (fit and bits >= 16 and isinstance(address, Address) and isinstance(address.base, Symbol)):
        return []
    start = address.base.offset + address.offset
    return [(address.base.name, start + i * bits // 8, bits, x) for i, x in enumerate(leaves(values))]


def _plain_variables(linked: Linked) -> set[str]:
    """Those whose address is never taken, and whose accesses are aligned, inside, and of one width."""
    passed = {name for name, variable in linked.variables.items() if variable.space == "local"}
    widths: dict[str, set[int]] = defaultdict(set)
    for statement in linked.statements if passed else ():
        accesses = _accesses(statement) if ".param" in statement.opcode else []
        for name, offset, bits, _ in accesses:
            if name in passed and offset in range(0, linked.variables[name].size - bits // 8 + 1, bits // 8):
                widths[name].add(bits)
            else:
                passed.discard(name)
        if not accesses:
            passed -= {
                x.name for operand in statement.operands for x in leaves(operand) if isinstance(x, Symbol)
            }
    return {name for name in passed if len(widths[name]) == 1}


def with_arguments_in_registers(linked: Linked) -> Iterator[Statement]:
    plain = _plain_variables(linked)
    for statement in linked.statements:
        accesses = _accesses(statement) if plain and ".param" in statement.opcode else []
        if not accesses or accesses[0][0] not in plain:
            yield statement
            continue
        type = statement.parts[-1]
        for name, offset, bits, x in accesses:
            slot = Register(f"{_PREFIX}{name}+{offset}", bits)
            operands = (x, slot) if statement.parts[0] == "ld" else (slot, x)
            yield statement._replace(opcode=f"mov.{type}", operands=operands)
