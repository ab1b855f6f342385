"""The source of the kernels that ran, with what was measured on each line."""

import linecache
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

from zeroulp.conformance import results
from zeroulp.conformance.inspecting.paths import short
from zeroulp.conformance.inspecting.rounding import Roundings
from zeroulp.conformance.results import Listing, SourceLine
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.places import Place
from zeroulp.simulator.ptx.traffic.instrument import Accesses, Traffic

_LONGEST_GAP, _LONGEST_LINE = 12, 300
_HEAD = re.compile(r"\s*def |.*\b__(global|device)__\b")


def listings(traffic: Traffic, roundings: Roundings, named_in: str) -> Iterator[Listing]:
    """`named_in` is the text whose places are marked. PyTorch's lines that round come last."""

    def line(place: Place, text: str, counts: Array | None, has_code: bool) -> SourceLine:
        return SourceLine(
            place.line,
            text.rstrip().expandtabs(4)[:_LONGEST_LINE],
            results.Traffic(*counts.tolist()) if counts is not None and counts.any() else None,
            roundings.by_line.get(place, []) if has_code else [],
            has_code and any(x.place == place for x in roundings.unmeasured),
            has_code and bool(re.search(rf"{re.escape(str(place))}(?!\d)", named_in)),
        )

    rest = {*roundings.by_line, *(x.place for x in roundings.unmeasured)}
    for accesses in traffic.programs.values():
        counts, texts = accesses.by_line(), accesses.program.linked.module.texts
        rest -= counts.keys()
        for file, numbers in _by_file(counts).items():
            if source := texts[file].split("\n") if file in texts else _read(file):
                shown = {n: source[n - 1] for n in _with_context(numbers, source)}
            else:
                shown = _opcodes(accesses, file, roundings)
            places = {Place(file, number): text for number, text in shown.items()}
            lines = [line(x, text, counts.get(x), x in counts) for x, text in places.items()]
            if lines:
                yield Listing(accesses.kernel, short(file), accesses.launches, lines)
    for file, numbers in _by_file(sorted(rest)).items():
        lines = [line(Place(file, n), "".join(_read(file)[n - 1 : n]), None, True) for n in numbers]
        yield Listing("PyTorch's operations", short(file), 0, lines)


def _by_file(places: Collection[Place]) -> Mapping[str, list[int]]:
    found = defaultdict(list)
    for place in places:
        found[place.file].append(place.line)
    return {file: sorted(numbers) for file, numbers in found.items()}


def _read(file: str) -> list[str]:
    """A relative name is from another folder, and here it may be that of another file."""
    linecache.checkcache(file)
    return linecache.getlines(file) if os.path.isabs(file) or file in linecache.cache else []


def _with_context(numbers: Sequence[int], source: Sequence[str]) -> list[int]:
    """With short gaps, each function's head, and the rest of a statement that takes several lines."""
    shown = {n for n in numbers if 0 < n <= len(source)}
    for before, number in pairwise([-_LONGEST_GAP, *sorted(shown)]):
        above = range(number, max(number - _LONGEST_GAP, 0), -1)
        head = next((n for n in above if _HEAD.match(source[n - 1])), number)
        shown.update(range(before if number - before <= _LONGEST_GAP else head, number))
        depth, last = 0, number
        for last in range(number, min(number + _LONGEST_GAP, len(source)) + 1):
            if (depth := depth + source[last - 1].count("(") - source[last - 1].count(")")) <= 0:
                break
        shown.update(range(number, last + 1))
    return sorted(shown)


def _opcodes(accesses: Accesses, file: str, roundings: Roundings) -> dict[int, str]:
    """In place of a source that cannot be read: the instructions of the lines that have figures."""
    wanted = {accesses.places[pc] for pc in accesses.pcs}
    wanted |= {*roundings.by_line, *(x.place for x in roundings.unmeasured)}
    found: dict[int, dict[str, None]] = defaultdict(dict)
    for place, statement in zip(accesses.places, accesses.program.statements, strict=True):
        if place.file == file and place in wanted:
            found[place.line][statement.opcode] = None
    return {number: "; ".join(opcodes) for number, opcodes in sorted(found.items())}
