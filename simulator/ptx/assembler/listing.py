"""The disassembler's text as records: each machine instruction, its line in the PTX, and what feeds it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from zeroulp.simulator.ptx.assembler.reaching import Effect, Reaching

_ITEM = re.compile(
    r'//## File "[^"]*", line (\d+)|^([$.\w]+):|/\*[0-9a-f]+\*/\s+(@\S+ )?\s*([A-Z][\w.]*)([^;]*);',
    re.MULTILINE,
)
_REGISTER = re.compile(r"[-|~]*(U?R)(\d+)")
_NUMBER = re.compile(r"[-+]?(\d|INF|[QS]NAN)")
_TARGET = re.compile(r"[$.][$.\w]+")
_PAIRS = ("DADD", "DMUL", "DFMA", "CS2R")
_MOVES = ("MOV", "UMOV", "R2UR", "IMAD.MOV", "IMAD.U32")


class Instruction(NamedTuple):
    number: int
    line: int
    name: str
    modifiers: list[str]
    operands: list[str]
    """The result first. The two halves of a packed constant are one operand, as in `1,1`."""
    is_guarded: bool

    @property
    def sources(self) -> list[str]:
        return self.operands[1:]

    @property
    def is_constant(self) -> bool:
        """It only puts a constant in a register, for which the assembler also uses `HFMA2`."""
        if self.name == "HFMA2":
            return self.sources[:2] == ["-RZ", "RZ"]
        return self.is_move and is_constant(self.sources[-1])

    @property
    def is_of_pairs(self) -> bool:
        """It packs two halves, or works on both."""
        if self.name == "PRMT":
            return self.sources[1] == "0x5410"
        return self.name in ("HADD2", "HMUL2", "HFMA2") and not all(
            x.endswith(("H0_H0", "H1_H1")) or is_constant(x) for x in self.sources
        )

    @property
    def is_move(self) -> bool:
        named = self.name in _MOVES or ".".join([self.name, *self.modifiers[:1]]) in _MOVES
        return named and all(x == "RZ" for x in self.sources[:-1])


def is_constant(operand: str) -> bool:
    return operand.strip("-|").partition(".")[0] in ("RZ", "URZ") or bool(_NUMBER.match(operand))


def _operands(name: str, modifiers: list[str], text: str) -> list[str]:
    operands: list[str] = []
    is_packed = name.startswith("H") and "F32" not in modifiers
    for operand in text.replace(".reuse", "").replace(" ", "").split(","):
        if (
            is_packed
            and operands
            and "," not in operands[-1]
            and all(map(_NUMBER.match, (operands[-1], operand)))
        ):
            operands[-1] += f",{operand}"
        else:
            operands.append(operand)
    return operands


def _written(instruction: Instruction) -> Iterator[str]:
    name, modifiers, operands = instruction.name, instruction.modifiers, instruction.operands
    after_predicate = operands[0].startswith("P") and name in ("SHFL", "ATOM", "ATOMG", "LOP3")
    if not (found := _REGISTER.fullmatch(operands[after_predicate])):
        return
    count = 1
    if name.endswith("GMMA"):
        count = int(modifiers[0].split("x")[1]) // (4 if "F16" in modifiers else 2)
    elif name.endswith("MMA"):
        count = 2 if "F16" in modifiers else 4
    elif "128" in modifiers or (name == "LDSM" and "4" in modifiers):
        count = 4
    elif (
        name in _PAIRS
        or {"64", "WIDE"} & {*modifiers}
        or (name == "LDSM" and "2" in modifiers)
        or (name in ("F2F", "I2F", "FRND") and modifiers[:1] == ["F64"])
    ):
        count = 2
    yield from (f"{found[1]}{int(found[2]) + i}" for i in range(count))


class Listing:
    def __init__(self, text: str) -> None:
        self._instructions, self._labels, line = list[Instruction](), dict[str, int](), 0
        self.on_line: dict[int, list[Instruction]] = defaultdict(list)
        for new_line, label, guard, opcode, operands in _ITEM.findall(text):
            if new_line:
                line = int(new_line)
            elif label:
                self._labels[label] = len(self._instructions)
            else:
                name, *modifiers = opcode.split(".")
                found = Instruction(
                    len(self._instructions),
                    line,
                    name,
                    modifiers,
                    _operands(name, modifiers, operands),
                    bool(guard),
                )
                self._instructions.append(found)
                self.on_line[line].append(found)

    @cached_property
    def signed_selections(self) -> list[tuple[Instruction, str]]:
        """Each selection with an operand whose sign it changes."""
        selections = (x for x in self._instructions if x.name == "FSEL")
        signed = ((x, operand) for x in selections for operand in x.sources[:2] if operand[0] in "-|")
        return [(x, operand) for x, operand in signed if not is_constant(operand)]

    @cached_property
    def _reaching(self) -> Reaching:
        """A subroutine of the assembler's own, such as a division's, is taken to return what it got."""
        effects, returns = [], list[int]()
        for x in self._instructions:
            named = _TARGET.findall(",".join(x.operands)) if x.name in ("BRA", "BRX", "CALL") else []
            targets = [
                self._labels[name] for name in named if name in self._labels and "__internal" not in name
            ]
            returns += [x.number + 1] if x.name == "CALL" and targets else []
            goes_on = x.name not in ("BRA", "EXIT", "RET") or (x.name == "BRA" and len(x.operands) > 1)
            effects.append(
                Effect([*_written(x)], x.is_guarded, returns if x.name == "RET" else targets, goes_on)
            )
        return Reaching(effects)

    def writers(self, instruction: Instruction, operand: str) -> list[Instruction]:
        """Those that may have computed an operand, whatever moves lie between."""
        found, seen, pending = [], set[int](), [(instruction.number, operand)]
        while pending:
            reader, operand = pending.pop()
            register = _REGISTER.match(operand)
            for number in self._reaching.writers(register[1] + register[2], reader) if register else ():
                if number not in seen:
                    seen.add(number)
                    writer = self._instructions[number]
                    if writer.is_move and _REGISTER.match(writer.sources[-1]):
                        pending.append((number, writer.sources[-1]))
                    else:
                        found.append(writer)
        return found
