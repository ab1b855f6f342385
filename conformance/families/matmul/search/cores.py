"""The tensor cores that a model can use for its operands, grouped by their arithmetic."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from zeroulp.conformance.identify.space import Params, choices, grid
from zeroulp.simulator.architectures import ARCHITECTURES, NO_FLOOR, TensorCore
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import get_format, type_name
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.model import Problem

CORE_PARAMETERS = ("accumulator", "arch", "instruction", "kind")

Cores = dict[Any, list[Params]]
"""For each distinct step, the parameters that choose it, once for each architecture that has it."""


def cores_for(problem: Problem, pins: Params, product_of: Callable[[Problem], Product]) -> Cores:
    """Empty for a product that has exact sums, or is given them."""
    model = problem.model
    axes = {name: choices(model, name) for name in CORE_PARAMETERS if name in model.parameters}
    axes["arch"] += [arch for arch in model.architectures.archs if arch not in axes["arch"]]
    found: dict[TensorCore | None, dict[str, Params]] = {}
    refusals = []
    for params in grid(axes, pins):
        try:
            core = arithmetic(product_of(problem.with_params(**params)))
        except InputError as error:  # this architecture has no such step
            refusals.append(error)
        else:
            found.setdefault(core, {}).setdefault(params["arch"], params)
    if not found:
        raise refusals[0]
    return {core: list(by_arch.values()) for core, by_arch in found.items() if core}


def arithmetic(product: Product) -> TensorCore | None:
    """Its tensor core without what changes no bit: names, evidence, and a floor that is never reached."""
    if (core := product.core) is None:
        return None
    a, b = product.operands["a"], product.operands["b"]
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
