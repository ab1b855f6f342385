"""Whether the record of an architecture holds on the card at hand."""

from collections.abc import Callable, Iterator

import numpy as np

from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.launching import launch_once
from zeroulp.conformance.suites.steps import FP8_PAIRS, Probe, case_of
from zeroulp.device.machine import Gpu
from zeroulp.simulator.architectures import ARCHITECTURES, CAPABILITIES
from zeroulp.simulator.formats import FORMATS, bits
from zeroulp.simulator.oracles import get_oracle

Launch = Callable[[Case, Tensors], tuple[Tensors, list[str]]]


def probes_of(arch: str) -> Iterator[Probe]:
    """For the `mma.sync` and `wgmma` rows without block scales, in their deepest shape."""
    row_bytes = 16 if arch == "turing" else 32
    for core in ARCHITECTURES[arch]:
        if arch != "volta" and core.instruction != "tcgen05" and not core.kind:
            first = FORMATS[core.operands[0]]
            for a, b in FP8_PAIRS if first.width_bits == 8 else [(first, first)]:
                yield Probe(core.instruction, a, b, core.accumulator, row_bytes // a.dtype.itemsize)


def check_architecture(gpu: Gpu, launch: Launch = launch_once) -> tuple[bool, str]:
    """Run hard steps on the card, and say whether its architecture's tensor cores give the same bits."""
    if (arch := CAPABILITIES.get(gpu.capability)) is None:
        known = ", ".join("{}.{}".format(*capability) for capability in CAPABILITIES)
        return False, "compute capability {}.{} has no record, so no arch models it; there are {}".format(
            *gpu.capability, known
        )
    if not (probes := list(probes_of(arch))):
        return False, f"this card's arch is {arch}, which is not checked: the probes need sm_75 or later"
    total, failures = 0, []
    for probe in probes:
        case = case_of(probe, arch)
        inputs = case.inputs()
        got, want = launch(case, inputs)[0]["out"], case.predict(inputs, get_oracle("numpy"))["out"]
        total += want.size
        if wrong := np.count_nonzero(bits(got) != bits(want)):
            failures.append(f"{probe.name} ({wrong:,} of {want.size:,})")
    if failures:
        return False, f"arch={arch} does not hold here, so do not trust it for: {', '.join(failures)}"
    text = f"arch={arch} holds: all {total:,} hard outputs of {len(probes)} instructions are exact"
    if any(core.kind for core in ARCHITECTURES[arch]):
        text += "; tcgen05, FP4 and block scales are not probed"
    return True, text
