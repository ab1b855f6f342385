"""Decode attention as a subject. A row is one query head of one sequence, replayed with its own K and V."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from zeroulp.conformance.diagnosis.replay import Hint, Replay, Subject, Window, equal_parts
from zeroulp.conformance.diagnosis.words import first_few, listed
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.attention import TILE_TOKENS
from zeroulp.simulator.models.attention.lmdeploy_decode_attention import DecodePlan
from zeroulp.simulator.models.model import Problem, Tensors
from zeroulp.simulator.oracles import Oracle

KvHead = Callable[[Array, int, int], Array]
"""From query heads, how many of those share a KV head, and the number of KV heads, to those that are read."""


def own_kv_head(heads: Array, group: int, count: int) -> Array:
    return heads // group


def cache_names(tensors: Tensors, sides: str = "kv") -> list[str]:
    return [name for name in tensors if name[0] in sides]


def heads_of(sequence: Tensors, heads: Array, sides: str = "kv", kv_head: KvHead = own_kv_head) -> Tensors:
    """The sequence's cache, with a copy of a KV head for each of these query heads."""
    count = sequence["k"].shape[1]
    read = kv_head(heads, len(sequence["q"]) // count, count)
    return {name: sequence[name][:, read] for name in cache_names(sequence, sides)}


def _attend(r: Replay) -> dict[str, Array]:
    if len({len(r.tensors[name]) for name in cache_names(r.tensors)}) > 1:
        raise InputError("two faults together have made tensors that disagree about the length")
    return {name: x.reshape(len(r.rows), -1) for name, x in r.steps.run(r.tensors).items()}


class Decoding(Subject):
    by_columns = False
    screened_rows = 2

    def __init__(self, problem: Problem, got: Tensors, want: Tensors, oracle: Oracle) -> None:
        super().__init__(got, want, oracle)
        plan: DecodePlan = problem.plan
        self.steps, self.lengths = replace(plan.steps, form=oracle), [len(x["k"]) for x in plan.sequences]
        self.heads, self.kv_heads = plan.q.shape[1], plan.sequences[0]["k"].shape[1]
        self.parts = equal_parts(plan.sequences, self.heads)

    @cached_property
    def failing(self) -> list[int]:
        """The sequences that hold a mismatch."""
        return list(np.unique(self.box.rows // self.heads).tolist())

    @cached_property
    def focus(self) -> int:
        """The shortest failing sequence that has two tiles, since time goes with the length."""
        beyond_a_tile = [length - TILE_TOKENS for length in self.lengths]
        return min(self.failing, key=lambda i: (beyond_a_tile[i] <= 0, abs(beyond_a_tile[i])))

    def replay(self, index: int, rows: Array, cols: Array) -> Replay:
        x = self.parts[index].tensors
        tensors = {"q": x["q"][rows], **heads_of(x, rows)}
        return self.new_replay(index, rows, cols, tensors, _attend)

    def owner(self, index: Sequence[int]) -> str:
        sequence, head = index[:2]
        kv_head = head // (self.heads // self.kv_heads)
        return f"sequence {sequence} (length {self.lengths[sequence]}), head {head}, KV head {kv_head}"

    def own_hint(self) -> Hint | None:
        failing = [self.lengths[i] for i in self.failing]
        if max(failing) <= 1 < max(self.lengths):
            return "empty_split", "only sequences of length 0 or 1 are wrong"
        in_every_head = len(self.box.rows) == len(failing) * self.heads
        if in_every_head and np.count_nonzero(failing) < sum(length > 1 for length in self.lengths):
            text = "only some sequences are wrong; see whether their pages are shuffled, or high"
            return "page_address", text
        return None

    def region_words(self, window: Window) -> str:
        sequences, heads = (np.unique(index) for index in np.divmod(window.rows, self.heads))
        where = listed(sequences, len(self.parts), "sequence")
        if len(sequences) < len(self.parts):
            where += f" (length {first_few((self.lengths[i] for i in sequences), 6)})"
        if len(window.rows) < len(sequences) * len(heads):
            return f"{len(window.rows)} heads of {where}"
        return where if len(heads) == self.heads else f"{listed(heads, self.heads, 'head')} of {where}"
