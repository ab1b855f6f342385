"""`verify`: is this kernel right?"""

from collections.abc import Callable
from typing import Any

from zeroulp.api import MismatchError
from zeroulp.conformance.verifying.judge import judge
from zeroulp.conformance.verifying.runs import Trial
from zeroulp.conformance.verifying.verdict import Verdict
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode


class Undecided(AssertionError):
    """`verify` cannot tell, and says why. That is no pass. `result` has the verdict's fields."""

    def __init__(self, message: str, result: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.result = result or {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.result)


@in_default_mode
def verify(kernel: Callable[..., Any], reference: Callable[..., Any], /, **inputs: Any) -> Verdict:
    """Run a kernel on the CPU with a float64 shadow beside each float, and hold the shadows to a reference.

    Both are called with copies of the inputs, by name, and give a tensor, a tuple or a dict. The reference
    gets floats as float64. Raises `MismatchError` if the kernel is wrong, `Undecided` if it cannot tell, and
    `KernelError` if the kernel breaks a rule.
    """
    __tracebackhide__ = True
    for name, function in (("kernel", kernel), ("reference", reference)):
        if not callable(function) or hasattr(function, "warmup") or hasattr(function, "variable"):
            raise InputError(
                f"the {name} is a {type(function).__name__}; give a function that takes the inputs by name, "
                "and returns the outputs"
            )
    trial = Trial(kernel, inputs)
    verdict, _ = judge(trial, trial.expected(reference))
    if verdict.status != "right":
        kind = MismatchError if verdict.status == "wrong" else Undecided
        raise kind(verdict.summary(), verdict.as_dict())
    return verdict
