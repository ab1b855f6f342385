"""FlashAttention as a subject, with its faults. A row is one query, and a part is one head."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import e, log2
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL, Kind
from zeroulp.conformance.diagnosis.replay import (
    Change,
    Hypothesis,
    Part,
    Replay,
    Subject,
    Tensors,
    Window,
    with_step,
)
from zeroulp.conformance.diagnosis.stores import through
from zeroulp.conformance.diagnosis.words import listed
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.attention.torch_flash_attention import MAX_SPLITS, Flash, Running, key_limits
from zeroulp.simulator.models.matrices import ceil_div
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.oracles import Oracle


def _attend(r: Replay) -> dict[str, Array]:
    x = r.tensors
    out, lse = r.steps.run(x["q"], x["k"], x["v"], x["limits"])
    return {"out": out, "out_lse": lse[:, None]}


class Flashing(Subject):
    by_columns = False
    screened_rows = 4

    def __init__(self, problem: Problem, got: Tensors, want: Tensors, oracle: Oracle) -> None:
        super().__init__(got, want, oracle)
        q, self.k, self.v = (problem.inputs[name] for name in "qkv")
        self.flash = Flash.of(q, self.k, problem.params, oracle)
        self.causal, self.is_causal = (problem.params.get(name, False) for name in ("causal", "is_causal"))
        (self.batch, self.heads, self.queries, _), self.keys = q.shape, self.k.shape[2]
        self.group = self.heads // self.k.shape[1]
        limits = key_limits(self.queries, self.keys, self.causal, self.is_causal)
        self.parts = [
            Part(
                range(i * self.queries, (i + 1) * self.queries),
                {
                    "q": q[b, h],
                    "k": self.k[b, h // self.group],
                    "v": self.v[b, h // self.group],
                    "limits": limits,
                },
                i * self.queries,
            )
            for i, (b, h) in enumerate(np.ndindex(self.batch, self.heads))
        ]

    def replay(self, index: int, rows: Array, cols: Array) -> Replay:
        x = self.parts[index].tensors
        tensors = {**x, "q": x["q"][rows], "limits": x["limits"][rows]}
        return self.new_replay(index, rows, cols, tensors, self.flash, _attend)

    def owner(self, index: Sequence[int]) -> str:
        sequence, head, query = index[:3]
        return f"sequence {sequence}, head {head}, KV head {head // self.group}, query {query}"

    def region_words(self, window: Window) -> str:
        sizes = self.batch, self.heads, self.queries
        axes = zip(
            map(np.unique, np.unravel_index(window.rows, sizes)),
            sizes,
            ("sequence", "head", "query row"),
            strict=True,
        )
        return (
            " of ".join(reversed([listed(*axis) for axis in axes if len(axis[0]) < axis[1]]))
            or f"{len(window.rows):,} queries"
        )


def _with(**fields: Any) -> Change:
    return lambda r: r.set(**fields)


def _limited(limits: Callable[[Replay], Array], r: Replay) -> Replay:
    return r.put(limits=np.broadcast_to(limits(r), r.rows.shape).clip(0, len(r.tensors["k"])))


def _unrescaled(field: str, step: Any, state: Running, *rest: Any) -> Running:
    """A state that has the new maximum already is not rescaled."""
    right = step(state, *rest)
    return Running(
        *right._replace(**{field: getattr(step(state._replace(maximum=right.maximum), *rest), field)})
    )


def _finite_mask(value: float, step: Any, state: Running, scores: Array, *rest: Any) -> Any:
    return step(state, np.where(scores == -np.inf, np.float32(value), scores), *rest)


def _mask_faults(subject: Flashing) -> Iterator[tuple[str, Callable[[Replay], Any]]]:
    keys, offset = subject.keys, subject.keys - subject.queries
    if subject.is_causal:
        yield "there is no causal mask (is_causal=false)", lambda r: keys
        yield "the causal mask hides the diagonal", lambda r: r.rows
        yield "the causal mask shows one key too many", lambda r: r.rows + 2
        yield "the causal mask ends at the last query and the last key", lambda r: r.rows + offset + 1
    elif subject.causal:
        yield "there is no causal mask (causal=false)", lambda r: keys
        yield "the causal mask hides the diagonal", lambda r: r.rows + offset
        yield "the causal mask shows one key too many", lambda r: r.rows + offset + 2
    else:
        yield "there is a causal mask (causal=true)", lambda r: r.rows + offset + 1
    yield "the causal mask starts at the first query and the first key", lambda r: r.rows + 1
    yield "the last key is dropped", lambda r: np.minimum(r.tensors["limits"], keys - 1)
    for size in (16, 32, 64, 128, 256):
        yield (
            f"the keys are cut to a multiple of {size}",
            partial(lambda n, r: np.minimum(r.tensors["limits"], keys // n * n), size),
        )


def _other_head(subject: Flashing, which: Callable[[int, int], tuple[int, int]], r: Replay) -> Replay:
    b, h = which(*divmod(r.index, subject.heads))
    return r.put(k=subject.k[b, h % subject.k.shape[1]], v=subject.v[b, h % subject.k.shape[1]])


def flash_faults(subject: Flashing) -> Iterator[Hypothesis]:
    flash, most = subject.flash, min(MAX_SPLITS, ceil_div(subject.keys, 64))
    for splits in (count for count in range(1, most + 1) if count != flash.splits):
        yield Hypothesis(LEGAL, f"the keys are split in another way (splits={splits})", _with(splits=splits))
    for words, limits in _mask_faults(subject):
        yield Hypothesis("length_or_head", words, partial(_limited, limits))
    heads: dict[str, Callable[[int, int], tuple[int, int]]] = {
        "query head h reads KV head h mod the number of KV heads": lambda b, h: (b, h),
        "every query head reads KV head 0": lambda b, h: (b, 0),
        "every sequence reads the first one's K and V": lambda b, h: (0, h // subject.group),
    }
    for words, which in heads.items():
        yield Hypothesis("length_or_head", words, partial(_other_head, subject, which))
    scales: tuple[tuple[Kind, str, float], ...] = (
        ("scale_misuse", "the softmax scale is left out (scale=1)", 1.0),
        ("scale_misuse", "the softmax scale is applied twice", float(flash.scale) ** 2),
        ("merge_weights", "exp2 is used without the factor log2(e)", float(flash.scale) / log2(e)),
        ("merge_weights", "the factor log2(e) is applied twice", float(flash.scale) * log2(e)),
    )
    for kind, words, scale in scales:
        yield Hypothesis(kind, words, _with(scale=np.float32(scale)))
    for field, what in (("output", "output"), ("sums", "sum")):
        text = f"a new maximum does not rescale the running {what}"
        yield Hypothesis("merge_weights", text, partial(with_step, "step", partial(_unrescaled, field)))
    for value in (-5e4, -1e4, -65504, -1e9):
        text = f"{value:g} stands in for −∞ in masks"
        yield Hypothesis("finite_infinity", text, partial(with_step, "step", partial(_finite_mask, value)))
    for name in ("f16", "bf16") if flash.splits > 1 else ():
        narrowed = partial(lambda f, combine, outputs, lses: combine(through(outputs, f), lses), name)
        yield Hypothesis(
            "narrow_partials",
            f"each split's output is kept in {name}",
            partial(with_step, "combine", narrowed),
        )
    text = "the splits are merged with log2 taken for the natural logarithm"
    in_base_2 = partial(
        with_step, "combine", lambda combine, outputs, lses: combine(outputs, lses * np.float32(log2(e)))
    )
    yield Hypothesis("merge_weights", text, in_base_2)
