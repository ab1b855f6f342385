"""Quantisers that find a block's range, or make and store its scale, in another way."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.replay import Change, Hypothesis, Replay, after, before, choosing, instead
from zeroulp.conformance.families.quantise.subject import Quantising
from zeroulp.conformance.families.scale_values import POWERS_OF_TWO, STORED_FAULTS
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.quantise.lmdeploy_quantize_fp8 import Fp8Steps, Quantized
from zeroulp.simulator.models.quantise.lmdeploy_quantize_kv import KvSteps
from zeroulp.simulator.oracles import Oracle

_E4M3_LARGEST = np.float32(448)
_range_fault = partial(Hypothesis, "quantiser_range")


def _stored(name: str, change: Callable[[Array], Array], r: Replay) -> Replay:
    """With other values in an output that has no part in the codes."""

    def compute(now: Replay) -> dict[str, Array]:
        outputs: Any = r.compute(now)
        return dict(outputs | {name: change(outputs[name].astype(np.float32)).astype(outputs[name].dtype)})

    return replace(r, compute=compute)


def _seeing(count: int, period: int) -> Change:
    """The range is taken over the first `count` values of each `period`."""
    return before("extremes", lambda x: np.where(np.arange(x.shape[1]) % period < count, x, np.nan))


def _shared_faults(width: int) -> Iterator[Hypothesis]:
    for count in (count for count in (8, 16, 32, 64, 96, 127) if count < width):
        text = f"the range is taken over only the first {count} values of each {width}"
        yield _range_fault(text, _seeing(count, width))
    for period in (2, 4, 8):
        yield _range_fault(f"the range is taken over only one value in {period}", _seeing(1, period))
        yield _range_fault(f"the range misses the last value of each {period}", _seeing(period - 1, period))
    yield _range_fault(f"the range misses the last value of each {width}", _seeing(width - 1, width))
    for kind, words, change in STORED_FAULTS:
        yield Hypothesis(kind, f"the stored scales {words}", partial(_stored, "out_scale", change))


def _exact_quotients(steps: Fp8Steps, top: Array, form: Oracle) -> tuple[Array, Array]:
    return top / _E4M3_LARGEST, _E4M3_LARGEST / top


def _exact_reciprocal(steps: Fp8Steps, top: Array, form: Oracle) -> tuple[Array, Array]:
    return top / _E4M3_LARGEST, 1 / (top / _E4M3_LARGEST)


def _divided(steps: Fp8Steps, x: Array, form: Oracle) -> Quantized:
    scale = steps.extremes(x) / _E4M3_LARGEST
    return Quantized(x / steps.spread(scale, x.shape), scale)


def _rounded_scale(rounding: Callable[[Array], Array], scale_and_factor: Any) -> tuple[Array, Array]:
    scale = rounding(scale_and_factor[0])
    return scale, 1 / scale


def _with_scales(scales: Array, block_rows: int, r: Replay) -> Replay:
    return _stored("out_scale", lambda _: scales[r.rows // block_rows], r)


def fp8_faults(subject: Quantising) -> Iterator[Hypothesis]:
    for text, change in (
        ("the scale and the factor are exact quotients", instead("scale_and_factor", _exact_quotients)),
        ("the factor is the exact reciprocal of the scale", instead("scale_and_factor", _exact_reciprocal)),
        ("the values are divided by the scale, an exact quotient", instead("scaled", _divided)),
    ):
        yield Hypothesis(LEGAL, text, change)
    if subject.block_rows > 1:
        yield Hypothesis(LEGAL, "the factor stays in float32", choosing(factor_format="f32"))
    for floor in (1e-4, 1e-6, 1e-10, 1e-12):
        text = f"a block's largest magnitude is taken to be at least {floor:g}"
        yield _range_fault(text, choosing(floor=floor))
    text = "a block of zeros is not guarded against, so its factor is infinite"
    yield _range_fault(text, choosing(floor=0.0))
    text = "a block's largest value is taken, not its largest magnitude"
    yield _range_fault(text, before("extremes", lambda x: np.fmax(x, 0)))
    text = "the largest magnitude is not reset from block to block"
    yield _range_fault(text, after("extremes", partial(np.maximum.accumulate, axis=1)))
    for largest, whose in ((240, "e4m3fnuz's "), (224, ""), (57344, "e5m2's "), (127, "int8's ")):
        text = f"blocks are scaled to {whose}{largest}, not to 448"
        yield Hypothesis("flavour", text, choosing(largest=float(largest)))
    for kind, words, rounding in POWERS_OF_TWO:
        change = after("scale_and_factor", partial(_rounded_scale, rounding))
        yield Hypothesis(kind, f"the scales {words}", change)
    if (scales := subject.scales) is not None and min(scales.shape) > 1:
        for moved in (scales.T.reshape(scales.shape), scales.reshape(scales.shape[::-1]).T):
            change = partial(_with_scales, moved, subject.block_rows)
            yield Hypothesis("scale_layout", "the scales are stored transposed", change)
    yield from _shared_faults(subject.block_width)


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
    yield from _shared_faults(subject.block_width)
