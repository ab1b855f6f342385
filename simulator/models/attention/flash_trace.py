"""The history of one FlashAttention output, from steps that watch themselves."""

from typing import Any

import numpy as np

from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.attention.flash_steps import Flash, FlashOutputs, Running
from zeroulp.simulator.trace import Step


def watch_flash(
    flash: Flash, q: Array, k: Array, v: Array, limit: int, dimension: int
) -> tuple[list[Step], Array]:
    """Run one query, which sees `limit` keys. Give the log of one dimension, and its float32 output."""
    log: list[Step] = []
    totals: dict[str, Any] = {}

    class Watched(Flash):
        def step(self, state: Running, scores: Array, values: Array, keys: range) -> Running:
            new = super().step(state, scores, values, keys)
            totals.update(maximum=new.maximum.item(), sum=self.total(new).item())
            seen = {"tokens": [keys.start, min(keys.stop, int(limit)) - 1], "top_score": scores.max().item()}
            log.append({"op": "tile", **seen, **totals, "value": new.output[0, dimension].item()})
            return new

        def attend(self, q: Array, k: Array, v: Array, limits: Array, keys: range) -> FlashOutputs:
            part = super().attend(q, k, v, limits, keys)
            if keys.start < limit:
                log.append({"op": "divide", **totals, "value": part.out[0, dimension].item()})
            return part

        def combine(self, outputs: Array, lses: Array) -> FlashOutputs:
            whole = super().combine(outputs, lses)
            top = max([-np.inf, *(step["maximum"] for step in log)])
            merged = {
                "parts": len(lses),
                "divided": False,
                "maximum": top,
                "log_sum_exp": whole.out_lse.item(),
            }
            log.append({"op": "merge", **merged, "value": whole.out[0, dimension].item()})
            return whole

    with np.errstate(all="ignore"):
        return log, Watched(**vars(flash)).run(q[None], k, v, np.array([limit])).out[:, dimension]
