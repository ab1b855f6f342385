"""The operator families, under the names that models give for theirs."""

from zeroulp.conformance.families.attention.family import DECODE, FLASH
from zeroulp.conformance.families.family import Family
from zeroulp.conformance.families.matmul.family import DOT, MATMUL
from zeroulp.conformance.families.own.family import OWN
from zeroulp.conformance.families.quantise.family import (
    CONVERSION,
    ELEMENTWISE,
    QUANTISE,
    QUANTISE_FP8,
    QUANTISE_KV,
)
from zeroulp.simulator.models.model import Model

_FAMILIES = {
    "matmul": MATMUL,
    "dot": DOT,
    "decode": DECODE,
    "flash": FLASH,
    "quantise": QUANTISE,
    "quantise_fp8": QUANTISE_FP8,
    "quantise_kv": QUANTISE_KV,
    "conversion": CONVERSION,
    "elementwise": ELEMENTWISE,
    None: OWN,
}


def family_of(model: Model | None) -> Family:
    return _FAMILIES[model.family] if model else Family()
