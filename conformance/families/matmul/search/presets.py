"""The models that are `gemm` with some of its parameters chosen."""

from collections.abc import Iterable, Iterator
from typing import Any

from zeroulp.conformance.identify.space import Params, grid
from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.models.matmul.gemm import BY_BLOCK, Scaling
from zeroulp.simulator.models.matmul.torch_scaled_mm import recipe

PRESETS = ("torch.scaled_mm", "torch.matmul", "triton.dot", "lmdeploy.gemm_fp8")


def presets(
    core: TensorCore, k: int, scaling: Scaling | None, pins: Params
) -> Iterator[tuple[str, Params, Params]]:
    """Each one's name, its parameters, and the parameters of `gemm` that they stand for."""
    lengths = [None, *reversed(range(core.products, k, core.products))]
    fp8 = {*core.operands} <= {"e4m3", "e5m2"}
    if fp8 and scaling:
        modes: dict[str, Iterable[Any]] = {
            "fast_accum": (False,) if scaling in BY_BLOCK else (False, True),
            "split_length": lengths,
        }
        if scaling == "row":
            modes["scale_order"] = (None, "a_first")
        for params in grid(modes, pins):
            split = params["split_length"]
            if not (scaling in BY_BLOCK and (split or 0) % 128):
                as_gemm = recipe(scaling, params["fast_accum"], (split or k) < k, params.get("scale_order"))
                yield "torch.scaled_mm", params, {**as_gemm, "split_length": split}
    if core.operands == ("e4m3", "e4m3") and scaling == "block":
        yield "lmdeploy.gemm_fp8", {}, {"ftz": True}
    if not (fp8 or scaling):
        for params in grid({"split_length": lengths}, pins):
            yield "torch.matmul", params, params
    if not scaling:
        for params in grid({"max_num_imprecise_acc": lengths if fp8 else [None]}, pins):
            yield "triton.dot", params, {"promote_every": params["max_num_imprecise_acc"] if fp8 else None}
