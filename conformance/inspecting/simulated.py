"""The result of a case that was simulated, and compared with no model."""

from collections.abc import Iterable

from zeroulp.conformance.inspecting.paths import shortened
from zeroulp.conformance.results import Inspection, Listing, Result, Status, StoredTensor


def simulated_result(
    name: str,
    status: Status,
    summary: Iterable[str],
    notes: Iterable[str] = (),
    listings: Iterable[Listing] = (),
    tensors: Iterable[StoredTensor] = (),
) -> Result:
    return Result(
        shortened(name),
        None,
        status,
        "simulated",
        origin={"gpu": "a simulated H100"},
        notes=[*map(shortened, notes)],
        inspection=Inspection([*map(shortened, summary)], [*listings], [*tensors]),
    )


def in_words(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
