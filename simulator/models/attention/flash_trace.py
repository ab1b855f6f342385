"""The history of one FlashAttention output, in the steps of the other attention trace."""

from typing import Any

import numpy as np

from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.models.attention.torch_flash_attention import Flash, FlashOutputs, Running, key_limits
from zeroulp.simulator.models.matrices import narrow
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.oracles import get_oracle
from zeroulp.simulator.trace import Index, Step


def flash_steps(problem: Problem, index: Index) -> tuple[list[Step], Array]:
    (batch, head, query, dimension), (q, k, v) = index, (problem.inputs[name] for name in "qkv")
    masks = (problem.params.get(name, False) for name in ("causal", "is_causal"))
    limit = key_limits(q.shape[2], k.shape[2], *masks)[query, None]
    steps: list[Step] = []
    totals: dict[str, Any] = {}
    highest = [-np.inf]

    class Watched(Flash):
        def step(self, state: Running, scores: Array, values: Array, keys: range) -> Running:
            new = super().step(state, scores, values, keys)
            totals.update(maximum=new.maximum.item(), sum=self.total(new).item())
            highest[0] = max(highest[0], new.maximum.item())
            seen = {
                "tokens": [keys.start, min(keys.stop, limit.item()) - 1],
                "top_score": scores.max().item(),
            }
            steps.append({"op": "tile", **seen, **totals, "value": new.output[0, dimension].item()})
            return new

        def attend(self, q: Array, k: Array, v: Array, limits: Array, keys: range) -> FlashOutputs:
            part = super().attend(q, k, v, limits, keys)
            if keys.start < limit.item():
                steps.append({"op": "divide", **totals, "value": part.out[0, dimension].item()})
            return part

        def combine(self, outputs: Array, lses: Array) -> FlashOutputs:
            whole = super().combine(outputs, lses)
            merged = {
                "parts": len(lses),
                "divided": False,
                "maximum": highest[0],
                "log_sum_exp": whole.out_lse.item(),
            }
            steps.append({"op": "merge", **merged, "value": whole.out[0, dimension].item()})
            return whole

    kv = batch, head * k.shape[1] // q.shape[1]
    with np.errstate(all="ignore"):
        flash = Watched.of(q, k, problem.params, get_oracle())
        out = flash.run(q[batch, head, query, None], k[kv], v[kv], limit).out
    return steps, narrow(out[:, dimension], problem.params.get("out_dtype") or type_name(q))
