"""The matrix instruction itself as a model: separate dot products, as test vectors come."""

import numpy as np

from zeroulp.simulator.architectures import Instruction, Kind, tensor_core
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name, widen
from zeroulp.simulator.models.coverage import EVERY_TENSOR_CORE
from zeroulp.simulator.models.matmul.block_scales import ScaleDtype, scaled_core, scaled_operands
from zeroulp.simulator.models.matrices import narrow, require_format, shape_text
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle, get_oracle

_GROUP = 32  # so many dot products are the diagonal of one matrix product


@checked(EVERY_TENSOR_CORE)
def mma(
    a: Array,
    b: Array,
    c: Array,
    scale_a: Array | None = None,
    scale_b: Array | None = None,
    *,
    instruction: Instruction = "mma",
    kind: Kind | None = None,
    scale_dtype: ScaleDtype | None = None,
    arch: str = "hopper",
    oracle: str | Oracle = "auto",
) -> Array:
    """c[i] + a[i]·b[i] for each row i, as a matrix instruction adds it. The output has the type of c.

    f32 operands are read as tf32. Block scales are [n, k/block], rounded up.
    """
    if a.ndim != 2 or a.shape != b.shape or c.shape != a.shape[:1]:
        raise InputError(
            f"a is {shape_text(a)}, b is {shape_text(b)} and c is {shape_text(c)}, but they must be "
            "[n, k], [n, k] and [n]; for a matrix product use the model gemm"
        )
    require_format("c", c, "f32", "f16")
    form, accumulator = get_oracle(oracle), type_name(c)
    if scale_a is None and scale_b is None and kind is None:
        core = tensor_core(a, b, arch, instruction, accumulator)
    else:
        x, y = scaled_operands(a, b, scale_a, scale_b, scale_dtype)
        core = scaled_core(x, y, arch, instruction, accumulator, kind)
        a, b = x.operand(slice(None)), y.operand(slice(None))
    sums = c.astype(np.float32)

    def add_products(start: int) -> None:
        group = slice(start, start + _GROUP)
        sums[group] = form.chain(a[group], b[group], np.diag(sums[group]), core).diagonal()

    form.for_each(add_products, range(0, len(c), _GROUP))
    return narrow(sums, accumulator)


def mma_float64(
    a: Array,
    b: Array,
    c: Array,
    scale_a: Array | None = None,
    scale_b: Array | None = None,
    *,
    scale_dtype: ScaleDtype | None = None,
    **_: object,
) -> Array:
    if scale_a is not None:
        a, b = (x.float64(slice(None)) for x in scaled_operands(a, b, scale_a, scale_b, scale_dtype))
    with np.errstate(invalid="ignore"):
        return np.asarray(widen(c) + (widen(a) * widen(b)).sum(axis=1))
