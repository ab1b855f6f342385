"""Lines that must be seen at once, even where a test runner captures the output."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

UNCAPTURED: ContextVar[Callable[[], AbstractContextManager[object]]] = ContextVar(
    "uncaptured", default=nullcontext
)
"""Gives a block in which standard error reaches the user."""


def notify(text: str) -> None:
    with UNCAPTURED.get()():
        print(f"zeroulp: {text}", file=sys.stderr, flush=True)
