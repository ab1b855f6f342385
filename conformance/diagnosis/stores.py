"""Faults in the last step of any kernel: the rounding to the output's format, and a gain before it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.replay import Change, Hypothesis, Replay, Subject
from zeroulp.simulator.formats import BF16, FORMATS, Array, Format, bits, round_to, widen
from zeroulp.simulator.matrices import narrow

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
_FAMILIES = (("f16", "bf16"), ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"), ("e2m3", "e3m2"))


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


def _storing(store: Callable[..., Array], **given: Any) -> Change:
    return lambda r: replace(r, store=lambda _, x: store(x=x, **given))


def _after_store(change: Callable[[Array], Array]) -> Change:
    return lambda r: replace(r, store=lambda replay, x: change(r.store(replay, x)))


def _then(change: Callable[[Array], Array]) -> Change:
    return lambda r: r.then(change)


def _as_flavour(x: Array, other: str, saturate: bool, fmt: Format) -> Array:
    return round_to(x, other, saturate=saturate).view(fmt.dtype)


def _upper_half(x: Array) -> Array:
    return (bits(x.astype(np.float32)) >> 16).astype(np.uint16).view(BF16.dtype)


def _wrapped(x: Array, fmt: Format) -> Array:
    return np.asarray((np.rint(x).astype(np.int64) & fmt.largest_code).astype(np.uint8).view(fmt.dtype))


def _range_faults(fmt: Format) -> Iterator[tuple[str, Change]]:
    conversion, rounding = f"the conversion to {fmt.name}", partial(round_to, fmt=fmt)
    yield f"{conversion} saturates at its largest value", _storing(rounding, saturate=True)
    yield f"{conversion} overflows instead of saturating", _storing(rounding, saturate=False)
    if not fmt.exponent_bits:
        yield "codes wrap round instead of saturating", _storing(_wrapped, fmt=fmt)
        return
    tiny, tiny_results = 2.0**fmt.min_exponent, f"results below {fmt.name}'s least normal value"
    yield "subnormal outputs are flushed to zero", _after_store(partial(flushed, fmt=fmt))
    yield f"{tiny_results} are flushed to zero", _then(lambda x: np.where(np.abs(x) < tiny, x * 0, x))
    yield "−0 is stored as +0", _after_store(lambda x: np.where(widen(x) == 0, 0, bits(x)).view(fmt.dtype))
    yield f"{tiny_results} become +0", _then(lambda x: np.where(np.abs(x) < tiny, 0, x))
    yield "NaN is stored as 0", _then(lambda x: np.where(np.isnan(x), 0, x))


def store_faults(subject: Subject) -> Iterator[Hypothesis]:
    if (fmt := FORMATS.get(subject.out_dtype)) is None:  # whole numbers are stored as they are
        return
    for rule in _RULES if fmt.name not in ("f32", "e8m0") else ():
        text = f"the result is {rule}, not rounded to the nearest even {fmt.name}"
        yield Hypothesis("rounding", text, _storing(round_by, rule=rule, fmt=fmt))
    for name in (name for name in ("f16", "bf16") if name != fmt.name):
        text = f"the result is rounded to {name} before it becomes {fmt.name}"
        yield Hypothesis("double_rounding", text, _then(partial(through, name=name)))
    yield from (Hypothesis("range_ends", *fault) for fault in _range_faults(fmt))
    if fmt.name == "bf16":
        text = "the result is the upper half of its float32, not rounded"
        yield Hypothesis("rounding", text, _storing(_upper_half))
    if fmt.name == "e4m3":
        text = "values are clamped to ±240, as for e4m3fnuz"
        yield Hypothesis("flavour", text, _then(partial(np.clip, min=-240, max=240)))
    for other, saturate in product(other_flavours(fmt.name), (True, False)):
        text = f"the output is written as {other}, not as {fmt.name}"
        yield Hypothesis("flavour", text, _storing(_as_flavour, other=other, saturate=saturate, fmt=fmt))


def _addends(offsets: Array) -> list[np.float32]:
    """The offset that most errors share, if there is one, to ever more digits."""
    if not offsets.size or not np.median(np.abs(offsets - (middle := np.median(offsets)))) < abs(middle) / 4:
        return []
    return [np.float32(f"{middle:.{digits}g}") for digits in range(1, 8)]


def _gains(ratios: Array) -> list[np.float32]:
    """The same for a ratio, with the nearest power of two first."""
    if not ratios.size or (middle := np.median(ratios)) == 0:
        return []
    if np.median(np.abs(ratios / middle - 1)) > abs(middle - 1) / 4:
        return []
    power_of_two = 2.0 ** np.rint(np.log2(abs(middle))) * np.sign(middle)
    return [*map(np.float32, [power_of_two, *(f"{middle:.{digits}g}" for digits in range(2, 8)), middle])]


def gain_faults(subject: Subject) -> Iterator[Hypothesis]:
    """One factor on every result, or one addend, found from the errors themselves."""
    window = subject.around_mismatches(subject.screened_rows * 2, 64, subject.parts[subject.focus].rows)
    (replay,), wrong = subject.replays(window), window.of(subject.wrong)
    unrounded = replace(replay, store=lambda _, x: x).run()["out"][wrong]
    got, fitted = widen(window.of(subject.got["out"]))[wrong], partial(Hypothesis, fitted_values=1)
    for addend in dict.fromkeys(_addends(got - unrounded)):
        text = f"{addend!s} is added to the result, as if the output had not been cleared"
        yield fitted("bias_per_slice", text, _then(partial(np.add, addend)), constant=float(addend))
    ratios = got / unrounded
    for gain in dict.fromkeys(_gains(ratios[np.isfinite(ratios)])):
        text = f"the result is multiplied by {gain!s}"
        yield fitted("scale_misuse", text, partial(with_gain, float(gain)), constant=float(gain))


def with_gain(gain: float, replay: Replay) -> Replay:
    return replay.then(lambda x: replay.oracle.mul(x, gain))
