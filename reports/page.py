"""The report: one HTML page that needs no other file and no network."""

import base64
import json
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from zeroulp.reports import plots, text


def render_page(
    document: Mapping[str, Any], captures: Collection[str]
) -> tuple[str, list[tuple[str, bytes]]]:
    """The page, and each of its plots with a label. `captures` are those that lie in the report's folder."""
    pictures = []

    @cache  # variants of a kernel give equal outputs, so many of their plots are drawn only once
    def draw(plot: str, data: str) -> bytes:
        return bytes(getattr(plots, plot)(json.loads(data)))

    def picture(data: Any, plot: str, *owner: str) -> str:
        png = draw(plot, json.dumps(data))
        pictures.append((" ".join([*owner, plot]), png))
        return "data:image/png;base64," + base64.b64encode(png).decode()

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
    results = document["results"]
    suites: dict[str, list[text.Entry]] = {}
    for result in results:
        suites.setdefault(
            "captures" if result["device"] == "capture" else result["name"].partition("/")[0], []
        ).append(result)
    page = environment.get_template("report.html").render(
        verdict=text.verdict(results),
        provenance=text.provenance(results),
        notes=document["notes"],
        failed=[result for result in results if result["status"] != "exact"],
        suites=suites,
        studies=document["studies"],
        captures=captures,
    )
    return page, pictures
