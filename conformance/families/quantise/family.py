"""The families whose models take one tensor: quantisers, conversions and special functions."""

from zeroulp.conformance.families.family import Family
from zeroulp.conformance.families.quantise.faults import (
    conversion_faults,
    fp8_faults,
    general_faults,
    kv_faults,
)
from zeroulp.conformance.families.quantise.hard_cases import hard_cases, tiled_cases
from zeroulp.conformance.families.quantise.search import readings, search_spaces
from zeroulp.conformance.families.quantise.subject import Conversion, GeneralQuantising, Quantising

QUANTISE = Family(
    GeneralQuantising,
    general_faults,
    search_spaces=search_spaces,
    readings=readings,
    hard_cases=hard_cases,
)
QUANTISE_FP8 = Family(Quantising, fp8_faults, core_parameters=("arch",), hard_cases=tiled_cases)
QUANTISE_KV = Family(Quantising, kv_faults, core_parameters=("arch",))
CONVERSION = Family(Conversion, conversion_faults, core_parameters=("arch",))
ELEMENTWISE = Family(core_parameters=("arch",))
