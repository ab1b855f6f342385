"""Decode attention as a subject. A row is one query head of one sequence, replayed with its own K and V."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import Kind
from zeroulp.conformance.diagnosis.replay import Hint, Hypothesis, Part, Replay, Subject, Tensors, Window
from zeroulp.conformance.diagnosis.words import listed
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.models.attention.lmdeploy_decode_attention import Attention, Block, decode
from zeroulp.simulator.models.codes import as_format
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.oracles import Oracle


def setting(kind: Kind, words: str, /, **params: Any) -> Hypothesis:
    """A hypothesis that is only other parameters."""
    spelled = ", ".join(f"{name}={str(value).lower()}" for name, value in params.items())
    return Hypothesis(kind, f"{words} ({spelled})", partial(Replay.set, **params))


def cache_names(tensors: Tensors, sides: str = "kv") -> list[str]:
    return [name for name in tensors if name[0] in sides]


def with_heads(sides: str, kv_head: Callable[[Array, int, int], Array], r: Replay) -> Replay:
    """`kv_head` takes the query heads, how many of those share a KV head, and the number of KV heads."""
    count = r.whole["k"].shape[1]
    heads = kv_head(r.rows, len(r.whole["q"]) // count, count)
    return r.put(**{name: r.whole[name][:, heads] for name in cache_names(r.whole, sides)})


def _attend(r: Replay) -> dict[str, Array]:
    params: dict[str, Any] = {**r.tensors, **r.steps, "out_dtype": "f32", "oracle": r.oracle}
    result = decode(params.pop("block", Block), lengths=[len(r.tensors["k"])], **params)
    outputs = result._asdict() if isinstance(result, Attention) else {"out": result}
    return {name: x.reshape(len(r.rows), -1) for name, x in outputs.items()}


class Decoding(Subject):
    by_columns = False
    screened_rows = 2

    def __init__(self, problem: Problem, got: Tensors, want: Tensors, oracle: Oracle) -> None:
        super().__init__(got, want, oracle)
        x, self.params = dict(problem.inputs), dict(problem.params)
        self.kv_format = self.params.setdefault("kv_format", type_name(x["k"]))
        x |= {side: as_format(side, x[side], self.kv_format) for side in "kv"}
        self.lengths: list[int] = x["lengths"].tolist()
        self.heads, self.kv_heads, self.quantised = x["q"].shape[1], x["k"].shape[1], "k_scale" in x
        self.parts = [
            Part(
                range(i * self.heads, (i + 1) * self.heads),
                {"q": x["q"][i]} | {name: x[name][end - length : end] for name in cache_names(x)},
                i * self.heads,
            )
            for i, (length, end) in enumerate(
                zip(self.lengths, np.cumsum(self.lengths).tolist(), strict=True)
            )
        ]

    @cached_property
    def focus(self) -> int:
        """The shortest failing sequence that has two tiles, since time goes with the length."""
        failing = np.unique(self.box.rows // self.heads).tolist()
        return int(min(failing, key=lambda i: (self.lengths[i] <= 64, abs(self.lengths[i] - 64))))

    def replay(self, index: int, rows: Array, cols: Array) -> Replay:
        q = self.parts[index].tensors["q"][None, rows]
        replay = self.new_replay(index, rows, cols, {"q": q}, self.params, _attend)
        return with_heads("kv", lambda heads, group, _: heads // group, replay)

    def owner(self, index: Sequence[int]) -> str:
        sequence, head = index[:2]
        kv_head = head // (self.heads // self.kv_heads)
        return f"sequence {sequence} (length {self.lengths[sequence]}), head {head}, KV head {kv_head}"

    def own_hint(self) -> Hint | None:
        failing = [self.lengths[i] for i in np.unique(self.box.rows // self.heads)]
        if max(failing) <= 1 < max(self.lengths):
            return "empty_split", "only sequences of length 0 or 1 are wrong"
        whole = len(self.box.rows) == len(failing) * self.heads
        if whole and np.count_nonzero(failing) < np.count_nonzero(np.array(self.lengths) > 1):
            return (
                "page_address",
                "only some sequences are wrong; see whether their pages are shuffled, or high",
            )
        return None

    def region_words(self, window: Window) -> str:
        sequences, heads = (np.unique(index) for index in np.divmod(window.rows, self.heads))
        where = listed(sequences, len(self.parts), "sequence")
        if len(sequences) < len(self.parts):
            lengths = [str(self.lengths[i]) for i in sequences[:6]] + ["…"] * (len(sequences) > 6)
            where += f" (length {', '.join(lengths)})"
        if len(window.rows) < len(sequences) * len(heads):
            return f"{len(window.rows)} heads of {where}"
        return where if len(heads) == self.heads else f"{listed(heads, self.heads, 'head')} of {where}"
