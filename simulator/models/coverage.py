"""The architectures on which each model holds, and why. One of ours with no row here is Hopper's alone."""

from collections.abc import Callable, Mapping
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


_ALL = tuple(ARCHITECTURES)
_BY_ROW = Coverage(_ALL, "each row of the architectures has its own evidence")
_TABLES = "the tables of the special function unit are measured on H100 only"
_SILU = (("gated_silu", True),)

_COVERAGE = {
    "mma": _BY_ROW,
    "gemm": _BY_ROW,
    "mx_gemm": Coverage(
        ("blackwell", "blackwell_rtx"), "from the literature only; no other has block scales"
    ),
    "convert": Coverage(_ALL, "the roundings are those that PTX defines, measured on H100"),
    "lmdeploy_epilogue": Coverage(_ALL, f"IEEE arithmetic but for gated_silu: {_TABLES}", _SILU),
    "lmdeploy_gemm": Coverage(
        ("ampere", "ada", "hopper", "blackwell", "blackwell_rtx"),
        f"chains of mma.m16n8k16, captured on Hopper; for gated_silu, {_TABLES}",
        _SILU,
    ),
    "sglang_gemm_int8": Coverage(
        ("turing", "ampere", "ada", "hopper"),
        "exact sums and IEEE arithmetic, captured on Hopper, which alone has the variant sm90",
        (("variant", "sm90"),),
    ),
    "lmdeploy_gemm_fp8": Coverage(("hopper",), "the kernel exists only for Hopper"),
    **dict.fromkeys(
        ("sfu", "lmdeploy_quantize_fp8", "lmdeploy_quantize_kv", "lmdeploy_decode_attention"),
        Coverage(("hopper",), _TABLES),
    ),
}
_HOPPER_ALONE = Coverage(
    ("hopper",), "its recipe is measured on Hopper only, and other GPUs get other kernels"
)
_THEIRS = Coverage(_ALL, "a user's model, which answers for its own evidence")


def coverage_of(function: Callable[..., Any]) -> Coverage:
    """By the module that holds the model."""
    package, _, module = function.__module__.rpartition(".")
    return _COVERAGE.get(module, _HOPPER_ALONE) if package == __package__ else _THEIRS
