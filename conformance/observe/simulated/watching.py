"""Whether kernels were simulated during a call, in whichever session. It does not load the executor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from zeroulp.simulator.errors import KernelError


@dataclass(eq=False)
class Watch:
    finished_launches: int = 0
    broken_rule: KernelError | None = None
    """The first, even if the launcher caught it."""
    doubts: list[str] = field(default_factory=list)
    """Why the bits may not be a GPU's, each with its kernel's name."""


_watches: list[Watch] = []


@contextmanager
def watch_simulations() -> Iterator[Watch]:
    _watches.append(watch := Watch())
    try:
        yield watch
    finally:
        _watches.remove(watch)


@contextmanager
def watched_launch() -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except KernelError as error:
        for watch in _watches:
            watch.broken_rule = watch.broken_rule or error
        raise
    for watch in _watches:
        watch.finished_launches += 1


def note_doubts(kernel: str, doubts: Sequence[str]) -> None:
    for watch in _watches:
        watch.doubts += [text for doubt in doubts if (text := f"{kernel:.80}: {doubt}") not in watch.doubts]
