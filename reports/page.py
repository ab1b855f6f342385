"""The report: one HTML page that needs no other file and no network."""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection

from zeroulp.conformance.results import Document, Result
from zeroulp.reports import charts, inspections, plot_data, text
from zeroulp.reports.templating import render


def render_page(document: Document, captures: Collection[str]) -> str:
    """`captures` are those that lie in the report's folder."""
    suites = defaultdict(list)
    for result in (x for x in document.results if not x.inspection):
        suite = "captures" if result.device == "capture" else result.name.partition("/")[0]
        suites[suite].append(result)
    in_order = sorted(document.results, key=_urgency)
    script = render("filter.js") if len(in_order) > 1 else ""
    return render(
        "report.html",
        document=document,
        failed=[result for result in in_order if not result.has_passed],
        statuses=Counter(result.status for result in in_order),
        suites=suites,
        captures=captures,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        charts=charts,
        inspections=inspections,
        plot_data=plot_data,
        text=text,
    )


def _urgency(result: Result) -> tuple[bool, bool]:
    """Wrong kernels come first, so that a hundred stale cases cannot bury one. Passes come last."""
    return result.has_passed, result.status not in ("differs", "wrong", "broken")
