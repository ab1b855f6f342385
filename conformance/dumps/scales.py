"""Scales that are stored as scalars or vectors, transposed or padded."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from zeroulp.conformance.dumps.interpretation import LAYOUTS, TILED, Assumption, Interpretation
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits, type_name, widen
from zeroulp.simulator.layouts.scales import from_128x4, padded_128x4
from zeroulp.simulator.matrices import ceil_div, shape_text
from zeroulp.simulator.models.storage import SCALINGS, Granularity, Storage, block_scalings

_SCALES = ("scale_a", "scale_b")
_ALIGNMENTS = (4, 8, 16, 32, 64, 128, 256)
_Shape = tuple[int, int]


class Fit(NamedTuple):
    cost: int
    """How far it is from what is stored. The cheapest is taken."""
    x: Array
    how: str = ""
    transposed: bool = False


def fits(x: Array, shape: _Shape, lead: tuple[int, ...] = (), *, padded: bool = True) -> Iterator[Fit]:
    """The ways to read x as a matrix of this shape, after the axes of `lead`."""
    if x.ndim and x.shape[:-1] == lead and min(shape) == 1:  # a vector
        if x.shape[-1] == max(shape):
            yield Fit(1, x.reshape(*lead, *shape))
        elif padded and _is_padding(x.shape[-1], max(shape)) and x.size > 1:
            yield Fit(4, x[..., : max(shape)].reshape(*lead, *shape), "without its padding")
    for transposed in (False, True) if x.ndim >= 2 else ():
        turned = x.mT if transposed else x
        if turned.shape[-2:] == shape:
            yield Fit(0, turned, "transposed" if transposed else "", transposed)
        elif padded and all(map(_is_padding, turned.shape[-2:], shape)):
            how = "transposed and without its padding" if transposed else "without its padding"
            yield Fit(4, turned[..., : shape[0], : shape[1]], how, transposed)


def _is_padding(stored: int, size: int) -> bool:
    return stored == size or any(stored == ceil_div(size, unit) * unit for unit in _ALIGNMENTS)


def restore_scales(state: Interpretation, storage: Storage, b_transposed: bool) -> None:
    """Shape both scales as in the scaling that they fit best. If none fits, the model refuses them.

    A model that does not describe its scales may have blocks of any size, so they are only ever transposed.
    """
    tensors, scalings = state.tensors, storage.scalings
    if not tensors.keys() >= {*_SCALES} or min(tensors["a"].ndim, tensors["b"].ndim) < 2:
        return
    candidates = scalings or SCALINGS
    if scalings and (block := state.values.get("block")):
        candidates = block_scalings(*block)
    if (asked := state.values.get("scaling", "")) in candidates:
        candidates = {asked: candidates[asked]}
    expects_transposed = {"scale_a": False, "scale_b": b_transposed}
    pairs = [
        [_readings(state, name, scaling, bool(scalings), expects_transposed[name]) for name in _SCALES]
        for scaling in candidates.values()
    ]
    if fitting := [pair for pair in pairs if all(pair)]:
        best = min(fitting, key=lambda pair: pair[0][0].cost + pair[1][0].cost)
        for name, readings in zip(_SCALES, best, strict=True):
            stored = tensors[name].shape
            _take_first(state, name, readings, expects_transposed[name])
            shape, is_unsaid = tensors[name].shape, f"{name}_layout" not in state.values
            if name in storage.tiled_scales and is_unsaid and shape != stored == padded_128x4(*shape[-2:]):
                state.notes.append(f"if {name} is in tiles of 128×4, set {name}_layout to {TILED}")
    elif tiled := [name for name in _SCALES if state.values.get(f"{name}_layout") == TILED]:
        given = " and ".join(f"{name} is {shape_text(tensors[name])}" for name in _SCALES)
        raise InputError(
            f"{given}, which fits no block's length; in tiles, {tiled[0]} has its rows padded to a multiple "
            "of 128, and its columns to one of 4"
        )


def _take_first(state: Interpretation, name: str, readings: list[Fit], expects_transposed: bool) -> None:
    x, (taken, *others) = state.tensors[name], readings
    state.tensors[name] = taken.x
    if f"{name}_layout" in state.values:
        return
    if others and others[0].cost <= taken.cost + 1 and not np.array_equal(bits(taken.x), bits(others[0].x)):
        layout, other = (LAYOUTS[name][fit.transposed] for fit in readings[:2])
        form = "square" if x.shape[-1] == x.shape[-2] else "padded"
        text = (
            f"{name} is {form}, so its shape does not tell {layout}, which is assumed, "
            f"from {other}; set {name}_layout to say which"
        )
        state.assumptions.append(Assumption(text, f"{name}_layout", (other,)))
    lies_as_b_does = expects_transposed and taken.x.shape == x.shape[:-2] + x.shape[:-3:-1]
    if taken.x.shape != x.shape and not lies_as_b_does:
        state.notes.append(f"{name} is {shape_text(x)}, read as {shape_text(taken.x)} {taken.how}".rstrip())


def _readings(
    state: Interpretation, name: str, scaling: Granularity, described: bool, expects_transposed: bool
) -> list[Fit]:
    """The ways to read one scale under a scaling, the cheapest first."""
    x, operand = state.tensors[name], state.tensors[name.removeprefix("scale_")]
    lead, shape = operand.shape[:-2], scaling.shape(name, *operand.shape[-2:])
    if scaling.only_format not in (None, type_name(x)):
        return []
    if state.values.get(f"{name}_layout") == TILED:
        return [Fit(0, from_128x4(x, *shape))] if x.size == prod(padded_128x4(*shape)) else []
    if scaling == SCALINGS["tensor"]:
        return [Fit(0, x)] if x.size == 1 else []
    if scaling == SCALINGS["row"] and x.shape == shape[:1]:  # the models take this vector as it is
        return [Fit(0, x)]
    may_be_padded = described and not _is_finer(name, x, operand)
    found = list(fits(x, shape, lead if name == "scale_b" else (), padded=may_be_padded))
    if x.size == 1 and described and not any(fit.cost <= 1 for fit in found):
        found = [Fit(3, np.broadcast_to(x.reshape(()), (*lead, *shape)), "by repeating it")]
    if layout := state.values.get(f"{name}_layout"):
        return [fit for fit in found if x.ndim < 2 or x.size == 1 or LAYOUTS[name][fit.transposed] == layout]
    for index, fit in enumerate(found):
        if x.ndim > 1 and fit.transposed != expects_transposed:
            found[index] = fit._replace(cost=fit.cost + 1)
    return sorted(found, key=lambda fit: fit.cost)


def _is_finer(name: str, x: Array, operand: Array) -> bool:
    """Whether these are all real scales, for blocks of some other size, which only look like padding."""
    sizes = (1, 16, 32, 64, 128, None)
    shapes = {
        Granularity(rows, rows, depth).shape(name, *operand.shape[-2:]) for rows in sizes for depth in sizes
    }
    if not shapes & {x.shape[-2:], x.shape[:-3:-1]} or not x.size:
        return False
    values = widen(x)
    last_row, last_column = values[..., -1, :], values[..., -1]
    varied = all(side.size < 2 or side.min() < side.max() for side in (last_row, last_column))
    return bool(varied and (values > 0).all() and np.isfinite(values).all())
