"""Rounding error by line, for as many lines as there is time for."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from zeroulp.conformance.results import LineRounding
from zeroulp.conformance.verifying.verdict import Blame, LineError
from zeroulp.simulator.ptx.places import Place
from zeroulp.simulator.ptx.shadows.findings import Rounding

_FINE_FORMATS = ("f32", "f64")


class OutOfTime(Exception):
    """A run was stopped."""


@dataclass
class Roundings:
    by_line: dict[Place, list[LineRounding]] = field(default_factory=lambda: defaultdict(list))
    unmeasured: list[Rounding] = field(default_factory=list)

    def notes(self) -> Iterator[str]:
        if lines := len({x.place for x in self.unmeasured}):
            yield (
                f"There was no time to measure the rounding of {lines} line{'s' * (lines > 1)}, marked ?; "
                "raise ZEROULP_REPORT_SECONDS."
            )


def measured(blame: Blame, seconds: float) -> Roundings:
    """Coarse formats come first. No run is begun that would end late, if it took as long as the last."""
    deadline, result, errors = time.monotonic() + seconds, Roundings(), dict[Rounding, list[LineError]]()
    run_seconds = 0.0
    for rounding in sorted(blame.roundings, key=lambda x: x.format in _FINE_FORMATS):
        if (started := time.monotonic()) + run_seconds >= deadline:
            break
        try:
            errors[rounding] = blame.measure([rounding])
        except OutOfTime:
            break
        run_seconds = time.monotonic() - started
    finished = set[str]()
    for rounding in reversed(blame.roundings):  # only the last rounding to an output's format is its own
        if rounding not in errors:
            result.unmeasured.append(rounding)
        for x in errors.get(rounding, ()):
            if is_final := x.is_final and x.output not in finished:
                finished.add(x.output)
            if math.isfinite(x.error + x.share):
                result.by_line[rounding.place].append(
                    LineRounding(x.output, x.format, x.error, x.share, is_final)
                )
    return result
