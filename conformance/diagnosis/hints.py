"""What the shape of the errors suggests, where no replay reproduces them."""

from collections.abc import Iterator

import numpy as np

from zeroulp.conformance.compare import ulp_distance
from zeroulp.conformance.diagnosis.attention import Decoding
from zeroulp.conformance.diagnosis.kinds import LEGAL, Kind
from zeroulp.conformance.diagnosis.moves import edge_or_race, one_value
from zeroulp.conformance.diagnosis.place import is_rearranged
from zeroulp.conformance.diagnosis.products import Product
from zeroulp.conformance.diagnosis.replay import Subject
from zeroulp.conformance.diagnosis.search import tiles_hit
from zeroulp.simulator.formats import Array, widen

Hint = tuple[Kind, str]


def _ratio_hint(ratios: Array) -> Hint | None:
    """`ratios` is NaN where an output is right."""
    ratios = np.where(np.isfinite(ratios), ratios, np.nan)
    ratios = ratios[~np.isnan(ratios).all(axis=1)][:, ~np.isnan(ratios).all(axis=0)]
    for axis, noun in ((None, "wrong output"), (1, "row"), (0, "column")):
        if np.isfinite(ratios).sum(axis=axis).max(initial=0) < 8:
            continue
        middle = np.nanmedian(ratios, axis=axis, keepdims=axis is not None)
        steady = (np.abs(ratios / middle - 1) < np.abs(middle - 1) / 8) & (middle != 0)
        if steady.sum() > 0.8 * np.isfinite(ratios).sum():
            if axis is None:
                return (
                    "scale_misuse",
                    f"every {noun} is close to {middle:.4g} times the right value",
                )
            return "scale_index", f"each {noun} is off by a factor of its own, as with another {noun}'s scale"
    return None


def _is_patchy(subject: Subject) -> bool:
    """Whether the mismatches fill some warp-sized patches and spare others, in no rectangle."""
    hit = tiles_hit(subject.wrong, 8, 8) if subject.by_columns else subject.wrong.any(axis=1, keepdims=True)
    return bool(not hit.all() and subject.wrong.sum() >= 8 * hit.sum())


def hints(subject: Subject) -> Iterator[Hint]:
    window = subject.around_mismatches(64, 256)
    wrong, (got, want) = window.of(subject.wrong), (window.of(x["out"]) for x in (subject.got, subject.want))
    ulps, x, y = ulp_distance(got[wrong], want[wrong]), widen(got), widen(want)
    error, count = (x - y)[wrong], int(subject.wrong.sum())
    small = bool((ulps >= 0).all()) and np.linalg.norm(error) < 2**-6 * np.linalg.norm(
        np.nan_to_num(y[wrong])
    )

    if np.isnan(x[wrong]).all():
        if np.isnan(y[wrong]).all():
            yield "range_ends", "both are NaN, with different bits; a GPU's arithmetic gives only one NaN"
        else:
            yield (
                "padding_leak",
                "every wrong output is NaN: look for padding that is read, or outputs left unwritten",
            )
    elif (value := one_value(subject)) is not None and (count > 1 or widen(value) == 0):
        yield (
            edge_or_race(subject),
            f"every wrong output is {widen(value).item():.6g}, as if no result had been written there",
        )
        return
    if is_rearranged(subject):
        yield "permutation", "the wrong outputs hold each other's values, in an order that is not a known one"
        return
    if not small and (hint := _ratio_hint(np.where(wrong, x / y, np.nan))):
        yield hint
    if isinstance(subject, Product) and subject.k and not small:
        leanings = (next(subject.leaning(width)) for width in (128, 64, 32, 16) if width < subject.k)
        if best := max(
            (found for found in leanings if found[1] > 0.98), key=lambda found: found[1], default=None
        ):
            piece, _, factor = best
            yield (
                "k_tail",
                f"K from {piece.start} to {piece.stop - 1} seems to count {1 + factor:.3g} times",
            )
    if small and len(error) >= 16:
        shrunk = np.mean(np.abs(x[wrong]) < np.abs(y[wrong]))
        if shrunk > 0.75 or shrunk < 0.25:
            kind: Kind = (
                "late_promotion"
                if isinstance(subject, Product) and subject.is_fp8 and shrunk > 0.5
                else "rounding"
            )
            yield (
                kind,
                f"the errors are small but biased, as by truncation: {shrunk:.0%} lie toward zero",
            )
        elif np.median(ulps) <= (1024 if subject.out_dtype == "f32" else 1):
            yield (
                LEGAL,
                "the errors are in the last places and unbiased, as with another order of additions",
            )
    if not small and count >= 16 and _is_patchy(subject):
        yield (
            "race",
            "large errors come in patches, as with a missing barrier; see whether they move from run to run",
        )
    if (
        isinstance(subject, Decoding)
        and not small
        and 0 < len(np.unique(subject.box.rows // subject.heads)) < len(subject.parts)
    ):
        yield (
            "page_address",
            "only some sequences are wrong; see whether their pages are shuffled, or lie past 2^31 elements",
        )
