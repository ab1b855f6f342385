"""The history of one output of decode attention, from steps that watch themselves."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.attention import TILE_TOKENS
from zeroulp.simulator.models.attention.decode_steps import Cache, Decode
from zeroulp.simulator.models.attention.softmax import SoftmaxState, SoftmaxStep
from zeroulp.simulator.models.model import Tensors
from zeroulp.simulator.trace import Step


def watch_decode(decode: Decode, x: Tensors, dimension: int) -> tuple[list[Step], Array]:
    """Run a sequence that has one head. Give the log of one dimension, and its float32 output."""
    log: list[Step] = []
    visible = decode.visible(len(x["k"]))

    def tokens(first_tile: int, end_tile: int) -> list[int]:
        return [max(first_tile * TILE_TOKENS, visible.start), min(end_tile * TILE_TOKENS, visible.stop) - 1]

    def note(op: str, state: SoftmaxState, **details: Any) -> SoftmaxState:
        totals = {"maximum": state.maximum.item(), "sum": state.total.item()}
        log.append({"op": op, **details, **totals, "value": state.output[0, 0, dimension].item()})
        return state

    class Watched(Decode):
        def tiles(self, q: Array, k: Cache, v: Cache, tiles: range) -> Iterator[tuple[Array, Array]]:
            for tile, pair in zip(reversed(tiles), super().tiles(q, k, v, tiles), strict=True):
                log.append({"op": "tile", "tokens": tokens(tile, tile + 1)})
                yield pair

        def step(self, maximum: Array, total: Array, scores: Array) -> SoftmaxStep:
            step = super().step(maximum, total, scores)
            so_far = self.join(SoftmaxState(step.total[..., None], step.maximum, step.total))
            log[-1] |= {
                "top_score": np.fmax.reduce(scores, axis=None).item(),
                "maximum": so_far.maximum.item(),
                "sum": so_far.total.item(),
                "stream_maxima": step.maximum.ravel().tolist(),
                "stream_sums": step.total.ravel().tolist(),
            }
            return step

        def attend(self, q: Array, k: Cache, v: Cache, tiles: range) -> SoftmaxState:
            return note("split", super().attend(q, k, v, tiles), tokens=tokens(tiles.start, tiles.stop))

        def merge(self, parts: list[SoftmaxState], normalise: bool) -> SoftmaxState:
            return note("merge", super().merge(parts, normalise), parts=len(parts), divided=normalise)

        def finish(self, parts: list[SoftmaxState]) -> Array:
            out = super().finish(parts)
            if len(parts) == 1:
                note("divide", parts[0]._replace(output=out))
            return out

    return log, Watched(**vars(decode)).run(x)["out"][:, dimension]
