"""Finding the hypotheses that reproduce a kernel's bits: screened on a few outputs, then proved on all."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay, Subject, Window, spread
from zeroulp.conformance.diagnosis.words import has_pattern
from zeroulp.conformance.results import Cause
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, widen

_MOST_PROOFS, _MOST_ATTEMPTS = 3, 12
_TIE_WORK = 1 << 35  # beyond so many multiply-adds, a second proof is not worth the wait
_BAND_ELEMENTS = 1 << 21
_TILES = ((128, 256), (128, 128), (64, 128), (64, 64), (32, 32), (16, 8))
_RACE = Cause("race", "if that place moves from run to run, a barrier is missing", False)
_FEW = 3
_LEAST_EVIDENCE = 8
"""A fault confined to where the mismatches are could fit fewer of them than this by chance."""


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
        runs = [hypothesis.change(replay).run() for replay in self._replays]
        return {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}

    def fit(self, hypothesis: Hypothesis) -> Fit:
        try:
            outputs = self.outputs(hypothesis)
        except InputError:  # the model refuses these parameters for this problem
            return Fit(hypothesis, 0, 0, np.ones_like(self.wrong))
        differing, (got, error) = self.subject.differing(outputs, self.window), self.errors
        nearer = np.abs(got - widen(outputs["out"][self.wrong])) * 16 < np.fmin(error, np.abs(got))
        return Fit(hypothesis, 1 - differing[self.wrong].mean(), nearer.mean(), differing)


@dataclass(frozen=True)
class _Region:
    """Where a fault acts: everywhere, or only in a part of the output that holds every mismatch."""

    window: Window
    words: str = ""
    tiles: Array | None = None
    tile: tuple[int, int] = (1, 1)

    def covers(self, window: Window) -> Array:
        if self.tiles is not None:
            return Window(window.rows // self.tile[0], window.cols // self.tile[1]).of(self.tiles)
        return np.isin(window.rows, self.window.rows)[:, None] & np.isin(window.cols, self.window.cols)


class Search:
    def __init__(self, subject: Subject, tile: tuple[int, int] | None) -> None:
        self._subject, self._tile, self._attempts = subject, tile, 0
        self._small = Sample(subject, subject.screen)
        self._whole = _Region(Window(np.arange(subject.height), np.arange(subject.width)))

    def causes(self, hypotheses: Sequence[Hypothesis]) -> list[Cause]:
        """Those that are proved, or else hints from those that come near."""
        fits = [self._small.fit(hypothesis) for hypothesis in hypotheses]
        if proved := self._proved(fits):
            return proved
        near = sorted((fit for fit in fits if fit.nearer > 0.5), key=_merit)
        for first in near[:2]:
            # A second fault could be made to absorb a stray output or two.
            strays = np.count_nonzero(self._large.fit(first.hypothesis).differing) < _FEW
            pairs = (
                _both(first.hypothesis, other)
                for other in hypotheses
                if other is not first.hypothesis and (other.kind == LEGAL or not strays)
            )
            if proved := self._proved(map(self._small.fit, pairs)):
                return proved[:1]
        return list(islice(self._near_misses(fits), 2))

    @cached_property
    def _large(self) -> Sample:
        """Mismatches from all over the output, and as many outputs again that may be right."""
        subject, rows = self._subject, self._subject.screened_rows * 3
        near, whole = subject.around_mismatches(rows, 64), self._whole.window
        cols = np.union1d(near.cols, spread(whole.cols, 64))
        return Sample(subject, Window(np.union1d(near.rows, spread(whole.rows, rows)), cols))

    def _proved(self, screened: Iterable[Fit]) -> list[Cause]:
        """At most one of each kind, since those that tie within a kind mostly say the same."""
        fits = [self._large.fit(fit.hypothesis) for fit in screened if fit.reproduced == 1]
        fits = [fit for fit in fits if fit.reproduced == 1]
        wanted = 1 if self._subject.work > _TIE_WORK else _MOST_PROOFS
        for region in self._regions() if fits else ():
            inside, proved = region.covers(self._large.window), dict[str, Cause]()
            for h in (fit.hypothesis for fit in fits if not (fit.differing & inside).any()):
                # Many faults give 0 or NaN somewhere, so a patch of one value is no evidence of them.
                if region.words and self._subject.one_value is not None and not h.is_filling:
                    continue
                if h.kind not in proved and len(proved) < wanted and self._holds(h, region):
                    text = f"{'also ' * bool(proved)}exact if {h.text}{region.words}{self._caveat}"
                    proved[h.kind] = Cause(h.kind, text, True, h.kind == LEGAL)
            if proved:
                may_race = region.words and proved.keys() & {"k_tail", "semaphore"}
                return [*proved.values(), *([_RACE] if may_race else [])]
        return []

    @property
    def _caveat(self) -> str:
        few = np.count_nonzero(self._subject.wrong) < _FEW
        return "; but so few outputs differ that this could be chance" if few else ""

    def _filled(self, lines: Array, count: int, across: Array) -> Array:
        """Scattered lines count as a place only if each is long and mostly wrong. Else their span does."""
        dense = len(across) >= _LEAST_EVIDENCE and 2 * self._subject.wrong.sum() > len(lines) * len(across)
        return lines if dense or has_pattern(lines, count) else np.arange(lines[0], lines[-1] + 1)

    def _regions(self) -> Iterator[_Region]:
        subject = self._subject
        yield self._whole
        if np.count_nonzero(subject.wrong) < _LEAST_EVIDENCE or subject.wrong.all():
            return
        box = subject.box if subject.by_columns else Window(subject.box.rows, self._whole.window.cols)
        box = Window(
            self._filled(box.rows, subject.height, box.cols), self._filled(box.cols, subject.width, box.rows)
        )
        if len(box.rows) * len(box.cols) < subject.wrong.size:
            yield _Region(box, f", but only in {subject.region_words(box)}")
        for height, width in dict.fromkeys((self._tile, *_TILES) if self._tile else ()):
            hit = tiles_hit(subject.wrong, height, width)
            if 1 < hit.sum() < hit.size:
                window = Window(
                    *(
                        np.flatnonzero(hit.any(axis=1 - axis).repeat(size)[: subject.wrong.shape[axis]])
                        for axis, size in enumerate((height, width))
                    )
                )
                words = f", but only in {hit.sum()} of the {hit.size} tiles of {height}×{width}"
                yield _Region(window, words, hit, (height, width))

    def _holds(self, hypothesis: Hypothesis, region: _Region) -> bool:
        """On every output of the region. A band at a time, so that a false one fails early."""
        if self._attempts >= _MOST_ATTEMPTS:
            return False
        self._attempts += 1
        rows, cols = region.window.rows, region.window.cols
        step = max(_BAND_ELEMENTS // len(cols), 1) if self._subject.by_columns else 256
        for start in range(0, len(rows), step):
            band = Window(rows[start : start + step], cols)
            try:
                outputs = Sample(self._subject, band).outputs(hypothesis)
            except InputError:
                return False
            if (self._subject.differing(outputs, band) & region.covers(band)).any():
                return False
        return True

    def _near_misses(self, screened: Iterable[Fit]) -> Iterator[Cause]:
        count = np.count_nonzero(self._large.wrong)
        best = sorted((fit for fit in screened if fit.nearer >= 0.2), key=_merit)[:6]
        for fit in sorted((self._large.fit(fit.hypothesis) for fit in best), key=_merit):
            # Any change of the arithmetic mends some small errors by chance, and then breaks as many others.
            mended, broken = fit.nearer * count, np.count_nonzero(fit.differing & ~self._large.wrong)
            if fit.nearer < 0.5 or mended < 3 or (self._small_errors and broken * 4 > mended):
                continue
            share, how = (
                (fit.reproduced, "bit for bit")
                if fit.reproduced > 0.9 * fit.nearer
                else (fit.nearer, "nearly")
            )
            text = f"{share:.0%} of {count:,} sampled wrong outputs are {how} what they would be if "
            yield Cause(fit.hypothesis.kind, text + fit.hypothesis.text, False, fit.hypothesis.kind == LEGAL)

    @cached_property
    def _small_errors(self) -> bool:
        got, error = self._large.errors
        return bool(np.median(error / np.abs(got)) < 2**-6)


def tiles_hit(wrong: Array, height: int, width: int) -> Array:
    rows = np.logical_or.reduceat(wrong, np.arange(0, wrong.shape[1], width), axis=1)
    return np.asarray(np.logical_or.reduceat(rows, np.arange(0, len(wrong), height), axis=0))


def _both(first: Hypothesis, second: Hypothesis) -> Hypothesis:
    kind = second.kind if first.kind == LEGAL else first.kind
    return Hypothesis(kind, f"{first.text}, and {second.text}", lambda r: first.change(second.change(r)))
