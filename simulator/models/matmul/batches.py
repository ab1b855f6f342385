"""Products in batches, whose leading axes broadcast as in `torch.matmul`."""

from dataclasses import replace
from math import prod

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import shape_text
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.scales import dense_product
from zeroulp.simulator.models.matmul.steps import Gemm


def batched_product(steps: Gemm, a: Array, b: Array, bias: Array | None) -> Product:
    """The batches share the bias."""
    if min(a.ndim, b.ndim) < 2 or a.ndim == b.ndim == 2:
        return dense_product(steps, a, b, bias=bias)
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise InputError(
            f"a is {shape_text(a)} and b is {shape_text(b)}, whose batches do not broadcast; "
            "each leading axis must be equal, or 1"
        ) from None
    first_a, first_b = (np.broadcast_to(np.zeros((), x.dtype), x.shape[-2:]) for x in (a, b))
    one = dense_product(steps, first_a, first_b, bias=bias)

    def in_one_run(x: Array) -> Array:
        if prod(x.shape[:-2]) == 1:
            return x.reshape(x.shape[-2:])
        return np.broadcast_to(x, (*batch, *x.shape[-2:])).reshape(prod(batch), *x.shape[-2:])

    return replace(one, tensors={**one.tensors, "a": in_one_run(a), "b": in_one_run(b)}, batch=batch)
