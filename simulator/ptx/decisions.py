"""What the assembler made of the arithmetic that PTX leaves open."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from zeroulp.simulator.ptx.assembler.departures import doubt_departures
from zeroulp.simulator.ptx.assembler.evidence import Evidence
from zeroulp.simulator.ptx.assembler.factors import Factors
from zeroulp.simulator.ptx.assembler.folding import fold_constants
from zeroulp.simulator.ptx.assembler.fusions import doubt_moved_flushes, fuse_additions, fuse_scalings
from zeroulp.simulator.ptx.assembler.passing import with_arguments_in_registers
from zeroulp.simulator.ptx.assembler.payloads import keep_payloads, order_operands
from zeroulp.simulator.ptx.instructions.doubts import REASONS
from zeroulp.simulator.ptx.linking import Linked
from zeroulp.simulator.ptx.syntax import Statement

_MAX_DOUBTS = 10


class Disassembly(NamedTuple):
    text: str
    """Of one kernel, from `nvdisasm -c -gp`."""
    doubts: tuple[str, ...] = ()


def apply_decisions(linked: Linked, disassemble: Callable[[], Disassembly]) -> list[str]:
    """Rewrite the statements as the machine code has them. Gives the doubts, each as a sentence."""
    doubts: list[str] = []

    def listing() -> str:
        text, own_doubts = disassemble()
        doubts.extend(own_doubts)
        return text

    evidence = Evidence([*with_arguments_in_registers(linked)], listing)
    doubt_departures(evidence)
    if evidence.arithmetic:
        factors = Factors(evidence)
        fold_constants(evidence)
        fuse_scalings(evidence, factors)
        fuse_additions(evidence, factors)
        doubt_moved_flushes(evidence)
        keep_payloads(evidence)
        order_operands(evidence, factors)
        linked.statements = _rewritten(evidence)
    return doubts + _sentences(linked, evidence)


def _rewritten(evidence: Evidence) -> list[Statement]:
    """Without the products that nothing reads any more."""
    rows = [
        [
            *evidence.before.get(index, ()),
            evidence.instead.get(index, statement),
            *evidence.after.get(index, ()),
        ]
        for index, statement in enumerate(evidence.statements)
    ]
    mentions = Counter(x.name for row in rows for statement in row for x in statement.registers)
    for index in {x for products in evidence.joined.values() for x in products}:
        if mentions[evidence.flow.results[index][0].name] == 1:
            del rows[index][len(evidence.before.get(index, ()))]
    return [statement for row in rows for statement in row]


def doubts_of_values(linked: Linked, lines: Sequence[int]) -> tuple[str, ...]:
    """Those that a launch's own values raised, from its `doubted_lines`."""
    sentences = []
    for line, reason in zip(lines, REASONS, strict=True):
        if line:
            on_line = (x for x in reversed(linked.statements) if x.line == line)
            statement = min(on_line, key=lambda x: x.parts[0] == "doubt")
            sentences.append(_sentence(linked, statement, reason))
    return tuple(sentences)


def _sentence(linked: Linked, statement: Statement, reason: str) -> str:
    return f"What the assembler did is in doubt at {linked.module.place(statement)}: {reason}."


def _sentences(linked: Linked, evidence: Evidence) -> list[str]:
    """One for each reason and line of source."""
    first: dict[object, str] = {}
    for index, reason in sorted(evidence.doubts.items()):
        statement = evidence.statements[index]
        first.setdefault((statement.source or statement.line, reason), _sentence(linked, statement, reason))
    sentences = [*first.values()]
    if len(sentences) > _MAX_DOUBTS:
        sentences[_MAX_DOUBTS:] = [f"It is in doubt at {len(sentences) - _MAX_DOUBTS} more lines."]
    return sentences
