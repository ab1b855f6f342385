"""LMDeploy's f16 and bf16 GEMM (GemmUniversal): K groups, split-K, and the epilogue."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.architectures import tensor_core
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name, widen
from zeroulp.simulator.models.coverage import SFU_TABLES, Coverage
from zeroulp.simulator.models.matmul.lmdeploy_epilogue import Epilogue, OutDtype
from zeroulp.simulator.models.matrices import (
    Selection,
    ceil_div,
    group_bounds,
    new_output,
    product_shape,
    require_format,
    shape_text,
)
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.oracles import Oracle, get_oracle

_ARCHITECTURES = Coverage(
    ("ampere", "ada", "hopper", "blackwell", "blackwell_rtx"),
    f"chains of mma.m16n8k16, captured on Hopper; for gated_silu, {SFU_TABLES}",
    (("gated_silu", True),),
)


def cut_k(k: int, tile_k: int, k_groups: int, splits: int) -> list[list[Array]]:
    """For each split and K group, the values of k that its one chain takes.

    Splits get whole tiles, the last ones one more each. Group g owns part g of every tile.
    """
    if splits < 1:
        raise InputError(f"splits is {splits}, but must be at least 1")
    if not (1 <= k_groups <= 64 and 1 <= tile_k < 2**31) or tile_k % (16 * k_groups):
        raise InputError(
            f"tile_k is {tile_k} and k_groups is {k_groups}, but each group needs a positive multiple of 16"
        )
    tiles = max(ceil_div(k, tile_k), 1)
    splits = min(splits, tiles)
    each, longer = divmod(tiles, splits)
    ends = np.cumsum([each + (split >= splits - longer) for split in range(splits)]) * tile_k
    return [
        [ks[ks % tile_k // (tile_k // k_groups) == group] for group in range(k_groups)]
        for ks in np.split(np.arange(k), ends[:-1])
    ]


@dataclass(frozen=True)
class _Rows:
    """For each row of the output, the row of a that it reads and the group whose b it meets.

    This is the original's striding: flat has neither offsets nor indices, blocked has offsets, and indexed
    has indices too. The output's rows are never scattered.
    """

    source: Array
    group: Array
    b: Array
    """[G, N, K]"""

    @classmethod
    def check(cls, a: Array, b: Array, offsets: ArrayLike | None, indices: ArrayLike | None) -> "_Rows":
        if (b.ndim == 3) != (offsets is not None) or (b.ndim == 3 and not len(b)):
            raise InputError(f"b is {shape_text(b)}, but must be [G, N, K] with offsets, and [N, K] without")
        b = b[None] if offsets is None else b
        count, _, _ = product_shape(a, b[0])
        source = np.arange(count) if indices is None else np.asarray(indices)
        if source.ndim != 1 or (source.size and source.dtype.kind not in "iu"):
            raise InputError(
                f"indices is {type_name(source)} {shape_text(source)}, but must be a list of integers"
            )
        if (outside := source[(source < 0) | (source >= count)]).size:
            raise InputError(f"indices holds {outside[0]}, but a has rows 0 to {count - 1}")
        bounds = group_bounds([0, len(source)] if offsets is None else offsets, len(b), len(source))
        return cls(source.astype(np.intp), np.repeat(np.arange(len(b)), np.diff(bounds)), b)

    def by_group(self, i: Array) -> Iterator[tuple[Array, Array]]:
        """Each group's b, and which of the rows i it owns."""
        for group in np.unique(self.group[i]):
            yield self.b[group], self.group[i] == group


@checked(_ARCHITECTURES)
def lmdeploy_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    offsets: ArrayLike | None = None,
    indices: ArrayLike | None = None,
    scale_bias: Array | None = None,
    *,
    tile_k: int = 64,
    k_groups: int = 1,
    splits: int = 1,
    alpha: float = 1.0,
    beta: float = 0.0,
    gated_silu: bool = False,
    out_dtype: OutDtype | None = None,
    arch: str = "hopper",
    rows: Selection = None,
    cols: Selection = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """f16 or bf16 GEMM with K groups and split-K, then the stages of lmdeploy.epilogue.

    The logical A is `a[indices]`. With `offsets`, `b` leads with a group axis. The output has the type of `a`
    by default.
    """
    require_format("a", a, "f16", "bf16")
    core, chosen, layout = tensor_core(a, b, arch), get_oracle(oracle), _Rows.check(a, b, offsets, indices)
    out_format, cut = out_dtype or type_name(a), cut_k(a.shape[1], tile_k, k_groups, splits)
    epilogue = Epilogue.check(
        len(layout.source), b.shape[-2], c, scale_bias, alpha, beta, gated_silu, out_format
    )

    def partials(form: Oracle, weights: Array, i: Array, j: Array) -> Iterator[Array]:
        x, y = form.take(a, layout.source[i]), form.take(weights, j)
        for groups in cut:
            total, *others = (form.chain(x.take(ks, 1), y.take(ks, 1), None, core) for ks in groups)
            for other in others:
                total = form.add(other, total, ftz=True)
            yield total

    i, out_cols = epilogue.choose(rows, cols)
    out = new_output(len(i), len(out_cols), out_format)
    for weights, owned in layout.by_group(i):
        form = chosen.for_product(int(owned.sum()) * len(out_cols) * a.shape[1], core)
        out[owned] = epilogue.run(partial(partials, form, weights), i[owned], out_cols, out_format, form)
    return out


def lmdeploy_gemm_float64(
    a: Array,
    b: Array,
    c: Array | None = None,
    offsets: ArrayLike | None = None,
    indices: ArrayLike | None = None,
    scale_bias: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    gated_silu: bool = False,
    rows: Selection = None,
    cols: Selection = None,
    **_: Any,
) -> Array:
    layout = _Rows.check(a, b, offsets, indices)
    epilogue = Epilogue.check(len(layout.source), b.shape[-2], c, scale_bias, alpha, beta, gated_silu, None)
    i, out_cols = epilogue.choose(rows, cols)
    j = epilogue.sources(out_cols)
    sums = np.empty((len(i), len(j)))
    for weights, owned in layout.by_group(i):
        with np.errstate(all="ignore"):
            sums[owned] = widen(a[layout.source[i[owned]]]) @ widen(weights[j]).T
    return epilogue.float64(sums, i, j)
