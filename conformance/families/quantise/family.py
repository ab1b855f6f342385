"""The families whose models take one tensor: quantisers, conversions and special functions."""

from zeroulp.conformance.families.family import Family
from zeroulp.conformance.families.quantise.faults import fp8_faults, kv_faults
from zeroulp.conformance.families.quantise.subject import Conversion, Quantising

QUANTISE_FP8 = Family(Quantising, fp8_faults, core_parameters=("arch",))
QUANTISE_KV = Family(Quantising, kv_faults, core_parameters=("arch",))
CONVERSION = Family(Conversion, core_parameters=("arch",))
ELEMENTWISE = Family(core_parameters=("arch",))
