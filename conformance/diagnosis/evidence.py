"""The rule of evidence: a fit is a proof only if the outputs could have refuted it, and no rival fits too."""

from collections.abc import Callable, Sequence
from itertools import islice
from math import comb, log2

import numpy as np

from zeroulp.conformance.compare import ulp_distance
from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.replay import Hypothesis
from zeroulp.conformance.results import Cause
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.models.model import Tensors

_MARGIN_BITS = 12
_LEAST_TRIED = 1024
"""About so many rearrangements are screened before any hypothesis is listed."""
_FEWEST_VALUES = 3
_COUNTED_REPEATS = 4
_MOST_RIGHT_VALUES = 4096  # keeps the binomial quick
_MOST_HINTS = 3
_BY_CHANCE = (
    "no cause is proved: so few distinct values differ that a fit could be chance; "
    "random inputs with more outputs, in float32 if possible, would settle it"
)
_DISPUTED = (
    "no cause is proved: unrelated faults fit these inputs equally; "
    "random values in every input, scales included, and a float32 output would settle it"
)


class Evidence:
    """What a hypothesis has to predict: which outputs are not the right ones, and what they hold instead."""

    def __init__(self, got: Tensors, want: Tensors, tried: int) -> None:
        self._needed_bits = log2(max(tried, _LEAST_TRIED)) + _MARGIN_BITS
        self._errors: list[tuple[Array, Array]] = []
        right_values = wrong_places = 0
        for name, x in got.items():
            wrong = bits(x) != bits(want[name])
            pairs = np.stack([bits(x)[wrong], bits(want[name])[wrong]])
            (held, due), repeats = np.unique(pairs, axis=1, return_counts=True)
            self._errors.append((held.copy().view(x.dtype), due.copy().view(x.dtype)))
            right_values += len(np.unique(bits(x)[~wrong]))
            wrong_places += int(np.minimum(repeats, _COUNTED_REPEATS).sum())
        # Equal outputs mostly have equal histories, so repeats say little more than the first.
        self._place_bits = log2(comb(min(right_values, _MOST_RIGHT_VALUES) + wrong_places, wrong_places))

    def suffices(self, hypothesis: Hypothesis) -> bool:
        """Whether so good a fit is too unlikely by chance, for all the hypotheses that were tried."""
        worth = np.concatenate([_value_bits(*errors, hypothesis.is_filling) for errors in self._errors])
        # Any one value has many explanations, and one that the hypothesis was made from tests nothing.
        counted = np.sort(worth)[: -max(hypothesis.fitted_values, 1)]
        value_bits = counted.sum() if len(worth) >= _FEWEST_VALUES else 0
        return bool(self._place_bits + value_bits >= self._needed_bits)


def _value_bits(held: Array, due: Array, is_filling: bool) -> Array:
    """How hard each wrong value is to hit: a small error leaves few choices, and round values are common.

    A filling predicts only that the right values do not matter, so it is judged by those.
    """
    distance, digits = ulp_distance(held, due), _significant_bits(due if is_filling else held)
    choices = np.where(distance < 0, np.inf, np.maximum(distance, 1))
    return np.asarray(np.fmin(np.log2(choices), digits + (digits > 0)))  # and a bit for the sign and exponent


def _significant_bits(x: Array) -> Array:
    """From the first 1 of each value to its last. Zero, infinity and NaN have none."""
    values = np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)
    significand = np.ldexp(np.abs(np.frexp(values)[0]), 53).astype(np.int64)
    return np.where(significand > 0, 53 - np.bitwise_count((significand & -significand) - 1), 0)


def _is_round(constant: float) -> bool:
    return bool(_significant_bits(np.array(constant)) <= 8 or np.float32(f"{constant:.3g}") == constant)


def _rank(hypothesis: Hypothesis) -> int:
    """Many faults amount to a round gain or addend. A fault that explains an odd one says more than it."""
    if hypothesis.kind == LEGAL:
        return 0
    if hypothesis.constant is None:
        return 2
    return 1 if _is_round(hypothesis.constant) else 3


def _may_dispute(leader: Hypothesis, other: Hypothesis) -> bool:
    """Two legal settings agree that there is no bug, and two gains or two addends agree on its form."""
    if leader.kind == other.kind and (leader.kind == LEGAL or None not in (leader.constant, other.constant)):
        return False
    return _rank(other) < 3


def weigh(
    candidates: Sequence[Hypothesis],
    evidence: Evidence,
    holds: Callable[[Hypothesis], bool | None],
    is_same_fault: Callable[[Hypothesis, Hypothesis], bool],
    where: str,
) -> list[Cause]:
    """One proved cause, or else hints with the reason why none is. Empty if no candidate holds.

    `holds` says whether one gives every bit, or None if there was no time to try it.
    """
    ranked = iter(sorted(candidates, key=_rank))
    leader = next(filter(holds, ranked), None)
    if leader is None:
        return []
    others = list(ranked)

    def hints(fitting: Sequence[Hypothesis], words: str) -> list[Cause]:
        """The first of each kind comes first, since those of one kind mostly say the same."""
        by_kind = sorted(fitting, key=lambda h: [x for x in fitting if x.kind == h.kind].index(h))
        return [
            Cause(h.kind, f"{words} {h.text}{where}", False, h.kind == LEGAL)
            for h in islice(filter(holds, by_kind), _MOST_HINTS)
        ]

    if not evidence.suffices(leader):
        return [Cause("unknown", _BY_CHANCE, False), *hints([leader, *others], "would be exact if")]
    others = [h for h in others if _may_dispute(leader, h)]
    rivals = [h for h in others if not is_same_fault(leader, h)]
    if any(holds(h) is not False for h in rivals):
        return [Cause("unknown", _DISPUTED, False), *hints([leader, *rivals], "would be exact if")]
    proof = Cause(leader.kind, f"exact if {leader.text}{where}", True, leader.kind == LEGAL)
    aliases = {h.kind: h for h in reversed(others) if h not in rivals and leader.kind not in (h.kind, LEGAL)}
    return [proof, *hints(list(aliases.values()), "the same bits would come if")]
