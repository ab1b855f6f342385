"""The general matrix product, of which the other GEMM models are presets."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.architectures import Accumulator, Instruction, tensor_core
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, widen
from zeroulp.simulator.models.coverage import EVERY_TENSOR_CORE
from zeroulp.simulator.models.matrices import (
    SCALE_BLOCK,
    Selection,
    as_float32,
    ceil_div,
    narrow,
    new_output,
    product_shape,
    select,
    shape_text,
)
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle, get_oracle

OutDtype = Literal["f32", "f16", "bf16", "e4m3", "e5m2"]
Scaling = Literal["tensor", "row", "block", "row_block", "block_row"]
BY_BLOCK = ("block", "row_block", "block_row")


@checked(EVERY_TENSOR_CORE)
def gemm(
    a: Array,
    b: Array,
    scale_a: ArrayLike | None = None,
    scale_b: ArrayLike | None = None,
    bias: Array | None = None,
    *,
    out_dtype: OutDtype = "f32",
    promote_every: int | None = None,
    split_length: int | None = None,
    scaling: Scaling | None = None,
    scale_order: Literal["product", "a_first", "b_first"] = "product",
    fused: bool = True,
    fused_bias: bool = False,
    plus_zero: bool = False,
    ftz: bool = False,
    accumulator: Accumulator = "f32",
    instruction: Instruction | None = None,
    arch: str = "hopper",
    rows: Selection = None,
    cols: Selection = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """a·bᵀ on tensor cores, with the choices that correct kernels make differently as parameters.

    K is cut into splits of `split_length`, and each split into chains of `promote_every`. Chains are added
    in order in float32, and then so are the splits. Tensor and row scales multiply the total; block scales
    multiply each chain as it is added. Then the bias is added, and the result is rounded once to `out_dtype`.
    """
    m, n, k = product_shape(a, b)
    core, form = tensor_core(a, b, arch, instruction, accumulator), get_oracle(oracle)
    scaling, u, v = scales_for(scale_a, scale_b, m, n, k, scaling)
    if scaling in BY_BLOCK:
        promote_every = SCALE_BLOCK if promote_every is None else promote_every
    splits = _cut(k, promote_every, split_length, core.products, scaling in BY_BLOCK)
    added = None if bias is None else _bias(bias, n)
    row_index, col_index = select("rows", rows, m), select("cols", cols, n)
    out = new_output(len(row_index), len(col_index), out_dtype)
    form = form.for_product(out.size * k, core)

    def tile(tile_rows: slice, tile_cols: slice) -> Array:
        i, j = row_index[tile_rows], col_index[tile_cols]
        a_rows, b_rows, u_rows, v_rows = form.take(a, i), form.take(b, j), form.take(u, i), form.take(v, j)

        def factors(x: Array, block: int) -> tuple[Array, Array]:
            return scaled_factors(x, u_rows[:, block, None], v_rows[None, :, block], scale_order, ftz, form)

        def promote(total: Array | None, part: slice) -> Array:
            chain = form.chain(a_rows[:, part], b_rows[:, part], None, core)
            if scaling not in BY_BLOCK:
                return chain if total is None else form.add(total, chain, ftz=ftz)
            x, y = factors(chain, part.start // SCALE_BLOCK)
            start = 0.0 if total is None else total
            return (
                form.fma(x, y, start, ftz=ftz) if fused else form.add(form.mul(x, y, ftz=ftz), start, ftz=ftz)
            )

        def split_sum(parts: list[slice]) -> Array:
            total = promote(None, parts[0])
            for part in parts[1:]:
                total = promote(total, part)
            return total

        total = split_sum(splits[0]) if splits else np.zeros((len(i), len(j)), np.float32)
        for parts in splits[1:]:
            total = form.add(total, split_sum(parts), ftz=ftz)
        scaled = factors(total, 0) if scaling in ("tensor", "row") else None
        offsets = None if added is None else added[j]
        total = finish(total, scaled, offsets, fused_bias, plus_zero, ftz, form)
        return narrow(total, out_dtype, form.round_to)

    form.fill(out, tile)
    return out


def scaled_factors(
    x: Array, of_a: Array, of_b: Array, order: str, ftz: bool, form: Oracle
) -> tuple[Array, Array]:
    """Two values whose product is x with both scales applied."""
    if order == "product":
        return form.mul(of_a, of_b, ftz=ftz), x
    first, second = (of_a, of_b) if order == "a_first" else (of_b, of_a)
    return form.mul(x, first, ftz=ftz), second


def finish(
    total: Array,
    factors: tuple[Array, Array] | None,
    bias: Array | None,
    fused_bias: bool,
    plus_zero: bool,
    ftz: bool,
    form: Oracle,
) -> Array:
    """The total, or the product of its `scaled_factors`, with the bias added."""
    if factors and fused_bias and bias is not None:
        return form.fma(*factors, bias, ftz=ftz)
    if factors:
        total = form.fma(*factors, 0.0 if plus_zero else -0.0, ftz=ftz)
    return total if bias is None else form.add(total, bias, ftz=ftz)


def gemm_float64(
    a: Array,
    b: Array,
    scale_a: ArrayLike | None = None,
    scale_b: ArrayLike | None = None,
    bias: Array | None = None,
    *,
    scaling: Scaling | None = None,
    rows: Selection = None,
    cols: Selection = None,
    **_: object,
) -> Array:
    """The same product in float64. It measures error, and never decides a verdict."""
    m, n, k = product_shape(a, b)
    scaling, u, v = scales_for(scale_a, scale_b, m, n, k, scaling)
    i, j = select("rows", rows, m), select("cols", cols, n)
    block = np.arange(k) // SCALE_BLOCK if scaling in BY_BLOCK else [0]
    with np.errstate(all="ignore"):
        total = (widen(a[i]) * u[i][:, block]) @ (widen(b[j]) * v[j][:, block]).T
        return np.asarray(total if bias is None else total + _bias(bias, n)[j])


def scaling_mode(scale_a: Array, scale_b: Array, m: int, n: int, k: int, asked: Scaling | None) -> Scaling:
    """What the shapes of the scales mean. Where they could mean two things, the caller must say."""
    blocks = ceil_div(k, SCALE_BLOCK)
    of_a, of_b = scale_a.shape, scale_b.shape
    fits: dict[Scaling, bool] = {
        "tensor": scale_a.size == scale_b.size == 1,
        "row": of_a in ((m, 1), (m,)) and of_b in ((n, 1), (n,)),
        "block": of_a == (m, blocks) and of_b == (ceil_div(n, SCALE_BLOCK), blocks),
        # With one block of K or one column, these shapes mean row or block scales.
        "row_block": (of_a, of_b) == ((m, blocks), (n, blocks)) and (asked is not None or min(blocks, n) > 1),
        "block_row": (of_a, of_b) == ((ceil_div(m, SCALE_BLOCK), blocks), (n, blocks))
        and (asked is not None or min(m, n) > 1),
    }
    modes = [mode for mode, fit in fits.items() if fit and asked in (None, mode)]
    if len(modes) > 1 and "tensor" in modes:  # single values: a scale for a tensor has no second axis
        modes = modes[:1] if scale_a.ndim < 2 else modes[1:]
    if len(modes) == 1:
        return modes[0]
    given = f"scale_a is {shape_text(scale_a)} and scale_b is {shape_text(scale_b)}"
    if modes:
        raise InputError(f"{given}, which could be {' or '.join(modes)} scales; set scaling to say which")
    wanted = {
        "tensor": "[1] and [1]",
        "row": f"[{m}, 1] and [{n}, 1]",
        "block": f"[{m}, {blocks}] and [{ceil_div(n, SCALE_BLOCK)}, {blocks}]",
        "row_block": f"[{m}, {blocks}] and [{n}, {blocks}]",
        "block_row": f"[{ceil_div(m, SCALE_BLOCK)}, {blocks}] and [{n}, {blocks}]",
    }
    choices = ", or ".join(f"{shapes} ({mode})" for mode, shapes in wanted.items() if asked in (None, mode))
    raise InputError(f"{given}, but for M, N, K = {m}, {n}, {k} they must be {choices}")


def scales_for(
    scale_a: ArrayLike | None, scale_b: ArrayLike | None, m: int, n: int, k: int, asked: Scaling | None
) -> tuple[Scaling | None, Array, Array]:
    """The mode, and the scales with a row for each row of a and of b, and a column for each block of K."""
    if scale_a is None and scale_b is None and asked is None:
        one: Any = np.float32(1)
        return None, np.broadcast_to(one, (m, 1)), np.broadcast_to(one, (n, 1))
    if scale_a is None or scale_b is None:
        raise InputError("scaling needs both scale_a and scale_b; give ones for a side that has none")
    u, v = as_float32("scale_a", scale_a), as_float32("scale_b", scale_b)
    mode = scaling_mode(u, v, m, n, k, asked)
    if mode in BY_BLOCK:
        u = u[np.arange(m) // SCALE_BLOCK] if mode == "block_row" else u
        return mode, u, v[np.arange(n) // SCALE_BLOCK] if mode == "block" else v
    return mode, np.broadcast_to(u.reshape(-1, 1), (m, 1)), np.broadcast_to(v.reshape(-1, 1), (n, 1))


def _bias(bias: Array, n: int) -> Array:
    added = as_float32("bias", bias)
    if added.shape not in ((n,), (1, n)):
        raise InputError(f"bias is {shape_text(added)}, but must be [{n}]: a value for each row of b")
    return added.ravel()


def _cut(
    k: int, promote_every: int | None, split_length: int | None, step: int, blocks: bool
) -> list[list[slice]]:
    """For each split, the range of K of each of its chains."""
    for name, length in (("promote_every", promote_every), ("split_length", split_length)):
        if length is not None and (length < 1 or (length % step and length < k)):
            raise InputError(
                f"{name} is {length}, but must be a positive multiple of the step's {step} products"
            )
    split, interval = split_length or k + 1, promote_every or k + 1
    splits = [
        [
            slice(k0, min(k0 + interval, start + split, k))
            for k0 in range(start, min(start + split, k), interval)
        ]
        for start in range(0, k, split)
    ]
    chains = (part for parts in splits for part in parts)
    if blocks and any(part.start // SCALE_BLOCK != (part.stop - 1) // SCALE_BLOCK for part in chains):
        raise InputError(
            f"with block scales no chain may span two blocks of {SCALE_BLOCK}; "
            f"make promote_every divide {SCALE_BLOCK}, and split_length a multiple of it"
        )
    return splits
