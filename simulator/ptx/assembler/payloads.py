"""Decisions that only change which NaN comes out."""

from typing import NamedTuple

from zeroulp.simulator.ptx.assembler.dataflow import is_copy
from zeroulp.simulator.ptx.assembler.evidence import SIGNS, Evidence
from zeroulp.simulator.ptx.assembler.factors import Factors
from zeroulp.simulator.ptx.assembler.listing import Instruction
from zeroulp.simulator.ptx.forms import TYPES
from zeroulp.simulator.ptx.syntax import Immediate, Operand, Register

_COMMUTING = {
    **dict.fromkeys(("add", "sub"), "DADD"),
    **dict.fromkeys(("fma", "mad"), "DFMA"),
    **dict.fromkeys(("min", "max"), "DSETP"),
    "mul": "DMUL",
}
_SELECTED = ("f32", "f64")
"""The types that `FSEL` serves."""
_LONGEST_CHAIN = 32


class _SignChange(NamedTuple):
    """What a statement, or a chain of them, does to the sign of its source. It clears before it flips."""

    source: Operand
    clears: bool
    flips: bool


_Chain = list[tuple[int, _SignChange]]


class _Signs:
    """Arithmetic makes a NaN its own, and the GPU changes a sign by arithmetic, with two exceptions.

    Changes that cancel are removed, and a selection can change the sign bit of what it selects.
    """

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._raw = evidence, dict[int, Register]()

    def step(self, index: int) -> _SignChange | None:
        evidence = self._evidence
        own, sources = evidence.arithmetic.get(index), evidence.statements[index].operands[1:]
        if passed := evidence.passed_on(index):
            found = _SignChange(passed[0], False, passed[1])
        elif own and own.name == "abs":
            found = _SignChange(sources[0], True, False)
        elif own and own.name in ("min", "max") and own.modifiers <= {"ftz", "NaN"}:
            if evidence.flow.key(sources[0], index) != evidence.flow.key(sources[1], index):
                return None
            found = _SignChange(sources[0], False, False)
        else:
            return None
        return found if isinstance(found.source, Register) else None

    def chain(self, index: int) -> _Chain:
        """From this statement back to the first that only changes a sign."""
        chain = []
        while step := self.step(index):
            chain.append((index, step))
            writers = self._evidence.flow.writers(step.source, index)
            if len(writers) != 1 or writers[0] >= index or len(chain) == _LONGEST_CHAIN:
                break
            index = writers[0]
        return chain

    def bitwise(self, chain: _Chain, type: str) -> Operand:
        """A register with the chain's result, had it touched only the sign bit."""
        evidence, x, bits = self._evidence, chain[-1][1].source, TYPES[type].bits
        for index, step in reversed(chain):
            if index not in self._raw:
                self._raw[index] = Register(f"bitwise:{index}", bits)
                mask = ~SIGNS[type] % (1 << bits) if step.clears else SIGNS[type] if step.flips else None
                name = "mov" if mask is None else "and" if step.clears else "xor"
                operands = [self._raw[index], x] if mask is None else [self._raw[index], x, Immediate(mask)]
                evidence.before[index].append(evidence.like(index, f"{name}.b{bits}", *operands))
            x = self._raw[index]
        return x


def _selections(evidence: Evidence, chain: _Chain) -> list[Instruction]:
    """Those that change the sign of the chain's source."""
    first, step = chain[-1]
    origin = evidence.origin(step.source, first)
    return [x for x, operand in evidence.listing.signed_selections if evidence.comes_from(x, operand, origin)]


def _cancels(chain: _Chain) -> bool:
    return not any(x.clears for _, x in chain) and sum(x.flips for _, x in chain) % 2 == 0


def _select_bitwise(evidence: Evidence, signs: _Signs) -> set[int]:
    """Gives the lines whose selections are now as the machine code has them."""
    lines = {evidence.statements[i].line for i, x in evidence.arithmetic.items() if x.name in ("min", "max")}
    for index, statement in enumerate(evidence.statements):
        if not (statement.opcode.startswith("selp.") or (statement.guard and is_copy(statement))):
            continue
        operands = [*statement.operands]
        for place, x in enumerate(operands[1:3], 1):
            writers = evidence.flow.writers(x, index)
            chain = signs.chain(writers[0]) if len(writers) == 1 else []
            type = next((evidence.arithmetic[i].type for i, _ in chain if i in evidence.arithmetic), None)
            if type in _SELECTED and statement.line in {y.line for y in _selections(evidence, chain)}:
                operands[place] = signs.bitwise(chain, type)
                evidence.instead[index] = evidence.like(index, statement.opcode, *operands)
                lines.add(statement.line)
    return lines


def keep_payloads(evidence: Evidence) -> None:
    signs = _Signs(evidence)
    chains = {index: chain for index in evidence.arithmetic if (chain := signs.chain(index))}
    followed = _select_bitwise(evidence, signs) if chains else set()
    for index, chain in chains.items():
        own, target = evidence.arithmetic[index], evidence.statements[index].operands[0]
        if _cancels(chain):
            flushes = any(evidence.arithmetic[i].ftz for i, _ in chain if i in evidence.arithmetic)
            if not flushes and not evidence.code(
                index, *map(own.machine, ("ADD", "MUL", "FMA", "MNMX")), "DSETP"
            ):
                move = f"mov.b{TYPES[own.type].bits}"
                evidence.instead[index] = evidence.like(index, move, target, signs.bitwise(chain, own.type))
        elif own.type in _SELECTED and any(x.line not in followed for x in _selections(evidence, chain)):
            evidence.after[index] += evidence.test(index, "nan", target)


def _is_swapped(evidence: Evidence, instruction: Instruction, index: int) -> bool | None:
    """Whether it has a statement's first two operands the other way round, if that can be told."""
    values = evidence.statements[index].operands[1:3]
    if len({evidence.flow.key(x, index) for x in values}) == 1:
        return False
    sources = [x for x in instruction.sources if not x.lstrip("!").startswith("P")]
    found = set()
    for place, operand in enumerate(sources[:2]):
        own, other = (evidence.holds(instruction, operand, values[i], index) for i in (place, 1 - place))
        found |= {other} if own != other else set()
    return found.pop() if len(found) == 1 else None


def order_operands(evidence: Evidence, factors: Factors) -> None:
    """Of two float64 NaNs the one in the second place wins, and the assembler chooses the places."""
    fused = {x for products in evidence.joined.values() for x in products}
    for index, own in evidence.arithmetic.items():
        statement = evidence.instead.get(index, evidence.statements[index])
        name, (target, *sources) = statement.parts[0], statement.operands
        if own.type != "f64" or name not in _COMMUTING:
            continue
        code, ordered = evidence.code(index, _COMMUTING[name]), evidence.joined.get(index, [index])
        found = {_is_swapped(evidence, x, i) for x in code for i in ordered}
        if not code and index in fused:
            continue
        if found == {True}:
            second = factors.negative(sources[1], index) if name == "sub" else sources[1]
            opcode = statement.opcode.replace("sub", "add")
            evidence.instead[index] = evidence.like(index, opcode, target, second, sources[0], *sources[2:])
        elif found != {False}:
            evidence.before[index] += evidence.test(index, "unequal_nans", *sources)
