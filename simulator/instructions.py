"""The tensor-core chain as users call it: checked, and in the oracle's form of their choice."""

import numpy as np

from zeroulp.simulator.architectures import tensor_core
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.models.matrices import new_output, product_shape, shape_text
from zeroulp.simulator.oracles import Oracle, get_oracle


def chain(
    a: Array, b: Array, c: Array | None = None, *, arch: str = "hopper", oracle: str | Oracle = "auto"
) -> Array:
    """c + a·bᵀ in float32, for a [M, K] and b [N, K], as an unbroken run of tensor-core steps.

    A step takes 32 FP8 products or 16 of f16 or bf16, so with that K this is a single instruction.
    """
    (m, n, _), core, form = product_shape(a, b), tensor_core(a, b, arch), get_oracle(oracle)
    if c is not None and (c.dtype != np.float32 or c.shape != (m, n)):
        raise InputError(f"c is {type_name(c)} {shape_text(c)}, but must be f32 [{m}, {n}]")
    out = new_output(m, n, "f32")
    form.fill(
        out, lambda rows, cols: form.chain(a[rows], b[cols], None if c is None else c[rows, cols], core)
    )
    return out
