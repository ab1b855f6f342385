"""`verify`: is this kernel right?"""

from collections.abc import Callable
from functools import partial
from typing import Any

from zeroulp.api import MismatchError
from zeroulp.conformance.inspecting.listeners import Describe, current_listener
from zeroulp.conformance.inspecting.of_verify import VerifyCall, of_error
from zeroulp.conformance.inspecting.settings import default_folder, shown
from zeroulp.conformance.results import Document
from zeroulp.conformance.verifying.judge import judge
from zeroulp.conformance.verifying.runs import Trial
from zeroulp.conformance.verifying.verdict import Verdict
from zeroulp.reports.folder import ReportFolder
from zeroulp.reports.text import printable
from zeroulp.simulator.errors import InputError, KernelError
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
    `KernelError` if the kernel breaks a rule. Each names the page that shows the failure.
    """
    __tracebackhide__ = True
    try:
        verdict, describe = _judged(kernel, reference, inputs)
    except Exception as error:
        if not isinstance(error, KernelError) and (listener := current_listener()):
            listener.take_error(of_error(kernel, error))
        raise
    if verdict.status != "right":
        raise _failure(verdict, describe)
    _report(describe, None)
    return verdict


def _judged(
    kernel: Callable[..., Any], reference: Callable[..., Any], inputs: dict[str, Any]
) -> tuple[Verdict, Describe]:
    __tracebackhide__ = True
    for name, function in (("kernel", kernel), ("reference", reference)):
        if not callable(function) or hasattr(function, "warmup") or hasattr(function, "variable"):
            raise InputError(
                f"the {name} is a {type(function).__name__}; give a function that takes the inputs by name, "
                "and returns the outputs"
            )
    trial = Trial(kernel, inputs)
    expected, call = trial.expected(reference), VerifyCall(trial, kernel)
    try:
        verdict, outputs = judge(trial, expected)
    except KernelError as error:
        _report(partial(call.of_broken_rule, str(error)), error)
        raise
    verdict = call.with_storers(verdict, outputs)
    return verdict, partial(call.of_verdict, verdict, outputs)


def _failure(verdict: Verdict, describe: Describe) -> AssertionError:
    kind = MismatchError if verdict.status == "wrong" else Undecided
    _report(describe, error := kind(verdict.summary(), verdict.as_dict()))
    return error


def _report(describe: Describe, error: BaseException | None) -> None:
    """Hand a call to whoever writes the report. A failure's message then says where that is."""
    try:
        listener = current_listener()
        line = listener.take(describe, error) if listener else _write_page(describe) if error else None
    except Exception as failure:  # the verdict still stands
        line = f"no report: {str(failure).replace('give --out another folder', 'move it')}"
    if error and line:
        error.args = (*error.args[:-1], f"{error}\n{printable(line)}")


def _write_page(describe: Describe) -> str | None:
    if not (parent := default_folder()):
        return None
    folder = ReportFolder(parent.absolute() / "verify")
    return f"report: {shown(folder.write(Document(results=[describe(True)])))}"
