"""What each GPU's tensor cores do, as data."""

from dataclasses import dataclass
from typing import Literal

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name


@dataclass(frozen=True)
class TensorCore:
    """One step of a matrix instruction with a float32 accumulator."""

    operands: tuple[str, ...]
    """The formats that A and B may have, in any mix."""
    products: int
    aligned_bits: int
    """Fraction bits that each term keeps below the step's largest exponent."""
    kept_bits: int
    """Fraction bits that the sum keeps."""
    floor_exponent: int
    """The least value of that largest exponent."""
    evidence: Literal["measured", "literature"]


ARCHITECTURES = {
    "hopper": (
        TensorCore(("e4m3", "e5m2"), 32, 13, 13, -133, "measured"),
        TensorCore(("f16",), 16, 25, 23, -133, "measured"),
        TensorCore(("bf16",), 16, 25, 23, -133, "measured"),
    ),
}


def check_architecture(arch: str) -> None:
    if arch not in ARCHITECTURES:
        raise InputError(f"arch {arch!r} is not modelled; use {' or '.join(ARCHITECTURES)}")


def tensor_core(a: Array, b: Array, arch: str = "hopper") -> TensorCore:
    """The step with which an architecture multiplies these operands."""
    check_architecture(arch)
    for core in ARCHITECTURES[arch]:
        if type_name(a) in core.operands and type_name(b) in core.operands:
            return core
    choices = ", or ".join("/".join(core.operands) for core in ARCHITECTURES[arch])
    raise InputError(
        f"a is {type_name(a)} and b is {type_name(b)}, but both must be {choices}; "
        "for integer codes, name their formats with a_dtype and b_dtype"
    )
