"""Float32 scales and a bias, checked against a product's shape."""

from dataclasses import replace
from typing import Any, Literal

from numpy.typing import ArrayLike

from zeroulp.simulator.architectures import tensor_core
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.matrices import as_float32, product_shape, shape_text
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.storage import SCALINGS, Granularity, block_scalings

Scaling = Literal["tensor", "row", "block", "row_block", "block_row"]
Block = tuple[int, int]
"""How many rows, and how many values of k, share a scale."""


def dense_product(
    steps: Gemm,
    a: Array,
    b: Array,
    scale_a: ArrayLike | None = None,
    scale_b: ArrayLike | None = None,
    bias: Array | None = None,
    scaling: Scaling | None = None,
    block: Block | None = None,
) -> Product:
    """Of two matrices of floats. Without `scaling`, the shapes of the scales tell it."""
    (m, n, k), tensors = product_shape(a, b), {"a": a, "b": b}
    tensor_core(a, b, steps.arch, steps.instruction, steps.accumulator)
    if scale_a is not None or scale_b is not None or scaling or block:
        if scale_a is None or scale_b is None:
            raise InputError("scaling needs both scale_a and scale_b; give ones for a side that has none")
        u, v = as_float32("scale_a", scale_a), as_float32("scale_b", scale_b)
        steps = replace(steps, scaling=_scalings(block)[scaling_mode(u, v, m, n, k, scaling, block)])
        if steps.scales_total:
            u, v = u.reshape(-1, 1), v.reshape(-1, 1)
        tensors |= {"scale_a": u, "scale_b": v}
    if bias is not None:
        added = as_float32("bias", bias)
        if added.shape not in ((n,), (1, n)):
            raise InputError(f"bias is {shape_text(added)}, but must be [{n}]: a value for each row of b")
        tensors["bias"] = added.ravel()
    return Product(steps, tensors)


def scaling_mode(
    scale_a: Array, scale_b: Array, m: int, n: int, k: int, asked: Scaling | None, block: Block | None = None
) -> Scaling:
    """What the shapes of the scales mean. Where they could mean two things, the caller must say."""
    scalings: Any = _scalings(block)
    wanted: dict[Scaling, Any] = {
        mode: [list(x.shape("scale_a", m, k)), list(x.shape("scale_b", n, k))]
        for mode, x in scalings.items()
        if asked in (None, mode)
    }
    if not wanted:
        raise InputError(f"block does not go with scaling={asked}; leave one out")

    def fits(mode: Scaling) -> bool:
        if mode == "tensor":
            return scale_a.size == scale_b.size == 1
        if mode == "row":
            return scale_a.shape in ((m, 1), (m,)) and scale_b.shape in ((n, 1), (n,))
        if [list(scale_a.shape), list(scale_b.shape)] != wanted[mode]:
            return False
        if asked or mode == "block":
            return True
        # With one block of K, one row or one column, these shapes mean row or block scales.
        if mode == "row_block":
            return n > 1 and (block is not None or scale_a.shape[1] > 1)
        return min(m, n) > 1

    modes = [*filter(fits, wanted)]
    if len(modes) > 1 and "tensor" in modes:  # single values: a scale for a tensor has no second axis
        modes = modes[:1] if scale_a.ndim < 2 else modes[1:]
    if len({scalings[mode] for mode in modes}) == 1:
        return modes[0]
    given = f"scale_a is {shape_text(scale_a)} and scale_b is {shape_text(scale_b)}"
    if modes:
        raise InputError(f"{given}, which could be {' or '.join(modes)} scales; set scaling to say which")
    if "tensor" in wanted:
        wanted["tensor"] = [[1], [1]]
    choices = ", or ".join(f"{u} and {v} ({mode})" for mode, (u, v) in wanted.items())
    advice = "" if block else "; gemm takes blocks of other sizes with block"
    raise InputError(f"{given}, but for M, N, K = {m}, {n}, {k} they must be {choices}{advice}")


def _scalings(block: Block | None) -> dict[str, Granularity]:
    return block_scalings(*block) if block else SCALINGS
