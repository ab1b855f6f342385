"""The shape of an int8 product, and the epilogue that a user writes for one."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import FORMATS, Array, type_name
from zeroulp.simulator.matrices import Selection, narrow, new_output, product_shape, select, shape_text
from zeroulp.simulator.models.coverage import EVERY_TENSOR_CORE
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle, get_oracle

MAX_K = 2**17 - 1  # beyond it a sum could leave int32


class Visit(NamedTuple):
    """A tile of exact int32 sums, and where it lies in the output."""

    sums: Array
    batch: int
    rows: Array
    cols: Array


def int8_shape(a: Array, b: Array) -> tuple[int, int, int]:
    if a.dtype != np.int8 or b.dtype != np.int8:
        raise InputError(f"a is {type_name(a)} and b is {type_name(b)}, but both must be int8; view them so")
    m, n, k = product_shape(a, b)
    if k > MAX_K:
        raise InputError(f"K is {k}, but only up to {MAX_K} is modelled, where no sum can overflow int32")
    return m, n, k


def batched_shape(a: Array, b: Array) -> tuple[int, int, int]:
    """Of one product of a batch, which may be empty."""
    return int8_shape(
        *(np.broadcast_to(np.zeros((), x.dtype), x.shape[1:]) if x.ndim == 3 else x for x in (a, b))
    )


def batch_axis(**tensors: tuple[Array, int]) -> tuple[int, ...]:
    """The batch axis, if any tensor has more axes than the number given with it."""
    sizes = {name: len(x) for name, (x, axes) in tensors.items() if x.ndim > axes}
    if len(set(sizes.values())) > 1:
        raise InputError(f"the batch axes must agree, but are {sizes}")
    return tuple(set(sizes.values()))


@checked(EVERY_TENSOR_CORE)
def gemm_int8_with_visitor(
    a: Array,
    b: Array,
    visitor: Callable[[Visit], Array],
    *,
    out_dtype: Literal["f32", "f16", "bf16"] = "f32",
    rows: Selection = None,
    cols: Selection = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """int8 a·bᵀ, with `visitor` giving the float32 value of each sum. That is rounded once to `out_dtype`.

    `a` and `b` may lead with a batch axis. The visitor may be called from several threads at once.
    """
    batch, (m, n, _) = batch_axis(a=(a, 2), b=(b, 2)), batched_shape(a, b)
    a, b = (np.broadcast_to(x, (*(batch or (1,)), *x.shape[-2:])) for x in (a, b))
    i, j, form = select("rows", rows, m), select("cols", cols, n), get_oracle(oracle)
    out = new_output(len(a) * len(i), len(j), FORMATS[out_dtype].dtype).reshape(len(a), len(i), len(j))

    def tile(which: int, down: slice, across: slice) -> Array:
        sums = form.exact_sums(a[which, i[down]], b[which, j[across]])
        values = np.asarray(visitor(Visit(sums, which, i[down], j[across])))
        if values.dtype != np.float32 or values.shape != sums.shape:
            raise InputError(
                f"the visitor gave {type_name(values)} {shape_text(values)}, not f32 {shape_text(sums)}"
            )
        return narrow(values, out_dtype, form.round_to)

    for which in range(len(a) if out.size else 0):
        form.fill(out[which], partial(tile, which))
    return out if batch else np.asarray(out[0])
