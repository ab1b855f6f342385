"""What a matrix kernel does to its finished sums: the legal choices, and the faults."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay
from zeroulp.conformance.diagnosis.stores import through
from zeroulp.conformance.families.matmul.settings import setting
from zeroulp.conformance.families.matmul.subject import Multiplying, gathered
from zeroulp.conformance.families.matmul.switches import has_epilogue
from zeroulp.simulator.formats import Array
from zeroulp.simulator.oracles import Oracle


def _finishing_with(change: Callable[[Oracle], Oracle], r: Replay) -> Replay:
    return replace(r, finish=lambda now, x: r.finish(replace(now, oracle=change(now.oracle)), x))


def _unfused(form: Oracle) -> Oracle:
    return replace(form, fma=lambda a, b, c, *, ftz=False: form.add(form.mul(a, b, ftz=ftz), c, ftz=ftz))


def _unflushed(form: Oracle) -> Oracle:
    return replace(form, fma=lambda a, b, c, *, ftz=False: form.fma(a, b, c))


def legal_epilogues(subject: Multiplying) -> Iterator[Hypothesis]:
    if has_epilogue(subject.steps, subject.tensors):
        for text, change in (
            ("the epilogue's multiplies and adds are not fused", _unfused),
            ("the epilogue keeps float32 subnormals", _unflushed),
        ):
            yield Hypothesis(LEGAL, text, partial(_finishing_with, change))


def _before_finish(change: Callable[[Array], Array], r: Replay) -> Replay:
    return replace(r, finish=lambda now, x: r.finish(now, change(x)))


def _addend_last(name: str, r: Replay) -> Replay:
    """The product is rounded to the output's format, and the bias or C added to that."""
    added = r.tensors[name] * np.float32(r.steps.beta or 1)
    bare = r.set(beta=0.0).put(**{name: np.full_like(added, -0.0)})
    return bare.then(lambda x: r.oracle.add(through(x, r.out_dtype), added))


def _without_bias(r: Replay) -> Replay:
    return r.put(bias=r.tensors["bias"] * -0.0)


def _bias_first(r: Replay) -> Replay:
    bias = r.tensors["bias"]
    return _before_finish(partial(r.oracle.add, bias), r.put(bias=np.full_like(bias, -0.0)))


def _bias_by_row(r: Replay) -> Replay:
    return r.put(bias=r.whole["bias"].take(r.rows[:, None], mode="clip"))


def _other_bias(change: Callable[[Array], Array], r: Replay) -> Replay:
    return r.put(bias=r.whole["bias"].take(change(r.cols), mode="clip"))


def _first_columns(width: int, r: Replay) -> Replay:
    by_column = {name: r.whole[name] for name in ("scale_b", "bias") if name in r.whole}
    return r.put(**r.steps.gather(by_column, r.rows, r.cols % width))


def _bias_faults() -> Iterator[Hypothesis]:
    yield Hypothesis("bias_per_slice", "the bias is left out", _without_bias)
    yield Hypothesis("bias_per_slice", "the bias is added before the scales are applied", _bias_first)
    yield Hypothesis("scale_index", "the bias is indexed by the row", _bias_by_row)
    for step, word in ((1, "next"), (-1, "previous")):
        text = f"the bias comes from the {word} column"
        yield Hypothesis("scale_index", text, partial(_other_bias, partial(np.add, step)))
    for width in (32, 64, 128, 256):
        text = f"the scales and bias of the first {width} columns serve all"
        yield Hypothesis("scale_index", text, partial(_first_columns, width))
    for width in (1, 32, 64, 128, 256):
        text = f"the bias of the first {width} columns serves all"
        yield Hypothesis("scale_index", text, partial(_other_bias, partial(np.bitwise_and, width - 1)))
    text = "the result is rounded before the bias is added, and again after"
    yield Hypothesis("double_rounding", text, partial(_addend_last, "bias"))


def _first_row_of_c(r: Replay) -> Replay:
    return gathered(r, {"c": np.broadcast_to(r.whole["c"][:1], r.whole["c"].shape)})


def _c_transposed(r: Replay) -> Replay:
    return gathered(r, {"c": r.whole["c"].T.reshape(r.whole["c"].shape)})


def _c_faults(subject: Multiplying) -> Iterator[Hypothesis]:
    alpha, beta = subject.steps.alpha, subject.steps.beta
    yield from setting(subject, "scale_misuse", "C is left out", beta=0.0)
    yield from setting(subject, "scale_misuse", "beta is taken to be 1", beta=1.0)
    yield from setting(subject, "scale_misuse", "alpha and beta are exchanged", alpha=beta, beta=alpha)
    yield from setting(subject, "scale_misuse", "alpha multiplies C too", beta=alpha * beta)
    yield Hypothesis("scale_index", "the first row of C serves all", _first_row_of_c)
    for count in range(2, 9):
        yield from setting(subject, "bias_per_slice", f"C is added {count} times", beta=beta * count)
    yield Hypothesis("permutation", "C is read transposed", _c_transposed)
    if not subject.steps.gated_silu:
        text = "the result is rounded before C is added, and again after"
        yield Hypothesis("double_rounding", text, partial(_addend_last, "c"))


def _swapped_pairs(x: Array) -> Array:
    return x[..., np.arange(x.shape[-1]) ^ 1]


def _other_pairs(change: Callable[[Array], Array], r: Replay) -> Replay:
    return r.put(scale_bias=change(r.tensors["scale_bias"]))


_PAIR_FAULTS: dict[str, Callable[[Array], Array]] = {
    "each row's scale and bias are exchanged": _swapped_pairs,
    "each row's bias is left out": lambda pairs: pairs * np.array([1, 0], pairs.dtype),
    "each row's scale is ignored": lambda pairs: np.where([True, False], np.ones_like(pairs), pairs),
}


def _gate_swapped(r: Replay) -> Replay:
    return _before_finish(_swapped_pairs, r.put(c=_swapped_pairs(r.tensors["c"])) if "c" in r.tensors else r)


def _in_halves(r: Replay) -> Replay:
    """Column 2i of the sums is then column i, and column 2i + 1 is column N/2 + i."""
    return r.put(**r.steps.gather(r.whole, r.rows, (r.cols[:, None] + [0, r.right.shape[1]]).ravel()))


def epilogue_faults(subject: Multiplying) -> Iterator[Hypothesis]:
    steps, x = subject.steps, subject.tensors
    for name in ("f16", "bf16"):
        text = f"the sums are rounded to {name} before they are scaled or added to"
        yield Hypothesis("double_rounding", text, partial(_before_finish, partial(through, name=name)))
    if "bias" in x:
        yield from _bias_faults()
    if steps.alpha != 1:
        yield from setting(subject, "scale_misuse", "alpha is ignored", alpha=1.0)
        twice = partial(_before_finish, partial(np.multiply, np.float32(steps.alpha)))
        yield Hypothesis("scale_misuse", "alpha is applied twice", twice)
    if "c" in x:
        yield from _c_faults(subject)
    for text, change in _PAIR_FAULTS.items() if "scale_bias" in x else ():
        yield Hypothesis("scale_misuse", text, partial(_other_pairs, change))
    if steps.gated_silu:
        yield Hypothesis("permutation", "gates and values are exchanged", _gate_swapped)
        yield Hypothesis("permutation", "gates and values are taken as halves, not as pairs", _in_halves)
