"""The oracle's third form, on CUDA cores, and the choice of when a prediction uses it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from zeroulp.conformance.gpu_oracle.form import GpuOracle
from zeroulp.conformance.gpu_oracle.instructions import KERNELS, takes
from zeroulp.device.compiler import compiler_version
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import find_gpu
from zeroulp.device.runtime import for_gpu
from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.oracles import Oracle, get_oracle

LARGE_PRODUCT = 1 << 32
"""In multiply-adds. The CPU is done with a smaller one before CUDA has started."""

_T = TypeVar("_T")


@dataclass(frozen=True)
class _WithGpu(Oracle):
    """The CPU form, which only `predict_with` takes for more. So a diagnosis replays on the CPU."""

    insists: bool = False


def choose_oracle(name: str = "auto") -> Oracle:
    """As `get_oracle`, but `gpu` may put any matrix product on the GPU, and `auto` the large ones."""
    if name not in ("auto", "gpu"):
        return get_oracle(name)
    if name == "gpu":
        _require_gpu()
    return _WithGpu(**vars(get_oracle("cpu")), insists=name == "gpu")


def insists_on_gpu(oracle: Oracle) -> bool:
    return isinstance(oracle, _WithGpu) and oracle.insists


def predict_with(oracle: Oracle, predict: Callable[[Oracle], _T]) -> tuple[_T, str]:
    """A prediction, and the name of the form that ran: gpu if that did any of it."""
    if not isinstance(oracle, _WithGpu):
        return predict(oracle), oracle.name
    least, name = 1 if oracle.insists else LARGE_PRODUCT, oracle.name

    def offload(multiply_adds: int, core: TensorCore | None) -> Oracle | None:
        nonlocal name
        if multiply_adds < least or (core and not takes(core)):
            return None
        _require_gpu()
        name = "gpu"
        return GpuOracle.beside(oracle)

    try:
        return predict(replace(oracle, offload=offload)), name
    except DeviceUnavailable:
        if oracle.insists:
            raise
    return predict(oracle), oracle.name


def _require_gpu() -> None:
    try:
        for_gpu(KERNELS["chain"], find_gpu())
        compiler_version()
    except DeviceUnavailable as error:
        raise DeviceUnavailable(f"the oracle cannot run on a GPU: {error}; or use the oracle cpu") from None
