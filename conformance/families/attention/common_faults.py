"""What the faults of every attention kernel share."""

from collections.abc import Iterator
from math import e, log2
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import Kind
from zeroulp.conformance.diagnosis.replay import Hypothesis, choosing
from zeroulp.conformance.diagnosis.words import spelled

LOG2_E = log2(e)
FINITE_INFINITIES = (-5e4, -1e4, -65504, -1e9)
PAGES = (16, 32, 64, 128, 256)
WRONG_BASES = {
    "the splits are merged with log2 taken for the natural logarithm": LOG2_E,
    "the splits are merged with the natural logarithm taken for log2": 1 / LOG2_E,
}
"""With the factor that each puts on a split's log-sum-exp."""
LIKELY_SPLITS = (2, 3, 4, 8, 16)
"""A fault in the merge shows only with the kernel's own count, so it is tried with each of these too."""


def setting(kind: Kind, words: str, /, **params: Any) -> Hypothesis:
    """A hypothesis that is only other values of the model's parameters. Its text names them."""
    return Hypothesis(kind, f"{words} ({spelled(params)})", choosing(**params))


def softmax_scale_faults(parameter: str, value: float, unit: float) -> Iterator[Hypothesis]:
    """For a parameter that holds the softmax scale times `unit`."""
    faults: tuple[tuple[Kind, str, float], ...] = (
        ("merge_weights", "exp2 is used without the factor log2(e)", value / LOG2_E),
        ("merge_weights", "the factor log2(e) is applied twice", value * LOG2_E),
        ("scale_misuse", "the softmax scale is left out", unit),
        ("scale_misuse", "the softmax scale is applied twice", value * value / unit),
    )
    for kind, words, wrong in faults:
        yield setting(kind, words, **{parameter: float(np.float32(wrong))})
