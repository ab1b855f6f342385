"""Attention over blocks of keys as a subject, with its faults. A row is one query, and a part is one head."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.replay import (
    Hypothesis,
    Replay,
    Subject,
    Window,
    around,
    before,
    both,
    equal_parts,
    remembering,
)
from zeroulp.conformance.diagnosis.stores import through
from zeroulp.conformance.diagnosis.words import listed
from zeroulp.conformance.families.attention.arrivals import nearest_to, possible_outputs
from zeroulp.conformance.families.attention.common_faults import (
    FINITE_INFINITIES,
    LIKELY_SPLITS,
    WRONG_BASES,
    softmax_scale_faults,
)
from zeroulp.conformance.families.attention.flash_variants import legal_variants, other_splits
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.attention.flash_plan import FlashPlan
from zeroulp.simulator.models.attention.flash_steps import Flash, Running
from zeroulp.simulator.models.model import Problem, Tensors
from zeroulp.simulator.oracles import Oracle

_place_fault = partial(Hypothesis, "length_or_head")


def _attend(r: Replay) -> dict[str, Array]:
    out, lse = r.steps.run(**r.tensors)
    return {"out": out, "out_lse": lse[:, None]}


def _in_the_kernels_order(r: Replay) -> Array:
    if r.steps.key_warps == 1:  # beside a variant of another kernel
        raise InputError("only warps that share a block add atomically")
    got = r.subject.got["out"][r.rows + r.parts[r.index].origin]
    return nearest_to(got, possible_outputs(r.steps, **r.tensors), partial(r.store, r))


class Flashing(Subject):
    by_columns = False
    screened_rows = 4

    def __init__(self, problem: Problem, got: Tensors, want: Tensors, oracle: Oracle) -> None:
        super().__init__(got, want, oracle)
        plan: FlashPlan = problem.plan
        self.problem, self.plan, self.steps = problem, plan, replace(plan.steps, form=oracle)
        self.sizes = batch, heads, queries = plan.q.shape[:3]
        by_head = [
            {"q": plan.q[b, h], "k": plan.k[b, h // plan.group], "v": plan.v[b, h // plan.group]}
            for b, h in np.ndindex(batch, heads)
        ]
        self.parts = equal_parts(by_head, queries)

    def replay(self, index: int, rows: Array, cols: Array) -> Replay:
        x = self.parts[index].tensors
        tensors = {**x, "q": x["q"][rows], "limits": self.plan.limits[rows]}
        return remembering(self.new_replay(index, rows, cols, tensors, _attend))

    def owner(self, index: Sequence[int]) -> str:
        sequence, head, query = index[:3]
        return f"sequence {sequence}, head {head}, KV head {head // self.plan.group}, query {query}"

    def region_words(self, window: Window) -> str:
        indices = map(np.unique, np.unravel_index(window.rows, self.sizes))
        axes = zip(indices, self.sizes, ("sequence", "head", "query row"), strict=True)
        words = [listed(some, count, noun) for some, count, noun in axes if len(some) < count]
        return " of ".join(reversed(words)) or f"{len(window.rows):,} queries"


def _masked(lead: int, r: Replay) -> Replay:
    """Query i sees the keys below i + lead."""
    return r.put(limits=(r.rows + lead).clip(0, len(r.tensors["k"])))


def _masked_by_share(lead: int, share: int, r: Replay) -> Replay:
    """As where the rows of several heads are taken to be interleaved."""
    return r.put(limits=(r.rows // share + lead).clip(0, len(r.tensors["k"])))


def _masked_by_tile(lead: int, height: int, r: Replay) -> Replay:
    return r.put(limits=(r.rows % height + lead).clip(0, len(r.tensors["k"])))


def _cut(keys: int, r: Replay) -> Replay:
    return r.put(limits=np.minimum(r.tensors["limits"], keys))


def _mask_faults(subject: Flashing) -> Iterator[Hypothesis]:
    keys = subject.plan.k.shape[2]
    top_left, bottom_right = 1, keys - subject.plan.q.shape[2] + 1

    def mask(text: str, lead: int) -> Hypothesis:
        return _place_fault(text, partial(_masked, lead))

    is_top_left = subject.problem.params.get("is_causal")
    if is_top_left or subject.problem.params.get("causal"):
        parameter, lead = ("is_causal", top_left) if is_top_left else ("causal", bottom_right)
        yield mask(f"there is no causal mask ({parameter}=false)", keys)
        yield mask("the causal mask hides the diagonal", lead - 1)
        yield mask("the causal mask shows one key too many", lead + 1)
        for share in sorted({2, 4, 8, subject.plan.group, subject.sizes[1]} - {1}):
            text = f"the causal mask of query i is that of query i / {share}"
            yield _place_fault(text, partial(_masked_by_share, lead, share))
        for height in (height for height in (16, 32, 64, 128) if height < subject.sizes[2]):
            text = f"the causal mask counts each query from the start of its block of {height}"
            yield _place_fault(text, partial(_masked_by_tile, lead, height))
    else:
        yield mask("there is a causal mask (causal=true)", bottom_right)
    if is_top_left:
        yield mask("the causal mask ends at the last query and the last key", bottom_right)
    yield mask("the causal mask starts at the first query and the first key", top_left)
    yield _place_fault("the last key is dropped", partial(_cut, keys - 1))
    for size in (16, 32, 64, 128, 256):
        yield _place_fault(f"the keys are cut to a multiple of {size}", partial(_cut, keys // size * size))


def _other_head(plan: FlashPlan, which: Callable[[int, int], tuple[int, int]], r: Replay) -> Replay:
    b, h = which(*divmod(r.index, plan.q.shape[1]))
    return r.put(k=plan.k[b, h], v=plan.v[b, h])


def _unrescaled(field: str, step: Any, steps: Flash, state: Running, *rest: Any) -> Any:
    """A state that has the new maximum already is not rescaled."""
    right = step(steps, state, *rest)
    unscaled = step(steps, state._replace(maximum=right.maximum), *rest)
    return right._replace(**{field: getattr(unscaled, field)})


def _finite_mask(value: float, step: Any, steps: Flash, state: Running, scores: Array, *rest: Any) -> Any:
    return step(steps, state, np.where(scores == -np.inf, np.float32(value), scores), *rest)


def _in_other_base(
    factor: float, combine: Any, steps: Flash, outputs: Array, logits: Array, totals: Array
) -> Any:
    return combine(steps, outputs, logits * np.float32(factor), totals)


def _merge_faults() -> Iterator[Hypothesis]:
    for words, factor in WRONG_BASES.items():
        yield Hypothesis("merge_weights", words, around("combine", _in_other_base, factor))


def flash_faults(subject: Flashing) -> Iterator[Hypothesis]:
    plan = subject.plan
    if plan.steps.key_warps > 2:
        text = "the warps' atomic additions to the sums of weights arrive in another order"
        yield Hypothesis(LEGAL, text, lambda r: replace(r, compute=_in_the_kernels_order))
    yield from legal_variants(subject.problem)
    yield from _mask_faults(subject)
    heads: dict[str, Callable[[int, int], tuple[int, int]]] = {
        "query head h reads KV head h mod the number of KV heads": lambda b, h: (b, h % plan.k.shape[1]),
        "every query head reads KV head 0": lambda b, h: (b, 0),
        "every sequence reads the first one's K and V": lambda b, h: (0, h // plan.group),
    }
    for text, which in heads.items():
        yield _place_fault(text, partial(_other_head, plan, which))
    yield from softmax_scale_faults("scale", plan.steps.scale, 1.0)
    for field, what in (("output", "output"), ("sums", "sum")):
        text = f"a new maximum does not rescale the running {what}"
        yield Hypothesis("merge_weights", text, around("step", _unrescaled, field))
    for value in FINITE_INFINITIES:
        text = f"{value:g} stands in for −∞ in masks"
        yield Hypothesis("finite_infinity", text, around("step", _finite_mask, value))
    for name in ("f16", "bf16") if plan.steps.splits > 1 else ():
        text = f"each split's output is kept in {name}"
        yield Hypothesis("narrow_partials", text, before("combine", partial(through, name=name)))
    yield from _merge_faults()
    likely = [count for count in LIKELY_SPLITS if count * 64 <= plan.k.shape[2]]
    for variant in other_splits(subject.problem, likely):
        yield from (both(variant, fault) for fault in _merge_faults())
