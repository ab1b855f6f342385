"""The simulator's wavefronts and sectors against the reports that Nsight Compute ships with its samples.

    python -m benchmarks.nsight_samples FOLDER    # the one that holds `ncu` and extras/samples

It needs no GPU: NVIDIA made those reports, on an RTX A4500. Loads and stores are compared apart.
"""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

import zeroulp
from benchmarks.nsight import COLUMNS, profiled
from zeroulp.simulator.ptx.traffic.instrument import Traffic

_MACHINE_NAMES = {"ld": r"\bLD[GS]\b", "st": r"\bST[GS]\b"}


def _cases() -> list[tuple[str, str, Any, Any, tuple[Any, ...], tuple[str, ...]]]:
    """A report, its kernel, grid, block and arguments, and the accesses to compare.

    Sobel's stores depend on an image that its report does not hold.
    """
    n, side, both = np.int32(8192), np.int32(1024), ("ld", "st")
    matrices = np.zeros((n, n), np.float32), np.zeros((n, n), np.float32), n, n
    images = np.zeros((side, side, 4), np.uint8), np.zeros((side, side, 4), np.uint8), side, side
    vectors = np.zeros(3 << 20), np.float64(1), np.zeros(3 << 20)
    return [
        ("transposeCoalesced", "transposeCoalesced", (256, 256), (32, 8), matrices, both),
        ("transposeNoBankConflicts", "transposeNoBankConflicts", (256, 256), (32, 8), matrices, both),
        ("addConstDouble", "addConstDouble", 12288, 256, (np.int32(3 << 20), *vectors), both),
        ("addConstDouble3", "addConstDouble3", 4096, 256, (np.int32(1 << 20), *vectors), both),
        ("sobelFloat", "Sobel<float>", (64, 64), (16, 16), images, ("ld",)),
        ("sobelDouble", "Sobel<double>", (64, 64), (16, 16), images, ("ld",)),
    ]


def main(folder: Path) -> int:
    print("wavefronts, ideal wavefronts, sectors, ideal sectors: the simulator's against Nsight Compute's")
    differences = 0
    for name, kernel, grid, block, arguments, kinds in _cases():
        (report,) = folder.glob(f"extras/samples/*/{name}.ncu-rep")
        (source,), (theirs,) = report.parent.glob("*.cu"), profiled(report, folder / "ncu")
        with zeroulp.simulate() as session:
            session.instrument = traffic = Traffic()
            zeroulp.cuda_kernel(source, kernel)(grid, block, arguments)
        (accesses,) = traffic.programs.values()
        for kind in kinds:
            ours = accesses.counts[[accesses.program.statements[pc].parts[0] == kind for pc in accesses.pcs]]
            rows = [x.counts for x in theirs if re.search(_MACHINE_NAMES[kind], x.text)]
            total = sum(rows, np.zeros(len(COLUMNS), np.int64))
            differences += (ours.sum(axis=0) != total).any()
            print(f"{name}, {kind}: {ours.sum(axis=0)} against {total}")
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
