"""The family of matrix products, and that of the separate dot products which test a tensor core."""

from zeroulp.conformance.families.family import Family
from zeroulp.conformance.families.matmul.bound import product_bands
from zeroulp.conformance.families.matmul.hard_cases import hard_cases
from zeroulp.conformance.families.matmul.hypotheses import hypotheses
from zeroulp.conformance.families.matmul.search.cores import CORE_PARAMETERS
from zeroulp.conformance.families.matmul.search.spaces import dot_spaces, product_spaces
from zeroulp.conformance.families.matmul.subject import Multiplying
from zeroulp.simulator.models.matmul import gemm

_DIRTY_LOCKS = "the split-K locks are not back at zero, so the next launch on this workspace will go wrong"

MATMUL = Family(
    Multiplying,
    hypotheses,
    bands=product_bands,
    search_spaces=product_spaces,
    core_parameters=CORE_PARAMETERS,
    hard_cases=hard_cases,
    telltales={"locks": ("semaphore", _DIRTY_LOCKS)},
    general_model=gemm.MODEL,
)
DOT = Family(search_spaces=dot_spaces, core_parameters=CORE_PARAMETERS)
