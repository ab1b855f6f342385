"""Checks PyTorch and Triton against the oracle at random shapes of LLMs. It needs an H100 or H200.

Exit codes: 0 if at least 90 % of each sweep's shapes are exact, 1 if not, and 3 if it cannot run.
"""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from random import Random

from zeroulp.conformance.observe.libraries.shapes import SWEEPS
from zeroulp.conformance.observe.libraries.sweep import Verdict, check_shape
from zeroulp.conformance.observe.libraries.watching import origin
from zeroulp.device.errors import DeviceUnavailable


def summarise(verdicts: list[Verdict]) -> bool:
    exact = [verdict for verdict in verdicts if verdict.status == "exact"]
    whole = sum(verdict.compared == verdict.elements for verdict in exact)
    compared, elements = sum(v.compared for v in verdicts), sum(v.elements for v in verdicts)
    print(
        f"{verdicts[0].sweep}: {len(exact)} of {len(verdicts)} exact, {whole} of them compared whole; "
        f"{compared:,} of {elements:,} outputs compared"
    )
    for verdict in verdicts:
        if verdict.status != "exact":
            print(f"  {verdict.call}\n    {verdict.message}")
    return 10 * len(exact) >= 9 * len(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", help=f"any of {', '.join(SWEEPS)}; by default all")
    parser.add_argument("--shapes", type=int, default=100, help="in each sweep")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--gmac", type=float, default=2, help="billions of multiply-adds to check a shape with"
    )
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--log", type=Path, default=os.devnull, help="gets a line of JSON for each shape")
    options = parser.parse_args()
    sweeps = list(dict.fromkeys(options.sweeps or SWEEPS))
    if not set(sweeps) <= set(SWEEPS):
        parser.error(f"the sweeps are {', '.join(SWEEPS)}")
    if min(options.shapes, options.processes) < 1 or not 0 < options.gmac <= 1e6:
        parser.error("--shapes and --processes must be at least 1, and --gmac above 0 and at most a million")
    try:
        for text in {", ".join(origin(SWEEPS[sweep](Random())).values()) for sweep in sweeps}:
            print(text)
    except DeviceUnavailable as error:
        print(error, file=sys.stderr)
        return 3

    threads = str(max((os.cpu_count() or 1) // options.processes, 1))
    os.environ.update(ZEROULP_THREADS=threads, OMP_NUM_THREADS=threads, OPENBLAS_NUM_THREADS=threads)
    work = [(sweep, index) for index in range(options.shapes) for sweep in sweeps]
    check, verdicts = partial(check_shape, seed=options.seed, budget=options.gmac * 1e9), []
    pool = ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"))
    with pool, options.log.open("w") as log:
        for verdict in pool.map(check, *zip(*work, strict=True)):
            print(json.dumps(asdict(verdict)), file=log, flush=True)
            verdicts.append(verdict)
    passed = [summarise([verdict for verdict in verdicts if verdict.sweep == sweep]) for sweep in sweeps]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
