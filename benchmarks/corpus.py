"""Runs other people's Triton kernels inside `simulate()`, and compares every launch with an H100's or H200's.

It needs `pip install liger-kernel fla-core torchao`. Each case runs on ordinary and on special values.
`--record DIR` runs the cases on the GPU. With `--against DIR`, on any machine, the executor also repeats each
recorded launch: the same compiled kernel, on the same memory. Every byte of every argument's storage must
then agree. Recordings are pickles, so read only your own.

Exit codes: 0 if at least 95 % of the kernels run and none differs, 1 if not, and 3 if a case is cut short.
"""

import argparse
import lzma
import multiprocessing
import pickle
import re
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np
import torch
from corpus_cases import CASES, SUMMED_BY_ATOMICS, Inputs
from corpus_launches import Recorded, contents, watching

import zeroulp
from zeroulp.conformance.observe.simulated.triton_tuning import tuning

FLOAT_ATOMIC_SUM = re.compile(rb"\b(atom|red)\.\S*add\S*\.b?f(16|32|64)")
PACKAGES = "torch", "triton", "liger-kernel", "fla-core", "torchao"
VALUES = "ordinary", "special"


@dataclass
class Launch:
    kernel: str
    has_atomic_sums: bool
    error: str = ""
    doubts: list[str] = field(default_factory=list)
    changed_bytes: int = 0
    """By the GPU."""
    differing_bytes: dict[str, int] = field(default_factory=dict)

    @property
    def is_wrong(self):
        excused = SUMMED_BY_ATOMICS.get(self.kernel, ()) if self.has_atomic_sums else ()
        return any(name not in excused for name in self.differing_bytes)


@dataclass
class Outcome:
    name: str
    simulated: list[Launch] = field(default_factory=list)
    repeated: list[Launch] = field(default_factory=list)
    launches_alike: bool = False
    """Whether `simulate()` gave the GPU's machine code, grids, scalars and layouts."""
    error: str = ""


def prepare_process():
    warnings.simplefilter("ignore")  # doubts are in the report
    torch.set_num_threads(1)
    # This fills `torch.empty`, which could otherwise hold the answer from an earlier run.
    torch._C._set_deterministic_algorithms(True, warn_only=True)


def on_gpu(case, values):
    launches = []

    def watch(call, storages, launch):
        before = [*map(contents, storages)]
        launch()
        launches.append(Recorded(call, before, [*map(contents, storages)]))

    with tuning("first"), watching(watch):
        CASES[case](Inputs(values == "special"))
    assert launches, "it launched no Triton kernel"
    return launches


def record(folder, case):
    try:
        runs = {values: on_gpu(case, values) for values in VALUES}
    except Exception:
        return [Outcome(case, error=traceback.format_exc())]
    (folder / f"{case}.xz").write_bytes(lzma.compress(pickle.dumps(runs)))
    return [Outcome(case)]


def attempt(call, launch, session):
    """A launch that the executor refuses is noted, and its case goes on to the next."""
    result = Launch(call.kernel, bool(FLOAT_ATOMIC_SUM.search(call.files[".ptx"])))
    count = len(session.launches)
    try:
        launch()
    except (zeroulp.InputError, zeroulp.KernelError) as error:
        result.error = str(error)
    result.doubts = [doubt for x in session.launches[count:] for doubt in x.doubts]
    return result


def repeated(recorded):
    before, after = ([np.frombuffer(x, np.uint8) for x in side] for side in (recorded.before, recorded.after))
    storages = [torch.tensor(x) for x in before]
    with zeroulp.simulate() as session:
        result = attempt(recorded.call, partial(recorded.call.launch, storages), session)
    for number, (start, want, got) in enumerate(zip(before, after, storages, strict=True)):
        result.changed_bytes += np.count_nonzero(start != want)
        if count := np.count_nonzero(got.numpy() != want):
            result.differing_bytes[recorded.call.names_in(number)] = int(count)
    return result


def simulated(case, values):
    calls, launches = [], []
    with zeroulp.simulate() as session:

        def watch(call, storages, launch):
            calls.append(call)
            launches.append(attempt(call, launch, session))

        with watching(watch):
            CASES[case](Inputs(values == "special"))
    assert launches, "it launched no Triton kernel"
    return calls, launches


