"""Paths as a report has them. It may be passed on, so it does not say where the user keeps things."""

import os
import re
from contextlib import suppress
from pathlib import Path

_BEFORE_A_LINE_NUMBER = re.compile(r"[^:\n]+(?=:\d)")


def short(file: str) -> str:
    """From the installed packages' folder or the working one, and otherwise only the name."""
    if not (path := Path(file)).is_absolute():
        return file
    if installed := re.search(r"/(?:site|dist)-packages/(.*)", file):
        return installed[1]
    with suppress(OSError, RuntimeError, ValueError):
        if Path.cwd() not in Path.home().parents:  # from there, a path would hold the user's name
            return str(path.relative_to(Path.cwd()))
    return path.name


def shortened(text: str) -> str:
    """With each place such as /a/b.py:3 made short."""

    def replaced(found: re.Match[str]) -> str:
        words = found[0]
        starts = [x.start() for x in re.finditer(r"(?<![^\s(])/", words)]
        # A path may hold spaces, so its start is found by trying.
        start = next((x for x in starts if os.path.exists(words[x:])), starts[-1] if starts else len(words))
        return words[:start] + short(words[start:])

    return _BEFORE_A_LINE_NUMBER.sub(replaced, text)
