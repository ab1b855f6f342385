"""Whether a page is written unasked, and where. This imports only the standard library."""

import math
import os
from pathlib import Path

_DEFAULT_SECONDS = 3.0


def is_on() -> bool:
    return os.environ.get("ZEROULP_REPORT", "").strip().lower() not in ("off", "0", "no", "false")


def default_folder() -> Path | None:
    return Path("zeroulp-report") if is_on() else None


def rounding_seconds() -> float:
    """How long the runs may take that split one case's rounding error by line."""
    text = os.environ.get("ZEROULP_REPORT_SECONDS") or str(_DEFAULT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"ZEROULP_REPORT_SECONDS is {text!r:.40}, but must be a number from 0 on")
    return seconds


def shown(page: Path) -> Path:
    """From the working folder, if it lies there."""
    return page.relative_to(Path.cwd()) if page.is_relative_to(Path.cwd()) else page
