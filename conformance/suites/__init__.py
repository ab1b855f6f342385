"""The suites. Each is one module whose `cases()` lists what is run on one kernel."""

from zeroulp.conformance.observe.cases import Case
from zeroulp.conformance.suites import (
    attention,
    gemm_fp8,
    gemm_int8,
    gpu_oracle,
    instructions,
    layouts,
    libraries,
    mma,
    quantize_fp8,
    quantize_mx,
    sfu,
    split_k,
    steps,
)

SUITES = (
    gemm_fp8,
    split_k,
    gemm_int8,
    quantize_fp8,
    quantize_mx,
    attention,
    instructions,
    sfu,
    layouts,
    mma,
    steps,
    gpu_oracle,
    libraries,
)


def all_cases() -> list[Case]:
    return [case for suite in SUITES for case in suite.cases()]
