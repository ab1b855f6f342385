"""The report: one HTML page that needs no other file and no network."""

import base64
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from zeroulp.reports import plots, text


@cache
def _picture(plot: str, data: str) -> str:
    """Variants of a kernel give equal outputs, so many of their pictures are drawn only once."""
    return "data:image/png;base64," + base64.b64encode(getattr(plots, plot)(json.loads(data))).decode()


def render_page(document: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "picture": lambda data, plot: _picture(plot, json.dumps(data)),
        "count": text.count,
    }
    results = document["results"]
    suites: dict[str, list[text.Entry]] = {}
    for result in results:
        suites.setdefault(
            "captures" if result["device"] == "capture" else result["name"].partition("/")[0], []
        ).append(result)
    return environment.get_template("report.html").render(
        verdict=text.verdict(results),
        provenance=text.provenance(results),
        notes=document["notes"],
        failed=[result for result in results if result["status"] != "exact"],
        suites=suites,
        studies=document.get("studies", {}),
    )
