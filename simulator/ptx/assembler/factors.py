"""The two factors of a product, as they were when it was made, at a later statement that uses it."""

from zeroulp.simulator.ptx.assembler.evidence import ONES, Arithmetic, Evidence, Origin, immediate
from zeroulp.simulator.ptx.forms import TYPES
from zeroulp.simulator.ptx.syntax import Group, Immediate, Operand, Register, Statement


def is_product(maker: Arithmetic | None, user: Arithmetic) -> bool:
    """Whether it ends in a multiplication that the assembler may join to the other instruction."""
    if maker is None or (maker.type, maker.ftz) != (user.type, user.ftz):
        return False
    if maker.is_approximate:
        return maker.name == "div" or (maker.name == "rcp" and not maker.ftz)
    return maker.name == "mul" and maker.modifiers <= {"ftz"}


class Factors:
    """Where they might be overwritten, each register on the way gets two companions that carry them along."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._carried = evidence, set[tuple[int, Register]]()

    def of(self, operand: Operand, index: int, *, negated: bool = False) -> tuple[Operand, Operand]:
        """A value that is no product on some path is itself times 1 there."""
        evidence, user = self._evidence, self._evidence.arithmetic[index]
        origin = evidence.origin(operand, index)
        evidence.joined[index] = [x for x in origin.makers if is_product(evidence.arithmetic.get(x), user)]
        if self._are_at_hand(origin, index):
            a, b = evidence.statements[origin.makers[0]].operands[1:]
            negated ^= sum(source[1] for x in origin.passed_by if (source := evidence.passed_on(x))) % 2 == 1
        else:
            self._carry(operand, index, user)
            a, b = self._companions(operand, user)
        return self.negative(a, index) if negated else a, b

    def _are_at_hand(self, origin: Origin, index: int) -> bool:
        """Whether one multiplication leads straight here, and its operands are not written on the way."""
        evidence, (maker, *others), reaching = self._evidence, origin.makers, self._evidence.flow.reaching
        if (
            others
            or evidence.arithmetic[maker].name != "mul"
            or reaching.block_of(maker) != reaching.block_of(index)
        ):
            return False
        is_straight = all(
            maker <= x < index and not evidence.statements[x].guard for x in (maker, *origin.passed_by)
        )
        return is_straight and not any(
            reaching.is_written(x.name, maker, index) for x in evidence.flow.read(maker)
        )

    def negative(self, operand: Operand, index: int) -> Register:
        evidence, type = self._evidence, self._evidence.arithmetic[index].type
        result = Register(f"negative:{index}:{len(evidence.before[index])}", TYPES[type].bits)
        evidence.before[index].append(evidence.like(index, f"neg.{type}", result, operand))
        return result

    @staticmethod
    def _companions(operand: Operand, user: Arithmetic) -> tuple[Register, Register]:
        assert isinstance(operand, Register)
        first, second = (
            Register(f"{side}{user.ftz}.{user.type}:{operand.name}", operand.bits) for side in "ab"
        )
        return first, second

    def _carry(self, operand: Operand, index: int, user: Arithmetic) -> None:
        evidence, pending = self._evidence, [(operand, index)]
        move = f"mov.{user.type if user.type in ('f32', 'f64') else f'b{TYPES[user.type].bits}'}"
        while pending:
            register, reader = pending.pop()
            a, b = self._companions(register, user)
            for writer in evidence.flow.writers(register, reader):
                if (writer, a) in self._carried:
                    continue
                self._carried.add((writer, a))
                source, before = evidence.passed_on(writer), evidence.before[writer]
                if source and evidence.flow.writers(source[0], writer):
                    x, y = self._companions(source[0], user)
                    before.append(evidence.like(writer, f"neg.{user.type}" if source[1] else move, a, x))
                    before.append(evidence.like(writer, move, b, y))
                    pending.append((source[0], writer))
                elif is_product(evidence.arithmetic.get(writer), user):
                    before += self._at_product(writer, move, a, b)
                else:
                    one = Immediate(
                        ONES[user.type], TYPES[user.type].bits if user.type in ("f32", "f64") else 0
                    )
                    evidence.after[writer] += [
                        evidence.like(writer, move, *x) for x in ((a, register), (b, one))
                    ]

    def _at_product(self, index: int, move: str, a: Register, b: Register) -> list[Statement]:
        evidence = self._evidence
        own, sources = evidence.arithmetic[index], evidence.statements[index].operands[1:]
        if own.name == "mul":
            return [evidence.like(index, move, *pair) for pair in zip((a, b), sources, strict=True)]
        kind = "approx" if own.name == "div" and "approx" in own.modifiers else "full"
        sources = (immediate(1), *sources)[-2:]  # `rcp.approx` takes the steps of `div.full`
        return [evidence.like(index, f"div.factors.{kind}{own.ftz}.f32", Group((a, b)), *sources)]
