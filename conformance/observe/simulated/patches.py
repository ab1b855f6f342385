"""Changes to other libraries that last only as long as a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute, and then put back the old one.

    If a library has wrapped ours meanwhile, its wrapper stays. So ours must do no harm after the block.
    """
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


class SharedPatches:
    """Applied when the first block opens, and undone when the last one closes, in whatever order."""

    def __init__(self, apply: Callable[[], Iterator[AbstractContextManager[Any]]]) -> None:
        self._apply, self._undo = apply, ExitStack()
        self._blocks, self._lock = 0, threading.Lock()

    @property
    def are_applied(self) -> bool:
        return self._blocks > 0

    def __enter__(self) -> None:
        with self._lock, ExitStack() as stack:
            if not self._blocks:
                for patch in self._apply():
                    stack.enter_context(patch)
                self._undo = stack.pop_all()
            self._blocks += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._undo.close()
