"""Faults in the step that adds one block of K, with its scales, to the float32 total."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import Kind
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay
from zeroulp.conformance.diagnosis.stores import through
from zeroulp.conformance.families.matmul.subject import Multiplying
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.model import Tensors
from zeroulp.simulator.oracles import Oracle

Advance = Callable[[Gemm, Array, Tensors, slice, Oracle], Array]
"""As `Gemm.advance`, but the total starts as zeros."""


def _advancing(advance: Advance, r: Replay, **choices: Any) -> Replay:
    def from_zeros(steps: Gemm, total: Array | None, x: Tensors, ks: slice, form: Oracle) -> Array:
        zeros = np.zeros((len(x["a"]), len(x["b"])), np.float32)
        return advance(steps, zeros if total is None else total, x, ks, form)

    return r.set(**choices).overriding(advance=from_zeros)


def _scale(steps: Gemm, x: Tensors, ks: slice, form: Oracle) -> Array:
    return form.mul(*steps.scales_at(x, ks.start), ftz=steps.ftz)


def _rescaling(steps: Gemm, total: Array, x: Tensors, ks: slice, form: Oracle) -> Array:
    scale = _scale(steps, x, ks, form)
    return form.mul(steps.chain(x, ks, total / scale, form), scale)


def _with_last_scales(steps: Gemm, total: Array, x: Tensors, ks: slice, form: Oracle) -> Array:
    return steps.promote(total, steps.chain(x, ks, None, form), steps.scales_at(x, ks.stop - 1), form)


def _scaling_total(steps: Gemm, total: Array, x: Tensors, ks: slice, form: Oracle) -> Array:
    return form.mul(form.add(total, steps.chain(x, ks, None, form)), _scale(steps, x, ks, form))


def _scaling_accumulator(steps: Gemm, total: Array, x: Tensors, ks: slice, form: Oracle) -> Array:
    return form.mul(steps.chain(x, ks, total, form), _scale(steps, x, ks, form))


def _narrow_total(name: str, steps: Gemm, total: Array, x: Tensors, ks: slice, form: Oracle) -> Array:
    return through(Gemm.advance(steps, total, x, ks, form), name)


def _narrow_chain(name: str, steps: Gemm, total: Array, x: Tensors, ks: slice, form: Oracle) -> Array:
    chain = through(steps.chain(x, ks, None, form), name)
    return steps.promote(total, chain, steps.scales_at(x, ks.start), form)


def _narrow_term(name: str, steps: Gemm, total: Array, x: Tensors, ks: slice, form: Oracle) -> Array:
    term = form.mul(steps.chain(x, ks, None, form), _scale(steps, x, ks, form))
    return form.add(total, through(term, name))


def _never_clearing(r: Replay) -> Replay:
    held = None

    def chain(steps: Gemm, x: Tensors, ks: slice, start: Array | None, form: Oracle) -> Array:
        nonlocal held
        held = Gemm.chain(steps, x, ks, held if ks.start else None, form)
        return held

    return r.overriding(chain=chain)


def block_faults(subject: Multiplying) -> Iterator[Hypothesis]:
    def fault(kind: Kind, text: str, advance: Advance, **choices: Any) -> Hypothesis:
        return Hypothesis(kind, text, partial(_advancing, advance, **choices))

    text = "the sum never leaves the tensor core, and is divided by each block's scale and multiplied back"
    yield fault("late_promotion", text, _rescaling)
    ends: dict[str, Advance] = {"first": Gemm.advance, "last": _with_last_scales}
    for span, end in product((256, 512, 1024, subject.k), ends):
        when = f"every {span} of K" if span < subject.k else "only at the end"
        text = f"the sum is promoted {when}, with the scales of its {end} block"
        yield fault("late_promotion", text, ends[end], promote_every=span)
    text = "each block's scale multiplies the whole running sum"
    yield fault("stale_scale", text, _scaling_total)
    yield fault("stale_scale", f"{text}, inside the tensor core", _scaling_accumulator)
    text = "the tensor core's accumulator is not cleared between blocks of K"
    yield Hypothesis("stale_scale", text, _never_clearing)
    for name in ("f16", "bf16"):
        for text, narrowed in (
            (f"the running sum is kept in {name} between blocks of K", _narrow_total),
            (f"each block's sum is rounded to {name} before it is scaled", _narrow_chain),
            (f"each block's scaled sum is rounded to {name}", _narrow_term),
        ):
            yield fault("narrow_partials", text, partial(narrowed, name))
