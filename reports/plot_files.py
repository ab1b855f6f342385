"""Which plots a report's folder gets as PNG files."""

from collections.abc import Callable, Iterator
from typing import Any

from zeroulp.conformance.results import Document


def plot_files(document: Document, all_plots: bool) -> Iterator[tuple[str, bytes]]:
    """The plots of the failures, or all of them, each with a label."""
    drawn: dict[tuple[object, str], bytes] = {}  # variants of a kernel give equal outputs, and so equal plots
    for owner, data, plot in _wanted(document, all_plots):
        if data:
            if (key := (plot, repr(data))) not in drawn:
                drawn[key] = plot(data)
            yield f"{owner} {plot.__name__}", drawn[key]


def _wanted(document: Document, all_plots: bool) -> Iterator[tuple[str, Any, Callable[[Any], bytes]]]:
    results = [result for result in document.results if all_plots or not result.has_passed]
    if not all_plots and not any(result.tensors or result.inspection for result in results):
        return
    from zeroulp.reports import plots  # matplotlib is slow to import

    for result in results:
        for compared in (x for x in result.tensors if x.map):
            yield f"{result.name} {compared.tensor}", compared.map, plots.mismatch_map
            yield f"{result.name} {compared.tensor}", compared.ulp_histogram, plots.ulp_histogram
        for stored in result.inspection.tensors if result.inspection else []:
            if stored.map and stored.map.shape != [1, 1]:
                yield f"{result.name} {stored.name}", stored.map, plots.mismatch_map
        yield result.name, result.float64_error, plots.float64_error
        yield result.name, result.error_budget, plots.error_budget
    if all_plots:
        yield "", document.studies.promotion_error, plots.promotion_error
        yield "", document.studies.split_error, plots.split_error
        yield "", document.studies.attention_error, plots.attention_error
