"""`--ignore`: the tensors, values and files that the user says have no part in the result."""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from zeroulp.conformance.dumps.tensor_names import listed


@dataclass(frozen=True)
class Ignored:
    """The names as they were typed. It remembers what each has matched."""

    names: Sequence[str] = ()
    _matches: dict[str, set[str]] = field(default_factory=dict)

    def among(self, theirs: Collection[str]) -> set[str]:
        """Those of a dump's names that are meant. A name covers all that is nested in it.

        As with --map, the end of a name will do where nothing has the whole of it.
        """
        found = set[str]()
        for name in self.names:
            whole = re.compile(rf"{re.escape(name)}([./:].*)?", re.DOTALL)
            ending = re.compile(rf"(.*[./:])?{whole.pattern}", re.DOTALL | re.IGNORECASE)
            meant = {*filter(whole.fullmatch, theirs)} or {*filter(ending.fullmatch, theirs)}
            self._matches.setdefault(name, set()).update(meant)
            found |= meant
        return found

    def covers(self, path: Path) -> bool:
        """Whether a file is meant. A folder needs a slash, or a tensor's name could hide its dumps."""
        meant = [
            name
            for name in self.names
            if ("/" in name or not os.path.isdir(path))
            and (
                os.path.realpath(name) == os.path.realpath(path)
                or path.parts[-len(Path(name).parts) :] == Path(name).parts
            )
        ]
        for name in meant:
            self._matches.setdefault(name, set()).add(str(path))
        return bool(meant)

    @property
    def notes(self) -> list[str]:
        """What has been left out so far, and the names that matched nothing."""
        left_out = sorted({match for matches in self._matches.values() for match in matches})
        notes = [f"Ignored, as asked: {listed(left_out)}"] if left_out else []
        idle = (name for name in self.names if not self._matches.get(name))
        return notes + [f"--ignore {name:.100} matches no tensor, value or file" for name in idle]


def ignore_flags(names: Iterable[str]) -> str:
    """The flags that leave out the first few of these, for a message."""
    return " ".join(f"--ignore {shlex.quote(name[:1000])}" for name in list(names)[:8])
