"""The tensor cores that a model can use for its operands, grouped by their arithmetic."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from zeroulp.conformance.identify.space import Params, choices, grid
from zeroulp.simulator.architectures import ARCHITECTURES, NO_FLOOR, TensorCore, tensor_core
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, get_format, type_name
from zeroulp.simulator.models.registry import MODELS

CORE_PARAMETERS = ("accumulator", "arch", "instruction", "kind")

Cores = Mapping[TensorCore, list[dict[str, Any]]]
"""For each distinct step, the parameters that choose it, once for each architecture that has it."""


def cores_for(
    model: str, a: Array, b: Array, pins: Params, lookup: Callable[..., TensorCore] | None = None
) -> Cores:
    """`lookup` takes those of the model's parameters that choose a step."""
    rules, lookup = MODELS[model].parameters, lookup or partial(tensor_core, a, b)
    axes = {name: choices(model, name) for name in CORE_PARAMETERS if name in rules}
    axes["arch"] += [arch for arch in MODELS[model].architectures.archs if arch not in axes["arch"]]
    found: dict[TensorCore, dict[str, dict[str, Any]]] = {}
    refusals = []
    for params in grid(axes, pins):
        try:
            found.setdefault(_arithmetic(lookup(**params), a, b), {}).setdefault(params["arch"], params)
        except InputError as error:  # this architecture has no such step
            refusals.append(error)
    if not found:
        raise refusals[0]
    return {core: list(by_arch.values()) for core, by_arch in found.items()}


def _arithmetic(core: TensorCore, a: Array, b: Array) -> TensorCore:
    """Without what cannot change a bit: names, evidence, and a floor that these operands never reach."""
    narrow = not core.kind and max(get_format(x.dtype).exponent_bits for x in (a, b)) <= 5
    floor = max(core.floor_exponent, NO_FLOOR) if narrow else core.floor_exponent
    operands = type_name(a), type_name(b)
    return replace(core, instruction="mma", evidence="literature", operands=operands, floor_exponent=floor)


def describe(cores: Cores) -> str:
    names = {params["arch"] for spellings in cores.values() for params in spellings}
    return f"tensor cores of {', '.join(arch for arch in ARCHITECTURES if arch in names)}"


def proof_cost(core: TensorCore, m: int, n: int, k: int, chains: int) -> float:
    """In about the time of an FP8 multiply-add. The fast form takes 128 columns at a time."""
    outputs = max(min(m, n), 8) * max(m, n, 128)
    return outputs * k * 32 / min(core.products, 16) * (1 + core.widened) + chains * (2e6 + outputs * 60)
