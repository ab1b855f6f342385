"""Faults in the last step of any kernel: the rounding to the output's format, and a gain before it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from zeroulp.conformance.diagnosis.replay import Change, Hypothesis, Replay, Subject
from zeroulp.simulator.formats import FORMATS, Array, Format, bits, round_to, widen
from zeroulp.simulator.models.matrices import narrow

_RULES: dict[str, Callable[[Array, Array], Array]] = {
    # Whether a magnitude goes up, from its side of the midpoint (-1, 0 or 1) and whether it is negative.
    "truncated toward zero": lambda side, negative: side > 1,
    "rounded with ties away from zero": lambda side, negative: side >= 0,
    "rounded with ties toward zero": lambda side, negative: side > 0,
    "rounded with ties toward +∞": lambda side, negative: (side > 0) | (side == 0) & ~negative,
    "rounded toward −∞": lambda side, negative: negative,
    "rounded toward +∞": lambda side, negative: ~negative,
    "rounded away from zero": lambda side, negative: side > -2,
}
_FAMILIES = (("f16", "bf16"), ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"))


def other_flavours(name: str) -> list[str]:
    """The formats of the same width, with which this one gets confused."""
    return [other for family in _FAMILIES if name in family for other in family if other != name]


def round_by(rule: str, x: Array, fmt: Format) -> Array:
    nearest, values = narrow(x, fmt.name), widen(x) if fmt.signed else np.fmax(widen(x), 0)
    lower = bits(nearest) - (np.abs(widen(nearest)) > np.abs(values))
    at_top = (lower & ~np.array(fmt.sign_bit, lower.dtype)) >= (fmt.infinity_code or fmt.largest_code)
    upper = lower + ~at_top
    low, high = (np.abs(widen(codes.view(fmt.dtype))) for codes in (lower, upper))
    up = _RULES[rule](np.sign(2 * np.abs(values) - low - high), np.signbit(values)) & (low < np.abs(values))
    return np.where(np.isnan(values), bits(nearest), np.where(up, upper, lower)).view(fmt.dtype)


def through(x: Array, name: str) -> Array:
    """As float32, after a stay in a narrower format."""
    return narrow(x, name).astype(np.float32)


def flushed(x: Array, fmt: Format) -> Array:
    tiny = np.abs(widen(x)) < 2.0**fmt.min_exponent
    return np.where(tiny, bits(x) & np.array(fmt.sign_bit, bits(x).dtype), bits(x)).view(fmt.dtype)


def storing(store: Callable[[Array], Array]) -> Change:
    return lambda r: replace(r, store=lambda _, x: store(x))


def _after_store(change: Callable[[Array], Array]) -> Change:
    return lambda r: replace(r, store=lambda replay, x: change(r.store(replay, x)))


def _then(change: Callable[[Array], Array]) -> Change:
    return lambda r: r.then(change)


def _as_flavour(other: str, saturate: bool, fmt: Format, x: Array) -> Array:
    return round_to(x, other, saturate=saturate).view(fmt.dtype)


def store_faults(subject: Subject) -> Iterator[Hypothesis]:
    if (fmt := FORMATS.get(subject.out_dtype)) is None:  # whole numbers are stored as they are
        return
    for rule in _RULES if fmt.name not in ("f32", "e8m0") else ():
        text = f"the result is {rule}, not rounded to the nearest even {fmt.name}"
        yield Hypothesis("rounding", text, storing(partial(round_by, rule, fmt=fmt)))
    for name in ("f16", "bf16"):
        if name != fmt.name:
            text = f"the result is rounded to {name} before it becomes {fmt.name}"
            yield Hypothesis("double_rounding", text, _then(partial(through, name=name)))
    for saturate, words in (
        (True, "saturates at its largest value"),
        (False, "overflows instead of saturating"),
    ):
        store = storing(partial(round_to, fmt=fmt, saturate=saturate))
        yield Hypothesis("range_ends", f"the conversion to {fmt.name} {words}", store)
    if fmt.exponent_bits:
        yield Hypothesis(
            "range_ends", "subnormal outputs are flushed to zero", _after_store(partial(flushed, fmt=fmt))
        )
        tiny = 2.0**fmt.min_exponent
        flush = _then(lambda x: np.where(np.abs(x) < tiny, x * 0, x))
        yield Hypothesis(
            "range_ends", f"results below {fmt.name}'s least normal value are flushed to zero", flush
        )
        yield Hypothesis(
            "range_ends",
            "−0 is stored as +0",
            _after_store(lambda x: np.where(widen(x) == 0, 0, bits(x)).view(fmt.dtype)),
        )
        to_plus_zero = _then(lambda x: np.where(np.abs(x) < tiny, 0, x))
        yield Hypothesis(
            "range_ends", f"results below {fmt.name}'s least normal value become +0", to_plus_zero
        )
        yield Hypothesis("range_ends", "NaN is stored as 0", _then(lambda x: np.where(np.isnan(x), 0, x)))
    if fmt.name == "bf16":
        upper_half = storing(lambda x: (bits(x.astype(np.float32)) >> 16).astype(np.uint16).view(fmt.dtype))
        yield Hypothesis("rounding", "the result is the upper half of its float32, not rounded", upper_half)
    if fmt.name == "e4m3":
        yield Hypothesis(
            "flavour",
            "values are clamped to ±240, as for e4m3fnuz",
            _then(partial(np.clip, min=-240, max=240)),
        )
    if not fmt.exponent_bits:
        wrapping = storing(
            lambda x: (np.rint(x).astype(np.int64) & fmt.largest_code).astype(np.uint8).view(fmt.dtype)
        )
        yield Hypothesis("range_ends", "codes wrap round instead of saturating", wrapping)
    for other in other_flavours(fmt.name):
        for saturate in (True, False):
            store = storing(partial(_as_flavour, other, saturate, fmt))
            yield Hypothesis("flavour", f"the output is written as {other}, not as {fmt.name}", store)


def gain_faults(subject: Subject) -> Iterator[Hypothesis]:
    """One factor on every result, or one addend, found from the errors themselves."""
    window = subject.around_mismatches(subject.screened_rows * 2, 64, subject.parts[subject.focus].rows)
    (replay,) = subject.replays(window)
    right = replace(replay, store=lambda _, x: x).run()["out"]
    offsets = (widen(window.of(subject.got["out"])) - right)[window.of(subject.wrong)]
    if len(offsets) and np.median(np.abs(offsets - (offset := np.median(offsets)))) < abs(offset) / 4:
        for value in dict.fromkeys(np.float32(f"{offset:.{n}g}") for n in range(1, 8)):
            text = f"{value!s} is added to the result, as if the output had not been cleared"
            yield Hypothesis(
                "bias_per_slice", text, _then(partial(np.add, value)), fitted_values=1, constant=float(value)
            )
    ratios = (widen(window.of(subject.got["out"])) / right)[window.of(subject.wrong)]
    if not (ratios := ratios[np.isfinite(ratios)]).size or (middle := np.median(ratios)) == 0:
        return
    if np.median(np.abs(ratios / middle - 1)) > abs(middle - 1) / 4:
        return
    rounded = [
        2.0 ** np.rint(np.log2(abs(middle))) * np.sign(middle),
        *(float(f"{middle:.{n}g}") for n in range(2, 8)),
    ]
    for gain in dict.fromkeys(np.array([*rounded, middle], np.float32).tolist()):
        text = f"the result is multiplied by {np.float32(gain)!s}"
        yield Hypothesis("scale_misuse", text, partial(with_gain, gain), fitted_values=1, constant=gain)


def with_gain(gain: float, replay: Replay) -> Replay:
    return replay.then(lambda x: replay.oracle.mul(x, gain))
