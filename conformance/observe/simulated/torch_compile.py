"""`torch.compile` inside the block: a compiled function runs as it is written, with a warning.

Given CPU tensors, Inductor would write C++ in place of the kernels that a GPU runs.
"""

import functools
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch

from zeroulp.conformance.observe.simulated.patches import SharedPatches, patched
from zeroulp.conformance.observe.simulated.session import UncertainBitsWarning

_DYNAMO = "torch._dynamo.eval_frame"
_WARNING = (
    "torch.compile is off inside simulate(): the function's Triton kernels are simulated, but its PyTorch "
    "operations run as CPU code, and not as the kernels that Inductor would write."
)


@contextmanager
def _running_eagerly() -> Iterator[None]:
    dynamo, has_warned = import_module(_DYNAMO), False
    choose_callback = dynamo._callback_from_stance

    def warn_and_choose(callback: Any) -> Any:
        nonlocal has_warned
        if callback and not has_warned:
            warnings.warn(_WARNING, UncertainBitsWarning, stacklevel=3)
            has_warned = True
        return choose_callback(callback)

    with torch.compiler.set_stance("force_eager"), patched(dynamo, "_callback_from_stance", warn_and_choose):
        yield


@contextmanager
def _eagerly_from_first_use() -> Iterator[None]:
    """Importing Dynamo takes seconds, and until then nothing can have been compiled."""
    real, is_waiting = torch.compile, True

    @functools.wraps(real)
    def compile(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_waiting
        if is_waiting:
            is_waiting = False
            stack.enter_context(_running_eagerly())
        return real(*args, **kwargs)

    with ExitStack() as stack, patched(torch, "compile", compile):
        try:
            yield
        finally:
            is_waiting = False


def _patches() -> Iterator[AbstractContextManager[Any]]:
    yield _running_eagerly() if _DYNAMO in sys.modules else _eagerly_from_first_use()


PATCHES = SharedPatches(_patches)
