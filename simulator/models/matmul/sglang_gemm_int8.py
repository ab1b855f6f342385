"""SGLang's int8 GEMM (GemmWithEpilogueVisitor): exact sums, and a visitor that turns them into floats."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.arithmetic.int8_sums import exact_sums as exact_sums
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name, widen
from zeroulp.simulator.models.coverage import Coverage
from zeroulp.simulator.models.matmul.lmdeploy_epilogue import OutDtype
from zeroulp.simulator.models.matrices import (
    Selection,
    as_float32,
    narrow,
    new_output,
    product_shape,
    require_format,
    select,
    shape_text,
)
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle, get_oracle

MAX_K = 2**17 - 1  # beyond it a sum could leave int32

_ARCHITECTURES = Coverage(
    ("turing", "ampere", "ada", "hopper"),
    "exact sums and IEEE arithmetic, captured on Hopper, which alone has the variant sm90",
    (("variant", "sm90"),),
)


class Visit(NamedTuple):
    """A tile of exact int32 sums, and where it lies in the output."""

    sums: Array
    batch: int
    rows: Array
    cols: Array


def scale_sums(total: Array, row: Array, column: Array, bias: ArrayLike, variant: str, form: Oracle) -> Array:
    if variant == "sm90":
        return form.fma(row, form.mul(column, total, ftz=True), bias, ftz=True)
    return form.add(form.mul(total, form.mul(column, row, ftz=True), ftz=True), bias, ftz=True)


@checked(_ARCHITECTURES)
def gemm_int8_with_visitor(
    a: Array,
    b: Array,
    visitor: Callable[[Visit], Array],
    *,
    out_dtype: OutDtype = "f32",
    rows: Selection = None,
    cols: Selection = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """int8 a·bᵀ, with `visitor` giving the float32 value of each sum. That is rounded once to `out_dtype`.

    `a` and `b` may lead with a batch axis. The visitor may be called from several threads at once.
    """

    def checked_visitor(visit: Visit, _: Oracle) -> Array:
        values = np.asarray(visitor(visit))
        if values.dtype != np.float32 or values.shape != visit.sums.shape:
            raise InputError(
                f"the visitor gave {type_name(values)} {shape_text(values)}, not f32 {shape_text(visit.sums)}"
            )
        return values

    on_the_host = get_oracle(oracle)  # a user's visitor takes NumPy arrays
    return _visit_all(a, b, checked_visitor, out_dtype, rows, cols, lambda multiply_adds: on_the_host)


def _visit_all(
    a: Array,
    b: Array,
    visitor: Callable[[Visit, Oracle], Array],
    out_dtype: str,
    rows: Selection,
    cols: Selection,
    form_for: Callable[[int], Oracle],
) -> Array:
    batch, (m, n, k) = _batch_shape(a=(a, 2), b=(b, 2)), _shape(a, b)
    a, b = (np.broadcast_to(x, (*(batch or (1,)), *x.shape[-2:])) for x in (a, b))
    i, j = select("rows", rows, m), select("cols", cols, n)
    out = new_output(len(a) * len(i), len(j), out_dtype).reshape(len(a), len(i), len(j))
    form = form_for(len(i) * len(j) * k if len(a) else 0)

    def tile(which: int, tile_rows: slice, tile_cols: slice) -> Array:
        sums = form.exact_sums(form.take(a[which], i[tile_rows]), form.take(b[which], j[tile_cols]))
        values = visitor(Visit(sums, which, i[tile_rows], j[tile_cols]), form)
        return narrow(values, out_dtype, form.round_to)

    for which in range(len(a) if out.size else 0):
        form.fill(out[which], partial(tile, which))
    return out if batch else np.asarray(out[0])


@checked(_ARCHITECTURES)
def sglang_gemm_int8(
    a: Array,
    b: Array,
    scale_a: ArrayLike,
    scale_b: ArrayLike,
    bias: Array | None = None,
    *,
    out_dtype: OutDtype | None = None,
    variant: Literal["visitor", "sm90"] = "visitor",
    arch: str = "hopper",
    rows: Selection = None,
    cols: Selection = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """int8 GEMM with a scale for each row and column, and a bias. Any tensor may lead with a batch axis.

    `visitor` is sum·(scale_b·scale_a) + bias, unfused; `sm90` is fma(scale_a, scale_b·sum, bias). Both flush.
    The output has the bias's type by default, or else bf16.
    """
    out_format: Any = out_dtype or ("bf16" if bias is None else type_name(bias))
    if bias is not None:
        require_format("bias", bias, *([out_dtype] if out_dtype else ["f16", "bf16", "f32"]))
    batch, u, v, added = batch_vectors(a, b, scale_a, scale_b, bias)

    def visitor(visit: Visit, form: Oracle) -> Array:
        total, row = visit.sums.astype(np.float32), form.take(u[visit.batch], visit.rows)[:, None]
        column, offset = v[visit.batch, visit.cols], added[visit.batch, visit.cols]
        return scale_sums(total, row, column, offset, variant, form)

    a = np.broadcast_to(a, (*batch, *a.shape[-2:]))
    return _visit_all(a, b, visitor, out_format, rows, cols, get_oracle(oracle).for_product)


def sglang_gemm_int8_float64(
    a: Array,
    b: Array,
    scale_a: ArrayLike,
    scale_b: ArrayLike,
    bias: Array | None = None,
    *,
    rows: Selection = None,
    cols: Selection = None,
    **_: Any,
) -> Array:
    batch, u, v, added = batch_vectors(a, b, scale_a, scale_b, bias)
    i, j = select("rows", rows, a.shape[-2]), select("cols", cols, b.shape[-2])
    with np.errstate(all="ignore"):
        sums = widen(a[..., i, :]) @ widen(b[..., j, :]).swapaxes(-1, -2)
        exact = sums * u[:, i][:, :, None] * v[:, j][:, None] + added[:, j][:, None]
    return np.asarray(exact if batch else exact[0])


def _shape(a: Array, b: Array) -> tuple[int, int, int]:
    """Of one product of a batch, which may be empty."""
    return int8_shape(
        *(np.broadcast_to(np.zeros((), x.dtype), x.shape[1:]) if x.ndim == 3 else x for x in (a, b))
    )


def int8_shape(a: Array, b: Array) -> tuple[int, int, int]:
    if a.dtype != np.int8 or b.dtype != np.int8:
        raise InputError(f"a is {type_name(a)} and b is {type_name(b)}, but both must be int8; view them so")
    m, n, k = product_shape(a, b)
    if k > MAX_K:
        raise InputError(f"K is {k}, but only up to {MAX_K} is modelled, where no sum can overflow int32")
    return m, n, k


def _batch_shape(**tensors: tuple[Array, int]) -> tuple[int, ...]:
    """The batch axis, if any tensor has more axes than the number given with it."""
    sizes = {name: len(x) for name, (x, axes) in tensors.items() if x.ndim > axes}
    if len(set(sizes.values())) > 1:
        raise InputError(f"the batch axes must agree, but are {sizes}")
    return tuple(set(sizes.values()))


def batch_vectors(
    a: Array, b: Array, scale_a: ArrayLike, scale_b: ArrayLike, bias: Array | None
) -> tuple[tuple[int, ...], Array, Array, Array]:
    """The batch axis, and the scales and bias as [batches, M or N]. No bias is -0, which changes nothing."""
    m, n, _ = _shape(a, b)
    u, v = as_float32("scale_a", scale_a), as_float32("scale_b", scale_b)
    added = np.full(n, -0.0, np.float32) if bias is None else as_float32("bias", bias)
    for name, x, shape in (("scale_a", u, (m, 1)), ("scale_b", v, (n, 1)), ("bias", added, (n,))):
        if x.shape not in (shape, shape[:1]) and x.shape[1:] != shape:
            raise InputError(
                f"{name} is {shape_text(x)}, but must be {list(shape)}, perhaps after a batch axis"
            )
    if added.ndim > 1 and max(a.ndim, b.ndim, u.ndim, v.ndim) < 3:
        raise InputError(
            f"bias is {shape_text(added)}, but must be [{n}] where nothing else has a batch axis"
        )
    batch = _batch_shape(a=(a, 2), b=(b, 2), scale_a=(u, 2), scale_b=(v, 2), bias=(added, 1))
    u, v = (x[..., 0] if x.ndim > 1 else x for x in (u, v))
    u, v, added = (np.broadcast_to(x, (*(batch or (1,)), x.shape[-1])) for x in (u, v, added))
    return batch, u, v, added
