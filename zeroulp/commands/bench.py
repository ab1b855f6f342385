"""`zeroulp bench`: the benchmarks."""

from dataclasses import asdict

from zeroulp.commands import Outcome, complain
from zeroulp.conformance.benchmarks import all_benchmarks, measure
from zeroulp.conformance.cases import select
from zeroulp.reports import terminal


def bench(keyword: str | None, *, quiet: bool) -> Outcome:
    benchmarks, measured = select(all_benchmarks(), keyword, "benchmark"), []
    with terminal.progress() as show:
        for done, benchmark in enumerate(benchmarks):
            show(benchmark.name, done / len(benchmarks))
            measured.append(measure(benchmark))
    ran = [m for m in measured if m.ours is not None]
    if not quiet and ran:
        rows = [("benchmark", "unit", "ours", "peer", "ratio", "mismatches", "peer and hardware")]
        for m in ran:
            peer, ratio = (f"{m.peer:.4g}", f"{m.ours / m.peer:.3g}×") if m.peer and m.ours else ("", "")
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
    return code, {"benchmarks": [asdict(m) for m in measured]}
