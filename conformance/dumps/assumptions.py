"""Readings of a file that its shapes and types leave open, tried against the output that it holds.

The output can refute a reading, but never picks one, since a wrong kernel would then vouch for itself.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from zeroulp.conformance.dumps.capture import Capture, typed_outputs
from zeroulp.conformance.samples import evenly_spaced
from zeroulp.simulator.errors import AmbiguityError, InputError
from zeroulp.simulator.formats import Array, widen
from zeroulp.simulator.models.model import outline_of
from zeroulp.simulator.oracles import get_oracle

_SIDE = 16


def require_settings(capture: Capture) -> None:
    """Refuse a reading that only the user can choose."""
    for doubt in capture.doubts:
        if doubt.needs_setting:
            raise AmbiguityError(doubt.text)


def as_known_nk(capture: Capture) -> Capture:
    """The capture, where something other than its output tells that a square b is [N, K]."""
    doubts = [
        replace(doubt, needs_evidence=False, needs_setting=False)
        if any("b_layout" in settings for settings in doubt.others)
        else doubt
        for doubt in capture.doubts
    ]
    return replace(capture, doubts=doubts)


def settle(read: Callable[[Mapping[str, Any]], Capture]) -> Capture:
    """Read a file, and refuse it if the output does not bear a doubt out. `read` takes further settings."""
    require_settings(capture := read({}))
    for doubt in capture.doubts:
        if not (doubt.others and "out" in capture.outputs):
            if doubt.needs_evidence:
                raise AmbiguityError(doubt.text)
            continue
        best, errors = None, _errors(capture)
        for settings in doubt.others:
            try:
                other = _errors(read(settings))
            except InputError:
                continue
            if other.size != errors.size:
                continue
            if other.shape != errors.shape:  # the axes were exchanged, so errors are compared by rank
                other, errors = np.sort(other, axis=None), np.sort(errors, axis=None)
            if (other < errors).sum() > 4 * (other > errors).sum():
                best, errors = settings, other
        if best is not None:
            flags = " ".join(f"--set {name}={value}" for name, value in best.items())
            raise AmbiguityError(f"{doubt.text} (the output looks like {flags})")
    return capture


def _errors(capture: Capture) -> Array:
    """Relative errors, of a few rows and columns where the model can choose them."""
    problem, oracle = capture.problem, get_oracle()
    if problem.model.takes("rows"):
        got = typed_outputs(capture, problem.outline(oracle))["out"]
        rows, cols = (evenly_spaced(size, _SIDE) for size in got.shape[-2:])
        got, want = got[..., rows[:, None], cols], problem.predict(oracle, rows, cols)["out"]
    else:
        predicted = problem.predict(oracle)
        got, want = typed_outputs(capture, outline_of(predicted))["out"], predicted["out"]
    got, want = widen(got), widen(want)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(abs(got - want) / (abs(got) + abs(want)), nan=1)
    return np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, errors)
