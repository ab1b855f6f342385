"""`zeroulp bench`: the benchmarks."""

from dataclasses import asdict
from pathlib import Path

from zeroulp.commands import Outcome, complain
from zeroulp.conformance.bench import all_benchmarks, measure
from zeroulp.conformance.bench.timing import Measurement
from zeroulp.conformance.files import require_replaceable, signed, write_atomically
from zeroulp.conformance.observe.cases import select
from zeroulp.reports import terminal


def bench(keyword: str | None, plot: Path | None, force: bool, *, quiet: bool) -> Outcome:
    if plot:
        require_replaceable(plot, "bench", force)
    benchmarks, measured = select(all_benchmarks(), keyword, "benchmark"), []
    with terminal.progress() as show:
        for done, benchmark in enumerate(benchmarks):
            show(benchmark.name, done / len(benchmarks))
            measured.append(measure(benchmark))
    ran = [m for m in measured if m.ours is not None]
    if not quiet and ran:
        rows = [("benchmark", "unit", "ours", "peer", "ratio", "mismatches", "peer and hardware")]
        for m in ran:
            peer, ratio = (f"{m.peer:.4g}", f"{_speed_up(m):.3g}×") if m.peer else ("", "")
            rows.append(
                (
                    m.name,
                    m.unit,
                    f"{m.ours:.4g}",
                    peer,
                    ratio,
                    str(m.mismatches),
                    f"{m.peer_name or m.note}; {m.hardware}",
                )
            )
        terminal.print_table(rows)
    for note in dict.fromkeys(m.note for m in measured if m.ours is None):
        complain(f"{', '.join(m.name for m in measured if m.note == note)}: {note}")
    code = 1 if any(m.mismatches for m in ran) else 0 if ran else 3
    entries = [asdict(m) for m in measured]
    if plot and any(m.roofline for m in ran):
        from zeroulp.reports.roofline import roofline  # matplotlib is slow to import

        write_atomically(plot, signed(roofline(entries), "bench"))
    elif plot:
        complain("no kernel was timed, so there is no roofline to draw")
    return code, {"benchmarks": entries}


def _speed_up(measured: Measurement) -> float:
    assert measured.ours is not None
    assert measured.peer is not None
    return measured.peer / measured.ours if measured.unit == "µs" else measured.ours / measured.peer
