"""Attention whose softmax or merge is done in another way: the legal choices, and the faults."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import e, log2
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.replay import Change, Hypothesis, Replay
from zeroulp.conformance.diagnosis.stores import through
from zeroulp.conformance.families.attention.decode import Decoding, setting
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.attention import TILE_TOKENS
from zeroulp.simulator.models.attention.lmdeploy_decode_attention import MAX_SPLITS, Block, score_factor
from zeroulp.simulator.models.attention.softmax import SoftmaxState, SoftmaxStep, running_sum, sum_in_order
from zeroulp.simulator.models.matrices import ceil_div

_LOG2_E = log2(e)


def altered(**methods: Any) -> Change:
    """With methods of `Block` replaced. Each gets the original, then the block and its arguments."""

    def change(r: Replay) -> Replay:
        base = r.steps.get("block", Block)

        def method(name: str) -> Callable[..., Any]:
            return lambda self, *arguments: methods[name](getattr(base, name), self, *arguments)

        return r.set(block=type("Altered", (base,), {name: method(name) for name in methods}))

    return change


def _unfused_exponent(step: Any, block: Block, maximum: Array, total: Array, scores: Array) -> SoftmaxStep:
    right, form = step(block, maximum, total, scores), block.form
    exponents = form.mul(form.add(scores, -right.maximum, ftz=True), block.scale_log2, ftz=True)
    weights = np.where(right.maximum == -np.inf, np.float32(0), form.sfu("ex2.approx.ftz", exponents))
    return _summed(block, right._replace(weights=weights), total, right.rescale, weights)


def _summed(block: Block, step: SoftmaxStep, total: Array, rescale: Any, weights: Array) -> SoftmaxStep:
    return step._replace(total=running_sum(total, rescale, weights, block.fused_sum, block.form))


def _rounded_denominator(step: Any, block: Block, maximum: Array, total: Array, scores: Array) -> SoftmaxStep:
    right = step(block, maximum, total, scores)
    return _summed(block, right, total, right.rescale, block.numerator_weights(right.weights))


def _dividing(finish: Any, block: Block, parts: list[SoftmaxState], splits: int) -> Any:
    return parts[0].output / parts[0].total[..., None] if len(parts) == 1 else finish(block, parts, splits)


def _partitions(subject: Decoding) -> Iterator[int]:
    """One split count for each way in which the screened sequence can be cut up and merged."""
    tiles = max(
        ceil_div(
            min(length := subject.lengths[subject.focus], subject.params.get("window") or length), TILE_TOKENS
        ),
        1,
    )
    longest = max(ceil_div(max(subject.lengths), TILE_TOKENS), 1)
    seen: dict[Any, int] = {}
    for splits in sorted(range(1, MAX_SPLITS + 1), key=lambda count: (count.bit_count() > 1, count)):
        seen.setdefault(
            (ceil_div(tiles, splits), ceil_div(tiles + 1, splits), ceil_div(longest, splits), splits > 32),
            splits,
        )
    return (splits for splits in seen.values() if splits != subject.params.get("splits", 1))


def legal_softmaxes(subject: Decoding) -> Iterator[Hypothesis]:
    fused = not subject.params.get("fused_sum", True)
    yield setting(
        LEGAL, f"the running sum is {'' if fused else 'not '}fused with its rescaling", fused_sum=fused
    )
    for splits in () if subject.params.get("partials") else _partitions(subject):
        yield setting(LEGAL, "the tokens are split in another way", splits=splits)
        if splits.bit_count() == 1:
            yield setting(
                LEGAL, "the tokens are split and summed in another way", splits=splits, fused_sum=fused
            )
    factor = np.float32(score_factor(subject.parts[0].tensors["q"][None], subject.params.get("scale_log2")))
    for toward in (0, np.inf):
        yield setting(
            LEGAL,
            "the softmax scale is rounded the other way",
            scale_log2=float(np.nextafter(factor, np.float32(toward))),
        )
    for text, methods in (
        ("the maximum is subtracted before the scores are scaled", {"step": _unfused_exponent}),
        ("the weights stay in float32", {"numerator_weights": lambda _, block, weights: weights}),
        ("the weights are rounded to 16 bits for the denominator too", {"step": _rounded_denominator}),
        (
            "the tiles are taken from the first to the last",
            {"tiles": lambda tiles, *arguments: reversed([*tiles(*arguments)])},
        ),
        ("the output is divided by the sum, not multiplied by its reciprocal", {"finish": _dividing}),
    ):
        yield Hypothesis(LEGAL, text, altered(**methods))


def _missed_rescale(
    output: bool, total: bool, step: Any, block: Block, maximum: Array, old: Array, scores: Array
) -> Any:
    right = step(block, maximum, old, scores)
    right = _summed(block, right, old, 1.0, right.weights) if total else right
    return right._replace(rescale=np.ones_like(right.rescale)) if output else right


def _with_factor(factor: Callable[[float], float], method: Any, block: Block, *arguments: Any) -> Any:
    return method(replace(block, scale_log2=float(np.float32(factor(block.scale_log2)))), *arguments)


def _rescale_factor(
    factor: Callable[[float], float], step: Any, block: Block, maximum: Array, total: Array, scores: Array
) -> Any:
    right, rescale = (
        step(block, maximum, total, scores),
        _with_factor(factor, step, block, maximum, total, scores).rescale,
    )
    return _summed(block, right._replace(rescale=rescale), total, rescale, right.weights)


def _finishing(change: Callable[[list[SoftmaxState]], list[SoftmaxState]]) -> Change:
    return altered(
        finish=lambda finish, block, parts, splits: finish(
            block, change(parts) if len(parts) > 1 else parts, splits
        )
    )


def _narrowed(name: str, fields: tuple[str, ...], parts: list[SoftmaxState]) -> list[SoftmaxState]:
    return [
        part._replace(**{field: through(getattr(part, field), name) for field in fields}) for part in parts
    ]


def _narrow_part(name: str, attend: Any, block: Block, sequence: Any, tiles: range) -> Any:
    part = attend(block, sequence, tiles)
    alone = tiles == sequence.parts(1)[0]
    return part if alone else _narrowed(name, ("output",), [part])[0]


def _averaged(finish: Any, block: Block, parts: list[SoftmaxState], splits: int) -> Any:
    return sum_in_order(np.stack([finish(block, [part], 1) for part in parts]), block.form) / np.float32(
        len(parts)
    )


def _starting_at(value: float, r: Replay) -> Replay:
    return altered(attend=lambda attend, block, *rest: attend(replace(block, first_maximum=value), *rest))(r)


def _masking(value: float, added: bool, start: bool) -> Change:
    change = altered(mask=lambda _, block, scores: block.form.add(scores * added, value, ftz=True))
    return (lambda r: _starting_at(value, change(r))) if start else change


def _merge_faults(subject: Decoding) -> Iterator[Hypothesis]:
    factors: dict[str, Callable[[float], float]] = {
        "lacks the factor log2(e)": lambda c: c / _LOG2_E,
        "has the factor log2(e) twice": lambda c: c * _LOG2_E,
        "lacks the softmax scale": lambda c: _LOG2_E,
        "lacks the softmax scale and log2(e)": lambda c: 1.0,
        "is left out, so that all weigh the same": lambda c: 1e-37,
    }
    for words, factor in factors.items():
        yield Hypothesis(
            "merge_weights",
            f"the exponent that merges the splits {words}",
            altered(merge=partial(_with_factor, factor)),
        )
        yield Hypothesis(
            "merge_weights",
            f"the exponent that merges a block's warps {words}",
            altered(join=partial(_with_factor, factor)),
        )
        if "left out" not in words:
            yield Hypothesis(
                "merge_weights",
                f"the exponent that rescales between tiles {words}",
                altered(step=partial(_rescale_factor, factor)),
            )
    for output, total, what in (
        (True, False, "output"),
        (False, True, "sum"),
        (True, True, "output and sum"),
    ):
        text = f"a new maximum does not rescale the running {what}"
        yield Hypothesis("merge_weights", text, altered(step=partial(_missed_rescale, output, total)))
    if subject.params.get("splits", 1) == 1:
        return
    yield Hypothesis(
        "merge_weights", "the splits' normalised outputs are averaged", altered(finish=_averaged)
    )
    for text, part in (
        ("the first split is dropped", slice(1, None)),
        ("the last split is dropped", slice(-1)),
        ("only the first split counts", slice(1)),
        ("only the last split counts", slice(-1, None)),
    ):
        yield Hypothesis("merge_weights", text, _finishing(partial(lambda s, parts: parts[s], part)))
    for name in ("f16", "bf16"):
        yield Hypothesis(
            "narrow_partials",
            f"each split's output is kept in {name}",
            altered(attend=partial(_narrow_part, name)),
        )
        yield Hypothesis(
            "narrow_partials",
            f"each split's output, maximum and sum are kept in {name}",
            _finishing(partial(_narrowed, name, SoftmaxState._fields)),
        )


def softmax_faults(subject: Decoding) -> Iterator[Hypothesis]:
    c = score_factor(subject.parts[0].tensors["q"][None], subject.params.get("scale_log2"))
    kind: Any
    for kind, words, value in (
        ("merge_weights", "exp2 is used without the factor log2(e)", c / _LOG2_E),
        ("merge_weights", "the factor log2(e) is applied twice", c * _LOG2_E),
        ("scale_misuse", "the softmax scale is left out", _LOG2_E),
        ("scale_misuse", "the softmax scale is applied twice", c * c / _LOG2_E),
        *(
            (
                "scale_misuse",
                f"the softmax scale is that of head size {size}",
                _LOG2_E / float(np.sqrt(np.float32(size))),
            )
            for size in (64, 128, 192, 256)
        ),
    ):
        yield setting(kind, words, scale_log2=float(np.float32(value)))
    yield from _merge_faults(subject)
    for value in (-5e4, -1e4, -65504, -1e9):
        for added in (False, True):
            text = f"{value:g} stands in for −∞, {'added to' if added else 'put in place of'} masked scores"
            yield Hypothesis("finite_infinity", text, _masking(value, added, False))
        yield Hypothesis(
            "finite_infinity",
            f"the running maximum starts at {value:g}, not at −∞",
            partial(_starting_at, value),
        )
        yield Hypothesis(
            "finite_infinity",
            f"{value:g} stands in for −∞ in masks and in the first maximum",
            _masking(value, False, True),
        )
    yield Hypothesis(
        "finite_infinity", "the running maximum starts at 0, not at −∞", partial(_starting_at, 0.0)
    )
    yield Hypothesis(
        "padding_leak",
        "slots outside the sequence or window are not masked",
        altered(mask=lambda _, block, scores: scores),
    )
