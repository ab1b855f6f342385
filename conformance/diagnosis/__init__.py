"""Where a kernel went wrong, and why."""

from collections.abc import Mapping

from zeroulp.conformance.results import Result
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts import Layout
from zeroulp.simulator.models import Problem
from zeroulp.simulator.oracles import Oracle


def diagnose(
    result: Result,
    got: Mapping[str, Array],
    want: Mapping[str, Array],
    problem: Problem | None,
    oracle: Oracle,
    tile: Layout | None = None,
) -> Result:
    """The result with the place and the causes of its mismatches."""
    return result
