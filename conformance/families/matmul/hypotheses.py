"""All that is tried on a matrix product."""

from collections.abc import Iterator

from zeroulp.conformance.diagnosis.replay import Hypothesis
from zeroulp.conformance.families.matmul.block_faults import block_faults
from zeroulp.conformance.families.matmul.epilogue_faults import epilogue_faults, legal_epilogues
from zeroulp.conformance.families.matmul.format_faults import format_faults
from zeroulp.conformance.families.matmul.launch_faults import launch_faults
from zeroulp.conformance.families.matmul.operand_faults import k_faults, order_faults
from zeroulp.conformance.families.matmul.scale_faults import scale_faults
from zeroulp.conformance.families.matmul.settings import legal_settings
from zeroulp.conformance.families.matmul.split_faults import split_faults
from zeroulp.conformance.families.matmul.storage_faults import storage_faults
from zeroulp.conformance.families.matmul.subject import Multiplying
from zeroulp.conformance.families.matmul.weight_faults import weight_faults


def hypotheses(subject: Multiplying) -> Iterator[Hypothesis]:
    if not (subject.k or "partials" in subject.tensors):
        return
    of_values = [weight_faults, scale_faults, launch_faults, format_faults]
    of_operands = [*of_values, k_faults, order_faults, storage_faults] if subject.k else []
    of_sums = [split_faults, *([block_faults] if subject.steps.scales_chains else []), epilogue_faults]
    # In a kernel that is built round a reduction over splits, a piece of K that is missing is a split.
    faults = [*of_sums, *of_operands] if subject.steps.from_zero else [*of_operands, *of_sums]
    for listed in (legal_settings, legal_epilogues, *faults):
        yield from listed(subject)