def run(folder, case):
    outcomes = []
    for values in VALUES:
        outcomes.append(outcome := Outcome(f"{case} ({values})"))
        try:
            calls, outcome.simulated = simulated(case, values)
            if folder:
                recorded = pickle.loads(lzma.decompress((folder / f"{case}.xz").read_bytes()))[values]
                outcome.repeated = [*map(repeated, recorded)]
                outcome.launches_alike = [x.call.outline() for x in recorded] == [x.outline() for x in calls]
        except Exception:
            outcome.error = traceback.format_exc()
    return outcomes


def report_running(outcomes):
    """Whether enough kernels run."""
    launches = [x for outcome in outcomes for x in (*outcome.simulated, *outcome.repeated)]
    refused = {x.kernel: x.error for x in launches if x.error}
    for kernel, error in refused.items():
        print(f"does not run    {kernel}: {error}")
    for kernel, doubt in sorted({(x.kernel, doubt) for x in launches for doubt in x.doubts}):
        print(f"in doubt        {kernel}: {doubt}")
    # With recordings, only the GPU's kernels count: another PyTorch's Inductor names its own otherwise.
    counted = [x for outcome in outcomes for x in outcome.repeated or outcome.simulated]
    kernels = {x.kernel for x in counted}
    for package, count in Counter(kernel.partition(".")[0] for kernel in sorted(kernels)).items():
        print(
            f"{package}: {count - sum(x.startswith(f'{package}.') for x in refused)} of {count} kernels run"
        )
    return len(refused) <= 0.05 * len(kernels)


def report_bits(outcomes):
    """Whether all agree, atomic sums of floats aside."""
    launches = [(outcome.name, x) for outcome in outcomes for x in outcome.repeated if not x.error]
    for name, x in launches:
        if x.differing_bytes:
            verdict = "differs" if x.is_wrong else "atomic sums"
            print(f"{verdict:16}{x.kernel} in {name}: {x.differing_bytes}")
    for has_sums, word in ((False, "without"), (True, "with")):
        part = [x for _, x in launches if x.has_atomic_sums == has_sums]
        print(
            f"{len({x.kernel for x in part})} kernels {word} atomic sums of floats: "
            f"{sum(not x.differing_bytes for x in part)} of {len(part)} launches are exact; "
            f"the GPU changed {sum(x.changed_bytes for x in part):,} bytes"
        )
    unlike = [outcome.name for outcome in outcomes if not outcome.launches_alike]
    for name in unlike:
        print(f"other launches  {name}")
    print(f"{len(outcomes) - len(unlike)} of {len(outcomes)} runs make the GPU's launches inside simulate()")
    return not any(x.is_wrong for _, x in launches)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases whose names match")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--record", type=Path, metavar="DIR", help="save the GPU's launches")
    modes.add_argument("--against", type=Path, metavar="DIR", help="compare with those")
    options = parser.parse_args()
    if not (cases := sorted(name for name in CASES if re.search(options.k, name))):
        parser.error(f"no case matches {options.k}")
    print(", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES), flush=True)
    if options.record:
        options.record.mkdir(parents=True, exist_ok=True)
    job, outcomes = partial(record, options.record) if options.record else partial(run, options.against), []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork"), prepare_process) as pool:
        for number, (case, done) in enumerate(zip(cases, pool.map(job, cases), strict=True), 1):
            print(f"{number}/{len(cases)} {case}", *{x.error for x in done if x.error}, file=sys.stderr)
            outcomes += done
    cut_short = [outcome for outcome in outcomes if outcome.error]
    for outcome in cut_short:
        print(f"cut short       {outcome.name}: {outcome.error.splitlines()[-1]:.200}")
    if not options.record:
        enough_run = report_running(outcomes)
        if not options.against:
            print("No bits were compared; give --against DIR.")
        if (options.against and not report_bits(outcomes)) or not enough_run:
            return 1
    return 3 if cut_short else 0


if __name__ == "__main__":
    sys.exit(main())
