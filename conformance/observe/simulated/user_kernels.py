"""A user's kernel, called by its own launcher on a simulated GPU."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import ClassVar

from zeroulp.conformance.observe.cases import Tensors
from zeroulp.conformance.observe.launching import POISONS
from zeroulp.conformance.observe.observations import BrokenRule, NoObservation, Observation, unrepeatable
from zeroulp.conformance.observe.simulated.block import simulate
from zeroulp.conformance.observe.simulated.gpu import H100, simulated_gpu
from zeroulp.conformance.observe.simulated.watching import watch_simulations
from zeroulp.conformance.observe.user.cases import UserCase
from zeroulp.conformance.results import Source
from zeroulp.simulator.errors import KernelError, ToolUnavailable

_NO_LAUNCH = (
    "the function launched no kernel that can be simulated, so its bits are the CPU's; Triton, "
    "zeroulp.cuda_kernel and cupy.RawKernel can be, but PyTorch's operations and built extensions need a GPU"
)
_M_PERTURB = -6
"""glibc's setting for a byte that fills freed memory. Its complement fills new memory."""


class SimulatedKernel:
    """Launches twice: on fresh inputs, and with another poison and order of warps and blocks."""

    source: ClassVar[Source] = "simulated"

    def observe(self, case: UserCase) -> Observation:
        case.require_file()
        if case.kernel.arrays == "torch" and not find_spec("torch"):
            raise NoObservation(
                "not run", "the kernel takes PyTorch's tensors; install torch, for the CPU alone"
            )
        try:
            with watch_simulations() as watch:
                outputs, again = (_launch(case, seed) for seed in range(2))
        except KernelError as error:
            raise BrokenRule(error) from None
        except ToolUnavailable as error:
            raise NoObservation("not run", str(error)) from None
        if watch.broken_rule:
            raise BrokenRule(watch.broken_rule)
        if not watch.finished_launches:
            raise NoObservation("not run", _NO_LAUNCH)
        origin = {"gpu": H100.name, "capability": "{}.{}".format(*H100.capability)}
        return Observation(case.inputs, outputs, origin, unrepeatable(outputs, again), notes=watch.doubts)


def _launch(case: UserCase, seed: int) -> Tensors:
    with simulate(seed=seed), simulated_gpu(), _poisoned_heap(POISONS[seed]):
        return case.kernel.launch(case.model, case.inputs)


@contextmanager
def _poisoned_heap(poison: int) -> Iterator[None]:
    """Or `np.empty` and `torch.empty` would give out memory that still holds an earlier test's right answer.

    Blocks of up to about 1 KiB come from caches that this does not reach.
    """
    set_option = ctypes.CDLL(None).mallopt
    set_option(_M_PERTURB, poison)
    try:
        yield
    finally:
        set_option(_M_PERTURB, 0)
