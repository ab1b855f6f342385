"""What a matrix kernel does to its finished sums: the legal choices, and the faults."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.replay import Change, Hypothesis, Replay
from zeroulp.conformance.diagnosis.stores import through
from zeroulp.conformance.families.matmul.subject import Product, gathered
from zeroulp.conformance.families.matmul.sum_faults import setting
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.matmul.gemm import scaled_factors
from zeroulp.simulator.oracles import Oracle


def _with_oracle(change: Callable[[Oracle], Oracle]) -> Change:
    """For the epilogue alone."""
    return lambda r: replace(r, finish=lambda now, x: r.finish(replace(now, oracle=change(now.oracle)), x))


def _unfused(form: Oracle) -> Oracle:
    return replace(form, fma=lambda a, b, c, *, ftz=False: form.add(form.mul(a, b, ftz=ftz), c, ftz=ftz))


def _unflushed(form: Oracle) -> Oracle:
    return replace(form, fma=lambda a, b, c, *, ftz=False: form.fma(a, b, c))


def _before(change: Callable[[Array], Array]) -> Change:
    return lambda r: replace(r, finish=lambda now, x: r.finish(now, change(x)))


def _int8_order(order: str, fused: bool, r: Replay, x: Array) -> Array:
    form, bias = r.oracle, r.tensors.get("bias", -0.0)
    factors = scaled_factors(
        x.astype(np.float32), r.tensors["scale_a"], r.tensors["scale_b"].T, order, True, form
    )
    return (
        form.fma(*factors, bias, ftz=True)
        if fused
        else form.add(form.mul(*factors, ftz=True), bias, ftz=True)
    )


def _addend_last(name: str, r: Replay) -> Replay:
    """The product is rounded to the output's format, and the bias or C added to that."""
    added = r.tensors[name] * np.float32(r.params.get("beta", 1))
    bare = r.set(beta=0.0).put(**{name: np.full_like(added, -0.0)})
    return bare.then(lambda x: r.oracle.add(through(x, r.out_dtype), added))


def _bias_by_row(r: Replay) -> Replay:
    whole = r.whole["bias"]
    return r.put(bias=whole[np.minimum(r.rows, len(whole) - 1), None])


def _bias_first(r: Replay) -> Replay:
    bias = r.tensors["bias"]
    return _before(lambda x: r.oracle.add(x, bias))(r.put(bias=np.full_like(bias, -0.0)))


def _other_bias(change: Callable[[Array], Array], r: Replay) -> Replay:
    return r.put(bias=r.whole["bias"][change(r.cols).clip(0, len(r.whole["bias"]) - 1)])


def _bias_faults() -> Iterator[Hypothesis]:
    yield Hypothesis("bias_per_slice", "the bias is left out", lambda r: r.put(bias=r.tensors["bias"] * -0.0))
    yield Hypothesis("bias_per_slice", "the bias is added before the scales are applied", _bias_first)
    yield Hypothesis("scale_index", "the bias is indexed by the row", _bias_by_row)
    for step, word in ((1, "next"), (-1, "previous")):
        yield Hypothesis(
            "scale_index",
            f"the bias comes from the {word} column",
            partial(_other_bias, partial(np.add, step)),
        )
    for width in (32, 64, 128, 256):
        text = f"the scales and bias of the first {width} columns serve all"
        yield Hypothesis(
            "scale_index",
            text,
            partial(
                lambda w, r: r.put(
                    **gathered(
                        replace(r, cols=r.cols % w), {name: r.whole[name] for name in ("scale_b", "bias")}
                    ).tensors
                ),
                width,
            ),
        )
    for width in (1, 32, 64, 128, 256):
        text = f"the bias of the first {width} columns serves all"
        yield Hypothesis("scale_index", text, partial(_other_bias, partial(np.bitwise_and, width - 1)))
    yield Hypothesis(
        "double_rounding",
        "the result is rounded before the bias is added, and again after",
        partial(_addend_last, "bias"),
    )


def _swapped_pairs(x: Array) -> Array:
    return x[..., np.arange(x.shape[-1]) ^ 1]


