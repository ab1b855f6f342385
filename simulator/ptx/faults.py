"""The rules that a running kernel can break."""

from enum import Enum

from zeroulp.simulator.errors import KernelErrorKind
from zeroulp.simulator.ptx.jit.control import give, when
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import Number, Value
from zeroulp.simulator.ptx.state import Warp


class Rule(Enum):
    """Each has the kind of its error, and its words. Those of no kind mark what is not modelled."""

    GLOBAL_READ = "out_of_bounds", "reads {size} bytes {where}"
    GLOBAL_WRITE = "out_of_bounds", "writes {size} bytes {where}"
    READ_ONLY = "out_of_bounds", "writes {size} bytes {where}, which is read-only"
    SHARED = (
        "out_of_bounds",
        "accesses {size} bytes at byte {shared} of shared memory, which has {shared_size}",
    )
    RANK = "out_of_bounds", "accesses the shared memory of block {address}, but the cluster has {size}"
    EXITED_BLOCK = (
        "out_of_bounds",
        "accesses the shared memory of the block of rank {address}, which has exited "
        "(end the kernel with a cluster barrier)",
    )
    LOCAL = "out_of_bounds", "accesses {size} bytes at byte {address} of its local memory, past its end"
    MISALIGNED = (
        "misaligned",
        "uses an address that is {address} past a multiple of the {size} bytes it needs",
    )
    ODD_SIZE = "misaligned", "copies {address} bytes, but a bulk copy needs a multiple of {size}"
    BARRIER_NUMBER = "out_of_bounds", "uses barrier {address}, but a block has {size}"
    JUMP_INDEX = "out_of_bounds", "jumps to entry {address} of a table of {size}"
    TENSOR_MAP = "out_of_bounds", "uses a tensor map that is not valid; was it written?"
    ASSERTION = "assertion", "fails an assertion: {message}"
    TRAP = "assertion", "traps"
    UNMEASURED_MAP = (
        None,
        "uses a tensor map that is interleaved, rounds to tf32, or is narrower than its swizzle",
    )

    def __init__(self, kind: KernelErrorKind | None, words: str) -> None:
        self.kind, self.words = kind, words


RULES = list(Rule)


@Routine
def _note(warp: Warp, code: Value, lane: Value, address: Value, size: Value) -> None:
    fault = warp.cluster.fault
    fault.code, fault.warp, fault.lane, fault.pc = code, warp.address, lane, warp.pc
    fault.address_used, fault.size_used = address, size


def fail(warp: Warp, rule: Rule, lane: Number, address: Number = 0, size: Number = 0) -> None:
    """Note the fault, and return from the routine."""
    _note(warp, RULES.index(rule), lane, address, size)
    give(-1)


def checked(result: Value) -> Value:
    """The result of a routine, unless it is a fault: then this routine returns too."""
    with when(result < 0):
        give(result)
    return result
