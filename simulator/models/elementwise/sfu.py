"""The special function unit as a model."""

from typing import get_args

import numpy as np

from zeroulp.simulator.arithmetic.special_functions import Op
from zeroulp.simulator.formats import Array, widen
from zeroulp.simulator.models.coverage import HOPPERS_SFU
from zeroulp.simulator.models.matrices import as_float32
from zeroulp.simulator.models.model import Model
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle, get_oracle

_EXACT = {"rcp.approx.ftz": np.reciprocal, "expf": np.exp, "lg2.approx.ftz": np.log2, "logf": np.log}
_CHUNK_ELEMENTS = 1 << 20  # bounds the definition's temporaries


@checked(HOPPERS_SFU)
def sfu(x: Array, *, op: Op, arch: str = "hopper", oracle: str | Oracle = "auto") -> Array:
    """The hardware's approximate 2^x, 1/x or log2 x, or CUDA's exp2f, expf or logf without fast math."""
    x, form = as_float32("x", x), get_oracle(oracle)
    source, out = x.reshape(-1), np.empty(x.size, np.float32)
    for start in range(0, x.size, _CHUNK_ELEMENTS):
        part = slice(start, start + _CHUNK_ELEMENTS)
        out[part] = form.sfu(op, source[part])
    return out.reshape(x.shape)


def sfu_float64(x: Array, *, op: Op, **_: object) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(_EXACT.get(op, np.exp2)(widen(x)))


MODEL = Model("sfu", sfu, sfu_float64, family="elementwise", searched={"op": get_args(Op)})
