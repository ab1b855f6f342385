"""LMDeploy's GEMM epilogue: the ordered sum over splits, then each stage in float32 with flush to zero."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from zeroulp.simulator.arithmetic.float32 import SMALLEST_NORMAL
from zeroulp.simulator.arithmetic.special_functions import LOG2_E_HIGH
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, widen
from zeroulp.simulator.models.coverage import ALL, SFU_TABLES, Coverage
from zeroulp.simulator.models.matrices import (
    Selection,
    as_float32,
    narrow,
    new_output,
    require_shape,
    select,
    shape_text,
)
from zeroulp.simulator.models.parameters import checked
from zeroulp.simulator.models.storage.codes import as_format
from zeroulp.simulator.oracles import Oracle, get_oracle

OutDtype = Literal["f32", "f16", "bf16"]

_ARCHITECTURES = Coverage(ALL, f"IEEE arithmetic but for gated_silu: {SFU_TABLES}", (("gated_silu", True),))


@dataclass(frozen=True)
class Epilogue:
    """The checked arguments of an epilogue over M × N sums. Rows and columns are arrays of indices."""

    m: int
    n: int
    c: Array | None
    """None where beta is zero: c is then not read, and NaN in it is harmless."""
    scale_bias: Array | None
    alpha: np.float32
    beta: np.float32
    gated: bool

    @classmethod
    def check(
        cls,
        m: int,
        n: int,
        c: Array | None,
        scale_bias: Array | None,
        alpha: float,
        beta: float,
        gated: bool,
        out_dtype: str | None,
    ) -> "Epilogue":
        if gated and n % 2:
            raise InputError(f"N is {n}, but gated_silu pairs each gate with a value, so it must be even")
        with np.errstate(over="ignore"):
            alpha32, beta32 = np.float32(alpha), np.float32(beta)
        if c is not None:
            require_shape("c", c, (m, n))
        if abs(beta32) < SMALLEST_NORMAL:
            c = None
        elif c is None:
            raise InputError(f"beta is {beta}, but there is no c; give c, or leave beta at 0")
        elif out_dtype:
            c = as_format("c", c, out_dtype)
        if scale_bias is not None:
            require_shape("scale_bias", scale_bias, (m, 2))
            scale_bias = as_float32("scale_bias", scale_bias)
        return cls(m, n, c, scale_bias, alpha32, beta32, gated)

    def choose(self, rows: Selection, cols: Selection) -> tuple[Array, Array]:
        return select("rows", rows, self.m), select("cols", cols, self.n // 2 if self.gated else self.n)

    def sources(self, cols: Array) -> Array:
        """The columns of the sums that these columns of the output come from."""
        return (2 * cols[:, None] + [0, 1]).ravel() if self.gated else cols

    def stages(self, partials: Iterable[Array], i: Array, j: Array, form: Oracle) -> Array:
        """The float32 output for the sums of rows i and columns j."""
        x, *later = partials
        if later:
            x = form.add(x, 0.0, ftz=True)  # this addition is real: it turns -0 and subnormals into +0
            for partial in later:
                x = form.add(x, partial, ftz=True)
        if self.scale_bias is not None:
            x = form.fma(x, self.scale_bias[i, :1], self.scale_bias[i, 1:], ftz=True)
        if self.c is not None:
            x = form.fma(x, self.alpha, form.mul(self.c[np.ix_(i, j)], self.beta, ftz=True), ftz=True)
        elif self.alpha != 1:
            x = form.mul(x, self.alpha, ftz=True)
        if self.gated:
            gate, value = x[:, 0::2], x[:, 1::2]
            power = form.sfu("ex2.approx.ftz", form.mul(gate, -LOG2_E_HIGH, ftz=True))
            sigmoid = form.sfu("rcp.approx.ftz", form.add(power, 1.0, ftz=True))
            x = form.mul(form.mul(gate, sigmoid, ftz=True), value, ftz=True)
        return x

    def run(
        self,
        partials_of: Callable[[Array, Array], Iterable[Array]],
        i: Array,
        cols: Array,
        out_dtype: str,
        form: Oracle,
    ) -> Array:
        out = new_output(len(i), len(cols), out_dtype)

        def tile(tile_rows: slice, tile_cols: slice) -> Array:
            at = i[tile_rows], self.sources(cols[tile_cols])
            return narrow(self.stages(partials_of(*at), *at, form), out_dtype, form.round_to)

        form.fill(out, tile)
        return out

    def float64(self, x: Array, i: Array, j: Array) -> Array:
        with np.errstate(all="ignore"):
            if self.scale_bias is not None:
                x = x * self.scale_bias[i, :1] + self.scale_bias[i, 1:]
            x = x * self.alpha + (0 if self.c is None else widen(self.c[np.ix_(i, j)]) * self.beta)
            return np.asarray(x[:, 0::2] / (1 + np.exp(-x[:, 0::2])) * x[:, 1::2] if self.gated else x)


@checked(_ARCHITECTURES)
def lmdeploy_epilogue(
    partials: Array,
    c: Array | None = None,
    scale_bias: Array | None = None,
    *,
    out_dtype: OutDtype = "f32",
    alpha: float = 1.0,
    beta: float = 0.0,
    gated_silu: bool = False,
    arch: str = "hopper",
    rows: Selection = None,
    cols: Selection = None,
    oracle: str | Oracle = "auto",
) -> Array:
    """The split-K sum of partials [S, M, N], then per-row scale and bias, alpha and beta, and gated SiLU."""
    sums = as_float32("partials", partials)
    if sums.ndim != 3 or not len(sums):
        raise InputError(
            f"partials is {shape_text(sums)}, but must be [splits, M, N] with at least one split"
        )
    epilogue = Epilogue.check(sums.shape[1], sums.shape[2], c, scale_bias, alpha, beta, gated_silu, out_dtype)
    return epilogue.run(
        lambda i, j: sums[:, i[:, None], j], *epilogue.choose(rows, cols), out_dtype, get_oracle(oracle)
    )


def lmdeploy_epilogue_float64(
    partials: Array,
    c: Array | None = None,
    scale_bias: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    gated_silu: bool = False,
    rows: Selection = None,
    cols: Selection = None,
    **_: Any,
) -> Array:
    epilogue = Epilogue.check(
        partials.shape[1], partials.shape[2], c, scale_bias, alpha, beta, gated_silu, None
    )
    i, out_cols = epilogue.choose(rows, cols)
    j = epilogue.sources(out_cols)
    with np.errstate(invalid="ignore"):
        return epilogue.float64(widen(partials[:, i[:, None], j]).sum(axis=0), i, j)
