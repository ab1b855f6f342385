"""A report's folder. A new report replaces all of an earlier one, and nothing else."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from zeroulp.conformance.captures import Capture, capture_bytes
from zeroulp.conformance.files import make_folder, write_atomically
from zeroulp.conformance.results import Result
from zeroulp.conformance.results_file import read_results
from zeroulp.reports.attachments import Attachments
from zeroulp.reports.junit import render_junit
from zeroulp.simulator.errors import InputError

MAX_COPY_BYTES = 128 << 20
_MARKS = {
    "results.json": rb'^\{\s*"format":\s*\d+,\s*"(notes|results)"',
    "junit.xml": rb'<testsuite name="zeroulp"',
    "index.html": rb"<title>zeroulp: ",
}
"""What the start of each file holds, if a report wrote it."""


class ReportFolder:
    """`inputs` are the captures being checked. They stay, even if an earlier report saved them."""

    def __init__(self, path: Path, inputs: Iterable[Path] = ()) -> None:
        make_folder(path)
        for name, mark in _MARKS.items():
            if _is_foreign(path / name, mark):
                raise InputError(
                    f"{path / name} is not from a report, and would be lost; give --out another folder"
                )
        self._path, self._attachments = path, Attachments(path)
        self._attachments.retain(inputs)

    def keep(self, result: Result, capture: Capture, source: Path | None = None) -> Result:
        """Save a failure. `source` is a file that holds this very capture."""
        if source and (names := self._attachments.retain([source])):
            return replace(result, capture=names[0])
        if sum(x.nbytes for x in capture.tensors.values()) > MAX_COPY_BYTES:
            reason = f"it is over {MAX_COPY_BYTES >> 20} MiB, and the command reads it where it is"
        else:
            try:
                name = self._attachments.add("captures", f"failed {result.name}", capture_bytes(capture))
                return replace(result, capture=name)
            except InputError as error:  # the verdict still stands
                reason = str(error)
        return replace(result, notes=[*result.notes, f"not saved in the report's folder: {reason}"])

    def write(self, document: Mapping[str, Any]) -> Path:
        """Write results.json and all that is drawn from it. Returns the page's path."""
        saved = json.dumps(document, indent=1, allow_nan=False) + "\n"
        write_atomically(self._path / "results.json", saved)
        return self._draw(json.loads(saved))

    def redraw(self, document: Mapping[str, Any], content: bytes, source: Path) -> Path:
        """Draw results that were read from a file in `source`. Another folder gets copies of it all."""
        if source.samefile(self._path):
            self._attachments.retain(source.glob("captures/*"))
        else:
            self._attachments.copy(Attachments(source), {result["capture"] for result in document["results"]})
            write_atomically(self._path / "results.json", content)
        return self._draw(document)

    def _draw(self, document: Mapping[str, Any]) -> Path:
        from zeroulp.reports.page import render_page  # matplotlib is slow to import

        page, pictures = render_page(document, self._attachments.names)
        write_atomically(self._path / "junit.xml", render_junit(document))
        write_atomically(self._path / "index.html", page)
        for label, png in pictures:
            self._attachments.add("plots", label, png)
        self._attachments.drop_earlier()
        return self._path / "index.html"


def _is_foreign(path: Path, mark: bytes) -> bool:
    if not os.path.isfile(path):
        return os.path.exists(path)
    with suppress(OSError, InputError), path.open("rb") as file:
        if (start := file.read(512)) and not re.search(mark, start):
            read_results(path)  # another tool may have put its fields in another order
        return False
    return True
