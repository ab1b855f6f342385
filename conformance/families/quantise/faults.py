"""Quantisers that find a block's range, or make and store its scale, in another way."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.replay import Change, Hypothesis, Replay, after, before, choosing, instead
from zeroulp.conformance.families.quantise.overlaps import overlapping_rows
from zeroulp.conformance.families.quantise.subject import Conversion, Quantising
from zeroulp.conformance.families.quantise.variants import other_choices, other_recipes
from zeroulp.conformance.families.scale_values import POWERS_OF_TWO, STORED_FAULTS
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.layouts.scales import padded_128x4, to_128x4
from zeroulp.simulator.models.elementwise.convert import Rounding
from zeroulp.simulator.models.quantise.lmdeploy_quantize_fp8 import Fp8Steps
from zeroulp.simulator.models.quantise.lmdeploy_quantize_kv import KvSteps
from zeroulp.simulator.models.quantise.steps import Quantiser
from zeroulp.simulator.oracles import Oracle

_E4M3_LARGEST = np.float32(448)
_LARGEST = {448: "e4m3's ", 240: "e4m3fnuz's ", 224: "", 57344: "e5m2's ", 127: "int8's "}
_DIRECTIONS = {
    "rn": "to the nearest",
    "rna": "to the nearest, with ties away from zero",
    "rz": "toward zero",
    "rp": "up",
    "rm": "down",
}
_range_fault = partial(Hypothesis, "quantiser_range")


def _stored(name: str, change: Callable[[Array], Array], r: Replay) -> Replay:
    """With other values in an output that has no part in the codes."""

    def compute(now: Replay) -> dict[str, Array]:
        outputs: Any = r.compute(now)
        return dict(outputs | {name: change(outputs[name].astype(np.float32)).astype(outputs[name].dtype)})

    return replace(r, compute=compute)


def _shared_faults(width: int, unseen: float) -> Iterator[Hypothesis]:
    """`unseen` is a value that has no part in a range."""

    def seeing(count: int, period: int) -> Change:
        return before("extremes", lambda x: np.where(np.arange(x.shape[1]) % period < count, x, unseen))

    for count in (count for count in (8, 16, 32, 64, 96, 127) if count < width):
        text = f"the range is taken over only the first {count} values of each {width}"
        yield _range_fault(text, seeing(count, width))
    for period in (2, 4, 8):
        yield _range_fault(f"the range is taken over only one value in {period}", seeing(1, period))
        yield _range_fault(f"the range misses the last value of each {period}", seeing(period - 1, period))
    yield _range_fault(f"the range misses the last value of each {width}", seeing(width - 1, width))
    for kind, words, change in STORED_FAULTS:
        yield Hypothesis(kind, f"the stored scales {words}", partial(_stored, "out_scale", change))


def _exact_quotients(steps: Fp8Steps, top: Array, form: Oracle) -> tuple[Array, Array]:
    return top / _E4M3_LARGEST, _E4M3_LARGEST / top


def _exact_reciprocal(steps: Fp8Steps, top: Array, form: Oracle) -> tuple[Array, Array]:
    return top / _E4M3_LARGEST, 1 / (top / _E4M3_LARGEST)


def _rounded_scale(rounding: Callable[[Array], Array], scale_and_factor: Any) -> tuple[Array, Array]:
    scale = rounding(scale_and_factor[0])
    return scale, 1 / scale


def _with_scales(scales: Array, block_rows: int, r: Replay) -> Replay:
    return _stored("out_scale", lambda _: scales[r.rows // block_rows], r)


def fp8_faults(subject: Quantising) -> Iterator[Hypothesis]:
    general = Quantiser((subject.block_rows, subject.block_width), x_format=type_name(subject.x))
    for text, exact in (  # for square blocks these narrow the factor, which `general` cannot
        ("the scale and the factor are exact quotients", _exact_quotients),
        ("the factor is the exact reciprocal of the scale", _exact_reciprocal),
    ):
        yield Hypothesis(LEGAL, text, instead("scale_and_factor", exact))
    text = "the values are divided by the scale, an exact quotient"
    yield _by_other_steps(text, replace(general, floor=subject.steps.floor))
    if subject.block_rows > 1:
        yield Hypothesis(LEGAL, "the factor stays in float32", choosing(factor_format="f32"))
    recipes = [_by_other_steps(text, x) for text, x in other_recipes(general) if x.power_of_two == "no"]
    yield from recipes
    yield from overlapping_rows(subject, recipes)
    for floor in (1e-4, 1e-6, 1e-10, 1e-12):
        text = f"a block's largest magnitude is taken to be at least {floor:g}"
        yield _range_fault(text, choosing(floor=floor))
    text = "a block of zeros is not guarded against, so its factor is infinite"
    yield _range_fault(text, choosing(floor=0.0))
    for kind, words, rounding in POWERS_OF_TWO:
        change = after("scale_and_factor", partial(_rounded_scale, rounding))
        yield Hypothesis(kind, f"the scales {words}", change)
    yield from _symmetric_faults(subject, 448)


def _by_other_steps(text: str, steps: Quantiser) -> Hypothesis:
    return Hypothesis(LEGAL, text, lambda r: replace(r, steps=steps))


def _symmetric_faults(subject: Quantising, right_largest: float) -> Iterator[Hypothesis]:
    text = "a block's largest value is taken, not its largest magnitude"
    yield _range_fault(text, before("extremes", lambda x: np.fmax(x, 0)))
    text = "the largest magnitude is not reset from block to block"
    yield _range_fault(text, after("extremes", partial(np.maximum.accumulate, axis=1)))
    for largest, whose in _LARGEST.items():
        if largest != right_largest:
            text = f"blocks are scaled to {whose}{largest}, not to {right_largest:g}"
            yield Hypothesis("flavour", text, choosing(largest=float(largest)))
    if subject.scales is not None:
        for words, moved in _moved_scales(subject.scales.reshape(-1, subject.scales.shape[-1])):
            change = partial(_with_scales, moved, subject.block_rows)
            yield Hypothesis("scale_layout", f"the scales are stored {words}", change)
    yield from _shared_faults(subject.block_width, 0.0)


def _moved_scales(scales: Array) -> Iterator[tuple[str, Array]]:
    if min(scales.shape) > 1:
        yield "transposed", scales.T.reshape(scales.shape)
        yield "transposed", scales.reshape(scales.shape[::-1]).T
    if padded_128x4(*scales.shape) == scales.shape:
        words = "in tiles of 128×4; if that is meant, set out_scale_layout to 128x4"
        yield words, to_128x4(scales).reshape(scales.shape)


def _rounding_scales(rounding: Callable[[Array], Array]) -> Callable[..., Array]:
    return lambda steps, top, f: rounding(f.div(top, steps.top_value))


def general_faults(subject: Quantising) -> Iterator[Hypothesis]:
    steps: Quantiser = subject.steps
    recipes = [_by_other_steps(text, x) for text, x in other_recipes(steps)]
    yield from recipes
    for name, value in other_choices(steps):
        yield Hypothesis(LEGAL, f"{name} is {value}", choosing(**{name: value}))
    yield from overlapping_rows(subject, recipes)
    if steps.tensor_scale is None and steps.apply != "factor":
        for kind, words, rounding in POWERS_OF_TWO:
            text = f"the scales, each a block's largest magnitude over {steps.top_value:g}, {words}"
            yield Hypothesis(kind, text, instead("scales", _rounding_scales(rounding)))
    if steps.tensor_scale:
        for words, value in (("ignored", 1.0), ("inverted", float(1 / np.float32(steps.tensor_scale)))):
            yield Hypothesis("scale_misuse", f"tensor_scale is {words}", choosing(tensor_scale=value))
    yield from _symmetric_faults(subject, float(steps.top_value))


def conversion_faults(subject: Conversion) -> Iterator[Hypothesis]:
    """The engine knows the other directions of an ordinary rounding to the nearest."""
    steps = subject.steps
    if isinstance(steps, Rounding) and (steps.direction != "rn" or subject.out_dtype in ("f32", "e8m0")):
        for direction, words in _DIRECTIONS.items():
            text = f"the result is rounded {words}; if that is meant, set rounding to {direction}"
            yield Hypothesis("rounding", text, choosing(direction=direction))


def _with_zero(extremes: tuple[Array, Array]) -> tuple[Array, Array]:
    low, high = extremes
    return np.fmin(low, 0), np.fmax(high, 0)


def _symmetric(extremes: tuple[Array, Array]) -> tuple[Array, Array]:
    low, high = extremes
    return -np.fmax(-low, high), np.fmax(-low, high)


def _as_zero_point(r: Replay) -> Replay:
    outputs: Any = r.compute(r)
    return _stored("out_zero", lambda zero: -zero / outputs["out_scale"].astype(np.float32), r)


def _in_float32(steps: KvSteps, x: Array, scale: Array, zero: Array, form: Oracle) -> Array:
    return np.asarray(np.nan_to_num((x - zero.astype(x.dtype)[..., None]) / scale.astype(x.dtype)[..., None]))


def kv_faults(subject: Quantising) -> Iterator[Hypothesis]:
    text = "the range always takes in 0, as with idle lanes that hold it"
    yield _range_fault(text, after("extremes", _with_zero))
    yield _range_fault("the range is symmetric about 0", after("extremes", _symmetric))
    span = subject.steps.span
    for other in (span + 1, span - 1, span // 2):
        yield _range_fault(f"the range is divided by {other}, not by {span}", choosing(span=other))
    zero_fault = partial(Hypothesis, "nibble_or_zero")
    yield zero_fault("the zero is stored negated", partial(_stored, "out_zero", np.negative))
    yield zero_fault("the zero is stored as −minimum/scale, not as the minimum", _as_zero_point)
    yield Hypothesis(LEGAL, "the codes are computed in float32", instead("normalised", _in_float32))
    yield from _shared_faults(subject.block_width, np.nan)
