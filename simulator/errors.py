"""The errors that the oracle raises for bad input, and for a simulated kernel that breaks a rule."""

from typing import Literal

KernelErrorKind = Literal["out_of_bounds", "misaligned", "uninitialised", "race", "deadlock", "assertion"]


class InputError(ValueError):
    """An argument, tensor or file cannot be used. The message names the cause and the fix."""


class AmbiguityError(InputError):
    """Tensors can be read in several ways, and the message names the setting that says which."""


class ToolUnavailable(RuntimeError):
    """This machine cannot simulate a kernel. The message says what is missing and how to get it."""


class KernelError(RuntimeError):
    """A simulated kernel broke a rule. The message names the threads and the source lines."""

    def __init__(self, kind: KernelErrorKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[1])
