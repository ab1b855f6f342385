"""The matrix instruction itself as a model: separate dot products, as test vectors come."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from zeroulp.simulator.architectures import Instruction, Kind
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name, widen
from zeroulp.simulator.matrices import narrow, require_format, shape_text
from zeroulp.simulator.models.coverage import EVERY_TENSOR_CORE
from zeroulp.simulator.models.matmul.block_scales import MX_SCALES, MX_SCALINGS, ScaleDtype, block_scaled
from zeroulp.simulator.models.matmul.family import MATRICES
from zeroulp.simulator.models.matmul.product import Product
from zeroulp.simulator.models.matmul.scales import dense_product
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.model import Model, Outline
from zeroulp.simulator.models.plans import OracleOption, planner, runs_plan
from zeroulp.simulator.models.storage import ANY_OPERAND, Storage
from zeroulp.simulator.oracles import Oracle, get_oracle
from zeroulp.simulator.trace import Element, Index, Log, Trace

_GROUP = 32  # so many dot products are the diagonal of one matrix product


@dataclass(frozen=True)
class DotProducts:
    """The diagonal of a product, with each chain starting from its c."""

    product: Product
    c: Array

    def outline(self) -> Outline:
        return {"out": (self.c.shape, self.c.dtype)}

    def sums(self, rows: slice, form: Oracle) -> Array:
        x = {name: tensor[rows] for name, tensor in self.product.tensors.items()}
        start = np.diag(self.c[rows].astype(np.float32))
        return narrow(self.product.steps.chain(x, slice(None), start, form).diagonal(), type_name(self.c))

    def run(self, oracle: str | Oracle = "auto") -> Array:
        form, out = get_oracle(oracle), np.empty_like(self.c)

        def add_products(start: int) -> None:
            out[start : start + _GROUP] = self.sums(slice(start, start + _GROUP), form)

        form.for_each(add_products, range(0, len(out), _GROUP))
        return out

    def trace(self, index: Index) -> Trace:
        (row,), log = index, Log()
        log.add("load", widen(self.c[row, None]).item(), format=type_name(self.c))
        out = self.sums(slice(row, row + 1), log.oracle())
        return Trace(log.steps, [Element("out", index, out)])


@runs_plan(EVERY_TENSOR_CORE)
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
    **_: Unpack[OracleOption],
) -> DotProducts:
    """c[i] + a[i]·b[i] for each row i, as a matrix instruction adds it. The output has the type of c.

    f32 operands are read as tf32. Block scales are [n, k/block], rounded up.
    """
    if a.ndim != 2 or a.shape != b.shape or c.shape != a.shape[:1]:
        raise InputError(
            f"a is {shape_text(a)}, b is {shape_text(b)} and c is {shape_text(c)}, but they must be "
            "[n, k], [n, k] and [n]; for a matrix product use the model gemm"
        )
    require_format("c", c, "f32", "f16")
    steps = Gemm(arch=arch, instruction=instruction, accumulator=type_name(c))
    if scale_a is None and scale_b is None and kind is None:
        return DotProducts(dense_product(steps, a, b), c)
    return DotProducts(block_scaled(steps, a, b, scale_a, scale_b, scale_dtype, kind), c)


def _float64(*tensors: Array, **arguments: Any) -> Array:
    plan: DotProducts = planner(mma)(*tensors, **arguments)
    with np.errstate(invalid="ignore"):
        a, b = plan.product.steps.real_operands(plan.product.tensors)
        return np.asarray(widen(plan.c) + (a * b).sum(axis=1))


MODEL = Model(
    "mma",
    mma,
    _float64,
    storage=Storage(
        {"a": ANY_OPERAND, "b": ANY_OPERAND, **MX_SCALES, "c out": ("f32", "f16")},
        MATRICES | {"c": 1},
        MX_SCALINGS,
    ),
    family="dot",
    plan=planner(mma),
)
