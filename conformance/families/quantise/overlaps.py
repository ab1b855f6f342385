"""Codes that are stored with too short a row stride, so that each row overwrites the one before."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay, Window
from zeroulp.conformance.families.quantise.subject import Quantising
from zeroulp.simulator.formats import Array, bits

_OWN_RECIPE = Hypothesis(LEGAL, "", lambda r: r)


def _stored(codes: Array, stride: int, filling: int) -> Array:
    """The rows are written in order."""
    memory = np.full(codes.size, filling, np.uint8)
    for row, line in enumerate(bits(codes)):
        memory[row * stride :][: len(line)] = line
    return memory.reshape(codes.shape).view(codes.dtype)


def _overlapping(subject: Quantising, recipe: Hypothesis, stride: int, filling: int, r: Replay) -> Replay:
    def compute(now: Replay) -> dict[str, Array]:
        whole = subject.replay(0, subject.everywhere.rows, r.cols)
        outputs = recipe.change(replace(whole, steps=now.steps)).run()
        outputs["out"] = _stored(outputs["out"], stride, filling)
        return {name: Window(r.rows, np.arange(x.shape[1])).of(x) for name, x in outputs.items()}

    return replace(r.giving(r.right), compute=compute)


def overlapping_rows(subject: Quantising, recipes: Sequence[Hypothesis]) -> Iterator[Hypothesis]:
    """For a stride that leaves the rest of the output as it was, with the first recipe that then fits."""
    got, (height, width) = bits(subject.got["out"]).ravel(), subject.got["out"].shape
    if height < 2 or not len(written := np.flatnonzero(got != got[-1])):
        return
    stride = max(-(-(int(written[-1]) + 1 - width) // (height - 1)), 0)
    if 2 * stride > width:
        return
    for recipe in (_OWN_RECIPE, *recipes):
        change = partial(_overlapping, subject, recipe, stride, int(got[-1]))
        outputs = change(subject.replay(0, subject.everywhere.rows, subject.everywhere.cols)).run()
        if not subject.differing(outputs, subject.everywhere).any():
            text = f"rows of codes are stored {stride} apart, not {width}, each over the one before"
            yield Hypothesis(
                "permutation", ", and ".join(filter(None, (text, recipe.text))), change, fitted_values=2
            )
            return
