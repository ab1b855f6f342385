"""Who takes the calls of `verify` into a report of their own. This imports only the standard library."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from zeroulp.conformance.results import Result

Describe = Callable[[bool], "Result"]
"""Gives a call's result. With True it has the source and the pictures too, which take further runs."""


class Listener(Protocol):
    def take(self, describe: Describe, error: BaseException | None) -> str | None:
        """`error` is about to be raised. Gives a line for its message."""

    def take_error(self, result: Result) -> None:
        """Of a call that reached no verdict."""


_listeners: list[Listener] = []


def current_listener() -> Listener | None:
    return _listeners[-1] if _listeners else None


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
