"""The other ways in which a correct quantiser could give outputs of the same form and meaning."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

from zeroulp.simulator.models.quantise.arithmetic import Division, NanRule
from zeroulp.simulator.models.quantise.recipes import RECIPES
from zeroulp.simulator.models.quantise.steps import OF_THE_EXPONENT, Quantiser

FLOORS = (0.0, 1e-12, 1e-10, 1e-8, 1e-6, 1e-4)


def _meaning(steps: Quantiser) -> tuple[Any, ...]:
    """What the stored scales are to whoever reads them."""
    multiplies = steps.tensor_scale is not None and steps.tensor_rule.startswith("multiplies")
    return steps.scale_dtype, steps.scale_rule == "factor", steps.scale_rule == "given", multiplies


def other_recipes(steps: Quantiser) -> Iterator[tuple[str, Quantiser]]:
    """The presets, on these blocks and formats. Those that are made for such blocks come first."""
    kept = {name: vars(steps)[name] for name in ("block", "out_dtype", "tensor_scale", "x_format")}
    seen = {steps}
    for name, recipe in sorted(RECIPES.items(), key=lambda entry: entry[1].block != steps.block):
        if (other := replace(recipe, **kept)) not in seen and _meaning(other) == _meaning(steps):
            seen.add(other)
            block = "" if recipe.block == steps.block else f", on blocks of {list(steps.block)}"
            yield f"the recipe is quantize's {name}{block}", other


def other_choices(steps: Quantiser) -> Iterator[tuple[str, Any]]:
    """Values for single parameters."""
    choices: dict[str, tuple[Any, ...]] = {
        "division": get_args(Division),
        "nan": get_args(NanRule),
        "floor": FLOORS,
    }
    if steps.scale_rule in ("divide", "multiply"):
        choices["scale_rule"] = ("divide", "multiply")
    if steps.scale_rule != "factor":
        is_plain = steps.scale_dtype == "f32" and steps.scale_rule not in (*OF_THE_EXPONENT, "given")
        choices["apply"] = ("divide", "reciprocal", *["factor"] * is_plain)
    for name, values in choices.items():
        yield from ((name, value) for value in values if value != vars(steps)[name])
