"""`zeroulp.simulate`: a session, and the hooks for whichever of PyTorch and Triton is installed."""

import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any, NoReturn

from zeroulp.conformance.observe.simulated.patches import patched
from zeroulp.conformance.observe.simulated.session import Autotune, Session, current_session, opened
from zeroulp.simulator.errors import InputError, ToolUnavailable
from zeroulp.simulator.float_mode import default_mode
from zeroulp.simulator.ptx.toolchain import require_tools

_OLDEST_TRITON, _OLDEST_TORCH = (3, 6), (2, 6)
_HOOKED_IN_TRITON = (
    "runtime.driver._active",
    "runtime.driver._default",
    "runtime._allocation._allocator",
    "runtime.Autotuner._bench",
    "runtime.Autotuner.prune_configs",
    "compiler.CompiledKernel._init_handles",
    "compiler.CompiledKernel.run",
    "knobs.runtime.interpret",
)


@contextmanager
def simulate(*, seed: int = 0, autotune: Autotune = "first", checks: bool = True) -> Iterator[Session]:
    """Run the kernels that the block launches on the CPU, on CPU tensors, with an H100's bits.

    `seed` picks the order of warps and of blocks. An autotuned kernel takes its first configuration that
    fits an H100. `autotune="all"` runs the others too, and warns if their bits differ. Or it maps a kernel's
    name to a configuration: its number, a dict of some of its values, or a `triton.Config`. Without
    `checks`, races and unwritten memory are not looked for.
    """
    __tracebackhide__ = True
    if not isinstance(autotune, Mapping) and autotune not in ("first", "all"):
        raise InputError(
            f'autotune is {autotune!r:.80}, but must be "first", "all" or a dict from kernels\' names to '
            "configurations"
        )
    listed = current_session().inner_launches
    session = Session(seed, autotune, checks=checks, inner_launches=listed)
    require_tools()
    with default_mode():
        hooks = [*_torch_hooks(session), *_triton_hooks(autotune)]
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook)
        if listed is not None:
            stack.callback(listed.extend, session.launches)
        yield stack.enter_context(opened(session))


def _version(library: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", library.__version__)[:2]))


def _torch_hooks(session: Session) -> list[AbstractContextManager[Any]]:
    if not find_spec("torch") or _version(import_module("torch")) < _OLDEST_TORCH:
        return []
    from zeroulp.conformance.observe.simulated import (
        torch_compile,
        torch_cuda,
        torch_placement,
        torch_unwritten,
    )

    return [
        torch_unwritten.refusing_junk(session),
        torch_cuda.PATCHES,
        torch_placement.placement(),
        torch_compile.PATCHES,
    ]


def _triton_hooks(autotune: Autotune) -> list[AbstractContextManager[Any]]:
    if not find_spec("triton"):
        return []
    triton = import_module("triton")
    if _version(triton) < _OLDEST_TRITON:
        return [_refusing_launches(triton, "is too old")]
    try:
        attrgetter(*_HOOKED_IN_TRITON)(triton)
        from zeroulp.conformance.observe.simulated import triton_driver, triton_tuning
    except (AttributeError, ImportError) as error:
        return [_refusing_launches(triton, f"has changed ({error})")]
    return [triton_driver.PATCHES, triton_tuning.tuning(autotune)]


def _refusing_launches(triton: Any, reason: str) -> AbstractContextManager[None]:
    """The block still serves CUDA kernels."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise ToolUnavailable(
            f"Triton {triton.__version__} {reason}, so its kernels cannot be simulated; "
            "install a version that docs/simulate.md names, such as 3.6"
        )

    return patched(triton.KernelInterface, "__getitem__", refuse)
