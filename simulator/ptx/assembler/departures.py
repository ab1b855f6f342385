"""Pairs of instructions for which ptxas 13.0 has been seen to make code that does not do what PTX says."""

import re
from typing import NamedTuple

from zeroulp.simulator.ptx.assembler.evidence import Evidence


class Departure(NamedTuple):
    user: str
    """A pattern for the opcode."""
    places: tuple[int, ...]
    """Of the user's operands, where the result is 0."""
    maker: str
    """A pattern for the opcode that gives one of those operands."""
    effect: str


_HALF = r"b?f16"
DEPARTURES = [
    Departure(r"sh[lr]\..16", (2,), r"(cnot|neg)\..32", "shift by another register"),
    Departure(r"slct\..*", (3,), r"(abs|ex2)\..*", "take the value for one that is at least 0"),
    Departure(r"(div|rem)\.[us]32", (2,), r"lop3\.(and|or)\.b32", "miss a divisor of 0"),
    Departure(r"sqrt\.r.\..*", (1,), r"set\..*", "repeat the comparison on overwritten registers"),
    Departure(r"(min|max)\..*xorsign.*", (1, 2), r"neg\..*x2", "lose a sign"),
    Departure(rf"cvt\..*\.[us]\d+\.{_HALF}", (1,), rf"cvt.*\.{_HALF}\.{_HALF}", "skip the first conversion"),
    Departure(r"(mul|mad)\.wide\.s16", (1, 2), r"(neg|abs)\.s16", "negate -32768 in 32 bits"),
]
_USERS = re.compile("|".join(x.user for x in DEPARTURES))


def doubt_departures(evidence: Evidence) -> None:
    statements = evidence.statements
    suspects = {opcode for opcode in {x.opcode for x in statements} if _USERS.fullmatch(opcode)}
    for index, statement in enumerate(statements):
        for departure in DEPARTURES if statement.opcode in suspects else ():
            if not re.fullmatch(departure.user, statement.opcode):
                continue
            operands = (x for place, x in enumerate(statement.operands) if place in departure.places)
            for origin in (evidence.origin(x, index) for x in operands):
                for maker in (statements[x].opcode for x in (*origin.passed_by, *origin.makers)):
                    if re.fullmatch(departure.maker, maker):
                        evidence.doubt(index, f"after {maker} it has been seen to {departure.effect}")
