"""Time `zeroulp run` in two checkouts, in turn: the first time, when Numba compiles, and after that.

    git worktree add ../before 1300174
    python benchmarks/first_run.py ../before .

Both run with this Python, each with empty caches of its own for Numba and for bytecode, as after a fresh
install. The quickest of the rounds counts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def timed_run(checkout: Path, scratch: Path) -> float:
    command = [sys.executable, "-m", "zeroulp", "run", "--device", "recorded", "--out", scratch / "report"]
    environment = {**os.environ, "PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": str(scratch / "numba")}
    environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    start = time.perf_counter()
    subprocess.run(command, cwd=checkout, env=environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    checkouts = options.before.resolve(), options.after.resolve()
    seconds: dict[str, tuple[list[float], list[float]]] = {"cold": ([], []), "warm": ([], [])}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            for state, times in seconds.items():
                for side, checkout in enumerate(checkouts):
                    times[side].append(timed_run(checkout, Path(scratch, str(side))))
                    print(f"{state}  {times[side][-1]:6.1f} s  {checkout}", flush=True)
    for state, times in seconds.items():
        before, after = map(min, times)
        print(f"{state}: {before:.1f} s before, {after:.1f} s after, {before / after:.2f} times as fast")


if __name__ == "__main__":
    main()
