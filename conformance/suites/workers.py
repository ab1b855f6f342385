"""Replaying cases on all cores. Replay is mostly Python, so it takes processes.

The caller goes through the cases from the first on, while workers take them from the last back. A worker
delivers only passes. Anything else is left to the caller, which alone diagnoses, prints and saves failures.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Lock, Thread
from typing import IO

from zeroulp.conformance.diagnosis.time_limit import Patience
from zeroulp.conformance.observe.recordings import Recordings
from zeroulp.conformance.results import Result
from zeroulp.conformance.suites import all_cases
from zeroulp.conformance.suites.runner import run_case
from zeroulp.simulator.oracles import ONE_THREAD, get_oracle

_MOST_WORKERS = 7  # each takes some 300 MB, and more would mostly wait for their own start
_CASES_PER_WORKER = 50  # fewer are done before a worker has started
_START = f"""
from zeroulp.simulator.float_mode import default_mode
with default_mode():
    from {__name__} import serve
    serve()
"""


def worker_count(cases: int, threads: int) -> int:
    """The caller keeps one of the threads."""
    return min(threads - 1, cases // _CASES_PER_WORKER, _MOST_WORKERS)


class Backlog:
    """The cases, each of which goes to whoever asks first."""

    def __init__(self, names: Sequence[str]) -> None:
        self._open, self._lock = dict.fromkeys(names), Lock()
        self._taken: dict[str, Future[Result | None]] = {}

    def take_last(self) -> tuple[str, Future[Result | None]] | None:
        with self._lock:
            if not self._open:
                return None
            name, _ = self._open.popitem()
            self._taken[name] = Future()
            return name, self._taken[name]

    def passed(self, name: str) -> Result | None:
        """A worker's pass, which this waits for. With None, the caller must run the case."""
        with self._lock:
            self._open.pop(name, None)
            taken = self._taken.get(name)
        return taken.result() if taken else None


@contextmanager
def replaying(names: Sequence[str], recordings: Path, oracle: str, workers: int) -> Iterator[Backlog]:
    """Workers replay these cases until the block ends, and not a moment longer."""
    backlog = Backlog(names)
    environment = {**os.environ, **ONE_THREAD, "PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as stack:
        for _ in range(workers):
            try:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START, str(recordings), oracle],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,  # the caller meets the same error, and reports it
                    env=environment,
                )
            except OSError:  # no more processes are allowed
                break
            feeder = Thread(target=_feed, args=(process.stdin, process.stdout, backlog), daemon=True)
            stack.callback(_stop, process, feeder)
            feeder.start()
        yield backlog


def _stop(process: subprocess.Popen[bytes], feeder: Thread) -> None:
    process.kill()
    process.wait()
    if feeder.is_alive():
        feeder.join()


def _feed(requests: IO[bytes], answers: IO[bytes], backlog: Backlog) -> None:
    """Keep one worker busy. If it dies, its case goes back to the caller."""
    if hasattr(signal, "pthread_sigmask"):  # the command line lets a closed pipe end the process
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    with suppress(OSError, EOFError, pickle.UnpicklingError), requests, answers:
        pickle.load(answers)  # it is ready
        while taken := backlog.take_last():
            (name, future), result = taken, None
            try:
                _send(name, requests)
                result = pickle.load(answers)
            finally:
                future.set_result(result)


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def serve() -> None:
    """A worker's life. It ends when its caller's pipe closes."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    recordings, oracle = Recordings(Path(sys.argv[1])), get_oracle(sys.argv[2])
    cases = {case.name: case for case in all_cases()}
    _send(None, answers)
    with suppress(EOFError):
        while True:
            result = run_case(cases[pickle.load(sys.stdin.buffer)], recordings, oracle, None, Patience(0))
            _send(result if result.status == "exact" else None, answers)
