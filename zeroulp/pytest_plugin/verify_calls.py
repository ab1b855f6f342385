"""A test's calls of `verify`. A failure is described only once it has failed the test."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import pytest

from zeroulp.conformance.inspecting.listeners import Describe, listening
from zeroulp.conformance.inspecting.settings import is_on, shown
from zeroulp.pytest_plugin.findings import VERIFIES, is_asked_for, note, report_path


class VerifyCalls:
    def __init__(self, config: pytest.Config) -> None:
        self._is_asked_for = is_asked_for(config.option)
        self._page = report_path(config, config.option) / "index.html"
        self._item: pytest.Item | None = None
        self._failures: WeakKeyDictionary[BaseException, Describe] = WeakKeyDictionary()
        stack = ExitStack()
        stack.enter_context(listening(self))
        config.add_cleanup(stack.close)

    def take(self, describe: Describe, error: BaseException | None) -> str | None:
        if not self._item or not (self._is_asked_for or is_on()):
            return None
        self._item.stash[VERIFIES] = True
        if error is None:
            note(self._item, describe(False))
            return None
        self._failures[error] = describe
        return f"report: {shown(self._page)}, if this fails the test"

    def take_error(self, result: object) -> None:
        """If it fails the test, the report says that the run is unfinished."""
        if self._item:
            self._item.stash[VERIFIES] = True

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._item = item
        yield
        self._item = None
        self._failures.clear()

    def note_failures(self, item: pytest.Item, raised: BaseException) -> None:
        """Those that led to the error with which a test failed."""
        for error in _with_causes(raised, set()):
            for failure, describe in [*self._failures.items()]:
                if failure is error:
                    note(item, describe(True))


def _with_causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        grouped = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for other in (error.__cause__, error.__context__, *grouped):
            yield from _with_causes(other, seen)
