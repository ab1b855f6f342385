"""Finding the hypotheses that reproduce a kernel's bits: screened on a few outputs, then proved on all."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from zeroulp.conformance.diagnosis.evidence import Evidence, weigh
from zeroulp.conformance.diagnosis.kinds import LEGAL, LOST_WORK
from zeroulp.conformance.diagnosis.place import Region, regions
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay, Subject, Window, both, spread
from zeroulp.conformance.diagnosis.time_limit import check_time
from zeroulp.conformance.results import Cause
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits, widen
from zeroulp.simulator.models.model import Tensors

_MOST_ATTEMPTS = 16
_MOST_VARIANTS = 8
_MENDED_FOR_EACH_SPOILT = 4
_BAND_ELEMENTS = 1 << 21
_RACE = Cause("race", "if that place moves from run to run, a barrier is missing", False)


@dataclass(frozen=True)
class Fit:
    """How a hypothesis does on a window."""

    hypothesis: Hypothesis
    reproduced: float
    """The share of the wrong outputs whose bits it gives."""
    nearer: float
    """The share of them whose error it cuts to a sixteenth or less."""
    differing: Array


def _merit(fit: Fit) -> tuple[float, float]:
    return -fit.nearer, -fit.reproduced


def _is_progress(fit: Fit, wrong: Array) -> bool:
    """Whether it mends far more outputs than it spoils. Any other order mends some, and spoils as many."""
    mended, spoilt = np.count_nonzero(wrong & ~fit.differing), np.count_nonzero(fit.differing & ~wrong)
    return bool(mended > _MENDED_FOR_EACH_SPOILT * spoilt)


class Sample:
    def __init__(self, subject: Subject, window: Window) -> None:
        self.subject, self.window, self.wrong = subject, window, window.of(subject.wrong)
        self._replays: list[Replay] = subject.replays(window)

    @cached_property
    def errors(self) -> tuple[Array, Array]:
        sides = self.subject.got, self.subject.want
        got, want = (widen(self.window.of(x["out"]))[self.wrong] for x in sides)
        return got, np.abs(got - want)

    def outputs(self, hypothesis: Hypothesis) -> dict[str, Array]:
        runs = []
        for replay in self._replays:
            check_time()
            runs.append(hypothesis.change(replay).run())
        # Where a fault gives only `out`, the other outputs are right.
        for name in (self.subject.want.keys() - {"out"}) & set().union(*runs):
            for run, r in zip(runs, self._replays, strict=True):
                run.setdefault(name, self.subject.want[name][r.rows + r.parts[r.index].origin])
        return {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}

    def fit(self, hypothesis: Hypothesis) -> Fit:
        try:
            outputs = self.outputs(hypothesis)
        except InputError:  # the model refuses these parameters for this problem
            return Fit(hypothesis, 0, 0, np.ones_like(self.wrong))
        differing, (got, error) = self.subject.differing(outputs, self.window), self.errors
        nearer = np.abs(got - widen(outputs["out"][self.wrong])) * 16 < np.fmin(error, np.abs(got))
        return Fit(hypothesis, 1 - differing[self.wrong].mean(), nearer.mean(), differing)


class Search:
    """`randomised` gives the same problem with random inputs, on which faults that tie here come apart."""

    def __init__(
        self,
        subject: Subject,
        hypotheses: Sequence[Hypothesis],
        tile: tuple[int, int] | None,
        randomised: Callable[[], Subject],
    ) -> None:
        self._subject, self._tile, self._attempts = subject, tile, 0
        self._randomised = cache(randomised)
        self._small = Sample(subject, subject.screen)
        self._screened = [self._small.fit(hypothesis) for hypothesis in hypotheses]

    def single_fits(self, times_tried: int = 1) -> list[Cause]:
        """What can be said of those that give every bit alone. Empty if none does."""
        return self._weighed(self._screened, len(self._screened) * times_tried)

    def pair_fits(self) -> list[Cause]:
        """The same for one that comes near, together with any other."""
        hypotheses = [fit.hypothesis for fit in self._screened]
        near = [fit.hypothesis for fit in sorted(self._screened, key=_merit) if fit.nearer > 0.5]
        for first in near[:2]:
            if first.kind == LEGAL and not _is_progress(self._large.fit(first), self._large.wrong):
                continue
            # A second fault could be made to absorb a few stray outputs, so it needs evidence of its own.
            rest = self._evidence_beyond(first, len(hypotheses))
            fits = {
                other: self._small.fit(both(first, other))
                for other in hypotheses
                if other is not first
                and other.may_follow(first)
                and (other.kind == LEGAL or (rest and rest.suffices(other)))
            }
            seconds = [other for other, fit in fits.items() if fit.reproduced == 1]
            rivals = (both(h, other) for other in seconds[:1] for h in near if h not in (first, other))
            if found := self._weighed([*fits.values(), *map(self._small.fit, rivals)], len(hypotheses) ** 2):
                return found
        return []

    def likeliest_variant(self) -> Hypothesis | None:
        """The legal variant that leaves the fewest mismatches, if it mends far more than it spoils."""
        legal = [fit for fit in self._screened if fit.hypothesis.kind == LEGAL and fit.reproduced]
        best = sorted(legal, key=lambda fit: fit.differing.sum())[:_MOST_VARIANTS]
        fits = sorted((self._large.fit(fit.hypothesis) for fit in best), key=lambda fit: fit.differing.sum())
        return fits[0].hypothesis if fits and _is_progress(fits[0], self._large.wrong) else None

    @cached_property
    def _large(self) -> Sample:
        """Mismatches from all over the output, and as many outputs again that may be right."""
        subject, rows = self._subject, self._subject.screened_rows * 3
        return Sample(subject, _widened(subject.around_mismatches(rows, 64), subject.everywhere, rows, 64))

    def _weighed(self, screened: Iterable[Fit], tried: int) -> list[Cause]:
        fits = [self._large.fit(fit.hypothesis) for fit in screened if fit.reproduced == 1]
        fits = [fit for fit in fits if fit.reproduced == 1]
        for region in regions(self._subject, self._tile) if fits else ():
            inside = region.covers(self._large.window)
            candidates = [fit.hypothesis for fit in fits if not (fit.differing & inside).any()]
            if region.words and self._subject.one_value is not None:
                # Many faults give 0 or NaN somewhere, so a patch of one value is no evidence of them.
                candidates = [h for h in candidates if h.is_filling]
            if not candidates:
                continue
            places = dict.fromkeys(candidates, region)
            if not region.words and self._has_blank_edge:  # a missing store there rivals any fault
                places |= {
                    fit.hypothesis: Region(self._subject.box) for fit in fits if fit.hypothesis.is_filling
                }
            holds, evidence = cache(partial(self._holds, places)), self._evidence(region, tried)
            if found := weigh(list(places), evidence, holds, self._is_same_fault, region.words):
                may_race = region.words and found[0].kind in LOST_WORK
                return [*found, *([_RACE] if may_race else [])]
        return []

    @cached_property
    def _has_blank_edge(self) -> bool:
        subject = self._subject
        return subject.by_columns and subject.one_value is not None and subject.is_at_edge

    def _evidence(self, region: Region, tried: int) -> Evidence:
        """Of the region alone, which was drawn round the mismatches. A large one is sampled."""
        window = _widened(self._subject.around_mismatches(128, 128), region.window, 128, 128)
        inside = region.covers(window)

        def sampled(outputs: Tensors) -> Tensors:
            rows = window.rows[inside.any(axis=1)]
            return {name: window.of(x)[inside] if name == "out" else x[rows] for name, x in outputs.items()}

        return Evidence(sampled(self._subject.got), sampled(self._subject.want), tried)

    def _evidence_beyond(self, hypothesis: Hypothesis, tried: int) -> Evidence | None:
        """Of the errors that it leaves."""
        window = self._large.window
        try:
            outputs = self._large.outputs(hypothesis)
        except InputError:
            return None
        got = {name: x[window.rows] for name, x in self._subject.got.items()}
        got["out"] = window.of(self._subject.got["out"])
        alike = [name for name in got if name in outputs and outputs[name].shape == got[name].shape]
        return Evidence({name: got[name] for name in alike}, outputs, tried)

    def _is_same_fault(self, first: Hypothesis, second: Hypothesis) -> bool:
        """Whether they agree on random inputs too. Bugs of two kinds must also show there."""
        try:
            subject, window = self._randomised(), self._large.window
            x, y = map(Sample(subject, window).outputs, (first, second))
        except InputError:
            return False
        agree = all(np.array_equal(bits(x[name]), bits(y[name])) for name in x.keys() & y.keys())
        return agree and (first.kind in (second.kind, LEGAL) or bool(subject.differing(x, window).any()))

    def _holds(self, places: Mapping[Hypothesis, Region], hypothesis: Hypothesis) -> bool | None:
        """On every output of its region. A band at a time, so that a false one fails early."""
        if self._attempts >= _MOST_ATTEMPTS:
            return None
        self._attempts += 1
        region = places[hypothesis]
        for band in _bands(self._subject, region.window):
            try:
                outputs = Sample(self._subject, band).outputs(hypothesis)
            except InputError:
                return False
            if (self._subject.differing(outputs, band) & region.covers(band)).any():
                return False
        return True

    def near_misses(self) -> Iterator[Cause]:
        """Hints from the hypotheses that mend most of the errors, the best first."""
        large, count = self._large, np.count_nonzero(self._large.wrong)
        places = [region.covers(large.window) for region in regions(self._subject, self._tile)]
        best = sorted((fit for fit in self._screened if fit.nearer >= 0.2), key=_merit)[:6]
        for fit in sorted((large.fit(fit.hypothesis) for fit in best), key=_merit):
            # Any change of the arithmetic mends some errors by chance, and spoils right outputs nearby.
            mended, spoilt = round(fit.nearer * count), fit.differing & ~large.wrong
            if fit.nearer < 0.5 or mended < 3 or all(4 * (spoilt & place).sum() > mended for place in places):
                continue
            how = "nearly"
            if fit.reproduced > 0.9 * fit.nearer:
                mended, how = round(fit.reproduced * count), "bit for bit"
            text = (
                f"of {large.wrong.size:,} sampled outputs {count:,} are wrong, "
                f"and {mended:,} of those are {how} what they would be if {fit.hypothesis.text}"
            )
            if spoilt.any():
                text += f"; but that would change {spoilt.sum():,} of the right ones"
            yield Cause(fit.hypothesis.kind, text, False, fit.hypothesis.kind == LEGAL)


def _bands(subject: Subject, window: Window) -> Iterator[Window]:
    step = max(_BAND_ELEMENTS // len(window.cols), 1) if subject.by_columns else 256
    for start in range(0, len(window.rows), step):
        yield Window(window.rows[start : start + step], window.cols)


def outputs_under(hypothesis: Hypothesis, subject: Subject) -> dict[str, Array]:
    """All of them, as matrices."""
    bands = [Sample(subject, band).outputs(hypothesis) for band in _bands(subject, subject.everywhere)]
    outputs = {
        name: np.concatenate([x[name] for x in bands]) for name in subject.want.keys() & bands[0].keys()
    }
    if any(x.shape != subject.want[name].shape for name, x in outputs.items()):
        raise InputError("it changes the shape of an output")
    return {**subject.want, **outputs}


def _widened(window: Window, area: Window, height: int, width: int) -> Window:
    """With up to so many more rows and columns, spread over the area."""
    rows, cols = spread(area.rows, height), spread(area.cols, width)
    return Window(np.union1d(window.rows, rows), np.union1d(window.cols, cols))
