"""Decode attention whose softmax or merge is done in another way: the legal choices, and the faults."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay, after, around, both, choosing, instead
from zeroulp.conformance.diagnosis.stores import through
from zeroulp.conformance.families.attention.common_faults import (
    FINITE_INFINITIES,
    LIKELY_SPLITS,
    LOG2_E,
    WRONG_BASES,
    setting,
    softmax_scale_faults,
)
from zeroulp.conformance.families.attention.decode import Decoding
from zeroulp.simulator.formats import Array, widen
from zeroulp.simulator.layouts.attention import TILE_TOKENS
from zeroulp.simulator.matrices import ceil_div
from zeroulp.simulator.models.attention.decode_steps import MAX_SPLITS, Cache, Decode
from zeroulp.simulator.models.attention.softmax import SoftmaxState, SoftmaxStep, running_sum, sum_in_order

Parts = list[SoftmaxState]
_merge_fault = partial(Hypothesis, "merge_weights")
_FACTORS: dict[str, Callable[[float], float]] = {
    "lacks the factor log2(e)": lambda c: c / LOG2_E,
    "has the factor log2(e) twice": lambda c: c * LOG2_E,
    "lacks the softmax scale": lambda c: LOG2_E,
    "lacks the softmax scale and log2(e)": lambda c: 1.0,
}


def _summed(steps: Decode, step: SoftmaxStep, total: Array, rescale: Any, weights: Array) -> SoftmaxStep:
    """The step, but with its total made from these."""
    return step._replace(total=running_sum(total, rescale, weights, steps.fused_sum, steps.form))


def _unfused_exponent(step: Any, steps: Decode, maximum: Array, total: Array, scores: Array) -> SoftmaxStep:
    right, form = step(steps, maximum, total, scores), steps.form
    exponents = form.mul(form.add(scores, -right.maximum, ftz=True), steps.scale_log2, ftz=True)
    weights = np.where(right.maximum == -np.inf, np.float32(0), form.sfu("ex2.approx.ftz", exponents))
    return _summed(steps, right._replace(weights=weights), total, right.rescale, weights)


def _rounded_sum(step: Any, steps: Decode, maximum: Array, total: Array, scores: Array) -> SoftmaxStep:
    right = step(steps, maximum, total, scores)
    return _summed(steps, right, total, right.rescale, steps.numerator_weights(right.weights))


def _dividing(finish: Any, steps: Decode, parts: Parts) -> Any:
    return parts[0].output / parts[0].total[..., None] if len(parts) == 1 else finish(steps, parts)


def _other_splits(subject: Decoding) -> Iterator[int]:
    """One split count for each way in which the screened sequence can be cut up and merged."""
    tiles = max(ceil_div(len(subject.steps.visible(subject.lengths[subject.focus])), TILE_TOKENS), 1)
    longest = max(ceil_div(max(subject.lengths), TILE_TOKENS), 1)
    ways: dict[tuple[int, ...], int] = {}
    for splits in sorted(range(1, MAX_SPLITS + 1), key=lambda count: (count.bit_count() > 1, count)):
        tiles_in_a_split = (ceil_div(count, splits) for count in (tiles, tiles + 1, longest))
        ways.setdefault((*tiles_in_a_split, splits > 32), splits)
    return (splits for splits in ways.values() if splits != subject.steps.splits)


def legal_softmaxes(subject: Decoding) -> Iterator[Hypothesis]:
    legal, fused = partial(setting, LEGAL), not subject.steps.fused_sum
    yield legal(f"the running sum is {'fused' if fused else 'not fused'} with its rescaling", fused_sum=fused)
    for splits in () if subject.steps.partials else _other_splits(subject):
        yield legal("the tokens are split in another way", splits=splits)
        if splits.bit_count() == 1:
            yield legal("the tokens are split and summed in another way", splits=splits, fused_sum=fused)
    for neighbour in np.nextafter(np.float32(subject.steps.scale_log2), np.array([0, np.inf], np.float32)):
        yield legal("the softmax scale is rounded the other way", scale_log2=float(neighbour))
    for text, change in (
        ("the maximum is subtracted before the scores are scaled", around("step", _unfused_exponent)),
        ("the weights stay in float32", instead("numerator_weights", lambda steps, weights: weights)),
        ("the weights are rounded to 16 bits for the denominator too", around("step", _rounded_sum)),
        ("the tiles are taken from the first to the last", after("tiles", lambda tiles: [*tiles][::-1])),
        ("the output is divided by the sum, not multiplied by its reciprocal", around("finish", _dividing)),
    ):
        yield Hypothesis(LEGAL, text, change)


def _missed_rescale(
    missed: Any, step: Any, steps: Decode, maximum: Array, total: Array, scores: Array
) -> Any:
    new = step(steps, maximum, total, scores)
    if "sum" in missed:
        new = _summed(steps, new, total, 1.0, new.weights)
    return new._replace(rescale=np.ones_like(new.rescale)) if "output" in missed else new


def _with_factor(factor: Callable[[float], float], method: Any, steps: Decode, *arguments: Any) -> Any:
    return method(replace(steps, scale_log2=float(np.float32(factor(steps.scale_log2)))), *arguments)


def _wrong_rescale(factor: Any, step: Any, steps: Decode, maximum: Array, total: Array, scores: Array) -> Any:
    right = step(steps, maximum, total, scores)
    rescale = _with_factor(factor, step, steps, maximum, total, scores).rescale
    return _summed(steps, right._replace(rescale=rescale), total, rescale, right.weights)


def _exponent_faults(step: str, what: str) -> Iterator[Hypothesis]:
    for words, factor in (_FACTORS | {"is left out, so that all weigh the same": lambda c: 1e-37}).items():
        yield _merge_fault(f"the exponent that merges {what} {words}", around(step, _with_factor, factor))


def _weight_faults() -> Iterator[Hypothesis]:
    yield from _exponent_faults("merge", "the splits")
    yield from _exponent_faults("join", "a block's warps")
    for words, factor in _FACTORS.items():
        text = f"the exponent that rescales between tiles {words}"
        yield _merge_fault(text, around("step", _wrong_rescale, factor))
    for missed in (["output"], ["sum"], ["output", "sum"]):
        text = f"a new maximum does not rescale the running {' and '.join(missed)}"
        yield _merge_fault(text, around("step", _missed_rescale, missed))


def _merging(change: Callable[[Parts], Parts], finish: Any, steps: Decode, parts: Parts) -> Any:
    return finish(steps, change(parts) if len(parts) > 1 else parts)


def _narrow_states(name: str, parts: Parts) -> Parts:
    return [SoftmaxState(*(through(x, name) for x in part)) for part in parts]


def _narrow_output(name: str, attend: Any, steps: Decode, q: Array, k: Cache, *rest: Any) -> Any:
    part, is_alone = attend(steps, q, k, *rest), len(steps.split_tiles(len(k.data))) == 1
    return part if is_alone else part._replace(output=through(part.output, name))


def _averaged(finish: Any, steps: Decode, parts: Parts) -> Any:
    outputs = np.stack([finish(steps, [part]) for part in parts])
    return sum_in_order(outputs, steps.form) / np.float32(len(parts))


def _by_log_sums(factor: float, finish: Any, steps: Decode, parts: Parts) -> Any:
    """Normalised outputs, each weighted by its log-sum-exp times this factor."""
    if len(parts) == 1:
        return finish(steps, parts)
    output, maximum, total = (widen(np.stack(x)) for x in zip(*parts, strict=True))
    logs = (maximum * steps.scale_log2 + np.log2(total)) * factor
    weights = np.exp2(logs - logs.max(axis=0))
    weights /= weights.sum(axis=0)
    return (output * (weights / total)[..., None]).sum(axis=0).astype(np.float32)


def _normalised_merge_faults() -> Iterator[Hypothesis]:
    yield _merge_fault("the splits' normalised outputs are averaged", around("finish", _averaged))
    for text, factor in WRONG_BASES.items():
        yield _merge_fault(text, around("finish", _by_log_sums, factor))


def merges_of_other_splits(subject: Decoding) -> Iterator[Hypothesis]:
    tiles = ceil_div(len(subject.steps.visible(max(subject.lengths))), TILE_TOKENS)
    for splits in () if subject.steps.partials or tiles < 2 else LIKELY_SPLITS:
        if ceil_div(tiles, splits) != ceil_div(tiles, subject.steps.splits) and splits < 2 * tiles:
            variant = setting(LEGAL, "the tokens are split in another way", splits=splits)
            yield from (
                both(variant, fault)
                for fault in (*_normalised_merge_faults(), *_exponent_faults("merge", "the splits"))
            )


def _split_faults() -> Iterator[Hypothesis]:
    yield from _normalised_merge_faults()
    for text, kept in (
        ("the first split is dropped", slice(1, None)),
        ("the last split is dropped", slice(-1)),
        ("only the first split counts", slice(1)),
        ("only the last split counts", slice(-1, None)),
    ):
        yield _merge_fault(text, around("finish", _merging, itemgetter(kept)))
    for name in ("f16", "bf16"):
        text = f"each split's output is kept in {name}"
        yield Hypothesis("narrow_partials", text, around("attend", _narrow_output, name))
        text = f"each split's output, maximum and sum are kept in {name}"
        yield Hypothesis("narrow_partials", text, around("finish", _merging, partial(_narrow_states, name)))


def _masking(value: float, r: Replay, score_weight: int = 0, **choices: float) -> Replay:
    def mask(steps: Decode, scores: Array) -> Array:
        return steps.form.add(scores * score_weight, value, ftz=True)

    return r.set(**choices).overriding(mask=mask)


def _infinity_faults() -> Iterator[Hypothesis]:
    fault = partial(Hypothesis, "finite_infinity")
    for value in FINITE_INFINITIES:
        words, masking = f"{value:g} stands in for −∞", partial(_masking, value)
        yield fault(f"{words}, put in place of masked scores", masking)
        yield fault(f"{words}, added to masked scores", partial(masking, score_weight=1))
        yield fault(f"the running maximum starts at {value:g}, not at −∞", choosing(first_maximum=value))
        yield fault(f"{words} in masks and in the first maximum", partial(masking, first_maximum=value))
    yield fault("the running maximum starts at 0, not at −∞", choosing(first_maximum=0.0))


def softmax_faults(subject: Decoding) -> Iterator[Hypothesis]:
    yield from softmax_scale_faults("scale_log2", subject.steps.scale_log2, LOG2_E)
    for size in (64, 128, 192, 256):
        factor = float(np.float32(LOG2_E / float(np.sqrt(np.float32(size)))))
        yield setting("scale_misuse", f"the softmax scale is that of head size {size}", scale_log2=factor)
    yield from _weight_faults()
    if subject.steps.splits > 1:
        yield from _split_faults()
    yield from _infinity_faults()
    text = "slots outside the sequence or window are not masked"
    yield Hypothesis("padding_leak", text, instead("mask", lambda steps, scores: scores))
