"""Why a difference from the reference may be no fault of the kernel, and why agreement may prove nothing."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from zeroulp.conformance.diagnosis.words import first_few
from zeroulp.conformance.verifying.comparison import Comparison, largest
from zeroulp.conformance.verifying.habits import Habits
from zeroulp.conformance.verifying.place import place_of
from zeroulp.conformance.verifying.runs import Run, Trial
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.shadows.findings import Setting
from zeroulp.simulator.ptx.shadows.planes import is_float

WIDEST_BOUND = 2.0**-14
_MOST_ROUNDING = 0.5
_MOST_PLACES = 3
_TABLE_PLACES = 16
"""By so many units in its last place, a table that was rounded on one side may move an output."""


def of_agreement(outputs: Sequence[Comparison], habits: Habits) -> Iterator[str]:
    if habits.uses_codes:
        yield _codes_used_again(habits.uses_codes)
    if not any(x.ordinary.any() for x in outputs):
        yield "the reference has no finite value to compare; choose other inputs"
    for x in outputs:
        if x.want.size and not x.ordinary.any() and np.isnan(x.want).all():
            yield f"all of the reference's {x.name} is NaN, which tests nothing; choose other inputs"
        elif count := np.count_nonzero(x.undefined):
            yield (
                f"the reference is NaN in {count:,} elements of {x.name} where the kernel is not; "
                "give it the value that is meant there"
            )
        is_wide = (bound := x.relative(x.bound)) > WIDEST_BOUND or (bound and not x.scale)
        if is_wide and habits.quantises and not is_float(x.got):
            yield (
                f"a constant's last digit decides which way an integer of {x.name} is rounded; "
                "leave the codes unrounded in the reference, or choose other inputs"
            )
        elif is_wide:
            yield (
                f"the bound of {x.name} is too wide to mean anything; choose inputs that cancel less, "
                "and keep the kernel's constants in float32"
            )
        elif x.rounding_error > _MOST_ROUNDING:
            yield (
                f"the mathematics of {x.name} is right, but rounding moves it by {x.rounding_error:.0%}; "
                "choose inputs that suit the kernel's formats, or widen those"
            )
        elif x.is_mostly_hidden:
            yield (
                f"many elements of {x.name} differ, but are too small beside its largest to judge; "
                "choose inputs of more even sizes"
            )


def of_overflows(trial: Trial, run: Run, outputs: Sequence[Comparison]) -> Iterator[str]:
    """An infinity may leave no trace, as in a sigmoid. It matters if it does more than all rounding does."""
    if not run.findings.overflows:
        return
    shadows = trial.shadowed(Setting(keeps_overflows=True)).shadows
    for x in outputs:
        moved = np.where(x.counted, x.change_in(shadows[x.name]), 0)
        rest = np.subtract(x.got, shadows[x.name], dtype=np.float64)
        rounding = largest(rest, x.counted & np.isfinite(rest))
        if is_float(x.got):  # the rest of a saturated output may happen to be exact
            rounding = max(rounding, float(ml_dtypes.finfo(x.got.dtype).eps) * x.scale)
        if (spoilt := (moved > rounding + x.bound) & (abs(x.errors()) > rounding + x.bound)).any():
            yield (
                f"a value overflows at {first_few(run.findings.overflows, _MOST_PLACES)}, which spoils "
                f"{x.name} ({place_of(spoilt)}); widen its format, or choose smaller inputs"
            )


def _codes_used_again(place: object) -> str:
    return (
        f"{place} quantises a value that is used again; return the codes as an output, "
        "and verify the rest with them as inputs"
    )


def of_any_difference(run: Run, habits: Habits, outputs: Sequence[Comparison]) -> Iterator[str]:
    """Those that may move any output by any amount."""
    found = run.findings
    if found.flips:
        yield (
            f"unrounded, a comparison would go the other way at {first_few(found.flips, _MOST_PLACES)}; "
            "choose inputs that are further from its threshold"
        )
    if found.losses:
        yield (
            f"a rounded value is used in a way that its shadow cannot follow, at "
            f"{first_few(found.losses, _MOST_PLACES)}; verify the steps before and after it apart"
        )
    if found.has_misfits:
        yield "the kernel's polynomials could not be told from the functions that they stand for"
    if habits.uses_codes:
        yield _codes_used_again(habits.uses_codes)
    if habits.rounds:
        yield f"the reference rounds, at {habits.rounds}; keep it in float64"
    if habits.reads_bits:
        yield f"the reference reads the bits of a float64 at {habits.reads_bits}; use arithmetic"
    if habits.asks_limits:
        yield f"the reference gets the limits of float64 at {habits.asks_limits}; give the number instead"
    if habits.is_random:
        yield f"the reference draws random numbers at {habits.is_random}; pass them as an input"
    residual = max(x.relative(x.gap) for x in outputs)
    for constant, place in found.stored_constants.items():
        if residual < _TABLE_PLACES * constant.last_place / abs(constant.value):
            yield f"{place} stores a rounded constant, which has no shadow there; pass it as an argument"
    for tensors, other, others_addresses in (
        (habits.outside_tensors, "kernel", run.read),
        (run.outside_tensors, "reference", habits.outside_tensors.keys()),
    ):
        for address, (place, epsilon) in tensors.items():
            if address not in others_addresses and residual < _TABLE_PLACES * epsilon:
                yield f"{place} uses a rounded tensor that the {other} does not; pass it to both as an input"


class Allowance(NamedTuple):
    reason: str
    sizes: dict[str, Array | float]
    """By how much it may move each output."""


def allowances(trial: Trial, run: Run, habits: Habits, outputs: Sequence[Comparison]) -> Iterator[Allowance]:
    """Those whose reach can be measured, each by one more run. They never make a kernel right."""
    found = run.findings

    def changes(setting: Setting) -> dict[str, Array]:
        shadows = trial.shadowed(setting).shadows
        return {x.name: x.change_in(shadows[x.name]) for x in outputs}

    if codes := [x.name for x in outputs if x.is_of_codes and (x.want != np.rint(x.want)).any()]:
        yield Allowance(
            f"{codes[0]} is not the integer nearest to the reference; if it is meant to round another way, "
            "round so in the reference",
            dict.fromkeys(codes, 0.5),
        )
    for constant, place in found.polynomials.items():
        reason = f"the polynomial at {place} is no function that we know; pass its values as an input"
        moved = changes(Setting(bent=constant))
        yield Allowance(
            reason,
            {x.name: np.where(moved[x.name] > 0, largest(moved[x.name], x.ordinary), 0) for x in outputs},
        )
    if found.functions:
        moved = changes(Setting(bends_replaced=True))
        yield Allowance(
            f"the function at {first_few(found.functions, _MOST_PLACES)} is known only on some of its paths; "
            "pass its values as an input",
            {name: np.where(x > 0, np.inf, 0) for name, x in moved.items()},
        )
        moved = changes(Setting(shakes_functions=True))
        yield Allowance(
            f"the function at {first_few(found.functions, _MOST_PLACES)} is too coarse for this difference; "
            "choose inputs that make it larger",
            {x.name: largest(moved[x.name], x.ordinary) for x in outputs},
        )
    shifted = cache(lambda shift: changes(Setting(tie_shift=shift)))  # one run moves ties and close calls
    for shift in (1, -1) if found.ties and habits.quantises else ():
        reason = f"{first_few(found.ties, _MOST_PLACES)} rounds a tie; leave the reference unrounded"
        yield Allowance(reason, {**shifted(shift)})
    for shift in (1, -1) if found.close_calls else ():
        yield Allowance(
            f"{first_few(found.close_calls, _MOST_PLACES)} compares values that are equal but for float64's "
            "own noise; choose inputs that are further from its threshold",
            {**shifted(shift)},
        )
    if found.quantisers and not habits.quantises:
        moved = changes(Setting(keeps_fractions=True))
        yield Allowance(
            f"{first_few(found.quantisers, _MOST_PLACES)} rounds to a whole number that is used again; "
            "round there in the reference too",
            {x.name: np.where(moved[x.name] > 0, np.inf, 0) for x in outputs if not x.is_of_codes},
        )
