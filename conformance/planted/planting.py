"""Running a kernel with a fault in it, live or from a recording, and asking each check whether it notices."""

import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.devices import LiveGpu, NoObservation, Observation, Recordings
from zeroulp.conformance.planted.edits import FAULTS, Fault
from zeroulp.conformance.planted.everyday import EVERYDAY, Everyday
from zeroulp.conformance.planted.tolerances import TOLERANCES
from zeroulp.conformance.results import Cause, FaultResult, Result, Source
from zeroulp.conformance.suites import all_cases
from zeroulp.conformance.verdict import Expectation, judge
from zeroulp.device import compiler
from zeroulp.device.machine import find_gpu
from zeroulp.device.runtime import for_gpu
from zeroulp.simulator.oracles import Oracle

_MOST_PROCESSES = 16


@dataclass(frozen=True)
class EditedKernel(compiler.Kernel):
    fault: Fault = field(kw_only=True, hash=False)

    @property
    def sources(self) -> dict[str, str]:
        texts = super().sources
        for old, new in self.fault.edits.items():
            if old not in texts[self.fault.file]:
                raise LookupError(f"the fault {self.fault.name} edits {old!r}, which {self.fault.file} lacks")
            texts[self.fault.file] = texts[self.fault.file].replace(old, new)
        return texts


def _kernel(case: Case) -> compiler.Kernel:
    assert isinstance(case.kernel, compiler.Kernel)
    return case.kernel


@cache
def _suite_cases() -> dict[str, Case]:
    return {case.name: case for case in all_cases()}


@dataclass(frozen=True)
class Planted:
    kernel: str
    fault: Fault

    @property
    def name(self) -> str:
        return f"{self.kernel.lower().replace('-', '_').replace(' ', '_')}/{self.fault.name}"

    @property
    def everyday(self) -> list[Everyday]:
        return [one for one in EVERYDAY[self.kernel] if self.fault.only in one.case.name]

    @cached_property
    def cases(self) -> list[Case]:
        """The everyday ones, and then the hard one."""
        plain = [everyday.case for everyday in self.everyday]
        plain += [_suite_cases()[self.fault.hard]] if self.fault.hard else []
        return [
            replace(
                case,
                name=f"{self.name.replace('/', '.')}/{case.name.replace('/', '.')}",
                about=case.name,
                kernel=EditedKernel(**asdict(case.kernel), fault=self.fault),
            )
            for case in plain
        ]


def all_planted() -> list[Planted]:
    return [Planted(kernel, fault) for kernel, faults in FAULTS.items() for fault in faults]


def controls(planted: Sequence[Planted]) -> list[Planted]:
    kernels = dict.fromkeys(one.kernel for one in planted)
    return [Planted(kernel, Fault("no_fault", None, "no fault")) for kernel in kernels if EVERYDAY[kernel]]


Sighting = list[Observation] | tuple[str, str]
"""An observation of each case, or else a status and its message."""


def _observe(planted: Planted, device: LiveGpu | Recordings) -> Sighting:
    try:
        return [device.observe(case, case.inputs()) for case in planted.cases]
    except NoObservation as missing:
        return missing.status, str(missing)


def _observe_live(kernel: str, fault: Fault) -> Sighting:
    """It points the compiler at edited sources, and a fault can end a CUDA context: so one process each."""
    planted = Planted(kernel, fault)
    texts = {name: text for case in planted.cases for name, text in _kernel(case).sources.items()}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in texts.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        compiler.SOURCES = Path(folder)
        return _observe(planted, LiveGpu())


def live_sightings(planted: Sequence[Planted], store: Recordings | None, workers: int) -> Iterator[Sighting]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(workers, _MOST_PROCESSES), context, max_tasks_per_child=1) as pool:
        sightings = list(
            pool.map(_observe_live, *zip(*((one.kernel, one.fault) for one in planted), strict=True))
        )
    for one, seen in zip(planted, sightings, strict=True):
        if store and isinstance(seen, list):
            for case, observation in zip(one.cases, seen, strict=True):
                store.save(case, case.inputs(), observation, for_gpu(_kernel(case), find_gpu()).flags)
        yield seen


def recorded_sightings(planted: Sequence[Planted], recordings: Recordings) -> Iterator[Sighting]:
    return (_observe(one, recordings) for one in planted)


def _tolerances(planted: Planted, outputs: Sequence[Tensors]) -> dict[str, bool]:
    """Whether each check that applies rejects the output."""
    verdicts: dict[str, bool] = {}
    for everyday, got in zip(planted.everyday, outputs, strict=False):
        assert everyday.case.problem is not None
        problem = everyday.case.problem(everyday.case.inputs())
        for check in TOLERANCES:
            if check.name not in verdicts and check.applies(problem):
                verdicts[check.name] = not check.passes(problem, got["out"], everyday.original())
    return verdicts


def _verdict(case: Case, seen: Observation, source: Source, oracle: Oracle, is_diagnosed: bool) -> Result:
    assert case.problem is not None
    inputs = case.inputs()
    expected = Expectation(partial(case.predict, inputs), case.problem(inputs), case.tile)
    heading = Result(case.name, case.model, "error", source, about=case.about)
    cause = None if is_diagnosed else Cause("unknown", "not diagnosed", proved=False)
    return judge(heading, expected, lambda outline: seen.outputs, oracle, measure="never", known_cause=cause)


def assess(planted: Planted, seen: Sighting, source: Source, oracle: Oracle) -> FaultResult:
    """An entry of faults.json. Diagnosis gets the outputs alone, and nothing else that the launch showed."""
    fault = planted.fault
    entry = FaultResult(planted.name, planted.kernel, fault.about, fault.kind, "survived", source)
    if isinstance(seen, tuple):
        return replace(entry, status=seen[0], message=seen[1])
    entry = replace(entry, origin=seen[0].origin, checks=_tolerances(planted, [one.outputs for one in seen]))
    hard_first = sorted(zip(planted.cases, seen, strict=True), key=lambda pair: pair[0].about != fault.hard)
    failures: list[Result] = []
    for case, observation in hard_first:
        result = _verdict(case, observation, source, oracle, is_diagnosed=not failures)
        if result.mismatches:
            failures.append(result)
    if not failures:
        return entry
    result = failures[0]
    right = [cause.proved for cause in result.causes if cause.kind == fault.kind]
    return replace(
        entry,
        status="caught",
        case=result.about,
        named="proved" if any(right) else "hint" if right else None,
        provoked=any(failure.about != fault.hard for failure in failures),
        mismatches=result.mismatches,
        place=result.place,
        causes=result.causes,
    )
