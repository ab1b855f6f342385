"""The report: one HTML page that needs no other file and no network."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from zeroulp.conformance.results import Document
from zeroulp.reports import inspections, plots, text
from zeroulp.reports.templating import data_url, render


def render_page(document: Document, captures: Collection[str]) -> tuple[str, list[tuple[str, bytes]]]:
    """The page, and each of its plots with a label. `captures` are those that lie in the report's folder."""
    pictures = []
    drawn: dict[tuple[str, str], bytes] = {}  # variants of a kernel give equal outputs, and so equal plots

    def picture(data: Any, plot: Callable[[Any], bytes], *owner: str) -> str:
        key = plot.__name__, repr(data)
        if key not in drawn:
            drawn[key] = plot(data)
        pictures.append((" ".join([*owner, plot.__name__]), drawn[key]))
        return data_url(drawn[key])

    suites = defaultdict(list)
    for result in (x for x in document.results if not x.inspection):
        suite = "captures" if result.device == "capture" else result.name.partition("/")[0]
        suites[suite].append(result)
    tools = {"text": text, "plots": plots, "inspections": inspections, "picture": picture}
    return render("report.html", document=document, suites=suites, captures=captures, **tools), pictures
