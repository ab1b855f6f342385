"""What `zeroulp simulate` sees of a script: its launches, and its calls of `verify`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from zeroulp.conformance.inspecting.listeners import Describe
from zeroulp.conformance.inspecting.listings import listings
from zeroulp.conformance.inspecting.of_launch import Preview, preview
from zeroulp.conformance.inspecting.simulated import simulated_result
from zeroulp.conformance.observe.simulated.session import Call, Launch
from zeroulp.conformance.results import Result, Status
from zeroulp.simulator.ptx.program import Program

_MOST_IN_FULL = 12
"""Of launches, of right calls of `verify`, and of others."""
_LEFT_OUT = f"Only the first {_MOST_IN_FULL} of its kind are shown in full."

_Key = tuple[int, tuple[int, ...], tuple[int, ...]]


class Script:
    def __init__(self, seed: int, page: Path | None) -> None:
        """Without a page, nothing runs again."""
        self._seed, self._page = seed, page
        self._keys: list[_Key] = []
        """One for each launch. Those of one compiled kernel with one grid share it."""
        self._programs: dict[int, Program] = {}
        """They are kept, so that no other gets the `id` of one."""
        self._previews: dict[_Key, Preview] = {}
        self.verified: list[Result] = []
        self.undecided: BaseException | None = None
        """The error of the last call that could not tell."""

    def preview(self, call: Call) -> None:
        self._programs[id(call.kernel.program)] = call.kernel.program
        self._keys.append(key := (id(call.kernel.program), tuple(call.grid), tuple(call.block)))
        if self._page and key not in self._previews and len(self._previews) < _MOST_IN_FULL:
            self._previews[key] = preview(call, self._seed)

    def take(self, describe: Describe, error: BaseException | None) -> str | None:
        has_room = sum(x.has_passed == (error is None) for x in self.verified) < _MOST_IN_FULL
        result = describe(has_room and bool(self._page))
        self.verified.append(result if has_room else replace(result, notes=[_LEFT_OUT]))
        if result.status == "undecided":
            self.undecided = error
        return f"report: {self._page}" if self._page else None

    def take_error(self, result: Result) -> None:
        self.verified.append(result)

    def results(self, launches: Sequence[Launch]) -> list[Result]:
        alike: dict[_Key, list[Launch]] = defaultdict(list)
        for key, launch in zip(self._keys, launches, strict=False):
            alike[key].append(launch)
        return [*self.verified, *(_result(x, self._previews.get(key)) for key, x in alike.items())]


def _status(launches: Sequence[Launch]) -> Status:
    if any(x.broken_rule for x in launches):
        return "broken"
    if any(x.error for x in launches):
        return "error"
    return "undecided" if any(x.doubts for x in launches) else "ran"


def _result(launches: Sequence[Launch], seen: Preview | None) -> Result:
    first, seen = launches[0], seen or Preview(notes=[_LEFT_OUT])
    grid, block = ("×".join(map(str, sizes)) for sizes in (first.grid, first.block))
    chosen = "".join(f", {name}={value}" for name, value in first.configuration.items())
    count = "1 launch" if len(launches) == 1 else f"{len(launches):,} launches"
    said = dict.fromkeys(text for x in launches for text in (x.error, *x.doubts, *x.remarks) if text)
    summary = [*"\n".join(said).splitlines(), f"{count}, in blocks of {block} threads{chosen}", *seen.summary]
    notes = [
        *seen.notes,
        *(["The figures are of the first launch."] if launches[1:] and seen.traffic.launches else []),
    ]
    sources = listings(seen.traffic, seen.roundings, "\n".join(said))
    return simulated_result(
        f"{first.kernel:.200}, grid {grid}", _status(launches), summary, notes, sources, seen.tensors
    )
