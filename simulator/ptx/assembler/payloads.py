"""Decisions that only change which NaN comes out."""

from zeroulp.simulator.ptx.assembler.evidence import SIGNS, Evidence
from zeroulp.simulator.ptx.assembler.factors import Factors
from zeroulp.simulator.ptx.assembler.listing import Instruction
from zeroulp.simulator.ptx.forms import TYPES
from zeroulp.simulator.ptx.syntax import Immediate

_COMMUTING = {
    "add": "DADD",
    "sub": "DADD",
    "mul": "DMUL",
    "fma": "DFMA",
    "mad": "DFMA",
    "min": "DSETP",
    "max": "DSETP",
}


def keep_payloads(evidence: Evidence) -> None:
    """Arithmetic makes a NaN its own. A change of sign that joined its user does not, nor does x·1."""
    for index, own in evidence.arithmetic.items():
        target, *sources = evidence.statements[index].operands
        sign, bits = SIGNS[own.type], TYPES[own.type].bits
        if own.name == "abs":
            name, x, mask = "and", sources[0], ~sign % (1 << bits)
        elif source := evidence.passed_on(index):
            name, x, mask = "xor", source[0], sign if source[1] else 0
        elif own.name in ("min", "max") and len({evidence.flow.key(x, index) for x in sources}) == 1:
            name, x, mask = "xor", sources[0], 0
        else:
            continue
        arithmetic = [*map(own.machine, ("ADD", "MUL", "FMA", "MNMX")), "DSETP"]
        if not isinstance(x, Immediate) and not evidence.code(index, *arithmetic):
            evidence.instead[index] = evidence.like(index, f"{name}.b{bits}", target, x, Immediate(mask))


def _is_swapped(evidence: Evidence, machine: list[Instruction], index: int) -> bool:
    """Whether the machine code has a statement's first two operands the other way round."""
    origins, votes = [evidence.origin(x, index) for x in evidence.statements[index].operands[1:3]], 0
    for instruction in machine:
        for place, operand in enumerate(
            [x for x in instruction.sources if not x.lstrip("!").startswith("P")][:2]
        ):
            own, other = (
                evidence.comes_from(instruction, operand, x) for x in (origins[place], origins[1 - place])
            )
            votes += other - own
    return votes > 0


def order_operands(evidence: Evidence, factors: Factors) -> None:
    """Of two float64 NaNs the one in the second place wins, and the assembler chooses the places."""
    for index, own in evidence.arithmetic.items():
        statement = evidence.instead.get(index, evidence.statements[index])
        name, (target, *sources) = statement.parts[0], statement.operands
        if own.type != "f64" or name not in _COMMUTING:
            continue
        ordered = evidence.joined[index][0] if index in evidence.joined else index
        if _is_swapped(evidence, evidence.code(index, _COMMUTING[name]), ordered):
            second = factors.negative(sources[1], index) if name == "sub" else sources[1]
            opcode = statement.opcode.replace("sub", "add")
            evidence.instead[index] = evidence.like(index, opcode, target, second, sources[0], *sources[2:])
