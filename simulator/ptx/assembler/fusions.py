"""Products that the assembler joined to an addition, or to a multiplication by a power of two."""

from collections import defaultdict
from collections.abc import Iterator

from zeroulp.simulator.ptx.assembler.evidence import Arithmetic, Evidence, Origin, float32, immediate
from zeroulp.simulator.ptx.assembler.factors import Factors, is_product
from zeroulp.simulator.ptx.assembler.listing import Instruction, is_constant
from zeroulp.simulator.ptx.syntax import Operand

_UNITS = ("1", "-1", "1,1", "-1,-1")
_SCALES = {"D8": 0.125, "D4": 0.25, "D2": 0.5, "M2": 2.0, "M4": 4.0, "M8": 8.0}
_SPILLS = ("LDL", "LDS")


def _is_fused(instruction: Instruction) -> bool:
    """A multiply-add with a factor of 1 is how the machine code may spell an addition."""
    return "FMA" in instruction.name and not any(x in _UNITS for x in instruction.sources[:2])


class _Side:
    """One operand of an addition."""

    def __init__(self, evidence: Evidence, index: int, operand: Operand) -> None:
        own, self._evidence = evidence.arithmetic[index], evidence
        self.origin = evidence.origin(operand, index)
        made = [x for x in self.origin.makers if is_product(evidence.arithmetic.get(x), own)]
        self.products = [x for x in made if x not in evidence.constants or x in evidence.late_constants]
        self._multiplying = own.machine("MUL"), own.machine("FMA")

    @property
    def has_multiplication(self) -> bool:
        """Whether the machine code rounds any of its products. A division has further, guarded ones."""
        found = (x for product in self.products for x in self._evidence.code(product, *self._multiplying))
        return any(x.sources[1] not in ("0.25", "16777216") or not x.is_guarded for x in found)

    def factors_in(self, instruction: Instruction) -> int:
        """How many of a multiply-add's two factors are seen to be those of one of its products."""
        evidence, counts = self._evidence, [0]
        for product in self.products:
            factors = evidence.statements[product].operands[1:]
            for order in (factors, factors[::-1]) if evidence.arithmetic[product].name == "mul" else ():
                pairs = zip(instruction.sources, order, strict=False)
                counts.append(sum(evidence.holds(instruction, x, factor, product) for x, factor in pairs))
        return max(counts)

    def is_rounded_in(self, instruction: Instruction, operands: list[str]) -> bool:
        return any(self._evidence.comes_from(instruction, x, Origin([], self.products)) for x in operands)


def _fused_side(evidence: Evidence, instruction: Instruction, sides: list[_Side]) -> int | None:
    """Which operand's product this multiply-add takes, if that is certain."""
    candidates = [number for number, side in enumerate(sides) if side.products]
    addend = instruction.sources[2]
    is_addend = [evidence.comes_from(instruction, addend, side.origin) for side in sides]
    if is_addend.count(True) == 1:
        candidates = [number for number in candidates if not is_addend[number]]
    elif len(candidates) == 2:
        seen = [side.factors_in(instruction) for side in sides]
        candidates = [number for number in candidates if seen[number] == 2]
        if len(candidates) != 1:
            candidates = [i for i in (0, 1) if seen[i] == max(seen) > 0 and not sides[i].has_multiplication]
    return candidates[0] if len(candidates) == 1 else None


def _likely_side(sides: list[_Side]) -> int | None:
    """A guess, for a doubt: a product that is not seen to be rounded."""
    return next((i for i, side in enumerate(sides) if side.products and not side.has_multiplication), None)


def _may_add_product(evidence: Evidence, instruction: Instruction, side: _Side) -> bool:
    """Whether a plain addition may take one of these products, and not what comes on another path."""
    if len(side.products) == len(side.origin.makers) or side.is_rounded_in(instruction, instruction.sources):
        return True
    writers = [x for operand in instruction.sources for x in evidence.listing.writers(instruction, operand)]
    return any(x.name in _SPILLS or "MUL" in x.name for x in writers) or any(
        is_constant(x) and x not in _UNITS for x in instruction.sources
    )


