"""Scales that are stored as scalars or vectors, transposed or padded."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from zeroulp.simulator.formats import Array, bits, type_name, widen
from zeroulp.simulator.models.matrices import ceil_div, shape_text
from zeroulp.simulator.models.storage.records import SCALINGS, Doubt, Granularity, Restored

LAYOUTS = {"scale_a": ("mk", "km"), "scale_b": ("nk", "kn")}
"""The values of `scale_a_layout` and `scale_b_layout`: as the models take them, and transposed."""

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
            yield Fit(0, turned, "transposed" * transposed, transposed)
        elif padded and all(map(_is_padding, turned.shape[-2:], shape)):
            how = "transposed and " * transposed + "without its padding"
            yield Fit(4, turned[..., : shape[0], : shape[1]], how, transposed)


def _is_padding(stored: int, size: int) -> bool:
    return stored == size or any(stored == ceil_div(size, unit) * unit for unit in _ALIGNMENTS)


def restore_scales(state: Restored, scalings: Mapping[str, Granularity], b_transposed: bool) -> None:
    """Scales that fit no reading are left for the model to refuse.

    A model that does not describe its scales may have blocks of any size, so they are only ever transposed.
    """
    tensors = state.tensors
    if not LAYOUTS.keys() <= tensors.keys() or min(tensors["a"].ndim, tensors["b"].ndim) < 2:
        return
    covers = scalings or SCALINGS
    covers = {asked: covers[asked]} if (asked := state.params.get("scaling", "")) in covers else covers
    pairs = [
        [_readings(state, name, cover, bool(scalings), b_transposed) for name in LAYOUTS]
        for cover in covers.values()
    ]
    pairs = [pair for pair in pairs if all(pair)]
    if not pairs:
        return
    best = min(pairs, key=lambda pair: sum(readings[0].cost for readings in pair))
    for name, (taken, *others) in zip(LAYOUTS, best, strict=True):
        x, tensors[name] = tensors[name], taken.x
        if state.given(f"{name}_layout") or (x.size > 1 and taken.x is x and not others):
            continue
        other = others[0] if others and others[0].cost <= taken.cost + 1 else None
        if other and not np.array_equal(bits(taken.x), bits(other.x)):
            layout, alternative = (LAYOUTS[name][fit.transposed] for fit in (taken, other))
            form = "square" if x.shape[-1] == x.shape[-2] else "padded"
            text = (
                f"{name} is {form}, so its shape does not tell {layout}, which is assumed, "
                f"from {alternative}; set {name}_layout to say which"
            )
            state.doubts.append(Doubt(text, ({f"{name}_layout": alternative},)))
        if taken.x.shape != x.shape and not (
            taken.how == "transposed" and name == "scale_b" and b_transposed
        ):
            state.notes.append(
                f"{name} is {shape_text(x)}, read as {shape_text(taken.x)} {taken.how}".rstrip()
            )


def _readings(
    state: Restored, name: str, cover: Granularity, described: bool, b_transposed: bool
) -> list[Fit]:
    """The cheapest first."""
    x, operand = state.tensors[name], state.tensors[name[-1]]
    lead, shape = operand.shape[:-2], cover.shape(name, *operand.shape[-2:])
    if cover.only_format not in (None, type_name(x)):
        return []
    if cover == SCALINGS["tensor"]:
        return [Fit(0, x)] if x.size == 1 else []
    if cover == SCALINGS["row"] and x.shape == shape[:1]:  # the models take this vector as it is
        return [Fit(0, x)]
    found = [
        *fits(
            x, shape, lead if name == "scale_b" else (), padded=described and not _is_finer(name, x, operand)
        )
    ]
    if x.size == 1 and described and not any(fit.cost <= 1 for fit in found):
        found = [Fit(3, np.broadcast_to(x.reshape(()), (*lead, *shape)), "by repeating it")]
    if layout := state.given(f"{name}_layout"):
        return [fit for fit in found if x.ndim < 2 or x.size == 1 or LAYOUTS[name][fit.transposed] == layout]
    expected = name == "scale_b" and b_transposed
    costed = (fit._replace(cost=fit.cost + (x.ndim > 1 and fit.transposed != expected)) for fit in found)
    return sorted(costed, key=lambda fit: fit.cost)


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
