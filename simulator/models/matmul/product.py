"""A checked matrix product: its steps, its tensors, and how groups, batches and tiles share the output."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from math import prod

import numpy as np

from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.formats import FORMATS, Array
from zeroulp.simulator.matrices import Selection, new_output, select
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.model import Outline, Part, Problem, Tensors
from zeroulp.simulator.oracles import Oracle, get_oracle
from zeroulp.simulator.trace import Element, Index, Log, Trace

_AXES = {"bias": 1, "indices": 1, "partials": 3}
"""Of a tensor that leads with no axis of groups or batches. The others have two."""


@dataclass(frozen=True)
class Product:
    steps: Gemm
    tensors: Tensors
    """As the steps name them. With `indices`, the logical A is `a[indices]`."""
    offsets: Array | None = None
    """Group g owns rows offsets[g] to offsets[g + 1] - 1."""
    batch: tuple[int, ...] = ()
    tile: tuple[int, int] = (128, 128)
    """The outputs of one thread block, if the kernel uses wgmma. No bit depends on it."""

    def checked(self) -> "Product":
        self.steps.check(self.operands)
        return self

    def as_given(self) -> "Product":
        """The same real sums, with parts that hold `a` and `b` in the caller's format and order of K."""
        return replace(self, steps=replace(self.steps, as_operand=None))

    @cached_property
    def operands(self) -> Tensors:
        return self.steps.operands(self.tensors)

    @property
    def core(self) -> TensorCore | None:
        return self.steps.core(self.operands)

    @property
    def k(self) -> int:
        return self.operands["a"].shape[-1] if "a" in self.tensors else 0

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of the output."""
        x = self.tensors
        m, n = x["partials"].shape[1:] if "partials" in x else (x["a"].shape[-2], x["b"].shape[-2])
        return *self.batch, len(x["indices"]) if "indices" in x else m, n // 2 if self.steps.gated_silu else n

    @cached_property
    def parts(self) -> list[Part]:
        """The rows of all batches count as one run."""
        bounds = np.arange(prod(self.batch) + 1) * self.shape[-2] if self.offsets is None else self.offsets
        return [
            Part(
                range(start, stop),
                {name: x[index] if x.ndim > _AXES.get(name, 2) else x for name, x in self.operands.items()},
                start if self.batch else 0,
            )
            for index, (start, stop) in enumerate(pairwise(bounds.tolist()))
        ]

    def outline(self) -> Outline:
        name = self.steps.out_dtype
        return {"out": (self.shape, FORMATS[name].dtype if name in FORMATS else np.dtype(name))}

    def shares(self, rows: Array) -> Iterator[tuple[Part, Array, Array]]:
        """Each part that owns some of the rows, their places in the list, and its own numbers for them."""
        owners = np.searchsorted([part.rows.stop for part in self.parts], rows, side="right")
        order = np.argsort(owners, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if len(rows) else ():
            part = self.parts[owners[places[0]]]
            yield part, places, rows[places] - part.origin

    def _chosen(self, rows: Selection, cols: Selection) -> tuple[Array, Array, tuple[int, ...]]:
        """The rows in every batch, the columns, and the shape that they give the output."""
        *_, m, n = self.shape
        i, j = select("rows", rows, m), select("cols", cols, n)
        return (np.arange(prod(self.batch))[:, None] * m + i).ravel(), j, (*self.batch, len(i), len(j))

    def run(self, rows: Selection = None, cols: Selection = None, oracle: str | Oracle = "auto") -> Array:
        (i, j, shape), chosen = self._chosen(rows, cols), get_oracle(oracle)
        out = new_output(len(i), len(j), self.outline()["out"][1])

        def tile(form: Oracle, part: Part, own_rows: Array, down: slice, across: slice) -> Array:
            x = self.steps.gather(part.tensors, own_rows[down], self.steps.sources(j[across]), form.take)
            return self.steps.compute(x, form)

        for part, places, own_rows in self.shares(i) if len(j) else ():
            work = len(places) * len(j) * self.k
            form = chosen.for_product(work, self.core) if self.steps.is_plain else chosen
            span = out[places[0] : places[-1] + 1]
            block = span if len(span) == len(places) else np.empty((len(places), len(j)), out.dtype)
            form.fill(block, partial(tile, form, part, own_rows))
            if block is not span:
                out[places] = block
        return out.reshape(shape)

    def float64(self, rows: Selection = None, cols: Selection = None, **changed: Array) -> Array:
        """The output without its roundings, perhaps for other values, of any type, in some tensors."""
        i, j, shape = self._chosen(rows, cols)
        out, sources = np.empty((len(i), len(j))), self.steps.sources(j)
        real = replace(self.as_given(), tensors={**self.tensors, **changed})
        with np.errstate(all="ignore"):
            for part, places, own_rows in real.shares(i):
                out[places] = self.steps.float64(self.steps.gather(part.tensors, own_rows, sources))
        return out.reshape(shape)

    def trace(self, index: Index) -> Trace:
        *place, col = index
        ((part, _, own_row),) = self.shares(np.array([np.ravel_multi_index(place, self.shape[:-1])]))
        x = self.steps.gather(part.tensors, own_row, self.steps.sources(np.array([col])))
        every_k = np.arange(self.k)
        order = [every_k[ks] for split in self.steps.chains(self.k) for ks in split]
        log = Log.of_product(
            {} if self.steps.kinds else x,
            k_order=np.concatenate(order or [every_k]),
            lanes=("gate", "value") if self.steps.gated_silu else (),
        )
        out = self.steps.compute(x, log.oracle())
        return Trace(log.steps, [Element("out", index, out[0])])


def whole_steps(problem: Problem) -> list[int | None]:
    """None, then every whole number of the tensor core's steps below K, the longest first."""
    product: Product = problem.plan
    step = product.core.products if product.core and product.steps.is_plain else product.k or 1
    return [None, *reversed(range(step, product.k, step))]
