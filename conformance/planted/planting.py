"""Running a kernel with a fault in it, on any device, and asking each check whether it notices."""

import math
import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

from zeroulp.conformance.diagnosis.time_limit import Patience
from zeroulp.conformance.observe.cases import Case
from zeroulp.conformance.observe.devices import LiveGpu
from zeroulp.conformance.observe.observations import BrokenRule, Device, NoObservation, Observation
from zeroulp.conformance.observe.recordings import Recordings
from zeroulp.conformance.planted.edits import FAULTS, Fault
from zeroulp.conformance.planted.everyday import EVERYDAY, Everyday
from zeroulp.conformance.planted.tolerances import TOLERANCES
from zeroulp.conformance.results import Cause, FaultResult, Result, Source
from zeroulp.conformance.suites import all_cases
from zeroulp.conformance.verdict import Expectation, judge
from zeroulp.device import compiler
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


def observe_cases(planted: Planted, device: Device[Case]) -> list[Observation] | NoObservation:
    """An observation of each case that the fault is tried on, or why one is lacking."""
    try:
        return [device.observe(case) for case in planted.cases]
    except NoObservation as missing:
        return missing


def _observe_live(kernel: str, fault: Fault) -> list[Observation] | NoObservation:
    """It points the compiler at edited sources, and a fault can end a CUDA context: so one process each."""
    planted = Planted(kernel, fault)
    texts = {name: text for case in planted.cases for name, text in _kernel(case).sources.items()}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in texts.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        compiler.SOURCES = Path(folder)
        return observe_cases(planted, LiveGpu())


def observe_live(
    planted: Sequence[Planted], recordings: Recordings | None, workers: int
) -> Iterator[list[Observation] | NoObservation]:
    """For each fault, an observation of each of its cases. With `recordings`, they are saved there."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(workers, _MOST_PROCESSES), context, max_tasks_per_child=1) as pool:
        runs = list(pool.map(_observe_live, [one.kernel for one in planted], [one.fault for one in planted]))
    for one, seen in zip(planted, runs, strict=True):
        if recordings and isinstance(seen, list):
            for case, observation in zip(one.cases, seen, strict=True):
                recordings.save(case, observation)
        yield seen


def observe_simulated(planted: Planted) -> list[Observation] | NoObservation:
    from zeroulp.conformance.observe.simulated.cases import Simulation  # the executor is slow to load

    return observe_cases(planted, Simulation(lambda x: EditedKernel(**asdict(x), fault=planted.fault)))


def _tolerances(planted: Planted, seen: Sequence[Observation]) -> dict[str, bool]:
    """Whether each check that applies rejects the output."""
    verdicts: dict[str, bool] = {}
    for everyday, observation in zip(planted.everyday, seen, strict=False):
        assert everyday.case.problem is not None
        problem = everyday.case.problem(observation.inputs)
        for check in TOLERANCES:
            if check.name not in verdicts and check.applies(problem):
                verdicts[check.name] = not check.passes(
                    problem, observation.outputs["out"], everyday.original()
                )
    return verdicts


def _verdict(case: Case, seen: Observation, source: Source, oracle: Oracle, cause: Cause | None) -> Result:
    """Diagnosis gets the outputs alone, and nothing else that the launch showed."""
    assert case.problem is not None
    heading = Result(case.name, case.model, "error", source, about=case.about)
    expected = Expectation(partial(case.predict, seen.inputs), case.problem(seen.inputs), case.tile)
    unlimited = Patience(math.inf)  # the matrix must not depend on the machine's speed
    return judge(
        heading,
        expected,
        lambda outline: seen.outputs,
        oracle,
        measure="never",
        known_cause=cause,
        patience=unlimited,
    )


def _failures(planted: Planted, seen: Sequence[Observation], source: Source, oracle: Oracle) -> list[Result]:
    """The cases with wrong bits, the hard one first. The others share the first one's diagnosis."""
    pairs, hard = zip(planted.cases, seen, strict=True), planted.fault.hard
    failures: list[Result] = []
    for case, observation in sorted(pairs, key=lambda pair: pair[0].about != hard):
        result = _verdict(case, observation, source, oracle, failures[0].causes[0] if failures else None)
        if result.mismatches:
            failures.append(result)
    return failures


def assess(
    planted: Planted, seen: list[Observation] | NoObservation, source: Source, oracle: Oracle
) -> FaultResult:
    """Say whether our comparison catches a fault and names it, and which tolerances reject it."""
    fault = planted.fault
    entry = FaultResult(planted.name, planted.kernel, fault.about, fault.kind, "survived", source)
    if isinstance(seen, BrokenRule):
        is_named = seen.causes[0].kind == fault.kind
        entry = replace(entry, named="proved" if is_named else None)
        return replace(entry, status="caught", message=seen.message, causes=seen.causes)
    if isinstance(seen, NoObservation):
        return replace(entry, status=seen.status, message=seen.message)
    entry = replace(entry, origin=seen[0].origin, checks=_tolerances(planted, seen))
    if not (failures := _failures(planted, seen, source, oracle)):
        return entry
    first = failures[0]
    right = [cause.proved for cause in first.causes if cause.kind == fault.kind]
    return replace(
        entry,
        status="caught",
        case=first.about,
        named="proved" if any(right) else "hint" if right else None,
        provoked=any(failure.about != fault.hard for failure in failures),
        mismatches=first.mismatches,
        place=first.place,
        causes=first.causes,
    )
