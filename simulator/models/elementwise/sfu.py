"""The special function unit as a model."""

from dataclasses import dataclass
from typing import Unpack, get_args

import numpy as np

from zeroulp.simulator.arithmetic.special_functions import Op
from zeroulp.simulator.formats import Array, widen
from zeroulp.simulator.matrices import as_float32
from zeroulp.simulator.models.blockwise import Blockwise
from zeroulp.simulator.models.coverage import HOPPERS_SFU
from zeroulp.simulator.models.model import Model, Outline
from zeroulp.simulator.models.plans import OracleOption, planner, runs_plan
from zeroulp.simulator.oracles import Oracle

_EXACT = {"rcp.approx.ftz": np.reciprocal, "expf": np.exp, "lg2.approx.ftz": np.log2, "logf": np.log}
_CHUNK_ELEMENTS = 1 << 20  # bounds the definition's temporaries


@dataclass(frozen=True)
class Evaluation:
    op: Op

    def outline(self, x: Array) -> Outline:
        return {"out": (x.shape, np.dtype(np.float32))}

    def run(self, x: Array, form: Oracle) -> Array:
        source, out = as_float32("x", x).reshape(-1), np.empty(x.size, np.float32)
        for start in range(0, x.size, _CHUNK_ELEMENTS):
            part = slice(start, start + _CHUNK_ELEMENTS)
            out[part] = form.sfu(self.op, source[part])
        return out.reshape(x.shape)


@runs_plan(HOPPERS_SFU)
def sfu(x: Array, *, op: Op, arch: str = "hopper", **_: Unpack[OracleOption]) -> Blockwise[Array]:
    """The hardware's approximate 2^x, 1/x or log2 x, or CUDA's exp2f, expf or logf without fast math."""
    values = as_float32("x", x)
    # A trace names the type in which x was given.
    return Blockwise(Evaluation(op), x if isinstance(x, np.ndarray) else values, (1,) * values.ndim)


def sfu_float64(x: Array, *, op: Op, **_: object) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(_EXACT.get(op, np.exp2)(widen(x)))


MODEL = Model("sfu", sfu, sfu_float64, family="elementwise", plan=planner(sfu), searched={"op": get_args(Op)})
