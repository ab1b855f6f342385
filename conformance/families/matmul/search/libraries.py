"""The kernels that a library may pick, as recipes. Each is screened by its own steps, on a few outputs."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod

import numpy as np

from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.families.matmul.search.chains import sample_of
from zeroulp.conformance.identify.space import (
    Params,
    SearchSpace,
    Spelling,
    complexity,
    respelled,
    with_typed_outputs,
)
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.oracles import Oracle

_SCREENED_OUTPUTS = 64
_COST = 4
"""Of a multiply-add, in those of FP8."""


def library_spaces(capture: Capture, pins: Params, oracle: Oracle) -> list[SearchSpace]:
    """Those of a model's `recipes` that do more than cut K into chains, which the other spaces cover."""
    model, spellings = capture.problem.model, dict[Gemm, list[Spelling]]()
    arch = {"arch": pins.get("arch", model.parameters["arch"].default)} if "arch" in model.parameters else {}
    for params in model.recipes(capture.problem):
        with suppress(InputError):
            spelled = {**arch, **params, **pins}
            if not (steps := capture.problem.with_params(**spelled).plan.steps).is_plain or steps.as_operand:
                spellings.setdefault(steps, [(model.name, spelled)])
    if not spellings:
        return []
    first = next(iter(spellings.values()))[0][1]
    product: Product = capture.problem.with_params(**first).plan

    def screen(recipes: Sequence[Gemm], on: Capture, wrong: Array) -> list[Gemm]:
        given = respelled(on, (model.name, first)).problem.plan.as_given()
        x, got = sample_of(given, on.outputs["out"], wrong, _SCREENED_OUTPUTS)
        return [
            steps for steps in recipes if np.array_equal(bits(steps.compute(steps.operands(x), oracle)), got)
        ]

    return [
        SearchSpace(
            with_typed_outputs(capture, [first], oracle),
            sorted(spellings, key=lambda steps: complexity(spellings[steps][0])),
            spellings.__getitem__,
            [model.name],
            ["the kernels that its library picks for such shapes"],
            screen,
            lambda steps: _COST * prod(product.shape) * product.k,
        )
    ]
