"""A report's folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zeroulp.conformance.files import write_atomically
from zeroulp.reports.junit import render_junit
from zeroulp.reports.page import render_page


def write_report(folder: Path, document: Mapping[str, Any]) -> Path:
    """Write results.json, and junit.xml and index.html drawn from it. Returns the page's path."""
    saved = json.dumps(document, indent=1, allow_nan=False)
    write_atomically(folder / "results.json", saved + "\n")
    write_atomically(folder / "junit.xml", render_junit(json.loads(saved)))
    write_atomically(folder / "index.html", render_page(json.loads(saved)))
    return folder / "index.html"
