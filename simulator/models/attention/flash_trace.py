"""The history of one output of attention over blocks of keys, from steps that watch themselves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.attention.flash_steps import Flash, FlashOutputs, Running, Split
from zeroulp.simulator.trace import Step


def watch_flash(
    flash: Flash, q: Array, k: Array, v: Array, limit: int, dimension: int
) -> tuple[list[Step], Array]:
    """Run one query, which sees `limit` keys. Give the log of one dimension, and its float32 output."""
    log: list[Step] = []
    totals: dict[str, Any] = {}
    divides_last = flash.splits > 1 and flash.merge == "online"

    class Watched(Flash):
        def step(self, state: Running, scores: Array, values: Array, keys: range) -> Running:
            new = super().step(state, scores, values, keys)
            top = max(totals.get("maximum", -np.inf), np.fmax.reduce(scores, axis=None).item())
            totals.update(maximum=top, sum=self.total(new).item())
            if keys.start < limit:
                seen = {
                    "tokens": [keys.start, min(keys.stop, int(limit)) - 1],
                    "top_score": scores.max().item(),
                }
                log.append(
                    {"op": "tile", **seen, **totals, "value": self.halves(new.output)[0, dimension].item()}
                )
            return new

        def attend(self, q: Array, k: Array, v: Array, limits: Array, starts: Sequence[int]) -> Split:
            totals.clear()
            part = super().attend(q, k, v, limits, starts)
            if starts and starts[0] < limit and not divides_last:
                log.append({"op": "divide", **totals, "value": part.output[0, dimension].item()})
            return part

        def combine(self, outputs: Array, logits: Array, totals: Array) -> FlashOutputs:
            whole = super().combine(outputs, logits, totals)
            top = max([-np.inf, *(step["maximum"] for step in log)])
            merged = {
                "parts": len(logits),
                "divided": divides_last,
                "maximum": top,
                "log_sum_exp": whole.out_lse.item(),
            }
            log.append({"op": "merge", **merged, "value": whole.out[0, dimension].item()})
            return whole

    with np.errstate(all="ignore"):
        return log, Watched(**vars(flash)).run(q[None], k, v, np.array([limit])).out[:, dimension]
