"""The tensor-core chain as users call it: checked, and in the oracle's form of their choice."""

import numpy as np

from zeroulp.simulator.architectures import Instruction, tensor_core
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import FORMATS, Array, type_name
from zeroulp.simulator.matrices import narrow, new_output, product_shape, require_format, require_shape
from zeroulp.simulator.oracles import Oracle, get_oracle


@in_default_mode
def chain(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    arch: str = "hopper",
    instruction: Instruction | None = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """c + a·bᵀ for a [M, K] and b [N, K], as an unbroken run of tensor-core steps.

    The accumulator and the result have the type of `c`, f32 or f16; no `c` means f32 zeros. `instruction` is
    by default the one that tuned kernels use on `arch`.
    """
    (m, n, _), form = product_shape(a, b), get_oracle(oracle)
    if c is not None:
        require_format("c", c, "f32", "f16")
        require_shape("c", c, (m, n))
    accumulator = "f32" if c is None else type_name(c)
    core = tensor_core(a, b, arch, instruction, accumulator)
    out = new_output(m, n, FORMATS[accumulator].dtype)

    def tile(rows: slice, cols: slice) -> Array:
        start = None if c is None else np.asarray(c[rows, cols], np.float32)
        return narrow(form.chain(a[rows], b[cols], start, core), accumulator, form.round_to)

    form.fill(out, tile)
    return out
