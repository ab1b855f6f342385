"""Whether a page is written unasked, and where. This loads no third-party library."""

import os
from pathlib import Path

from zeroulp.conformance.environment import seconds_from

_DEFAULT_SECONDS = 3.0


def is_on() -> bool:
    return os.environ.get("ZEROULP_REPORT", "").strip().lower() not in ("off", "0", "no", "false")


def default_folder() -> Path | None:
    return Path("zeroulp-report") if is_on() else None


def rounding_seconds() -> float:
    """How long the runs may take that split one case's rounding error by line."""
    return seconds_from("ZEROULP_REPORT_SECONDS", _DEFAULT_SECONDS)


def shown(page: Path) -> Path:
    """From the working folder, if it lies there."""
    return page.relative_to(Path.cwd()) if page.is_relative_to(Path.cwd()) else page
