"""The history of one attention output, from a thread block that watches its own steps."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.attention import TILE_TOKENS
from zeroulp.simulator.models.attention.lmdeploy_decode_attention import Block, decode
from zeroulp.simulator.models.attention.softmax import SoftmaxState, SoftmaxStep, merge_streams
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.trace import Index, Step


def attention_steps(problem: Problem, index: Index) -> tuple[list[Step], Array]:
    sequence, head, dimension = index
    steps: list[Step] = []

    def note(op: str, state: SoftmaxState, **details: Any) -> SoftmaxState:
        totals = {"maximum": state.maximum.item(), "sum": state.total.item()}
        steps.append({"op": op, **details, **totals, "value": state.output[0, 0, dimension].item()})
        return state

    class Watched(Block):
        def tiles(self, sequence: Any, tiles: range) -> Iterator[tuple[Array, Array]]:
            for tile, pair in zip(reversed(tiles), super().tiles(sequence, tiles), strict=True):
                steps.append({"op": "tile", "tokens": _tokens(sequence.visible, range(tile, tile + 1))})
                yield pair

        def step(self, maximum: Array, total: Array, scores: Array) -> SoftmaxStep:
            step = super().step(maximum, total, scores)
            streams = SoftmaxState(step.total[..., None], step.maximum, step.total)
            so_far = merge_streams(streams, self.scale_log2, oracle=self.form)
            steps[-1] |= {
                "top_score": np.fmax.reduce(scores, axis=None).item(),
                "maximum": so_far.maximum.item(),
                "sum": so_far.total.item(),
                "stream_maxima": step.maximum.ravel().tolist(),
                "stream_sums": step.total.ravel().tolist(),
            }
            return step

        def attend(self, sequence: Any, tiles: range) -> SoftmaxState:
            return note("split", super().attend(sequence, tiles), tokens=_tokens(sequence.visible, tiles))

        def merge(self, parts: list[SoftmaxState], normalise: bool) -> SoftmaxState:
            return note("merge", super().merge(parts, normalise), parts=len(parts), divided=normalise)

        def finish(self, parts: list[SoftmaxState], splits: int) -> Array:
            out = super().finish(parts, splits)
            if len(parts) == 1:
                note("divide", parts[0]._replace(output=out))
            return out

    params = {**problem.params, "partials": False}
    out = decode(Watched, **_one_head(problem, sequence, head), **params)
    return steps, np.asarray(out)[0, 0, dimension, None]


def _tokens(visible: range, tiles: range) -> list[int]:
    return [max(tiles.start * TILE_TOKENS, visible.start), min(tiles.stop * TILE_TOKENS, visible.stop) - 1]


def _one_head(problem: Problem, sequence: int, head: int) -> dict[str, Any]:
    cache = dict(problem.inputs)
    q, lengths = cache.pop("q"), np.asarray(cache.pop("lengths")).tolist()
    start, kv_head = sum(lengths[:sequence]), head * cache["k"].shape[1] // q.shape[1]
    rows = {name: x[start : start + lengths[sequence], kv_head, None] for name, x in cache.items()}
    return {"q": q[sequence, head][None, None], "lengths": [lengths[sequence]], **rows}
