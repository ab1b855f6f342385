"""Which statements give a register its values, and which use them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from zeroulp.simulator.ptx.forms import FLOATS, TYPES
from zeroulp.simulator.ptx.registers import written
from zeroulp.simulator.ptx.syntax import LABEL, Register, Special, Statement, leaves

_FROM_ELSEWHERE = ("ld", "ldu", "ldmatrix", "atom", "shfl", "vote", "redux", "match", "mma", "wgmma")
_MOST_DECIDERS = 48


def last_type(statement: Statement) -> str:
    """That of its sources, for all but matrix instructions."""
    return next((part for part in reversed(statement.parts) if part in TYPES), "")


def sources(statement: Statement) -> list[Register]:
    operands = statement.operands[bool(written(statement)) :]
    return [x for operand in operands for x in leaves(operand) if isinstance(x, Register)]


def only_moves(statement: Statement) -> bool:
    return statement.parts[0] in ("mov", "selp")


def computes_floats(statement: Statement) -> bool:
    return last_type(statement) in FLOATS and statement.parts[0] not in ("mov", "selp", "ld", "st")


def _brings_in_data(statement: Statement) -> bool:
    """A table at a constant address, or a thread's own stack, brings in none."""
    name, *modifiers = statement.parts
    is_table = name == "ld" and ("local" in modifiers or "nc" in modifiers)
    has_special = any(isinstance(x, Special) for operand in statement.operands for x in leaves(operand))
    return has_special or (name in _FROM_ELSEWHERE and not is_table)


def deciders(statements: Sequence[Statement]) -> dict[int, tuple[Register, ...]]:
    """For each statement, the registers that alone decide its result, the nearest first. Loops aside."""
    of_register: dict[Register, tuple[Register, ...]] = {}
    found = {}
    for number, statement in enumerate(statements):
        varying = [of_register[x] for x in sources(statement) if x in of_register]
        is_new = _brings_in_data(statement)
        found[number] = () if is_new else common(varying)
        for target in written(statement) if varying or is_new else ():
            earlier = [of_register[target][1:]] if target in of_register else []
            of_register[target] = (target, *common([found[number], *earlier]))[:_MOST_DECIDERS]
    return found


def blocks_in_order(statements: Sequence[Statement]) -> list[range]:
    """Its basic blocks, each after all that lead to it, loops aside. A compiler lays them out otherwise."""
    is_jump = [x.parts[0] in ("bra", "brx", "ret", "exit", "trap") for x in statements]
    starts = [i for i, x in enumerate(statements) if i == 0 or x.opcode == LABEL or is_jump[i - 1]]
    blocks = {start: range(start, end) for start, end in pairwise([*starts, len(statements)])}
    labels = {statements[i].operands[0]: i for i in starts if statements[i].opcode == LABEL}

    def successors(start: int) -> Iterator[int]:
        """The later first, so that what is in order stays so."""
        end = blocks[start].stop
        last = statements[end - 1]
        named = [x for operand in last.operands for x in leaves(operand)] if is_jump[end - 1] else []
        goes_on = end in blocks and (last.guard or not is_jump[end - 1])
        found = [*(labels[x] for x in named if x in labels), *([end] if goes_on else [])]
        return iter(sorted(found, reverse=True))

    seen, path, finished = {0}, [(x, successors(x)) for x in starts[:1]], []
    while path:
        if (following := next((x for x in path[-1][1] if x not in seen), None)) is None:
            finished.append(path.pop()[0])
        else:
            seen.add(following)
            path.append((following, successors(following)))
    return [blocks[x] for x in (*reversed(finished), *(x for x in starts if x not in seen))]


def common(lists: Sequence[tuple[Register, ...]]) -> tuple[Register, ...]:
    return tuple(x for x in lists[0] if all(x in other for other in lists[1:])) if lists else ()


class Dataflow:
    """By the statements' numbers, and without regard to their order."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self.statements = statements
        self.makers: dict[Register, list[int]] = defaultdict(list)
        self.users: dict[Register, list[int]] = defaultdict(list)
        for number, statement in enumerate(statements):
            for register in written(statement):
                self.makers[register].append(number)
            for register in sources(statement):
                self.users[register].append(number)

    def between(self, register: Register, last: int) -> set[int]:
        """The statements on the ways from a register's value to a statement's first operand."""
        before, queue = set[int](), [self.statements[last].operands[0]]
        for source in queue:
            for maker in self.makers[source] if isinstance(source, Register) and source != register else ():
                if maker not in before:
                    before.add(maker)
                    queue += sources(self.statements[maker])
        reached, found = [register], set[int]()
        for source in reached:
            for number in before.intersection(self.users[source]) - found:
                found.add(number)
                reached += written(self.statements[number])
        return found

    def float_type_of(self, register: Register, depth: int = 4) -> str | None:
        """As which arithmetic takes it, perhaps after some moves."""
        for user in (self.statements[number] for number in self.users[register][:8]):
            found = last_type(user) if computes_floats(user) else None
            if only_moves(user) and depth:
                found = next(filter(None, (self.float_type_of(x, depth - 1) for x in written(user))), None)
            if found:
                return found.removesuffix("x2") + ("x2" if register.bits == 32 and "16" in found else "")
        return None
