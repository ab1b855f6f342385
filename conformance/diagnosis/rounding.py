"""Whether rounding could explain the outputs that differ, which is no pass. The families give the bounds."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from zeroulp.conformance.diagnosis.replay import Replay, Subject, Window
from zeroulp.conformance.diagnosis.time_limit import check_time
from zeroulp.conformance.results import Result, Unexplained
from zeroulp.simulator.formats import Array, find_format, largest_value, widen

_COUNTED_OUTPUTS = 1 << 18
"""One output beyond its bound settles the answer, so the count stops after so many are looked at."""
_SAMPLED = 64
_TELLING_SHARE = 1 / 8


class Band(NamedTuple):
    """Where correct kernels' results lie, before their last rounding."""

    centre: Array
    radius: Array
    """Not finite where no bound is known."""
    size: Array
    """What the result would be if its terms cancelled only by chance. An error near this is no rounding
    error that a bound can vouch for, though the bound may be too wide to rule it out."""


Bands = Callable[[Any, Replay], Iterable[Band]]
"""For a subject and some of its outputs. Each is wider and dearer than the last, which is the bound."""


def _is_inside(got: Array, centre: Array, radius: Array) -> Array:
    """Rounding is monotonic, so the band's ends round to the least and the largest output."""
    values, ends = widen(got), (centre - radius, centre + radius)
    if (fmt := find_format(got.dtype)) is None:
        return np.asarray((ends[0] <= values) & (values <= ends[1]))
    largest = largest_value(fmt)
    # The cast may go through float32. That is sound too, as the kernel's result is a float32.
    low, high = (widen(end.clip(-largest, largest).astype(got.dtype)) for end in ends)
    may_overflow = ((ends[1] > largest) & ~(values < 0)) | ((ends[0] < -largest) & ~(values > 0))
    has_overflowed = np.isinf(values) if fmt.infinity_code else np.isnan(values)
    return np.where(has_overflowed, may_overflow, (low <= values) & (values <= high))


def _tiles(subject: Subject) -> Iterator[Window]:
    """They cover the mismatches, and each lies in one part."""
    side = subject.bounded_rows
    width = side if subject.by_columns else subject.width
    for part in subject.parts:
        wrong = subject.wrong[part.rows.start : part.rows.stop]
        rows = np.flatnonzero(wrong.any(axis=1))
        for some in np.split(rows, range(side, len(rows), side)) if len(rows) else ():
            cols = np.flatnonzero(wrong[some].any(axis=0)) if subject.by_columns else subject.everywhere.cols
            for start in range(0, len(cols), width):
                yield Window(some + part.rows.start, cols[start : start + width])


def _unexplained(subject: Subject, window: Window, bands: Bands) -> tuple[Array, Array, Array, Array]:
    """The outputs that no band explains: their flat indices, their values, and their centres and radii."""
    got, want = (window.of(x["out"]) for x in (subject.got, subject.want))
    # The model is one of the orders, so only what differs from it is in question.
    left = (widen(got) != widen(want)) & ~(np.isnan(widen(got)) & np.isnan(widen(want)))
    (replay,) = subject.replays(window)
    for band in bands(subject, replay):
        check_time()
        radius = np.minimum(band.radius[left], band.size[left] * _TELLING_SHARE)
        is_known = np.isfinite(band.centre[left] + band.radius[left])
        left[left.copy()] = ~(is_known & _is_inside(got[left], band.centre[left], radius))
        if not left.any():
            break
        rest = Window(window.rows[left.any(axis=1)], window.cols[left.any(axis=0)])
        if subject.by_columns and 4 * len(rest.rows) * len(rest.cols) < left.size:
            return _unexplained(subject, rest, bands)  # so that the dear bands are small
    places = window.rows[:, None] * subject.width + window.cols
    return places[left], got[left], band.centre[left], band.radius[left]


def weigh_rounding(result: Result, subject: Subject, bands: Bands, shape: tuple[int, ...]) -> Result:
    """The result with `within_rounding`. Only `out`, which has this shape, has a bound."""
    is_explained = all(tensor.tensor == "out" for tensor in result.tensors if tensor.mismatches)
    count, seen, is_complete = 0, 0, True
    windows = _tiles(subject)
    if subject.by_columns and len(subject.box.rows) * len(subject.box.cols) > _COUNTED_OUTPUTS:
        # A sample settles most large failures. If it does not, it has counted nothing.
        windows = chain(
            [subject.around_mismatches(_SAMPLED, _SAMPLED, subject.parts[subject.focus].rows)], windows
        )
        seen = _COUNTED_OUTPUTS
    worst: list[tuple[float, int, float, float]] = []
    for window in windows:
        if count and seen >= _COUNTED_OUTPUTS:
            is_complete = False
            break
        seen += len(window.rows) * len(window.cols)
        places, got, centre, radius = _unexplained(subject, window, bands)
        is_explained = is_explained and not len(places)
        beyond = np.isfinite(centre + radius) & ~_is_inside(got, centre, radius)
        if beyond.any():
            count += int(beyond.sum())
            excess = np.where(
                beyond, np.nan_to_num(np.abs(widen(got) - centre) - radius, nan=np.inf), -np.inf
            )
            i = excess.argmax()
            worst.append((excess[i].item(), places[i].item(), centre[i].item(), radius[i].item()))
    if not count:
        return replace(result, within_rounding=is_explained or None)
    _, place, exact, bound = max(worst)
    value = widen(subject.got["out"][divmod(place, subject.width)]).item()
    index = [int(x) for x in np.unravel_index(place, shape)]
    found = Unexplained(count, is_complete, index, value if np.isfinite(value) else str(value), exact, bound)
    return replace(result, within_rounding=False, unexplained=found)
