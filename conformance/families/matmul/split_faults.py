"""How a matrix kernel adds the sums of its splits: other legal orders, and the faults."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL, Kind
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay
from zeroulp.conformance.diagnosis.stores import through
from zeroulp.conformance.families.matmul.subject import Multiplying, split_sums
from zeroulp.conformance.families.matmul.switches import addends, has_epilogue
from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import ceil_div

Reduction = Callable[[Replay, list[Array]], Array]
"""From the sums of the splits to their total."""


def _reduced(cut: Mapping[str, Any], reduction: Reduction, finishes: bool, r: Replay) -> Replay:
    """With these choices for the cut of K. A reduction that `finishes` takes in the epilogue."""

    def compute(now: Replay) -> Array:
        terms = split_sums(now.set(**cut))
        return reduction(replace(now, finish=r.finish), [np.asarray(term, np.float32) for term in terms])

    return replace(r, compute=compute, finish=(lambda _, total: total) if finishes else r.finish)


def _in_order(r: Replay, terms: Sequence[Array]) -> Array:
    return np.asarray(r.steps.add_splits(terms, r.oracle))


def _as_tree(r: Replay, terms: Sequence[Array]) -> Array:
    while len(terms) > 1:
        terms = [_in_order(r, terms[i : i + 2]) for i in range(0, len(terms), 2)]
    return terms[0]


def _picked(order: Sequence[int], r: Replay, terms: list[Array]) -> Array:
    return _in_order(r, [terms[i] for i in order if i < len(terms)] or [np.zeros_like(terms[0])])


def _narrow_terms(name: str, r: Replay, terms: list[Array]) -> Array:
    return _in_order(r, [through(term, name) for term in terms])


def _narrow_total(name: str, r: Replay, terms: list[Array]) -> Array:
    return reduce(lambda total, term: _in_order(r, [through(total, name), term]), terms)


def _narrow_both(name: str, r: Replay, terms: list[Array]) -> Array:
    return _narrow_total(name, r, [through(term, name) for term in terms])


def _narrow_but_last(name: str, r: Replay, terms: list[Array]) -> Array:
    return _in_order(r, [*(through(term, name) for term in terms[:-1]), terms[-1]])


def _finishing_each(reduction: Reduction, r: Replay, terms: list[Array]) -> Array:
    return reduction(r, [r.finish(r, term) for term in terms])


def _adding_early(r: Replay, terms: list[Array]) -> Array:
    addend = r.finish(r.set(gated_silu=False), np.zeros_like(terms[0]))
    return _in_order(r, [*(_in_order(r, [term, addend]) for term in terms[:-1]), terms[-1]])


def _adding_times(count: int, r: Replay) -> Replay:
    if "bias" in r.tensors:
        return r.put(bias=r.tensors["bias"] * np.float32(count))
    if "c" in r.tensors:
        return r.set(beta=r.steps.beta * count)
    return r.put(scale_bias=r.tensors["scale_bias"] * np.array([1, count], np.float32))


def _wrong_picks(count: int, is_own: bool) -> Iterator[tuple[str, list[int]]]:
    """The splits that a broken semaphore lets into the sum."""
    every = list(range(count))
    yield "only the last split counts", every[-1:]
    yield "only the first split counts", every[:1]
    for s in sorted({*every[:16], count - 1}):
        yield f"split {s} is missing from the sum", every[:s] + every[s + 1 :]
        if is_own:
            yield f"split {s} is added twice", every[: s + 1] + every[s:]
            yield f"the sum starts again at split {s}", every[s:]
    if is_own:
        yield (
            "the sum starts from the total that an earlier launch on the same inputs left",
            every[:-1] + every,
        )


class _Splits:
    """Hypotheses about one cut of K: the model's own, or the one that `words` and `cut` give."""

    def __init__(self, subject: Multiplying, count: int, words: str = "", **cut: Any) -> None:
        self.subject, self.count, self.words, self.cut = subject, count, words, cut

    def adding(self, kind: Kind, text: str, reduction: Reduction, *, finishes: bool = False) -> Hypothesis:
        text = ", and ".join(filter(None, (self.words, text)))
        return Hypothesis(kind, text, partial(_reduced, self.cut, reduction, finishes))

    def narrow_sums(self) -> Iterator[Hypothesis]:
        for name in ("f16", "bf16"):
            for text, narrowed in (
                (f"each split's sum is kept in {name}", _narrow_terms),
                (f"the running sum over splits is kept in {name}", _narrow_total),
                (f"the splits' sums are kept and added in {name}", _narrow_both),
                (f"the sums of all splits but the last are kept in {name}", _narrow_but_last),
            ):
                yield self.adding("narrow_partials", text, partial(narrowed, name))
                if self.subject.steps.scales_total:
                    scaled = partial(_finishing_each, partial(narrowed, name))
                    yield self.adding("narrow_partials", f"{text}, already scaled", scaled, finishes=True)

    def faults(self) -> Iterator[Hypothesis]:
        steps, x, count = self.subject.steps, self.subject.tensors, self.count
        if count > 2 and (self.subject.core or "partials" in x):  # whole numbers add up in any order
            backwards = partial(_picked, range(count)[::-1])
            yield self.adding(LEGAL, "the splits are added from the last to the first", backwards)
            yield self.adding(LEGAL, "the splits are added as a tree", _as_tree)
        yield from self.narrow_sums()
        for text, order in _wrong_picks(count, not self.cut):
            yield self.adding("semaphore", text, partial(_picked, order))
        if has_epilogue(steps, x):
            kind: Kind = "bias_per_slice" if addends(x) or steps.gated_silu else LEGAL
            text = "each split goes through the whole epilogue"
            yield self.adding(kind, text, partial(_finishing_each, _in_order), finishes=True)
        if addends(x):
            what = "C" if addends(x)[0] == "c" else "the bias"
            yield self.adding("bias_per_slice", f"{what} is added once for each split", _adding_early)
            text = f"{what} is added {count} times, as by each of {count} splits"
            yield Hypothesis("bias_per_slice", text, partial(_adding_times, count))


def split_faults(subject: Multiplying) -> Iterator[Hypothesis]:
    steps, k = subject.steps, subject.k
    own = len(subject.tensors["partials"]) if "partials" in subject.tensors else len(steps.chains(k))
    if own > 1:
        yield from _Splits(subject, own).faults()
        return
    deals_tiles = subject.steps_with(splits=2) is not None
    unit = steps.tile_k if deals_tiles else steps.chain_scale_depth or 64
    for count in (count for count in (2, 3, 4, 8) if count <= ceil_div(k, unit)):
        length = ceil_div(ceil_div(k, count), unit) * unit
        cut = {"splits": count} if deals_tiles else {"split_length": length}
        made = count if deals_tiles else ceil_div(k, length)
        yield from _Splits(subject, made, f"K is cut into {made} splits", **cut).faults()
    for count, depth in product((2, 3, 4), (128, 64)) if subject.core and not deals_tiles else ():
        if k > count * depth and depth % unit == 0:
            words = f"K is cut into {count} splits of whole {depth}s, the last ones longer"
            splits = _Splits(subject, count, words, splits=count, tile_k=depth, split_length=None)
            yield splits.adding(LEGAL, "", _in_order)
            yield from splits.narrow_sums()
