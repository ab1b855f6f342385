"""What the assembler made of the arithmetic that PTX leaves open."""

from collections.abc import Callable
from typing import NamedTuple

from zeroulp.simulator.ptx.linking import Linked


class Disassembly(NamedTuple):
    text: str
    """Of one kernel, from `nvdisasm -c -gp`."""
    doubts: tuple[str, ...] = ()


def apply_decisions(linked: Linked, disassemble: Callable[[], Disassembly]) -> list[str]:
    """Rewrite the statements as the machine code has them. Gives the doubts, each as a sentence."""
    return []
