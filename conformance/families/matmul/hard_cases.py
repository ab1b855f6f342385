"""Hard products, in the formats and scalings that a model's storage names.

Users' recordings hold these names and digests of these inputs, so a change here makes them all stale.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from zeroulp.conformance.families.family import HardCase
from zeroulp.conformance.families.matmul.inputs import fp8, halves, int8
from zeroulp.conformance.families.multiples import multiples_of, rounded_up
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, round_to
from zeroulp.simulator.matrices import SCALE_BLOCK, ceil_div
from zeroulp.simulator.models.model import Model, Problem, Tensors
from zeroulp.simulator.models.storage import HALVES, SCALINGS

Shape = tuple[int, ...]

_SHAPES = {
    "one_element": (1, 1, 1),
    "one_row": (1, 300, 256),
    "one_column": (150, 1, 256),
    "ragged": (129, 139, 331),
    "short_k": (9, 136, 31),
    "deep_k": (8, 40, 4112),
}
_SMALL_FLOATS = ("e4m3", "e5m2", "e2m1", "e2m3", "e3m2")
_DIVISORS = {"e2m1": 32, "e2m3": 32, "e3m2": 16}
_FP8_VALUES = (fp8.outliers, fp8.cancellation, fp8.ties, fp8.subnormals, fp8.specials, fp8.gpt2)


def hard_cases(model: Model, scaling: str | None, multiple_of: Mapping[str, int]) -> Iterator[HardCase]:
    """They are grown to fit `multiple_of`, since a filter would leave a tiled kernel nothing."""
    if "a" not in model.inputs:
        return
    multiples = multiples_of(multiple_of, "mnk")
    scalings = [*([] if model.inputs.get("scale_a") else [None]), *model.storage.scalings]
    if (scaling := scaling or scalings[0]) not in scalings:
        choices = " or ".join(map(repr, scalings))
        raise InputError(f"scaling is {scaling!r:.60}, but for {model.name} it must be {choices}")
    for fmt in _formats(model, scaling):
        ordinary, values = _generators(fmt, scaling)
        shapes = {name: partial(ordinary, *rounded_up(shape, multiples)) for name, shape in _SHAPES.items()}
        for name, inputs in (shapes | values).items():
            yield HardCase(f"{name}_{fmt}", fmt, partial(_arguments, model, fmt, scaling, multiples, inputs))


def _formats(model: Model, scaling: str | None) -> Iterator[str]:
    """Those that the model takes for both operands. 16-bit values come without scales."""
    for fmt in (*_SMALL_FLOATS, *(() if scaling else HALVES), "int8"):
        least = _arguments(model, fmt, scaling, (1, 1, 1), partial(_generators(fmt, scaling)[0], 1, 1, 64))
        try:
            Problem(model, least, {}).plan.outline()
        except InputError:
            continue
        if fmt not in model.storage.not_for_both:
            yield fmt


def _generators(fmt: str, scaling: str | None) -> tuple[Callable[..., Tensors], dict[str, Any]]:
    """The one for ordinary values of any shape, and those for hard values."""
    if fmt == "int8":
        return int8.ordinary, {"large_sums": int8.large_sums} | (
            {"specials": int8.special_scales} if scaling else {}
        )
    if fmt in HALVES:
        hard = {"cancellation": partial(halves.cancelling, fmt), "extremes": partial(halves.extremes, fmt)}
        return partial(halves.ordinary, fmt), hard
    return fp8.ordinary, {values.__name__: values for values in _FP8_VALUES}


def _arguments(
    model: Model, fmt: str, scaling: str | None, multiples: Shape, inputs: Callable[[], Tensors]
) -> dict[str, Any]:
    x = _grown(inputs(), multiples, by_block=fmt in _SMALL_FLOATS)
    operands = {side: _as_format(x[side], fmt) for side in "ab"}
    if scaling is None:
        return operands
    scales = {f"scale_{side}": _scales(x, side, model, scaling) for side in "ab"}
    return operands | scales | ({"scaling": scaling} if "scaling" in model.parameters else {})


def _as_format(x: Array, fmt: str) -> Array:
    """The small floats are all made from e4m3. For FP6 and FP4, its range is brought down to fit."""
    if fmt in _DIVISORS:
        return round_to(np.nan_to_num(x.astype(np.float32)) / _DIVISORS[fmt], fmt, saturate=True)
    return round_to(x, fmt) if fmt == "e5m2" else x


def _scales(x: Tensors, side: str, model: Model, scaling: str) -> Array:
    """From those that the values came with. Neighbouring rows and blocks get different ones."""
    name, granularity = f"scale_{side}", model.storage.scalings[scaling]
    if scaling == "tensor":
        return np.asarray(x[name][0, :1])
    if scaling == "row" and side == "a":
        return np.asarray(x[name][:, :1].copy())
    scales = np.resize(x[name], granularity.shape(name, *x[side].shape))
    if scaling in SCALINGS:
        return scales
    if granularity.only_format:
        return round_to(np.abs(scales), granularity.only_format, saturate=True)
    return round_to(np.abs(scales, dtype=np.float64) * 512, "e4m3", saturate=True)


def _grown(x: Tensors, multiples: Shape, by_block: bool) -> Tensors:
    """Rows and columns repeat. K is filled with zeros, which keeps every tie and cancellation."""
    (m, k), n = x["a"].shape, len(x["b"])
    m, n, wide = rounded_up((m, n, k), multiples)
    blocks = ceil_div(wide, SCALE_BLOCK) if by_block else 1
    shapes = {"a": (m, k), "b": (n, k), "scale_a": (m, blocks)}
    shapes["scale_b"] = ceil_div(n, SCALE_BLOCK) if by_block else n, blocks
    grown = {name: _repeated(array, shapes[name]) for name, array in x.items()}
    return grown | {name: np.pad(grown[name], ((0, 0), (0, wide - k))) for name in "ab"}


def _repeated(x: Array, shape: Shape) -> Array:
    return np.asarray(x[np.ix_(*(np.arange(size) % had for size, had in zip(shape, x.shape, strict=True)))])