def _read_addition(evidence: Evidence, index: int, on_its_line: list[Arithmetic]) -> int | None:
    """Gives the operand that is fused, if one is."""
    own = evidence.arithmetic[index]
    sides = [_Side(evidence, index, x) for x in evidence.statements[index].operands[1:]]
    copies = evidence.code(index, own.machine("ADD"), own.machine("FMA"))
    copies = [x for x in copies if not (x.name == "HFMA2" and x.sources[2] == "-RZ")]  # a neighbour's product
    fused, has_product = [x for x in copies if _is_fused(x)], any(side.products for side in sides)
    if not copies and has_product:
        evidence.doubt(index, "an addition of a product has no machine code of its own")
        return _likely_side(sides)
    if not fused:
        return None
    if any(x.name in ("fma", "mad", "div", "rcp", "sqrt") for x in on_its_line):
        evidence.doubt(index, "an addition shares its line of PTX with other multiply-adds")
        return None
    found = [_fused_side(evidence, x, sides) for x in fused]
    number = max(found, key=found.count)
    if number is None or None in found:
        evidence.doubt(index, "it fused an addition with a product that could not be told")
        return _likely_side(sides) if number is None else number
    if len({*found}) > 1 or any(
        _may_add_product(evidence, x, sides[number]) for x in copies if not _is_fused(x)
    ):
        evidence.doubt(index, "it made several copies of an addition, and did not fuse them alike")
    return number


def fuse_additions(evidence: Evidence, factors: Factors) -> None:
    on_line: dict[int, list[Arithmetic]] = defaultdict(list)
    multiplied = set()
    for index, own in evidence.arithmetic.items():
        on_line[evidence.statements[index].line].append(own)
        multiplied |= {own.machine("MUL")} if is_product(own, own) else set()
    for index, own in evidence.arithmetic.items():
        if own.name not in ("add", "sub") or not own.is_open or own.machine("MUL") not in multiplied:
            continue
        statement = evidence.statements[index]
        if (number := _read_addition(evidence, index, on_line[statement.line])) is not None:
            target, *sources = statement.operands
            a, b = factors.of(sources[number], index, negated=own.name == "sub" and number == 1)
            c = sources[1 - number]
            c = factors.negative(c, index) if own.name == "sub" and number == 0 else c
            opcode = ".".join(["fma.rn", *sorted(own.modifiers), own.type])
            evidence.instead[index] = evidence.like(index, opcode, target, a, b, c)


def _scale_of(instruction: Instruction) -> float:
    return next((_SCALES[x] for x in instruction.modifiers if x in _SCALES), 1.0)


def _scaled_products(evidence: Evidence) -> Iterator[tuple[int, Operand, int, float]]:
    """Each multiplication of a product by a scale that `FMUL` has: its operand, that product, the scale."""
    for index, own in evidence.arithmetic.items():
        sources = evidence.statements[index].operands[1:]
        for x, other in (sources, sources[::-1]) if (own.name, own.type) == ("mul", "f32") else ():
            scale = float32(evidence.constant(other, index, "f32") or 0)
            makers = evidence.origin(x, index).makers if abs(scale) in _SCALES.values() else []
            if len(makers) == 1 and is_product(evidence.arithmetic.get(makers[0]), own):
                yield index, x, makers[0], scale


def fuse_scalings(evidence: Evidence, factors: Factors) -> None:
    """`FMUL` can scale its product by 2, 4 or 8, up or down, before it rounds."""
    for index, x, product, scale in _scaled_products(evidence):
        own, statement = evidence.arithmetic[index], evidence.statements[index]
        found = evidence.on_lines([statement.line], ["FMUL"]) or evidence.code(product, "FMUL")
        if scaled := [x for x in found if _scale_of(x) == abs(scale)]:
            evidence.true_lines |= {x.number: statement.line for x in scaled}
            opcode = ".".join(["mul.scaled", *sorted(own.modifiers - {"rn"}), "f32"])
            operands = statement.operands[0], *factors.of(x, index), immediate(scale)
            evidence.instead[index] = evidence.like(index, opcode, *operands)
    products = [i for i, own in evidence.arithmetic.items() if own.type == "f32" and is_product(own, own)]
    for index in products if len(products) > 1 else ():
        found = evidence.on_lines([evidence.statements[index].line], ["FMUL"])
        if any(_scale_of(x) != 1 and x.number not in evidence.true_lines for x in found):
            evidence.doubt(index, "it joined a product to a power of two that could not be told")


def doubt_moved_flushes(evidence: Evidence) -> None:
    """`mul.ftz` by 1 may become a flag of the instruction before, which then flushes its operands too."""
    for index, own in evidence.arithmetic.items():
        if not own.ftz or not (source := evidence.passed_on(index)):
            continue
        for maker in evidence.origin(source[0], index).makers:
            if (earlier := evidence.arithmetic.get(maker)) and not earlier.ftz:
                code = evidence.code(maker, *map(own.machine, ("ADD", "MUL", "FMA")))
                if any("FTZ" in x.modifiers for x in code):
                    evidence.doubt(index, "it moved a flush of subnormals to an earlier instruction")
