"""Rounding error by source line: one run for each, with only that line's errors put back into the shadows."""

from collections.abc import Iterator
from typing import Protocol

import ml_dtypes
import numpy as np

from zeroulp.conformance.verifying.comparison import Comparison
from zeroulp.conformance.verifying.runs import Run
from zeroulp.conformance.verifying.verdict import LineError
from zeroulp.simulator.formats import Array, find_format
from zeroulp.simulator.ptx.shadows.findings import Rounding, Setting
from zeroulp.simulator.ptx.shadows.planes import is_float

_UNSEEN = 2.0**-40


class Repeatable(Protocol):
    def shadowed(self, setting: Setting) -> Run: ...


def _is_the_outputs_own(rounding: Rounding, x: Comparison, part: Array) -> bool:
    """Whether it is to the output's format, and moves no element by more than half a place."""
    if not is_float(x.got) or (fmt := find_format(x.got.dtype)) is None or fmt.name != rounding.format:
        return False
    limits = ml_dtypes.finfo(x.got.dtype)
    pieces = np.nditer(
        [x.got, part], ["external_loop", "buffered"], op_dtypes=["f8", "f8"], buffersize=1 << 16
    )
    for got, error in pieces:
        size = np.maximum(np.nan_to_num(abs(got)), float(limits.smallest_normal))
        if (abs(error) > np.ldexp(float(limits.eps) * (1 + 2.0**-20), np.frexp(size)[1] - 2)).any():
            return False
    return True


def _parts(
    trial: Repeatable, outputs: list[Comparison], rounding: Rounding, finished: set[str]
) -> Iterator[LineError]:
    """`finished` are the outputs whose own rounding has been met."""
    shadows = trial.shadowed(Setting(kept=rounding)).shadows
    for x in outputs:
        part = np.atleast_1d(shadows.pop(x.name))
        part -= x.shadow
        part[~(x.counted & np.isfinite(part))] = 0
        if (error := x.relative_rms(part)) > _UNSEEN:
            if is_final := x.name not in finished and _is_the_outputs_own(rounding, x, part):
                finished.add(x.name)
            whole = x.errors()
            share = float(np.vdot(part, whole)) / (float(np.vdot(whole, whole)) or 1)
            yield LineError(*rounding.place, rounding.format, x.name, error, share, is_final)


def by_line(trial: Repeatable, outputs: list[Comparison], roundings: list[Rounding]) -> list[LineError]:
    """The largest first, and last those that the outputs' own formats make unavoidable."""
    finished = set[str]()
    with np.errstate(all="ignore"):  # from the last back, so that the one which made an output is met first
        found = [x for rounding in reversed(roundings) for x in _parts(trial, outputs, rounding, finished)]
    return sorted(found, key=lambda x: (x.is_final, -x.error))
