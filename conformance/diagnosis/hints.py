"""What the shape of the errors suggests, where no replay reproduces them."""

from collections.abc import Iterator

import numpy as np

from zeroulp.conformance.compare import ulp_distance
from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.moves import edge_or_race
from zeroulp.conformance.diagnosis.place import is_rearranged, tiles_hit
from zeroulp.conformance.diagnosis.replay import Hint, Subject
from zeroulp.simulator.formats import Array, bits, widen


def _ratio_hint(ratios: Array) -> Hint | None:
    """`ratios` is NaN where an output is right."""
    ratios = np.where(np.isfinite(ratios), ratios, np.nan)
    ratios = ratios[~np.isnan(ratios).all(axis=1)][:, ~np.isnan(ratios).all(axis=0)]
    for axis, noun in ((None, ""), (1, "row"), (0, "column")):
        if np.isfinite(ratios).sum(axis=axis).max(initial=0) < 8:
            continue
        middle = np.nanmedian(ratios, axis=axis, keepdims=axis is not None)
        steady = (np.abs(ratios / middle - 1) < np.abs(middle - 1) / 8) & (middle != 0)
        if steady.sum() > 0.8 * np.isfinite(ratios).sum():
            counted = f"{steady.sum():,} of {np.isfinite(ratios).sum():,} sampled wrong outputs"
            if axis is None:
                return "scale_misuse", f"{counted} are close to {middle:.4g} times the right value"
            text = f"{counted} are off by a factor of their {noun}'s, as with another {noun}'s scale"
            return "scale_index", text
    return _outer_hint(ratios)


def _row_medians(x: Array) -> Array:
    """Of the finite values, or NaN where a row has none."""
    is_finite = np.isfinite(x)
    ordered = np.sort(np.where(is_finite, x, np.nan))
    return np.asarray(ordered[np.arange(len(x)), is_finite.sum(axis=1) // 2])


def _outer_hint(ratios: Array) -> Hint | None:
    """For ratios that are a gain of the row's times a gain of the column's."""
    known = np.isfinite(ratios)
    if min(ratios.shape) < 4 or ratios.size < 64 or known.mean() < 0.5:
        return None
    of_columns = ratios[known.sum(axis=1).argmax()]
    for _ in range(2):
        of_rows = _row_medians(ratios / of_columns)[:, None]
        of_columns = _row_medians((ratios / of_rows).T)
    gains = of_rows * of_columns
    steady = np.abs(ratios / gains - 1) < np.minimum(np.abs(gains - 1), 1) / 8
    if steady.sum() <= 0.8 * np.count_nonzero(known & (ratios != 0)) or steady.sum() < 3 * sum(ratios.shape):
        return None
    return "scale_index", (
        f"in {steady.sum():,} of {known.sum():,} sampled wrong outputs each row and each column has "
        "its own gain, as where the wrong scales are read, or one scale for a tensor is read as a vector"
    )


def _is_patchy(subject: Subject) -> bool:
    """Whether the mismatches fill some warp-sized patches and spare others."""
    if not subject.by_columns:
        return False
    hit = tiles_hit(subject.wrong, 8, 8)
    return bool(hit.mean() < 0.6 and subject.wrong.sum() >= 8 * hit.sum())


def _small_error_hint(subject: Subject, x: Array, y: Array, ulps: Array) -> Hint | None:
    rows, cols = subject.box.rows, subject.box.cols
    count = np.count_nonzero(bits(subject.got["out"]) != bits(subject.want["out"]))
    in_last_places = np.median(ulps) <= (1024 if subject.out_dtype == "f32" else 1)
    counted = f"{count:,} of the {subject.wrong.size:,} values of out"
    # A wrong rounding rule changes a good share of the outputs where it acts. Rarer errors show no bias.
    if count < 0.05 * (np.ptp(rows) + 1) * (np.ptp(cols) + 1):
        why = "as where another order of operations tips a rounding"
        return (LEGAL, f"only {counted} differ, in the last places, {why}") if in_last_places else None
    shrunk = np.abs(x) < np.abs(y)
    if not 0.25 <= shrunk.mean() <= 0.75:
        lower = f"{shrunk.sum():,} of {shrunk.size:,} sampled"
        late = subject.promotes_sums and shrunk.mean() > 0.5
        text = f"{counted} have small but biased errors: {lower} lie toward zero"
        return "late_promotion" if late else "rounding", text
    if subject.adds_in_float32 and subject.out_dtype != "f32" and subject.wrong.mean() > 0.1:
        return "narrow_partials", "the errors are small, but too many for another order of float32 additions"
    if in_last_places:
        return LEGAL, "the errors are in the last places and unbiased, as with another order of additions"
    return None


def _value_hint(subject: Subject, got: Array, want: Array) -> Hint | None:
    """From the values of some wrong outputs, if they are no results of arithmetic that went wrong."""
    if np.isnan(got).all() and np.isnan(want).all():
        return "range_ends", "both are NaN, with different bits; a GPU's arithmetic gives only one NaN"
    if np.isnan(got).all():
        return "padding_leak", "every wrong output is NaN: look for padding that is read, or no store"
    if (value := subject.one_value) is not None and (len(np.unique(want)) > 1 or widen(value) == 0):
        text = f"every wrong output is {widen(value).item():.6g}, as if no result had been written there"
        return edge_or_race(subject), text
    if is_rearranged(subject):
        return "permutation", "the wrong outputs hold each other's values, in no known order"
    return None


def hints(subject: Subject) -> Iterator[Hint]:
    window = subject.around_mismatches(64, 256)
    got, want = (window.of(x["out"]) for x in (subject.got, subject.want))
    if not (wrong := bits(got) != bits(want)).any():
        return
    ulps, x, y = ulp_distance(got[wrong], want[wrong]), widen(got), widen(want)
    slight = np.linalg.norm((x - y)[wrong]) < 2**-6 * np.linalg.norm(np.nan_to_num(y[wrong]))
    hint, many = _value_hint(subject, x[wrong], y[wrong]), len(ulps) >= 16
    if (ulps >= 0).all() and (slight or (ulps <= 1).all()):  # one step of FP8 is a tenth
        if hint is None and many:
            hint = _small_error_hint(subject, x[wrong], y[wrong], ulps)
        yield from filter(None, [hint])
        return
    found = [*filter(None, [hint or _ratio_hint(np.where(wrong, x / y, np.nan)), subject.own_hint()])]
    yield from found
    if subject.is_at_edge and subject.one_value is None and subject.by_columns:
        yield "ragged_edge", "only an edge is wrong: look at its bounds, and at what fills it"
    elif many and (np.isnan(x[wrong]).all() or not found) and _is_patchy(subject):
        yield "race", "large errors come in patches; see whether they move from run to run"
