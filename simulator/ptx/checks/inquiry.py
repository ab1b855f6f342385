"""A launch under the checks: one run, and more only if that finds something suspect."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from zeroulp.simulator.errors import KernelError
from zeroulp.simulator.ptx.checks.effects import Effect
from zeroulp.simulator.ptx.checks.runs import Probe, Restart, Run, Sought
from zeroulp.simulator.ptx.checks.state import Hazard, Varied
from zeroulp.simulator.ptx.checks.unwritten import UNWRITTEN
from zeroulp.simulator.ptx.checks.words import Words, pc_of
from zeroulp.simulator.ptx.instruments import Instrument
from zeroulp.simulator.ptx.syntax import PtxError

_FILLS = 0x00, 0x7B, 0xFB
"""In every format: zero, and a large number of each sign. Unwritten floats are NaNs in the first run."""
_BRANCH_FACTOR, _SPARE_BRANCHES = 4, 100_000
"""A run with other bytes is stopped when it has taken so many more branches than the first."""

Start = Callable[[Instrument], None]
"""Launches the kernel. It may be called again."""


class Checks:
    """Those of a session."""

    def __init__(self) -> None:
        self._in_place: dict[str, set[str]] = defaultdict(set)

    def launch(self, kernel: str, start: Start, remarks: list[str]) -> None:
        """Raises `KernelError` for what is wrong, and adds to `remarks` what is only worth knowing."""
        __tracebackhide__ = True
        _Inquiry(self, start, self._in_place[kernel], remarks).conduct()


class _Inquiry:
    def __init__(self, owner: Checks, start: Start, in_place: set[str], remarks: list[str]) -> None:
        self._owner, self._start, self._in_place, self._remarks = owner, start, in_place, remarks
        self._first = self._run(None, None)
        self._words = Words(self._first)

    def _run(self, first: Run | None, probe: Probe | None) -> Run:
        __tracebackhide__ = True
        while True:
            run = Run(self._in_place, first, probe)
            try:
                self._start(run)
            except Restart as restart:
                self._in_place.update(restart.names)
                run.undo()
                continue
            except (KernelError, PtxError) as error:
                if not run.has_started:
                    raise
                run.error = error
            return run

    def _probe(self, probe: Probe) -> Run:
        run = self._run(self._first, probe)
        run.undo()
        return run

    def conduct(self) -> None:
        __tracebackhide__ = True
        first, junk = self._first, None
        try:
            if first.checks.has_race or first.checks.has_contest or first.checks.has_unwritten:
                limit = _BRANCH_FACTOR * first.most_branches + _SPARE_BRANCHES
                first.undo()
                self._judge_races(plain := Probe(limit, bool(first.checks.varies_tensors)))
                junk = self._judge_unwritten(plain)
        finally:
            first.redo()
            first.keep_marks()
        if junk:
            self._follow(*junk)
        self._remark_on_sites()
        if first.error:
            raise first.error

    def _follow(self, effect: Effect, story: str) -> None:
        for number, flags in effect.changed.items():
            if allocation := self._first.tensors[number].allocation:
                UNWRITTEN.add_junk(allocation, flags, story, self._owner)

    def _remark_on_sites(self) -> None:
        first = self._first
        for pc in np.flatnonzero(first.sites["lacks_acquire"])[:1].tolist():
            self._remarks.append(
                f"The read at {self._words.line(pc)} follows another block's write with no acquire. "
                "PTX asks for one, though such code is common."
            )
        for pc in np.flatnonzero(first.sites["lanes_differ"])[:1].tolist():
            self._remarks.append(
                f"Lanes store different values to one place, at {self._words.line(pc)}. "
                "That is harmless if they are roundings of one sum, though PTX does not say which stays."
            )

    def _judge_races(self, plain: Probe) -> None:
        __tracebackhide__ = True
        first = self._first
        if certain := first.checks.certain if first.checks.certain.hazard else first.contest():
            raise KernelError("race", "\n".join(self._race(certain, plain)))
        if not first.checks.has_race:
            return
        effect = self._effect(probe := replace(plain, varied=Varied.RACING))
        if not self._is_error(effect, probe):
            for pc in effect.sites[:1]:
                self._remarks.append(
                    f"The read at {self._words.line(pc)} races with a write, but no result depends on it."
                )
            return
        run, finding = self._culprit(effect := self._narrowed(effect, probe, self._is_error))
        if not finding:  # the results differ by the order of blocks alone
            raise KernelError("race", "\n".join(self._race(first.any_race(), plain)))
        lines = [*self._race(finding, run.probe or plain), f"What was read {self._reach(effect, finding)}"]
        raise KernelError("race", "\n".join(lines))

    def _judge_unwritten(self, plain: Probe) -> tuple[Effect, str] | None:
        """Gives what it changed in new tensors, which may be scratch, and how."""
        __tracebackhide__ = True
        if not self._first.checks.has_unwritten:
            return None
        effect, words = self._effect(probe := replace(plain, varied=Varied.UNWRITTEN)), self._words
        is_error = self._is_error(effect, probe)
        if not is_error and not effect.changed:
            for pc in effect.sites[:1]:
                self._remarks.append(
                    f"The read at {words.line(pc)} gets unwritten bytes, but no result depends on them."
                )
            return None
        narrowed = self._narrowed(effect, probe, self._is_error if is_error else lambda x, _: bool(x.changed))
        _, finding = self._culprit(narrowed)
        if not finding:
            return None
        source = self._first.tensors.get(finding.plane)
        junk = source and source.allocation and source.allocation.junk
        lines = [
            words.unwritten_read(finding, bool(junk)),
            f"What was read {self._reach(narrowed, finding)}",
            *([f"The junk is from {junk.story}"] if junk else []),
        ]
        if is_error:
            raise KernelError("uninitialised", "\n".join(lines))
        names = " and ".join(self._first.tensors[number].name for number in effect.changed)
        self._remarks.append(
            f"The read at {words.line(pc_of(finding.reader))} gets unwritten bytes, which reach {names}. "
            "That is an error if they are used."
        )
        return effect, junk.story if junk else "\n".join(lines)

    def _outputs(self, effect: Effect, probe: Probe) -> list[int]:
        """The tensors whose change is an error at once. Junk in a new one is followed instead."""
        tensors = self._first.tensors
        return [x for x in effect.changed if probe.varied == Varied.RACING or not tensors[x].allocation]

    def _is_error(self, effect: Effect, probe: Probe) -> bool:
        is_address = probe.varied == Varied.UNWRITTEN and effect.moved
        return bool(effect.failure or effect.endless or is_address or self._outputs(effect, probe))

    def _effect(self, probe: Probe) -> Effect:
        """A second fill is needed to see which way an error goes."""
        effect = Effect()
        for fill in _FILLS:
            effect.add(self._first, self._probe(replace(probe, fill=fill)))
            if effect.failure or effect.endless or (len(effect.runs) > 1 and self._is_error(effect, probe)):
                break
        return effect

    def _narrowed(self, effect: Effect, probe: Probe, holds: Callable[[Effect, Probe], bool]) -> Effect:
        """By halves, to the reads of one line of the source."""
        statements, by_line = self._first.machine.program.statements, defaultdict[object, list[int]](list)
        for pc in effect.sites:
            by_line[statements[pc].source if statements[pc].source else pc].append(pc)
        lines = [*by_line.values()]
        while len(lines) > 1:
            for half in (lines[: len(lines) // 2], lines[len(lines) // 2 :]):
                part = self._effect(replace(probe, sites=tuple(pc for line in half for pc in line)))
                if part.sites and holds(part, probe):
                    effect, lines = part, half
                    break
            else:
                break
        return effect

    @staticmethod
    def _culprit(effect: Effect) -> tuple[Run, Any]:
        """The first read that was varied, and the run that did so."""
        found = ((run, run.finding_at(pc)) for pc in effect.sites for run in effect.runs)
        return next((pair for pair in found if pair[1].hazard), (effect.runs[0], None))

    def _actor(self, sought: Sought, probe: Probe) -> int:
        run = self._probe(replace(probe, sought=sought))
        return int(run.checks.watch.actor)

    def _race(self, finding: Any, probe: Probe) -> list[str]:
        wrote = finding.hazard != Hazard.READ_THEN_WRITE
        if not wrote and finding.reader:
            return self._words.race(finding, finding.reader)
        sought = Sought(finding.earlier, finding.plane, finding.offset, wrote, finding.later)
        return self._words.race(finding, self._actor(sought, probe))

    def _reach(self, effect: Effect, finding: Any) -> str:
        """The rest of a sentence on where a read mattered."""
        words, statements = self._words, self._first.machine.program.statements
        if effect.failure:
            return f"decides whether this happens: {str(effect.failure).removeprefix(f'{words.kernel}: ')}"
        if effect.endless:
            return f"decides when a loop ends, at {words.line(pc_of(effect.endless))}"
        steps = []
        for pc in sorted(effect.steered, key=lambda pc: pc <= pc_of(finding.reader))[:1]:
            kind = "a branch" if statements[pc].parts[0] in ("bra", "brx") else "an address or a mask"
            steps.append(f"{kind}, at {words.line(pc)}")
        probe = effect.runs[0].probe
        assert probe
        for number in (self._outputs(effect, probe) or [*effect.changed])[:1]:
            offset, actor = int(effect.changed[number].argmax()), 0
            for run in (self._first, *effect.runs):
                if not actor and (sought := run.writer_of(number, offset)):
                    actor = self._actor(sought, run.probe or replace(probe, varied=Varied.NONE))
            steps.append(f"{words.byte(number, offset)}, which {words.does(actor, 'stores')}")
        return f"reaches {', and then '.join(steps)}"
