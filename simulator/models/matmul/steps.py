"""The steps of a matrix product. Every model of this family is these, with some of the choices made."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from zeroulp.simulator.architectures import CUDA_CORE, Instruction, Kind, TensorCore, tensor_core
from zeroulp.simulator.arithmetic.float32 import SMALLEST_NORMAL
from zeroulp.simulator.arithmetic.special_functions import LOG2_E_HIGH
from zeroulp.simulator.arithmetic.tensor_core import with_scales
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, widen
from zeroulp.simulator.matrices import narrow
from zeroulp.simulator.models.matmul.cuts import Cut, Ks, along, chains_of, k_groups_of
from zeroulp.simulator.models.matmul.lanes import Lanes
from zeroulp.simulator.models.matmul.weights import Weights
from zeroulp.simulator.models.model import Tensors
from zeroulp.simulator.models.storage import Granularity
from zeroulp.simulator.oracles import Oracle

Scales = tuple[Array, Array]
"""Those of a as a column, and those of b as a row."""
Reduction = Literal["f32", "rounded", "in_place", "late_bias"]


def _rows(x: Array, rows: Array) -> Array:
    return np.asarray(x[rows])


@cache
def _core(of_a: np.dtype[Any], of_b: np.dtype[Any], products: int | None, *choices: Any) -> TensorCore:
    """Every chain asks for it."""
    core = tensor_core(np.empty(0, of_a), np.empty(0, of_b), *choices)
    return replace(core, products=products) if products else core


@dataclass(frozen=True)
class Gemm:
    """a·bᵀ, from the operands to the stored result. docs/models.md describes each choice.

    Its steps take tensors with a row for each row or column of the sums, as `gather` gives them: `a` and `b`,
    or else their sums as `partials`; and perhaps `scale_a`, `scale_b`, `bias`, `scale_bias` and `c`.
    """

    out_dtype: str = "f32"
    arch: str = "hopper"
    instruction: Instruction | None = None
    accumulator: str = "f32"
    kinds: tuple[Kind, ...] = ()
    """The block-scaled instructions that would do. With any, the tensor core itself applies the scales."""
    as_operand: Callable[[Array], Array] | None = None
    """What the kernel makes of `a` and `b` before the tensor core gets them. It changes no real sum."""
    weights: Weights | None = field(default=None, compare=False)
    """The codes that `b` was made from, if it was."""
    promote_every: int | None = None
    split_length: int | None = None
    splits: int = 1
    """Without a `split_length`, K is dealt out to so many splits, in tiles of `tile_k`."""
    tile_k: int = 64
    k_groups: int = 1
    from_zero: bool = False
    """Several splits are added to +0. That addition is real: it turns -0 and flushed sums into +0."""
    scaling: Granularity | None = None
    scale_order: str = "product"
    fused: bool = True
    fused_bias: bool = False
    plus_zero: bool = False
    ftz: bool = False
    alpha: float = 1.0
    beta: float = 0.0
    gated_silu: bool = False
    products: int | None = None
    """In a step, if it is shorter than the tensor core's own. With 1 it is an fma on CUDA cores."""
    head_tile: int = 1
    """A chain's K modulo this comes first, in steps of its own."""
    lanes: Lanes = field(default_factory=Lanes)
    reduction: Reduction = "f32"
    """What is rounded to `out_dtype` before the end: with `in_place` the running sum over splits, which
    starts with the bias; with `late_bias` their total, before the bias; with `rounded` each split too."""

    @property
    def is_plain(self) -> bool:
        """Whether K is only cut into chains of whole steps, whose sums stay in float32."""
        return (self.products, self.head_tile, self.lanes.count, self.reduction) == (None, 1, 1, "f32")

    @property
    def scale_depth(self) -> int | None:
        """How many values of k share a scale, unless all do."""
        return self.scaling.depth if self.scaling else None

    @property
    def scales_chains(self) -> bool:
        return bool(self.chain_scale_depth)

    @property
    def chain_scale_depth(self) -> int:
        """0 unless each chain is scaled as it is added."""
        return 0 if self.kinds else self.scale_depth or 0

    @property
    def scales_total(self) -> bool:
        return bool(self.scaling and not self.scale_depth)

    @property
    def reads_c(self) -> bool:
        """Otherwise NaN in it is harmless."""
        return bool(abs(np.float32(self.beta)) >= SMALLEST_NORMAL)

    def operands(self, x: Tensors) -> Tensors:
        """The tensors, with `a` and `b` as the tensor core gets them. The other steps take these."""
        return {**x, "a": self.as_operand(x["a"]), "b": self.as_operand(x["b"])} if self.as_operand else x

    def core(self, x: Tensors) -> TensorCore | None:
        """None for int8, whose sums are exact on any, and where the sums are given."""
        if "partials" in x or x["a"].dtype == np.int8:
            return None
        if self.products == 1:
            return CUDA_CORE
        choices = self.arch, self.instruction, self.accumulator, self.kinds or (None,)
        return _core(x["a"].dtype, x["b"].dtype, self.products, *choices)

    def cut(self, k: int) -> Cut:
        chain_length = self.promote_every or self.chain_scale_depth or k
        if self.split_length:
            return Cut(k, chain_length, self.split_length)
        return Cut.by_tiles(k, chain_length, self.tile_k, self.splits)

    def chains(self, k: int) -> list[list[Any]]:
        """For each split, the `Ks` of each of its chains, lane by lane."""
        splits = chains_of(self.cut(k))
        if self.lanes.count > 1 and k:
            return [self.lanes.chains(spans) for spans in splits]
        if self.k_groups == 1:
            return splits
        return [
            [ks for span in spans for ks in k_groups_of(span, self.tile_k, self.k_groups)] for spans in splits
        ]

    def check(self, x: Tensors) -> None:
        """Refuse a tensor core that does not exist, and a cut of K that it cannot make."""
        if (core := self.core(x)) is None:
            return
        k, depth = x["a"].shape[-1], self.scale_depth or 1
        step = core.products if self.head_tile == 1 else 1
        for name, length in (("promote_every", self.promote_every), ("split_length", self.split_length)):
            if length is not None and (length < 1 or (length % step and length < k)):
                raise InputError(
                    f"{name} is {length}, but must be a positive multiple of the step's {step} products"
                )
        if self.scales_chains and not self.cut(k).keeps_within(depth):
            raise InputError(
                f"with block scales no chain may span two blocks of {depth}; "
                f"make promote_every divide {depth}, and split_length a multiple of it"
            )

    def sources(self, cols: Array) -> Array:
        """The columns of the sums that these columns of the output come from."""
        return (2 * cols[:, None] + [0, 1]).ravel() if self.gated_silu else cols

    def scale_rows(self, name: str, rows: Array, stored: Array) -> Array:
        """The rows of the stored `scale_a` or `scale_b` that serve these rows of its operand."""
        assert self.scaling
        share = self.scaling.a_rows if name == "scale_a" else self.scaling.b_rows
        return np.asarray(np.minimum(rows // (share or 1), len(stored) - 1))

    def gather(
        self, whole: Tensors, i: Array, j: Array, take: Callable[[Array, Array], Array] = _rows
    ) -> dict[str, Array]:
        """What rows i and columns j of the sums need of the whole tensors. `take` is the oracle's."""
        x: dict[str, Array] = {}
        for name, tensor in whole.items():
            match name:
                case "a":
                    x[name] = take(tensor, whole["indices"][i] if "indices" in whole else i)
                case "b":
                    x[name] = take(tensor, j)
                case "scale_a" | "scale_b":
                    x[name] = take(tensor, self.scale_rows(name, i if name == "scale_a" else j, tensor))
                case "scale_bias":
                    x[name] = tensor[i]
                case "bias":
                    x[name] = tensor[j]
                case "c" | "partials":
                    x[name] = tensor[..., i[:, None], j].astype(np.float32, copy=False)
        return x

    def compute(self, x: Tensors, form: Oracle) -> Array:
        return self.store(self.finish(self.sums(x, form), x, form), form)

    def sums(self, x: Tensors, form: Oracle) -> Array:
        return self.add_splits(self.split_sums(x, form), form)

    def split_sums(self, x: Tensors, form: Oracle) -> Iterator[Array]:
        """The walk over K: each split's chains in order, each added to its lane's total."""
        if "partials" in x:
            yield from x["partials"]
            return
        for number, chains in enumerate(self.chains(x["a"].shape[1])):
            each = len(chains) // self.lanes.count
            sums = [
                self.lane_sum(x, chains[i * each : (i + 1) * each], form) for i in range(self.lanes.count)
            ]
            total = self.lanes.total(sums, partial(form.add, ftz=self.ftz))
            has_bias = number == 0 and self.reduction == "in_place" and "bias" in x
            yield form.add(total, x["bias"], ftz=self.ftz) if has_bias else total

    def lane_sum(self, x: Tensors, chains: list[Ks], form: Oracle) -> Array:
        total = None
        for ks in chains:
            total = self.advance(total, x, ks, form)
        return np.zeros((x["a"].shape[0], x["b"].shape[0]), np.float32) if total is None else total

    def advance(self, total: Array | None, x: Tensors, ks: Ks, form: Oracle) -> Array:
        scales = self.scales_at(x, ks.start) if self.scales_chains and isinstance(ks, slice) else None
        return self.promote(total, self.chain(x, ks, None, form), scales, form)

    def chain(self, x: Tensors, ks: Ks, start: Array | None, form: Oracle) -> Array:
        """An unbroken run of tensor-core steps, from `start` or else from zero."""
        a, b, core = x["a"], x["b"], self.core(x)
        if core is None:
            return form.exact_sums(along(a, ks), along(b, ks))
        if core.kind and (depth := self.scale_depth):
            a, b = with_scales(a, x["scale_a"], depth), with_scales(b, x["scale_b"], depth)
        a, b = along(a, ks), along(b, ks)
        if head := a.shape[1] % self.head_tile:
            a, b, start = a[:, head:], b[:, head:], form.chain(a[:, :head], b[:, :head], start, core)
        return form.chain(a, b, start, core)

    def scales_at(self, x: Tensors, k: int) -> Scales:
        block = k // self.scale_depth if self.scale_depth else 0
        return x["scale_a"][:, block, None], x["scale_b"][None, :, block]

    def factors(self, sums: Array, scales: Scales, form: Oracle) -> tuple[Array, Array]:
        """Two values whose product is the sums with both scales applied."""
        if self.scale_order == "product":
            return form.mul(*scales, ftz=self.ftz), sums
        first, second = scales if self.scale_order == "a_first" else scales[::-1]
        return form.mul(sums, first, ftz=self.ftz), second

    def promote(self, total: Array | None, chain: Array, scales: Scales | None, form: Oracle) -> Array:
        """Add a chain to its split's total in float32, with its block's scales if it has any."""
        if scales is None:
            return chain if total is None else form.add(total, chain, ftz=self.ftz)
        (x, y), start = self.factors(chain, scales, form), 0.0 if total is None else total
        if self.fused:
            return form.fma(x, y, start, ftz=self.ftz)
        return form.add(form.mul(x, y, ftz=self.ftz), start, ftz=self.ftz)

    def add_splits(self, split_sums: Iterable[Array], form: Oracle) -> Array:
        later = (self.as_stored(x, form) if self.reduction == "rounded" else x for x in split_sums)
        total = next(later)
        for number, split in enumerate(later):
            if self.from_zero and number == 0:
                total = form.add(total, 0.0, ftz=self.ftz)
            if self.reduction == "in_place":
                total = self.as_stored(total, form)
            total = form.add(total, split, ftz=self.ftz)
        return self.as_stored(total, form) if self.reduction in ("rounded", "late_bias") else total

    def as_stored(self, sums: Array, form: Oracle) -> Array:
        return narrow(sums, self.out_dtype, form.round_to).astype(np.float32)

    def finish(self, sums: Array, x: Tensors, form: Oracle) -> Array:
        """The epilogue: scales and bias, each row's scale and bias, alpha and beta, and gated SiLU."""
        total, ftz, alpha = self.scale_and_bias(sums, x, form), self.ftz, np.float32(self.alpha)
        if "scale_bias" in x:
            total = form.fma(total, x["scale_bias"][:, :1], x["scale_bias"][:, 1:], ftz=ftz)
        if "c" in x and self.reads_c:
            total = form.fma(total, alpha, form.mul(x["c"], np.float32(self.beta), ftz=ftz), ftz=ftz)
        elif alpha != 1:
            total = form.mul(total, alpha, ftz=ftz)
        if not self.gated_silu:
            return total
        gate, value = total[..., 0::2], total[..., 1::2]
        power = form.sfu("ex2.approx.ftz", form.mul(gate, -LOG2_E_HIGH, ftz=ftz))
        sigmoid = form.sfu("rcp.approx.ftz", form.add(power, 1.0, ftz=ftz))
        return form.mul(form.mul(gate, sigmoid, ftz=ftz), value, ftz=ftz)

    def scale_and_bias(self, total: Array, x: Tensors, form: Oracle) -> Array:
        if self.scales_total:
            total = total if total.dtype == np.float32 else total.astype(np.float32)  # int32 sums round here
            factors = self.factors(total, self.scales_at(x, 0), form)
            if self.fused_bias and "bias" in x:
                return form.fma(*factors, x["bias"], ftz=self.ftz)
            total = form.fma(*factors, 0.0 if self.plus_zero else -0.0, ftz=self.ftz)
        adds_bias = "bias" in x and self.reduction != "in_place"
        return form.add(total, x["bias"], ftz=self.ftz) if adds_bias else total

    def store(self, result: Array, form: Oracle) -> Array:
        if self.out_dtype == "int32":
            return result.astype(np.int32)
        return narrow(result, self.out_dtype, form.round_to)

    def real_operands(self, x: Tensors) -> tuple[Array, Array]:
        """a and b in float64, with their scales applied."""
        if not self.scaling:
            return widen(x["a"]), widen(x["b"])
        block = np.arange(x["a"].shape[1]) // self.scale_depth if self.scale_depth else [0]
        u, v = (widen(x[name])[:, block] for name in ("scale_a", "scale_b"))
        if self.kinds:  # the tensor core ignores a scale's sign
            u, v = np.abs(u), np.abs(v)
        return widen(x["a"]) * u, widen(x["b"]) * v

    def float64(self, x: Tensors) -> Array:
        """The result without its roundings. It measures error, and never decides a verdict."""
        if "partials" in x:
            total = widen(x["partials"]).sum(axis=0)
        else:
            a, b = self.real_operands(x)
            total = a @ b.T + x.get("bias", 0)
        if "scale_bias" in x:
            total = total * x["scale_bias"][:, :1] + x["scale_bias"][:, 1:]
        total = total * np.float32(self.alpha)
        if "c" in x and self.reads_c:
            total = total + widen(x["c"]) * np.float32(self.beta)
        if self.gated_silu:
            total = total[:, 0::2] / (1 + np.exp(-total[:, 0::2])) * total[:, 1::2]
        return np.asarray(total)
