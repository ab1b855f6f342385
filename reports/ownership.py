"""Which files of a folder are a report's, and how an earlier report is taken down before a new one begins.

This runs before anything else of a command or a test session, so it imports only the standard library.
"""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

Marks = Mapping[str, bytes]
"""A report's files, each with what its start holds if zeroulp wrote it."""

DRAWN: Marks = {"junit.xml": rb'<testsuite name="zeroulp"', "index.html": rb"<title>zeroulp: "}
REPORT: Marks = {**DRAWN, "results.json": rb'^\{\s*"format":\s*\d+,\s*"(notes|results)"'}
FAULTS: Marks = {"faults.json": rb'^\{\s*"format":\s*\d+,\s*"notes"', "faults.png": rb"IHDR\x00\x00\x07\x08"}
"""The picture is known by its width of 1,800 pixels."""
TIMELINES: Marks = {"index.html": rb"<title>The split-K semaphore"}
EARLIER_RESULTS = ".zeroulp-earlier.json"


def is_ours(path: Path, mark: bytes) -> bool:
    """Whether a report wrote this file."""
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file():
            with path.open("rb") as file:
                if re.search(mark, file.read(512)):
                    return True
            if path.suffix == ".json":  # another tool may have put its fields in another order
                stored = json.loads(path.read_bytes())
                return isinstance(stored, dict) and {"format", "notes"} <= stored.keys()
    return False


def withdraw(folder: Path, marks: Marks = REPORT) -> None:
    """Take down the verdict of an earlier run, so that it cannot pass for that of a run which never ends.

    Its results are set aside, and its captures stay. This makes no folder and raises no error: where it
    cannot write, the attempt to write the new report says so.
    """
    for name, mark in marks.items():
        if is_ours(path := Path(os.path.realpath(folder / name)), mark):
            with suppress(OSError):
                if name == "results.json":
                    shutil.move(path, folder / EARLIER_RESULTS)
                else:
                    path.unlink()
