"""What the assembler made of the arithmetic that PTX leaves open."""

from zeroulp.simulator.ptx.linking import Linked


def apply_decisions(linked: Linked, listing: str) -> list[str]:
    """Rewrite the statements as the machine code has them. Gives the doubts, each as a sentence."""
    return []
