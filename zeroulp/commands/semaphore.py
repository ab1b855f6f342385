"""`zeroulp semaphore`: check the split-K protocol, and show how each fault breaks it."""

from functools import partial
from pathlib import Path
from typing import Any

from zeroulp.commands import Outcome
from zeroulp.conformance.files import make_folder, require_replaceable, signed, write_atomically
from zeroulp.reports import terminal, timeline
from zeroulp.reports.folder import claim
from zeroulp.reports.ownership import TIMELINES
from zeroulp.reports.text import count, printable
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.semaphore.interleavings import explore, is_small, sample, to_timeline
from zeroulp.simulator.semaphore.protocol import FAULTS, Protocol, with_fault

_MOST_BLOCKS_RUN = 250_000
_RIGHT = "Split s acquires the lock at s, adds the buffer, and releases s+1; the last split stores 0."


def semaphore(
    splits: int,
    tiles: int,
    resident: int | None,
    fault: str | None,
    runs: int,
    seed: int,
    out: Path | None,
    force: bool,
    *,
    quiet: bool,
) -> Outcome:
    """Without `fault`, the sizes apply to the right protocol, and each fault runs on its smallest problem."""
    plans = _plan(splits, tiles, resident, fault)
    most_runs = _MOST_BLOCKS_RUN // (splits * tiles)
    if not 1 <= runs <= most_runs:
        raise InputError(
            f"runs is {runs}, which is out of range for a grid of this size; give 1 to {most_runs}"
        )
    if seed < 0:
        raise InputError(f"seed is {seed}, which is negative; give 0 or more")
    if out:
        make_folder(out)
        for protocols in plans:
            require_replaceable(out / f"{_name(protocols[0])}.png", "semaphore", force)
        if not force:
            claim(out, TIMELINES)
    searches = []
    for protocols in plans:
        searches.append(_search(protocols, runs, seed))
        if not quiet:
            _print(searches[-1])
    passed, verdict = all(search["as_expected"] for search in searches), _verdict(searches)
    if not quiet:
        print(verdict)
    if out:
        _write(out, verdict, searches)
        if not quiet:
            print(f"Report: {printable(out / 'index.html')}")
    return 0 if passed else 1, {"passed": passed, "verdict": verdict, "searches": searches}


def _plan(splits: int, tiles: int, resident: int | None, fault: str | None) -> list[list[Protocol]]:
    """For each search, its protocols, which differ only in the resident limit."""
    if fault is not None:
        return [[with_fault(fault, splits, tiles, resident)]]
    right = [Protocol(splits, tiles, 1 if resident is None else resident)]
    if resident is None:
        right += [Protocol(splits, tiles, limit) for limit in range(2, splits * tiles + 1)]
    return [right, *([with_fault(name, least.splits, least.tiles)] for name, least in FAULTS.items())]


def _name(protocol: Protocol) -> str:
    return protocol.fault or "protocol"


def _search(protocols: list[Protocol], runs: int, seed: int) -> dict[str, Any]:
    first = protocols[0]
    name, exhaustive = _name(first), is_small(first.splits, first.tiles)
    if exhaustive:
        found = [explore(protocol) for protocol in protocols]
    else:
        with terminal.progress() as show:
            found = [sample(protocols, runs, seed, partial(show, name))]
    failed = [search.counterexample for search in found if search.counterexample]
    return {
        "name": name,
        "summary": FAULTS[first.fault].summary if first.fault else _RIGHT,
        "splits": first.splits,
        "tiles": first.tiles,
        "resident": [first.resident, protocols[-1].resident],
        "order": first.order,
        "launches": first.launches,
        "exhaustive": exhaustive,
        "states": sum(search.states or 0 for search in found) if exhaustive else None,
        "runs": found[0].runs,
        "seed": None if exhaustive else seed,
        "as_expected": bool(failed) == (first.fault is not None),
        "counterexample": to_timeline(min(failed, key=lambda c: len(c.steps))) if failed else None,
    }


def _verdict(searches: list[dict[str, Any]]) -> str:
    first, *faults = searches
    name, method = first["name"], "exhaustive" if first["exhaustive"] else "random"
    if faults:
        holds = "holds" if first["exhaustive"] else "held"
        caught = f"{sum(search['as_expected'] for search in faults)} of {len(faults)} faults are caught"
        return f"The protocol {holds if first['as_expected'] else 'FAILS'} ({method} search), and {caught}."
    if first["as_expected"]:
        return f"The fault {name} is caught ({method} search)."
    least = f"{count(FAULTS[name].splits, 'split')} of {count(FAULTS[name].tiles, 'tile')}"
    return f"The fault {name} is not caught here ({method} search). It shows with {least} and no --resident."


def _print(search: dict[str, Any]) -> None:
    summary, *lines = timeline.describe(search)
    if search["counterexample"]:
        lines += [f"  {line}" for line in timeline.render_text(search["counterexample"])]
    print(f"{search['name']}: {summary}", *(f"  {line}" for line in lines), "", sep="\n")


def _write(out: Path, verdict: str, searches: list[dict[str, Any]]) -> None:
    pictures = {}
    for search in searches:
        if search["counterexample"]:
            name = search["name"]
            pictures[name] = timeline.render_picture(search["counterexample"], f"{name}: {search['summary']}")
            write_atomically(out / f"{name}.png", signed(pictures[name], "semaphore"))
    write_atomically(out / "index.html", timeline.render_page(verdict, searches, pictures))
