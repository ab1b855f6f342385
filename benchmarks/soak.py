"""Compares every output of all our kernels with the oracle, at random shapes. It needs an H100 or H200.

python -m benchmarks.soak

Exit codes: 0 if no bit differs, 1 if any does, and 3 if it cannot run.
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks.soak_problems import KERNELS
from zeroulp.conformance.bench.timing import count_differing
from zeroulp.conformance.gpu_oracle import choose_oracle, predict_with
from zeroulp.conformance.observe.host import to_numpy
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import find_gpu, require_hopper

COLUMNS = ("problems", "outputs", "by the GPU's oracle", "differing")


class Job(NamedTuple):
    kernel: str
    build: int
    outputs: float
    seed: int


def soak(job: Job) -> Counter[str]:
    """One process takes all the problems of a build, so that builds compile side by side."""
    oracle, counts = replace(choose_oracle("gpu"), threads=1), Counter[str]()
    while counts["outputs"] < job.outputs:
        seed = job.seed, job.build, counts["problems"], *job.kernel.encode()
        trial = KERNELS[job.kernel][1][job.build](np.random.default_rng(seed))
        got, (want, form) = trial.launch(), predict_with(oracle, trial.predict)
        outputs = sum(x.size for x in want.values())
        differing = sum(count_differing(to_numpy(name, got[name]), x) for name, x in want.items())
        if differing:
            print(f"{job}, problem {counts['problems']}: {differing:,} differ; {trial.about}", flush=True)
        counts.update(dict(zip(COLUMNS, (1, outputs, outputs * (form == "gpu"), differing), strict=True)))
    return counts


def run(jobs: list[Job], processes: int) -> list[Counter[str]]:
    if processes == 1:
        return [*map(soak, jobs)]
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        return [*pool.map(soak, jobs)]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outputs", type=float, default=1e10, help="at least so many, over all kernels")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("-k", default="", metavar="TEXT", help="only kernels whose names hold this")
    options, start = parser.parse_args(arguments), time.perf_counter()
    jobs = [
        Job(kernel, build, options.outputs * share / len(builds), options.seed)
        for kernel, (share, builds) in KERNELS.items()
        for build in range(len(builds))
        if options.k in kernel
    ]
    if not jobs or not options.outputs > 0 or options.processes < 1 or options.seed < 0:
        parser.error(f"the numbers must be positive, and -k must match one of: {'; '.join(KERNELS)}")
    try:
        require_hopper(gpu := find_gpu())
        counted = run(jobs, options.processes)
    except DeviceUnavailable as error:
        print(error, file=sys.stderr)
        return 3
    except Exception:  # left alone, it would exit with 1, which means that bits differ
        traceback.print_exc()
        return 3

    totals = {job.kernel: Counter[str]() for job in jobs} | {"all": Counter[str]()}
    for job, counts in zip(jobs, counted, strict=True):
        totals[job.kernel] += counts
        totals["all"] += counts
    print(f"{'kernel':18}", *(f"{column:>20}" for column in COLUMNS))
    for kernel, counts in totals.items():
        print(f"{kernel:18}", *(f"{counts[column]:20,}" for column in COLUMNS))
    print(f"{gpu.name}, seed {options.seed}, {time.perf_counter() - start:.0f} s")
    return int(totals["all"]["differing"] > 0)


if __name__ == "__main__":
    sys.exit(main())
