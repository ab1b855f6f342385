"""What a library does with a call on this machine: whether it runs, on which kernels, and how it cuts K."""

import importlib
import warnings
from typing import Any, NamedTuple

from zeroulp.conformance.observe.libraries.calls import LibraryCall
from zeroulp.conformance.observe.libraries.launches import OnGpu
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import Gpu, driver_version, find_gpu, require_hopper
from zeroulp.simulator.models.attention.torch_flash_attention import choose_splits
from zeroulp.simulator.models.registry import get_model

_TITLES = {"torch": "PyTorch", "triton": "Triton"}
_NAME_LENGTH = 120
_SMALL, _LARGE = 2.0**-6, 2.0**8  # every format holds them, and no float32 sum holds both their squares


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
    return Run(out, kernels or "a kernel that torch.profiler did not see", _choices(call, x))


def unmodelled(kernels: str) -> str:
    return f"the library picked {kernels}, which zeroulp does not model for this call; that shows no bug"


def _choices(call: LibraryCall, x: OnGpu) -> dict[str, Any]:
    """A model of attention is told the number of splits, and one of a product their length."""
    parameters = get_model(call.model).parameters
    if "splits" in parameters:
        return {"splits": choose_splits(x["q"].shape, x["k"].shape, _gpu().multiprocessors)}
    if "split_length" in parameters and (length := probe_split_length(call, x)):
        return {"split_length": length}
    return {}


def probe_split_length(call: LibraryCall, x: OnGpu) -> int | None:
    """Where the first split of K ends, from other inputs of the same shapes.

    Each column asks about one place: it has a small product just before it, and after it two large ones that
    cancel. The small one survives only if the large ones are summed apart from it.
    """
    import torch

    a, b = x["a"], x["b"]
    (m, k), n, unit = a.shape, len(b), 128 // a.element_size()
    row = torch.zeros(k, dtype=torch.float16, device=a.device)
    row[unit - 1 :: unit], row[::unit] = _SMALL, _LARGE
    probe = {name: torch.full_like(x[name], name != "bias") for name in x.keys() - {"a", "b"}}
    probe["a"] = row.repeat(m, 1).to(a.dtype)
    for places in torch.arange(0, k, unit, device=a.device)[1:-1].split(n):
        weights, columns = row.new_zeros((n, k)), torch.arange(len(places), device=a.device)
        for offset, value in ((-1, _SMALL), (0, _LARGE), (unit, -_LARGE)):
            weights[columns, places + offset] = value
        kept = call.launch(probe | {"b": weights.to(b.dtype)})[0, : len(places)].float() != 0
        if kept.any():
            return int(places[kept][0])
    return None
