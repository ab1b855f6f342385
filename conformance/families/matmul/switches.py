"""The choices of fusion, order and flushing that correct matrix kernels make differently."""

from typing import Any, NamedTuple

from zeroulp.simulator.formats import type_name
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.model import Tensors


class Switches(NamedTuple):
    """Fields of the steps, and parameters of the general model."""

    scale_order: str = "product"
    fused: bool = True
    fused_bias: bool = False
    plus_zero: bool = False
    ftz: bool = False


SWITCH_WORDS: dict[str, dict[Any, str]] = {
    "scale_order": {
        "product": "the two scales are multiplied first",
        "a_first": "A's scale is applied first",
        "b_first": "B's scale is applied first",
    },
    "fused": {
        True: "each block's multiply and add are fused",
        False: "each block's multiply and add are not fused",
    },
    "fused_bias": {False: "the bias is not fused", True: "the bias is fused with the last product"},
    "plus_zero": {False: "a result of −0 does not become +0", True: "a result of −0 becomes +0"},
    "ftz": {False: "float32 subnormals are kept", True: "float32 subnormals are flushed"},
}
"""For each switch, its values with the default first, and what each means."""


def has_epilogue(steps: Gemm, x: Tensors) -> bool:
    """Whether anything is done to the finished sums before they are stored."""
    return steps.scales_total or steps.alpha != 1 or steps.gated_silu or bool(addends(x))


def addends(x: Tensors) -> list[str]:
    return [name for name in ("bias", "c", "scale_bias") if name in x]


def open_switches(steps: Gemm, x: Tensors) -> list[str]:
    """Those that can change a bit of such a product."""
    reaches_subnormals = "a" not in x or type_name(x["a"]) in ("bf16", "f32")
    is_open = {
        "scale_order": steps.scales_total or steps.scales_chains,
        "fused": steps.scales_chains,
        "fused_bias": steps.scales_total and "bias" in x,
        "plus_zero": steps.scales_total,
        "ftz": reaches_subnormals or steps.scales_chains or has_epilogue(steps, x),
    }
    return [name for name in is_open if is_open[name]]
