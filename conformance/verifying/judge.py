"""From a kernel's runs and its reference to a verdict."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from zeroulp.conformance.diagnosis.words import first_few
from zeroulp.conformance.verifying import doubts
from zeroulp.conformance.verifying.blame import by_line
from zeroulp.conformance.verifying.comparison import Comparison, largest
from zeroulp.conformance.verifying.gpu_twin import Twin
from zeroulp.conformance.verifying.place import marked_by_kind, place_of
from zeroulp.conformance.verifying.runs import Expected, Run, Trial
from zeroulp.conformance.verifying.verdict import Blame, Difference, Output, Status, Verdict
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.shadows.findings import Setting
from zeroulp.simulator.ptx.shadows.planes import is_float

_MOST_NAMES = 8


def judge(trial: Trial, expected: Expected) -> tuple[Verdict, list[Comparison]]:
    __tracebackhide__ = True
    plain = trial.plain()
    _require_alike(plain, expected)
    run = trial.shadowed(Setting())
    _require_alike(run, expected)
    with np.errstate(all="ignore"):
        outputs = [
            Comparison(name, want, plain.outputs[name], run.outputs[name], run.shadows[name])
            for name, want in expected.outputs.items()
        ]
        status, reasons = _decide(trial, run, expected, outputs)
        if status == "right":
            trial.refuse_junk(plain)
        if status == "right" and trial.twin and trial.twin.differences:
            advice = "look for a race that the checks miss, or else report this fault of the simulator"
            status, reasons = "undecided", (f"{trial.twin.differences[0]}; {advice}",)
        summaries = {x.name: _summary(x) for x in outputs}
    for x in outputs:
        x.forget_gap()  # the runs by line need its room
    blame = Blame(list(run.findings.roundings), partial(by_line, trial, outputs))
    return Verdict(
        status, summaries, reasons, tuple(_remarks(plain, trial.twin, outputs)), tuple(plain.launches), blame
    ), outputs


def _require_alike(run: Run, expected: Expected) -> None:
    got, want = run.outputs, expected.outputs
    if not run.launches:
        raise InputError(
            "the kernel launched nothing; it must launch a Triton kernel or a zeroulp.cuda_kernel"
        )
    if not want or not got:
        whose = "reference" if got else "kernel"
        raise InputError(
            f"the {whose} returned nothing; return its outputs, also those that it writes in place"
        )
    if got.keys() != want.keys():
        raise InputError(
            f"the kernel gives {first_few(got, _MOST_NAMES):.300}, but the reference gives "
            f"{first_few(want, _MOST_NAMES):.300}; return the same outputs from both"
        )
    for name, x in got.items():
        if x.shape != want[name].shape:
            raise InputError(
                f"the kernel's {name:.60} has the shape {x.shape}, but the reference's has {want[name].shape}"
            )
        if any(np.may_share_memory(x, other) for other in want.values()):
            raise InputError(
                f"the kernel's {name:.60} is in the same memory as an output of the reference; "
                "pass that tensor as an input, so that each gets its own"
            )


def _decide(
    trial: Trial, run: Run, expected: Expected, outputs: list[Comparison]
) -> tuple[Status, tuple[str, ...]]:
    if any(x.unwritten.any() or x.not_finite.any() for x in outputs):
        return "wrong", ()
    for constant in run.findings.constants:
        if any(x.beyond.any() for x in outputs):
            shadows = trial.shadowed(Setting(nudged=constant)).shadows
            for x in outputs:
                x.widen_bound(x.change_in(shadows[x.name]))
    if not any(x.beyond.any() for x in outputs):
        reasons = (*doubts.of_overflows(trial, run, outputs), *doubts.of_agreement(outputs, expected.habits))
        return "undecided" if reasons else "right", reasons
    if reasons := tuple(dict.fromkeys(doubts.of_any_difference(run, expected.habits, outputs))):
        return "undecided", reasons
    reach = {x.name: x.bound for x in outputs}
    for allowance in doubts.allowances(trial, run, expected.habits, outputs):
        reach |= {name: reach[name] + size for name, size in allowance.sizes.items()}
        if any(np.any(x.beyond & (allowance.sizes.get(x.name, 0) > 0)) for x in outputs):
            reasons += (allowance.reason,)
        if not any((x.gap > reach[x.name]).any() for x in outputs):
            return "undecided", tuple(dict.fromkeys(reasons))
    return "wrong", ()


def _summary(x: Comparison) -> Output:
    def difference(kind: str, marked: Array) -> Iterator[Difference]:
        if marked.any():
            index = np.unravel_index(np.argmax(np.where(marked, x.gap, -1)), marked.shape)
            values = (float(y[index]) for y in (x.got, x.shadow, x.want))
            count = int(np.count_nonzero(marked))
            yield Difference(kind, count, place_of(marked), tuple(map(int, index)), *values)  # type: ignore[arg-type]

    differences = tuple(found for pair in marked_by_kind(x).items() for found in difference(*pair))
    return Output(
        x.name,
        x.shape,
        x.got.dtype.name,
        x.residual,
        x.relative(x.bound),
        x.rounding_error,
        differences,
    )


def _remarks(plain: Run, twin: Twin | None, outputs: list[Comparison]) -> Iterator[str]:
    for x in outputs:
        if not is_float(x.got) and (errors := x.errors()).any():
            changed, most = np.count_nonzero(errors), largest(errors)
            yield f"rounding changes {changed:,} of the integers in {x.name}, by up to {most:,.0f}"
    if twin and twin.equal_launches:
        count = f"{twin.equal_launches} of {len(plain.launches)}"
        yield f"{count} launches also ran on the {twin.gpu.name}, and gave the simulated bits"
    if plain.changed_inputs:
        names = first_few(plain.changed_inputs, _MOST_NAMES)
        yield f"the kernel overwrote its input {names:.300}, which the reference leaves alone"
    said = (f"{x.kernel:.80}: {text}" for x in plain.launches for text in (*x.doubts, *x.remarks))
    yield from dict.fromkeys(said)
