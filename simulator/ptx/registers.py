"""Where a warp keeps each register, and which instructions must wait for an accumulator."""

from collections import defaultdict
from collections.abc import Sequence

from zeroulp.simulator.ptx.state import SLOT_BYTES
from zeroulp.simulator.ptx.syntax import LABEL, Address, Immediate, Register, Statement, leaves

_WGMMA = "wgmma.mma_async"
_ENDS_A_RUN = (LABEL, "bra", "brx")
_KEEPS_ITS_FIRST = ("bar", "barrier", "nanosleep", "wgmma", "brx", "pmevent", "setmaxnreg", "watch", "doubt")


def written(statement: Statement) -> list[Register]:
    """The registers that it gives new values, whatever they held."""
    opcode, *modifiers = statement.parts
    if not statement.operands or isinstance(statement.operands[0], Address):
        return []
    if opcode in _KEEPS_ITS_FIRST and "red" not in modifiers:
        return []
    return [x for x in leaves(statement.operands[0]) if isinstance(x, Register)]


def register_offsets(statements: Sequence[Statement]) -> tuple[dict[str, int], int]:
    """Each register's offset, and the bytes of them all.

    Most live within one straight run of instructions. Those share slots, which keeps a warp in the cache.
    """
    runs: dict[str, int] = {}
    last_use: dict[str, int] = {}
    kept, run = set[str](), 0
    for index, statement in enumerate(statements):
        names = [register.name for register in statement.registers]
        fresh = [] if statement.guard else [register.name for register in written(statement)]
        for name in names:
            is_read_first = name not in runs and names.count(name) > fresh.count(name)
            if runs.setdefault(name, run) != run or is_read_first:
                kept.add(name)
            last_use[name] = index
        if statement.opcode.startswith(_WGMMA):  # it writes them later
            kept.update(names)
        run += statement.opcode.startswith(_ENDS_A_RUN)

    offsets: dict[str, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    end = SLOT_BYTES  # the first slot is the guard of instructions that have none
    for index, statement in enumerate(statements):
        sizes = {x.name: -1 if x.bits == 1 else max(x.bits // 32, 1) for x in statement.registers}
        for name, slots in sizes.items():
            if name not in offsets:
                is_new = name in kept or not free[slots]
                offsets[name] = end if is_new else free[slots].pop()
                end += abs(slots) * SLOT_BYTES if is_new else 0
        for name, slots in sizes.items():
            if last_use[name] == index and name not in kept:
                free[slots].append(offsets[name])
    return offsets, end


def with_touches(statements: Sequence[Statement]) -> list[Statement]:
    """With `wgmma.touch` before each use of an accumulator that may be in flight.

    Each list of accumulators is a set with a bit of its own, which its `wgmma` gets as a last operand.
    """
    bits: dict[object, int] = {}
    sets_of: dict[Register, int] = defaultdict(int)
    for statement in statements:
        if statement.opcode.startswith(_WGMMA) and statement.operands:
            bit = bits.setdefault(statement.operands[0], 1 << len(bits) % 63)
            for register in leaves(statement.operands[0]):
                if isinstance(register, Register):
                    sets_of[register] |= bit
    result, settled = [], 0
    for statement in statements if bits else ():
        is_product = statement.opcode.startswith(_WGMMA) and bool(statement.operands)
        # Products complete in order, so one never has to wait for another's accumulators.
        used = statement._replace(operands=statement.operands[1:]) if is_product else statement
        touched = 0
        for register in used.registers:
            touched |= sets_of.get(register, 0)
        if touched & ~settled:
            result.append(Statement("wgmma.touch", (Immediate(touched),), None, *statement[3:]))
        settled = 0 if is_product or statement.opcode == LABEL else settled | touched
        if is_product:
            statement = statement._replace(
                operands=(*statement.operands, Immediate(bits[statement.operands[0]]))
            )
        result.append(statement)
    return result or list(statements)
