"""Launching a case of ours twice, on outputs that are poisoned in two ways."""

from collections.abc import Callable

from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.harness import Harness
from zeroulp.conformance.observe.observations import BrokenRule, NoObservation, unrepeatable
from zeroulp.conformance.results import Cause
from zeroulp.simulator.errors import KernelError

POISONS = (0xA5, 0x5A)  # an element that nothing wrote cannot be right under both


def launch_once(case: Case, inputs: Tensors, poison: int = POISONS[0]) -> tuple[Tensors, list[str]]:
    """Run one of our kernels. Gives its outputs, and the names of those that it wrote outside of."""
    harness = Harness(poison)
    try:
        case.launch(harness, inputs)
        return harness.collect()
    except KernelError as error:
        raise BrokenRule(error) from None
    except (RuntimeError, MemoryError) as error:  # CuPy's and CUDA's errors
        raise NoObservation("error", f"the launch failed: {error}") from error


def under_each_poison(launch: Callable[[int], tuple[Tensors, list[str]]]) -> tuple[Tensors, list[Cause]]:
    """The outputs, and what else the launches showed to be wrong."""
    (outputs, damaged), (again, damaged_again) = map(launch, POISONS)
    defects = [
        Cause("guard", f"the kernel wrote outside {name}", proved=True)
        for name in sorted({*damaged, *damaged_again})
    ]
    return outputs, defects + unrepeatable(outputs, again)
