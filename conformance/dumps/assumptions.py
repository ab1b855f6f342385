"""The test of what was assumed about a dump where its shapes and types left several readings open.

The output can refute a reading, but never picks one, since a wrong kernel would then vouch for itself.
"""

import hashlib
from dataclasses import replace

import numpy as np

from zeroulp.conformance.dumps.capture import Capture, typed_outputs
from zeroulp.conformance.dumps.interpretation import Assumption, Support
from zeroulp.conformance.samples import evenly_spaced
from zeroulp.simulator.errors import AmbiguityError, InputError
from zeroulp.simulator.formats import Array, bits, widen
from zeroulp.simulator.models.model import outline_of
from zeroulp.simulator.oracles import Oracle, get_oracle

_SAMPLE_SIDE = 16
_KNOWN_NK: set[bytes] = set()
"""Digests of bits, which survive a copy to any library and change with a transposition."""


def remember_nk(b: Array) -> None:
    """Note that a hard case's `b` is [N, K], so that nobody is asked for its layout."""
    if b.shape[-1] == b.shape[-2]:
        _KNOWN_NK.add(_digest(b))


def is_known_nk(b: Array) -> bool:
    return bool(_KNOWN_NK) and _digest(b) in _KNOWN_NK


def _digest(b: Array) -> bytes:
    return hashlib.sha256(bits(b).tobytes()).digest()


def as_known_nk(capture: Capture) -> Capture:
    """The capture, where something other than its output tells that a square b is [N, K]."""
    known = [replace(x, support=Support.KNOWN) if x.setting == "b_layout" else x for x in capture.assumptions]
    return replace(capture, assumptions=known)


def refuse_guesses(capture: Capture) -> None:
    """Refuse a reading that only the user can choose, or in a file, one that no output can bear out."""
    for assumption in capture.assumptions:
        if assumption.support is Support.NEEDS_SETTING:
            raise AmbiguityError(assumption.text)
    if capture.read_again is None:
        return
    for assumption in capture.assumptions:
        if assumption.support is Support.NEEDS_OUTPUT and not (
            assumption.others and "out" in capture.outputs
        ):
            raise AmbiguityError(assumption.text)


def refuse_misreadings(capture: Capture, oracle: str | Oracle = "auto") -> None:
    """Refuse a file whose output fits another reading better. No reading beats one that gives equal bits."""
    for assumption in capture.assumptions:
        if better := _better_value(capture, assumption, get_oracle(oracle)):
            raise AmbiguityError(
                f"{assumption.text} (the output looks like --set {assumption.setting}={better})"
            )


def _better_value(capture: Capture, assumption: Assumption, oracle: Oracle) -> str | None:
    """The value of the assumption's setting under which the output is clearly nearer to the model's."""
    if capture.read_again is None or "out" not in capture.outputs:
        return None
    best, errors = None, _errors(capture, oracle)
    for value in assumption.others:
        try:
            other = _errors(capture.read_again({assumption.setting: value}), oracle)
        except InputError:
            continue
        if other.size != errors.size:
            continue
        if other.shape != errors.shape:  # the axes were exchanged, so errors are compared by rank
            other, errors = np.sort(other, axis=None), np.sort(errors, axis=None)
        if (other < errors).sum() > 4 * (other > errors).sum():
            best, errors = value, other
    return best


def _errors(capture: Capture, oracle: Oracle) -> Array:
    """Relative errors, of a few rows and columns where the model can choose them."""
    problem = capture.problem
    if problem.model.takes("rows"):
        got = typed_outputs(capture, problem.outline(oracle))["out"]
        rows, cols = (evenly_spaced(size, _SAMPLE_SIDE) for size in got.shape[-2:])
        got, want = got[..., rows[:, None], cols], problem.predict(oracle, rows, cols)["out"]
    else:
        predicted = problem.predict(oracle)
        got, want = typed_outputs(capture, outline_of(predicted))["out"], predicted["out"]
    got, want = widen(got), widen(want)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(abs(got - want) / (abs(got) + abs(want)), nan=1)
    return np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, errors)
