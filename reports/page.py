"""The report: one HTML page that needs no other file and no network."""

import base64
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jinja2

from zeroulp.conformance.results import Document
from zeroulp.reports import plots, text


def render_page(document: Document, captures: Collection[str]) -> tuple[str, list[tuple[str, bytes]]]:
    """The page, and each of its plots with a label. `captures` are those that lie in the report's folder."""
    pictures = []
    drawn: dict[tuple[str, str], bytes] = {}  # variants of a kernel give equal outputs, and so equal plots

    def picture(data: Any, plot: Callable[[Any], bytes], *owner: str) -> str:
        key = plot.__name__, repr(data)
        if key not in drawn:
            drawn[key] = plot(data)
        pictures.append((" ".join([*owner, plot.__name__]), drawn[key]))
        return "data:image/png;base64," + base64.b64encode(drawn[key]).decode()

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "picture": picture,
        "count": text.count,
        "findings": text.findings,
        "special_values": text.special_values,
    }
    results = document.results
    suites = defaultdict(list)
    for result in results:
        suite = "captures" if result.device == "capture" else result.name.partition("/")[0]
        suites[suite].append(result)
    page = environment.get_template("report.html").render(
        verdict=text.verdict(results),
        provenance=text.provenance(results),
        notes=document.notes,
        failed=[result for result in results if result.status != "exact"],
        suites=suites,
        studies=document.studies,
        captures=captures,
        plots=plots,
    )
    return page, pictures
