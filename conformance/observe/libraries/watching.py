"""What a library does with a call on this machine: whether it runs, on which kernels, and how it cuts K."""

import importlib
import warnings
from typing import Any, NamedTuple

from zeroulp.conformance.observe.libraries.calls import LibraryCall
from zeroulp.conformance.observe.libraries.launches import OnGpu
from zeroulp.conformance.observe.libraries.probes import probe_recipe, probe_split_length
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import Gpu, driver_version, find_gpu, require_hopper
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.models.registry import get_model

_TITLES = {"torch": "PyTorch", "triton": "Triton", "deep_gemm": "DeepGEMM"}
_NAME_LENGTH = 120


class Run(NamedTuple):
    out: Any
    kernels: str
    params: dict[str, Any]
    """The library's choices, as parameters of the model. They are found without a look at `out`."""


def origin(call: LibraryCall) -> dict[str, str]:
    """The card and the libraries' versions. It raises `DeviceUnavailable` where the call cannot run."""
    driver, versions = driver_version(), []
    for package in dict.fromkeys([call.package, "torch"]):
        try:
            versions.append(f"{_TITLES[package]} {importlib.import_module(package).__version__}")
        except (ImportError, OSError) as error:
            cause = "is not installed" if getattr(error, "name", "") == package else "does not load"
            raise DeviceUnavailable(f"{_TITLES[package]} {cause}, which its own cases need") from None
    gpu = _gpu()
    require_hopper(gpu)
    return {"gpu": gpu.name, "driver": driver, "library": ", ".join(versions)}


def _gpu() -> Gpu:
    """PyTorch's current one, since its users need not have CuPy."""
    import torch

    if not torch.cuda.is_available():
        raise DeviceUnavailable("PyTorch finds no GPU, which its own cases need")
    return find_gpu(torch.cuda.current_device())


def watch(call: LibraryCall, x: OnGpu) -> Run:
    import torch

    with warnings.catch_warnings(action="ignore"):  # the profiler's advice on schedules
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            out = call.launch(x)
            torch.cuda.synchronize()
        names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    own = [name for name in names if "at::native" not in name and not name.startswith("Mem")]  # not copies
    kernels = " + ".join(name.removeprefix("void ").partition("(")[0][:_NAME_LENGTH] for name in own)
    return Run(out, kernels or "a kernel that torch.profiler did not see", choices(call, x))


def unmodelled(kernels: str) -> str:
    return f"the library picked {kernels}, which zeroulp does not model for this call; that shows no bug"


def choices(call: LibraryCall, x: OnGpu) -> dict[str, Any]:
    model = get_model(call.model)
    if "multiprocessors" in model.parameters:
        return {"multiprocessors": _gpu().multiprocessors}
    shapes = {name: spec.stand_in() for name, spec in call.tensors.items()}
    if recipes := [dict(recipe) for recipe in model.recipes(Problem(model, shapes, call.params))]:
        found = probe_recipe(call, x, model, recipes)
        return {name: value for name, value in found.items() if value != model.parameters[name].default}
    if "split_length" in model.parameters and (length := probe_split_length(call, x)):
        return {"split_length": length}
    return {}
