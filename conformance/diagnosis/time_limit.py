"""The limit on a diagnosis's time.

Running out abandons a search as a whole. So a fit whose rivals were not all tried is never reported.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic

from zeroulp.conformance.environment import seconds_from
from zeroulp.conformance.results import Cause, Result
from zeroulp.simulator.errors import InputError

_VARIABLE = "ZEROULP_DIAGNOSIS_SECONDS"
_DEFAULT_SECONDS = 15.0
CUT_SHORT = Cause(
    "cut_short",
    f"the diagnosis ran out of time, which does not affect the verdict; for more, set {_VARIABLE}=inf",
    proved=False,
)


class OutOfTime(BaseException):
    """No `Exception`, so that nothing takes it for a model's refusal of a hypothesis."""


def diagnosis_seconds() -> float:
    return seconds_from(_VARIABLE, _DEFAULT_SECONDS, InputError)


@dataclass(frozen=True)
class Patience:
    """How long one failure's diagnosis may take, and who hears the verdict meanwhile."""

    seconds: float = field(default_factory=diagnosis_seconds)
    announce: Callable[[Result], None] = lambda result: None
    silent_seconds: float = 0
    """A diagnosis that ends sooner is not announced."""


class Clock:
    """Times the diagnosis of one result."""

    def __init__(self, patience: Patience, verdict: Result) -> None:
        self._patience, self._verdict, self._is_announced = patience, verdict, False
        if not patience.silent_seconds:
            self._announce()
        self._start = monotonic()

    def _announce(self) -> None:
        if not self._is_announced:
            self._is_announced = True
            self._patience.announce(self._verdict)

    @contextmanager
    def limit(self, share: float = 1) -> Iterator[None]:
        """In this block, `check_time` raises once this share of the time has gone."""

        def check() -> None:
            elapsed = monotonic() - self._start
            if elapsed >= self._patience.silent_seconds:
                self._announce()
            if elapsed >= share * self._patience.seconds:
                raise OutOfTime

        token = _CHECK.set(check)
        try:
            yield
        finally:
            _CHECK.reset(token)


_CHECK: ContextVar[Callable[[], None]] = ContextVar("check_time", default=lambda: None)


def check_time() -> None:
    """Raise `OutOfTime` if a limit is in force and has passed."""
    _CHECK.get()()
