"""The general quantiser, whose presets are the libraries' recipes."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Unpack, get_args

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import FORMATS, Array, largest_value, type_name, widen
from zeroulp.simulator.matrices import as_float32, require_format, shape_text
from zeroulp.simulator.models.blockwise import Blockwise
from zeroulp.simulator.models.coverage import ALL, HOPPERS_SFU, Coverage
from zeroulp.simulator.models.model import Model
from zeroulp.simulator.models.plans import OracleOption, planner, runs_plan
from zeroulp.simulator.models.quantise.arithmetic import Division, NanRule
from zeroulp.simulator.models.quantise.recipes import RECIPES
from zeroulp.simulator.models.quantise.steps import (
    OF_THE_EXPONENT,
    OF_THE_FACTOR,
    Application,
    Guard,
    PowerOfTwo,
    Quantiser,
    Quantized,
    ScaleDtype,
    ScaleRule,
    TensorRule,
)
from zeroulp.simulator.models.storage import FLOATS, Storage
from zeroulp.simulator.oracles import get_oracle

if TYPE_CHECKING:
    Recipe = str
else:
    Recipe = Literal[tuple(RECIPES)]

_ADVICE = (
    "set recipe or block, or for tiles of 128×4 out_scale_layout=128x4; zeroulp identify finds the recipe"
)
_ARCHITECTURES = Coverage(ALL, "IEEE arithmetic; approximate divisions are Hopper's")


@runs_plan(_ARCHITECTURES)
def quantize(
    x: Array,
    tensor_scale: ArrayLike | None = None,
    *,
    recipe: Recipe | None = None,
    out_dtype: Literal["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m3", "e3m2", "e2m1"] | None = None,
    block: tuple[int, int] | None = None,
    scale_dtype: ScaleDtype | None = None,
    largest: float | None = None,
    floor: float | None = None,
    ceiling: float | None = None,
    scale_rule: ScaleRule | None = None,
    scale_floor: float | None = None,
    power_of_two: PowerOfTwo | None = None,
    narrow_scale: bool | None = None,
    apply: Application | None = None,
    division: Division | None = None,
    guard: Guard | None = None,
    nan: NanRule | None = None,
    tensor_rule: TensorRule | None = None,
    arch: str = "hopper",
    **_: Unpack[OracleOption],
) -> Blockwise[Quantized]:
    """FP8, MX or NVFP4 codes, and a scale for each block, by a library's recipe or by your own choices.

    A parameter that is given replaces the recipe's.
    """
    given = {name: y for name, y in locals().items() if name in vars(Quantiser()) and y is not None}
    x = np.asarray(x)
    require_format("x", x, *FLOATS)
    given |= {"x_format": type_name(x), "tensor_scale": _one_number(tensor_scale)}
    steps = replace(RECIPES[recipe] if recipe else Quantiser(), **given)
    _check_numbers(steps)
    _check_choices(steps)
    if steps.division != "ieee":
        HOPPERS_SFU.check({"arch": arch})
    return Blockwise(steps, x, _block_of(x, steps.block), as_matrix=True)


def _one_number(tensor_scale: ArrayLike | None) -> float | None:
    if tensor_scale is None:
        return None
    if (scale := as_float32("tensor_scale", tensor_scale)).size != 1:
        raise InputError(f"tensor_scale is {shape_text(scale)}, but must be one value")
    return float(scale.item())


def _check_numbers(steps: Quantiser) -> None:
    most = largest_value(FORMATS[steps.out_dtype])
    if steps.largest is not None and not 0 < steps.largest <= most:
        raise InputError(
            f"largest is {steps.largest:g}, but must be above 0, and in {steps.out_dtype} at most {most:g}"
        )
    if min(steps.floor, steps.scale_floor) < 0 or (
        steps.ceiling is not None and steps.ceiling <= steps.floor
    ):
        raise InputError("floor and scale_floor must be 0 or more, and ceiling must be above floor")


def _check_choices(steps: Quantiser) -> None:
    """A choice that would have no effect is refused."""
    rule, has_tensor_scale = steps.scale_rule, steps.tensor_scale is not None
    is_quotient = rule in ("divide", "multiply")
    if rule == "given" and not (has_tensor_scale and steps.block == (0, 0)):
        raise InputError("a static quantiser needs the tensor tensor_scale, and takes no block")
    if has_tensor_scale and rule != "given" and not (is_quotient and steps.scale_dtype == "e4m3"):
        raise InputError("tensor_scale is for NVFP4's e4m3 scales, or a static quantiser; leave it out")
    if rule == "factor" and steps.apply != "factor":
        raise InputError("scale_rule=factor stores the factor, so apply must be factor")
    if steps.apply == "factor" and (rule in (*OF_THE_EXPONENT, "given") or steps.scale_dtype == "e4m3"):
        raise InputError("apply=factor does not go with these scales; use divide or reciprocal")
    if not is_quotient and (steps.scale_floor or steps.narrow_scale):
        raise InputError(f"scale_floor and narrow_scale do not go with scale_rule={rule}; use floor")
    if steps.power_of_two != "no" and not (is_quotient or rule in OF_THE_FACTOR):
        raise InputError(f"power_of_two does not go with scale_rule={rule}; leave it out")


def _block_of(x: Array, block: tuple[int, int]) -> tuple[int, ...]:
    """With a size for each axis of x."""
    if not x.ndim or min(block) < 0:
        raise InputError(
            f"x is {shape_text(x)} and block is {list(block)}; x needs an axis, and a block's rows and "
            "columns must be counts, or 0 for all"
        )
    height, width = block
    if height and x.ndim > 2 and x.shape[-2] % height:
        raise InputError(
            f"x is {shape_text(x)}, so blocks of {height} rows would span matrices; give one of them"
        )
    rows = [*[1] * x.ndim, height] if height else [max(size, 1) for size in x.shape[:-1]]
    return *rows[len(rows) - x.ndim + 1 :], width or max(x.shape[-1], 1)


def quantize_float64(x: Array, **arguments: Any) -> Array:
    steps = planner(quantize)(x, **arguments).steps
    if not x.size:
        return widen(x)
    values = steps.scaled(x.reshape(-1, x.shape[-1]).astype(np.float32), get_oracle("numpy")).out
    return widen(values).reshape(x.shape)


MODEL = Model(
    "quantize",
    quantize,
    quantize_float64,
    ("out", "out_scale"),
    storage=Storage({"x": FLOATS}, tiled_scales=("out_scale",), output_advice=_ADVICE),
    family="quantise",
    plan=planner(quantize),
    searched={
        "recipe": tuple(RECIPES),
        "scale_rule": ("divide", "multiply", "invert", "factor", *OF_THE_EXPONENT),
        "power_of_two": ("no", "up"),
        "apply": get_args(Application),
        "division": get_args(Division),
    },
    other_names=("quantise",),
)
