"""A module for each command, with a function of the same name.

Each returns its exit code and its JSON object, and prints text unless `quiet`.
"""

import sys
from typing import Any

from zeroulp.reports.text import printable

OUT_OF_MEMORY = "out of memory; use a smaller problem, or predict chosen rows and columns"
Outcome = tuple[int, dict[str, Any]]


def complain(message: str) -> None:
    print(f"zeroulp: {printable(message)}", file=sys.stderr)