def _gate_swapped(r: Replay) -> Replay:
    return _before(_swapped_pairs)(r.put(c=_swapped_pairs(r.tensors["c"])) if "c" in r.tensors else r)


def _in_halves(r: Replay) -> Replay:
    """Column 2i of the sums is then column i, and column 2i + 1 is column N/2 + i."""
    n = len(r.whole["b"]) if "b" in r.whole else r.whole["partials"].shape[-1]
    columns = (r.cols[:, None] + [0, n // 2]).ravel()
    return r.put(**gathered(replace(r, cols=columns).set(gated_silu=False), r.whole).tensors)


def _stage_faults(subject: Product) -> Iterator[Hypothesis]:
    alpha, beta = subject.params.get("alpha", 1.0), subject.params.get("beta", 0.0)
    if alpha != 1:
        yield setting("scale_misuse", "alpha is ignored", alpha=1.0)
        yield Hypothesis("scale_misuse", "alpha is applied twice", _before(lambda x: x * np.float32(alpha)))
    if beta:
        yield setting("scale_misuse", "C is left out", beta=0.0)
        yield setting("scale_misuse", "beta is taken to be 1", beta=1.0)
        yield setting("scale_misuse", "alpha and beta are exchanged", alpha=beta, beta=alpha)
        yield setting("scale_misuse", "alpha multiplies C too", beta=alpha * beta)
        first_row = partial(
            lambda r: gathered(r, {"c": np.broadcast_to(r.whole["c"][:1], r.whole["c"].shape)})
        )
        yield Hypothesis("scale_index", "the first row of C serves all", first_row)
        for count in range(2, 9):
            yield setting("bias_per_slice", f"C is added {count} times", beta=beta * count)
        yield Hypothesis(
            "permutation",
            "C is read transposed",
            lambda r: gathered(r, {"c": r.whole["c"].T.reshape(r.whole["c"].shape)}),
        )
        if not subject.params.get("gated_silu"):
            yield Hypothesis(
                "double_rounding",
                "the result is rounded before C is added, and again after",
                partial(_addend_last, "c"),
            )
    if "scale_bias" in subject.tensors:
        for text, change in (
            ("each row's scale and bias are exchanged", _swapped_pairs),
            ("each row's bias is left out", lambda pairs: pairs * np.array([1, 0], pairs.dtype)),
            (
                "each row's scale is ignored",
                lambda pairs: np.where([True, False], np.ones_like(pairs), pairs),
            ),
        ):
            yield Hypothesis(
                "scale_misuse",
                text,
                partial(lambda f, r: r.put(scale_bias=f(r.tensors["scale_bias"])), change),
            )
    if subject.params.get("gated_silu"):
        yield Hypothesis("permutation", "gates and values are exchanged", _gate_swapped)
        yield Hypothesis("permutation", "gates and values are taken as halves, not as pairs", _in_halves)


def legal_epilogues(subject: Product) -> Iterator[Hypothesis]:
    if subject.family == "int8":
        other = "visitor" if subject.params.get("variant") == "sm90" else "sm90"
        yield setting(LEGAL, "the scales are applied as in SGLang's other kernel", variant=other)
        for order, words in (
            ("product", "the two scales are multiplied first"),
            ("a_first", "A's scale is applied first"),
            ("b_first", "B's scale is applied first"),
        ):
            for fused in (False, True)[: 1 + ("bias" in subject.tensors)]:
                text = words + ", and the bias is fused with the last product" * fused
                yield Hypothesis(LEGAL, text, partial(replace, finish=partial(_int8_order, order, fused)))
    if subject.family != "gemm":
        yield Hypothesis(LEGAL, "the epilogue's multiplies and adds are not fused", _with_oracle(_unfused))
        yield Hypothesis(LEGAL, "the epilogue keeps float32 subnormals", _with_oracle(_unflushed))


def epilogue_faults(subject: Product) -> Iterator[Hypothesis]:
    for name in ("f16", "bf16"):
        yield Hypothesis(
            "double_rounding",
            f"the sums are rounded to {name} before they are scaled or added to",
            _before(partial(through, name=name)),
        )
    if "bias" in subject.tensors:
        yield from _bias_faults()
    if subject.family == "split_k":
        yield from _stage_faults(subject)
