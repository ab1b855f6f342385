"""An oracle whose instructions are the definitions, and write down what they do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.arithmetic import float32, half, int8_sums, sfu_operations, tensor_core
from zeroulp.simulator.formats import Array, Format, exponents, type_name, widen
from zeroulp.simulator.oracles import Oracle, get_oracle

Index = tuple[int, ...]
Step = dict[str, Any]
"""It has an `op`. docs/trace.md lists the other keys."""


class Element(NamedTuple):
    tensor: str
    at: Index
    value: Array
    """Of one element, in the output's type."""


class Trace(NamedTuple):
    steps: list[Step]
    outputs: list[Element]
    """The element of `out`, then any scale and zero that go with it."""

    def with_store(self) -> "Trace":
        """With a last step that rounds to the output's format, unless the last value is the output."""
        out = self.outputs[0].value
        if out.dtype == np.float32 and self.steps and self.steps[-1]["op"] != "load":
            return self
        store = {"op": "store", "format": type_name(out), "value": widen(out).item()}
        return Trace([*self.steps, store], self.outputs)


@dataclass
class Log:
    k_order: Array = field(default_factory=lambda: np.arange(0))
    lanes: tuple[str, ...] = ()
    """Names for the elements of an instruction that works on several at once."""
    within: Index | None = None
    """The only element to follow, if there is one. An axis of length 1 is shared by all."""
    named: Mapping[str, Array] = field(default_factory=dict)
    """Inputs whose names to give to the operands that come from them."""
    steps: list[Step] = field(default_factory=list)
    _results: set[float] = field(default_factory=set)
    _k_done: int = 0

    @classmethod
    def of_product(cls, tensors: Mapping[str, Array], **fields: Any) -> "Log":
        """One that names the operands which come from scales or a bias."""
        named = {name: tensors[name] for name in ("scale_a", "scale_b", "bias") if name in tensors}
        return cls(named=named, **fields)

    def oracle(self) -> Oracle:
        logged: Any = {"chain": self._chain, "fma": self._fma, "fma16": self._fma16, "sfu": self._sfu}
        return replace(get_oracle("numpy"), **logged, exact_sums=self._exact_sums, div=self._div)

    def add(self, op: str, value: float, **details: Any) -> None:
        self.steps.append({"op": op, **details, "value": value})
        self._results.add(value)

    def _lane(self, lane: int, count: int) -> dict[str, str]:
        return {"lane": self.lanes[lane]} if count == len(self.lanes) else {}

    def _chain(self, a: Array, b: Array, c: Array | None, core: TensorCore) -> Array:
        total = np.zeros((len(a), len(b)), np.float32) if c is None else c.copy()
        ks, self._k_done = self.k_order[self._k_done :][: a.shape[1]], self._k_done + a.shape[1]
        if len(ks) < a.shape[1]:  # no order was given
            ks = np.arange(a.shape[1])
        for lane, (i, j) in enumerate(np.ndindex(total.shape)):
            for k in range(0, a.shape[1], core.products):
                part = slice(k, k + core.products)
                operands = a[i, part], b[j, part], np.array(total[i, j]), core
                total[i, j] = tensor_core.step(*operands)
                value, span = total[i, j].item(), [int(ks[k]), int(ks[part][-1])]
                if core.is_fma:
                    self._elementwise(
                        "fma", total[i, j], [a[i, k], b[j, k], operands[2]], format="f32", ftz=False
                    )
                    continue
                details = self._lane(lane, total.size) | _losses(*operands, value)
                self.add("mma", value, k=span, starts_chain=k == 0 and c is None, **details)
        return total

    def _exact_sums(self, a: Array, b: Array) -> Array:
        sums = int8_sums.exact_sums(a, b)
        for value in sums.flat:
            self.add("int8 sum", int(value), products=a.shape[1])
        return sums

    def _fma(self, a: ArrayLike, b: ArrayLike, c: ArrayLike, *, ftz: bool = False) -> Array:
        return self._arithmetic(float32.fma(a, b, c, ftz=ftz), a, b, c, format="f32", ftz=ftz)

    def _fma16(self, a: ArrayLike, b: ArrayLike, c: ArrayLike, fmt: Format) -> Array:
        return self._arithmetic(half.fma16(a, b, c, fmt), a, b, c, format=fmt.name, ftz=False)

    def _div(self, a: ArrayLike, b: ArrayLike) -> Array:
        return self._elementwise("div", float32.div(a, b), [a, b])

    def _sfu(self, op: sfu_operations.Op, x: ArrayLike, divisor: ArrayLike | None = None) -> Array:
        operands = [x] if divisor is None else [x, divisor]
        return self._elementwise(op, sfu_operations.evaluate(op, x, divisor), operands)

    def _arithmetic(self, result: Array, a: ArrayLike, b: ArrayLike, c: ArrayLike, **details: Any) -> Array:
        """Models spell a product as an fma with the literal -0, and a sum as one with the literal 1."""
        if type(c) is float and str(c) == "-0.0":
            return self._elementwise("mul", result, [a, b], **details)
        if type(b) is float and b == 1:
            return self._elementwise("add", result, [a, c], **details)
        return self._elementwise("fma", result, [a, b, c], **details)

    def _elementwise(self, op: str, result: Array, operands: list[ArrayLike], **details: Any) -> Array:
        arrays = [np.broadcast_to(np.asarray(x, np.float32), result.shape) for x in operands]
        if self.within is None:
            places = list(np.ndindex(result.shape))
        else:
            places = [tuple(min(i, size - 1) for i, size in zip(self.within, result.shape, strict=False))]
        for lane, at in enumerate(places):
            values = [x[at].item() for x in arrays]
            names = [self._name(value) for value in values]
            self.add(
                op,
                result[at].item(),
                operands=values,
                names=names,
                **details,
                **self._lane(lane, len(places)),
            )
        return result

    def _name(self, value: float) -> str | None:
        """None unless there is just one place that the value can have come from."""
        if value == 0 or value in self._results:
            return None
        sources = [name for name, x in self.named.items() if (np.asarray(x, np.float32) == value).any()]
        return sources[0] if len(sources) == 1 else None


def _losses(a: Array, b: Array, c: Array, core: TensorCore, result: float) -> dict[str, Any]:
    """What a step cut off its terms, and off their sum. Nothing, if it is not finite or not one sum."""
    if core.widened or not math.isfinite(result):
        return {}
    total, exponent = tensor_core.aligned_sum(a, b, c, core)
    terms = [*tensor_core.products(a, b, core)[0].tolist(), c.item()]
    cuts = [_bits_below(term, int(exponent) - core.aligned_bits) for term in terms]
    return {
        "exponent": int(exponent),
        "terms_cut": sum(cut > 0 for cut in cuts),
        "term_bits_lost": max(cuts),
        "sum_bits_lost": _bits_below(float(total), int(exponents(total, core.accumulator)) - core.kept_bits),
        "lost": math.fsum([*terms, -result]),
    }


def _bits_below(x: float, place: int) -> int:
    """How many places the lowest set bit of x lies below 2^place."""
    return math.ldexp(x, -place).as_integer_ratio()[1].bit_length() - 1
