"""Test GPU kernels with no tolerance: a CPU oracle predicts every output bit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zeroulp.api import InputError, MismatchError, assert_exact, capture, predict
    from zeroulp.conformance.exciting import Inputs
    from zeroulp.conformance.observe.simulated.block import simulate
    from zeroulp.conformance.observe.simulated.cuda_kernels import cuda_kernel
    from zeroulp.conformance.observe.simulated.cuda_maps import TensorMap
    from zeroulp.conformance.observe.simulated.session import UncertainBitsWarning
    from zeroulp.probing import identify
    from zeroulp.reports.layouts.catalogue import layout
    from zeroulp.simulator.errors import KernelError
    from zeroulp.verifying import Undecided, verify

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Inputs",
    "KernelError",
    "MismatchError",
    "TensorMap",
    "UncertainBitsWarning",
    "Undecided",
    "assert_exact",
    "capture",
    "cuda_kernel",
    "identify",
    "layout",
    "predict",
    "simulate",
    "verify",
]
_HOMES = {
    "Inputs": "conformance.exciting",
    "KernelError": "simulator.errors",
    "TensorMap": "conformance.observe.simulated.cuda_maps",
    "UncertainBitsWarning": "conformance.observe.simulated.session",
    "cuda_kernel": "conformance.observe.simulated.cuda_kernels",
    "Undecided": "verifying",
    "identify": "probing",
    "layout": "reports.layouts.catalogue",
    "simulate": "conformance.observe.simulated.block",
    "verify": "verifying",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `zeroulp --help` and the pytest plugin start without NumPy.
    if name in __all__:
        from zeroulp.simulator.float_mode import default_mode

        home = _HOMES.get(name, "api")
        with default_mode():
            return getattr(import_module(f"zeroulp.{home}"), name)
    if name in ("simulator", "device"):
        return import_module(f"zeroulp.{name}")
    raise AttributeError(f"module 'zeroulp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "device", "simulator"]
