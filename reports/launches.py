"""Simulated launches, in words."""

from collections.abc import Iterator, Mapping, Sequence
from math import isfinite

from zeroulp.conformance.observe.simulated.session import Launch
from zeroulp.reports.text import aligned, count, printable


def describe(launches: Sequence[Launch]) -> Iterator[str]:
    """A row for each launch. Those that differ only in their time share one."""
    alike: dict[tuple[object, ...], list[Launch]] = {}
    for x in launches:
        alike.setdefault(
            (x.kernel, x.grid, x.block, str(x.configuration), x.doubts, x.remarks, x.error), []
        ).append(x)
    header, *rows = aligned(
        [("", "kernel", "launches", "grid", "block", "seconds"), *map(_row, alike.values())]
    )
    yield header
    for row, (launch, *_) in zip(rows, alike.values(), strict=True):
        yield row
        chosen = ", ".join(f"{name}={value}" for name, value in launch.configuration.items())
        for line in (
            *([chosen] if chosen else []),
            *launch.doubts,
            *launch.remarks,
            *(launch.error or "").splitlines(),
        ):
            yield f"        {printable(line)}"
    compilers = sorted({f"{x.target} with {x.assembler}" for x in launches})
    kernels = count(len({x.kernel for x in launches}), "kernel")
    total = "1 launch" if len(launches) == 1 else f"{len(launches):,} launches"
    yield f"Simulated {total} of {kernels}, for {' and '.join(compilers)}."
    yield from notes(launches)


def _row(alike: Sequence[Launch]) -> tuple[str, ...]:
    first = alike[0]
    status = "failed" if first.error else "unsure" if first.doubts else "ran"
    grid, block = ("×".join(map(str, sizes)) for sizes in (first.grid, first.block))
    return (
        status,
        printable(first.kernel),
        f"{len(alike):,}",
        grid,
        block,
        f"{sum(x.seconds for x in alike):.2f}",
    )


def notes(launches: Sequence[Launch]) -> list[str]:
    found = ["PyTorch's own operations ran as CPU code, so their bits may not be a GPU's."]
    if any(launch.configuration for launch in launches):
        found.append("A GPU picks an autotuned kernel's configuration by time, and may pick another.")
    return found


def plain(configuration: Mapping[str, object]) -> dict[str, object]:
    """For JSON: a value such as a type of Triton's becomes its text."""
    return {
        name: x if isinstance(x, int | str | None) or (isinstance(x, float) and isfinite(x)) else str(x)
        for name, x in configuration.items()
    }
