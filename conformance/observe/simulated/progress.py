"""The progress of a long launch, on standard error. A short one shows nothing."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_FIRST_SECONDS = 1.0
_SECONDS_BETWEEN_LINES = 15.0


@contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the fraction done. A terminal gets one line, and a log one now and then."""
    is_terminal, started = sys.stderr is not None and sys.stderr.isatty(), time.monotonic()
    due, width = _FIRST_SECONDS if is_terminal else _SECONDS_BETWEEN_LINES, 0

    def show(fraction: float) -> None:
        nonlocal due, width
        if (seconds := time.monotonic() - started) < due:
            return
        line = f"simulating {label:.40}: {fraction:.0%} after {seconds:.0f} s"
        if is_terminal:
            width = max(width, len(line))
            print(f"\r{line:{width}}", end="", file=sys.stderr, flush=True)
        else:
            due = seconds + _SECONDS_BETWEEN_LINES
            print(line, file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if width:
            print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)
