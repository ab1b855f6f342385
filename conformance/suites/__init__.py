"""The suites. Each is one module whose `cases()` lists what is run on one kernel."""

from zeroulp.conformance.cases import Case
from zeroulp.conformance.suites import gemm_fp8, instructions, layouts

SUITES = (gemm_fp8, instructions, layouts)


def all_cases() -> list[Case]:
    return [case for suite in SUITES for case in suite.cases()]
