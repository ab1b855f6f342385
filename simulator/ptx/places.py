"""The line of the user's source that an instruction is blamed on."""

from collections.abc import Sequence
from typing import NamedTuple

from zeroulp.simulator.ptx.syntax import Module, Statement

_LIBRARIES = ("/triton/language/", "/include/")


class Place(NamedTuple):
    """Without a line, `file` is a description."""

    file: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


def _place_of(module: Module, statement: Statement) -> Place | None:
    """The innermost line that is not a library's."""
    source, places = statement.source, []
    while source:
        if source.line and source.file in module.files:
            places.append(Place(module.files[source.file], source.line))
        source = source.inlined_at
    own = [x for x in places if not any(part in x.file for part in _LIBRARIES)]
    return next(iter(own or places), None)


def places_of(module: Module, statements: Sequence[Statement], kernel: str) -> list[Place]:
    """A compiler gives code that it has moved no line, so that gets the line before."""
    places = list[Place]()
    for statement in statements:
        before = places[-1] if places and statement.source else None
        places.append(
            _place_of(module, statement) or before or Place(f"the PTX of {kernel:.60}", statement.line)
        )
    return places
