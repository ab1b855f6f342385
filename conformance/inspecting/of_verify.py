"""A call of `verify` as a result of a report. One more run finds its traffic, and who stored its outputs."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from zeroulp.conformance.inspecting.listings import listings
from zeroulp.conformance.inspecting.rounding import Roundings, measured
from zeroulp.conformance.inspecting.settings import rounding_seconds
from zeroulp.conformance.inspecting.simulated import in_words, simulated_result
from zeroulp.conformance.inspecting.storers import MOST_TENSORS, stored_tensor, storer_of
from zeroulp.conformance.results import Listing, Result, StoredTensor
from zeroulp.conformance.verifying.callers import calling_line
from zeroulp.conformance.verifying.comparison import Comparison
from zeroulp.conformance.verifying.place import marked_by_kind, storers_of
from zeroulp.conformance.verifying.runs import Trial
from zeroulp.conformance.verifying.verdict import Difference, Verdict
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.traffic.instrument import Traffic


@dataclass
class _Counted:
    traffic: Traffic = field(default_factory=Traffic)
    marks: dict[str, Array] = field(default_factory=dict)
    """Of each output."""
    failure: str = ""


def _name_of(kernel: object) -> str:
    return f"verify of {getattr(kernel, '__name__', type(kernel).__name__)!s:.80}, at {calling_line()}"


def of_error(kernel: object, error: Exception) -> Result:
    return simulated_result(_name_of(kernel), "error", [in_words(error)])


class VerifyCall:
    """Whatever goes wrong here becomes a note: the verdict is known, and still stands."""

    def __init__(self, trial: Trial, kernel: Callable[..., Any]) -> None:
        self._trial, self._name = trial, _name_of(kernel)

    @cached_property
    def _counted(self) -> _Counted:
        counted, mode = _Counted(), None
        try:
            if "torch" in sys.modules:
                from zeroulp.conformance.inspecting.torch_stores import Storing

                mode = Storing(counted.traffic.ledger)
            outputs = self._trial.plain(counted.traffic, mode).outputs
            counted.marks = {
                name: np.atleast_1d(counted.traffic.ledger.marks_of(x)) for name, x in outputs.items()
            }
        except Exception as error:
            counted.failure = in_words(error)
        counted.traffic.ledger.forget()
        return counted

    def _marks(self, x: Comparison) -> Array | None:
        marks = self._counted.marks.get(x.name)
        return marks if marks is not None and marks.shape == x.got.shape else None

    def with_storers(self, verdict: Verdict, outputs: Sequence[Comparison]) -> Verdict:
        """Each difference gets who stored its worst element, and the few threads that stored them all."""

        def named(x: Comparison, difference: Difference) -> Difference:
            if (marks := self._marks(x)) is None:
                return difference
            traffic = self._counted.traffic
            few = storers_of(marked_by_kind(x)[difference.kind], marks, traffic)
            place = f"{difference.place}; {few}" if few else difference.place
            return replace(difference, place=place, stored_by=storer_of(marks[difference.index], traffic))

        if not any(x.differences for x in verdict.outputs.values()):
            return verdict
        summaries, failure = dict(verdict.outputs), self._counted.failure
        try:
            for x in outputs:
                differences = tuple(named(x, one) for one in summaries[x.name].differences)
                summaries[x.name] = replace(summaries[x.name], differences=differences)
        except Exception as error:
            failure = in_words(error)
        remarks = (
            [f"who stored the outputs is unknown, as the run to find that raised {failure}"]
            if failure
            else []
        )
        return replace(verdict, outputs=summaries, remarks=(*verdict.remarks, *remarks))

    @in_default_mode
    def of_verdict(self, verdict: Verdict, outputs: Sequence[Comparison], in_full: bool) -> Result:
        text, notes, sources, tensors = verdict.summary(), list[str](), list[Listing](), list[StoredTensor]()
        try:
            if in_full:
                if self._counted.failure:
                    notes.append(f"The counts end where their run raised {self._counted.failure}")
                failed_first = sorted(outputs, key=lambda x: not verdict.outputs[x.name].differences)
                tensors += (self._tensor(verdict, x) for x in failed_first[:MOST_TENSORS])
                sources += listings(self._counted.traffic, _roundings(verdict, notes), text)
        except Exception as error:
            notes.append(f"The rest is left out, after {in_words(error)}")
        return simulated_result(self._name, verdict.status, text.splitlines(), notes, sources, tensors)

    def _tensor(self, verdict: Verdict, x: Comparison) -> StoredTensor:
        differences, kinds = verdict.outputs[x.name].differences, marked_by_kind(x)
        wrong = kinds["unwritten"] | kinds["not_finite"] | kinds["beyond_bound"]
        worst = differences[0].index if differences else None
        return stored_tensor(x.name, x.got, self._marks(x), self._counted.traffic, wrong, worst)

    @in_default_mode
    def of_broken_rule(self, message: str, in_full: bool) -> Result:
        notes, sources = list[str](), list[Listing]()
        try:
            if in_full:
                sources += listings(self._counted.traffic, Roundings(), message)
                counts = ", and the counts end where it stopped" if self._counted.failure else ""
                notes.append(f"A kernel that breaks a rule has no rounding errors to show{counts}.")
        except Exception as error:
            notes.append(f"The rest is left out, after {in_words(error)}")
        return simulated_result(self._name, "broken", message.splitlines(), notes, sources)


def _roundings(verdict: Verdict, notes: list[str]) -> Roundings:
    try:
        roundings = measured(verdict.blame, rounding_seconds())
    except Exception as error:
        notes.append(f"The rounding errors by line are left out, after {in_words(error)}")
        return Roundings()
    notes += roundings.notes()
    return roundings
