"""A kernel that makes the wrong 16-bit weights out of 4-bit codes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL, Kind
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay
from zeroulp.conformance.families.matmul.subject import Multiplying
from zeroulp.simulator.formats import U4, Array, round_to, widen
from zeroulp.simulator.models.matmul.weights import Weights
from zeroulp.simulator.models.storage import SYMMETRIC_ZERO

_Move = Callable[[Array], Array]
_AWQ = np.array([0, 2, 4, 6, 1, 3, 5, 7])
_GROUP_MOVES: dict[str, _Move] = {
    "of odd groups are those of the group before": lambda g: g & ~1,
    "of even groups are those of the next group": lambda g: g | 1,
    "of neighbouring groups are swapped": lambda g: g ^ 1,
    "lag one group behind": lambda g: g - 1,
    "come from the next group": lambda g: g + 1,
    "stay those of the first group": np.zeros_like,
    "advance only with every other group": lambda g: g // 2,
    "advance by two groups": lambda g: g * 2,
}
_NIBBLE_MOVES: dict[str, _Move] = {
    "swapped within each byte": lambda i: i ^ 1,
    "reversed within each word": lambda i: i ^ 7,
    "left in AWQ's order": lambda i: i - i % 8 + _AWQ[i % 8],
    "unpacked as if in AWQ's order": lambda i: i - i % 8 + np.argsort(_AWQ)[i % 8],
}


def _with_weights(change: Callable[[Weights, Array], Weights], r: Replay) -> Replay:
    """`change` gets all the weights and the replay's rows of them, and gives those rows."""
    return r.put(b=change(r.steps.weights, r.cols).values())


def _rows(weights: Weights, rows: Array) -> Weights:
    return replace(weights, **{name: vars(weights)[name][rows] for name in ("codes", "scales", "zeros")})


def _moved(names: tuple[str, ...], axis: int, move: _Move, weights: Weights, rows: Array) -> Weights:
    own = _rows(weights, rows)

    def moved(name: str) -> Any:
        if axis == 0:
            return vars(weights)[name].take(move(rows), axis=0, mode="clip")
        x = vars(own)[name]
        return x.take(move(np.arange(x.shape[1])), axis=1, mode="clip")

    return replace(own, **{name: moved(name) for name in names})


def _changed(name: str, change: Callable[[Array], Any], weights: Weights, rows: Array) -> Weights:
    own = _rows(weights, rows)
    return replace(own, **{name: change(vars(own)[name])})


def _computed(weight: Callable[..., Array], weights: Weights, rows: Array) -> Weights:
    other: Weights = type("Other", (Weights,), {"weight": weight})(**vars(_rows(weights, rows)))
    return other


def _fused(weights: Weights, code: Array, zero: Array, scale: Array) -> Array:
    return round_to(code * scale - widen(round_to(zero * scale, weights.fmt)), weights.fmt)


def _unfused(weights: Weights, code: Array, zero: Array, scale: Array) -> Array:
    products = (widen(round_to(x * scale, weights.fmt)) for x in (code, zero))
    return round_to(np.subtract(*products), weights.fmt)


def _signed(weights: Weights, code: Array, zero: Array, scale: Array) -> Array:
    return Weights.weight(weights, (code + 8) % 16 - 8, zero, scale)


def _of_zeros() -> Iterator[tuple[Kind, str, Callable[[Weights, Array], Weights]]]:
    yield LEGAL, "a weight is code·scale − zero·scale, fused", partial(_computed, _fused)
    yield (
        LEGAL,
        "a weight is code·scale − zero·scale, with both products rounded",
        partial(_computed, _unfused),
    )
    yield "nibble_or_zero", "the codes are read as signed", partial(_computed, _signed)
    changes: dict[str, Callable[[Array], Array]] = {
        "are one too small, as when GPTQ's first format is read as its second": partial(np.add, -1),
        "are one too large, as when GPTQ's second format is read as its first": partial(np.add, 1),
        "are ignored": np.zeros_like,
        f"are all taken to be {SYMMETRIC_ZERO}": partial(np.full_like, fill_value=SYMMETRIC_ZERO),
        "are added, not subtracted": np.negative,
    }
    for words, change in changes.items():
        yield "nibble_or_zero", f"the zeros {words}", partial(_changed, "zeros", change)
    for words, move in _GROUP_MOVES.items():
        yield "nibble_or_zero", f"the zeros {words}", partial(_moved, ("zeros",), 1, move)
        yield "scale_index", f"the scales and zeros {words}", partial(_moved, ("scales", "zeros"), 1, move)
    for words, move in _NIBBLE_MOVES.items():
        yield "nibble_or_zero", f"the zeros are {words}", partial(_moved, ("zeros",), 0, move)


def _of_any(weights: Weights) -> Iterator[tuple[Kind, str, Callable[[Weights, Array], Weights]]]:
    for words, move in _GROUP_MOVES.items():
        yield "scale_index", f"the scales {words}", partial(_moved, ("scales",), 1, move)
    for words, move in _NIBBLE_MOVES.items():
        for axis, letter in enumerate("NK"):
            text = f"the codes are {words}, along {letter}"
            yield "nibble_or_zero", text, partial(_moved, ("codes",), axis, move)
    yield "scale_misuse", "the scales are ignored", partial(_changed, "scales", np.ones_like)
    if (np.diff(weights.groups) < 0).any():
        yield "scale_index", "g_idx is ignored", partial(_changed, "groups", np.sort)


def weight_faults(subject: Multiplying) -> Iterator[Hypothesis]:
    if weights := subject.steps.weights:
        for kind, text, change in (
            *(_of_zeros() if weights.codes.dtype == U4.dtype else ()),
            *_of_any(weights),
        ):
            yield Hypothesis(kind, text, partial(_with_weights, change))
