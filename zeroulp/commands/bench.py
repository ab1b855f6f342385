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
            measured.append(last := measure(benchmark))
            if last.ours is not None and not quiet:
                terminal.log_progress(" ".join(filter(None, _row(last))))
    ran = [m for m in measured if m.ours is not None]
    if not quiet and ran:
        header = "benchmark", "unit", "ours", "peer", "ratio", "mismatches", "peer and hardware"
        terminal.print_table([header, *map(_row, ran)])
        terminal.print_table([(f"{m.name}:", m.note) for m in ran if m.peer_name and m.note])
    for note in dict.fromkeys(m.note for m in measured if m.ours is None):
        complain(f"{', '.join(m.name for m in measured if m.note == note)}: {note}")
    if plot and any(m.roofline for m in ran):
        from zeroulp.reports.roofline import roofline  # matplotlib is slow to import

        write_atomically(plot, signed(roofline(measured), "bench"))
    elif plot:
        complain("no kernel was timed, so there is no roofline to draw")
    code = int(any(m.mismatches for m in ran)) if ran else 3
    return code, {"benchmarks": [asdict(m) for m in measured]}


def _row(m: Measurement) -> list[str]:
    peer = ratio = ""
    if m.ours and m.peer:
        speed_up = m.peer / m.ours if m.unit in ("µs", "s") else m.ours / m.peer
        peer, ratio = f"{m.peer:.4g}", f"{speed_up:.3g}×"
    against = f"{m.peer_name or m.note}; {m.hardware}"
    return [
        m.name,
        m.unit,
        f"{m.ours:.4g}",
        peer,
        ratio,
        "" if m.mismatches is None else str(m.mismatches),
        against,
    ]
