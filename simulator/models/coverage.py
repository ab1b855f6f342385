"""The architectures on which a model holds, and why."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zeroulp.simulator.architectures import ARCHITECTURES, get_architecture
from zeroulp.simulator.errors import InputError


@dataclass(frozen=True)
class Coverage:
    archs: tuple[str, ...]
    evidence: str
    hopper_only: tuple[tuple[str, Any], ...] = ()
    """Values of parameters that hold on no other."""

    def check(self, params: Mapping[str, Any]) -> None:
        arch = get_architecture(params["arch"])
        if arch not in self.archs:
            raise InputError(
                f"this kernel is not modelled on {arch} ({self.evidence}); use {' or '.join(self.archs)}"
            )
        for name, value in self.hopper_only:
            if arch != "hopper" and params.get(name) == value:
                raise InputError(f"{name}={value} is not modelled on {arch} ({self.evidence}); use hopper")


ALL = tuple(ARCHITECTURES)
SFU_TABLES = "the tables of the special function unit are measured on H100 only"

EVERY_TENSOR_CORE = Coverage(ALL, "each row of the architectures has its own evidence")
HOPPERS_SFU = Coverage(("hopper",), SFU_TABLES)
HOPPERS_LIBRARY = Coverage(
    ("hopper",), "its recipe is measured on Hopper only, and other GPUs get other kernels"
)
USERS_OWN = Coverage(ALL, "a user's model, which answers for its own evidence")
