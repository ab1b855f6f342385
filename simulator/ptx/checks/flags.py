"""Whether a kernel may use shared memory for flags, on which its warps wait or decide."""

from collections import defaultdict
from collections.abc import Sequence

from zeroulp.simulator.ptx.registers import written
from zeroulp.simulator.ptx.syntax import Register, Statement


def is_volatile_shared(statement: Statement) -> bool:
    return "volatile" in (parts := statement.parts) and any(x.startswith("shared") for x in parts)


def has_shared_flags(statements: Sequence[Statement]) -> bool:
    """Whether what a strong read may take from there reaches a predicate, or passes through local memory."""
    users: dict[Register, list[Statement]] = defaultdict(list)
    pending: list[Register] = []
    for statement in statements:
        for register in statement.registers:
            users[register].append(statement)
        parts = {*statement.parts}
        if parts & {"atom", "volatile", "relaxed", "acquire"} and "global" not in parts:
            pending += written(statement)
    while pending:
        if (register := pending.pop()).bits == 1:
            return True
        for user in users.pop(register, []):
            if user.parts[0] == "st" and {*user.parts} & {"local", "param"}:
                return True
            pending += written(user)
    return False
