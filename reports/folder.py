"""A report's folder. A new report replaces an earlier one, but none of its captures and no file of a user."""

import json
import os
from dataclasses import replace
from pathlib import Path

from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.dumps.capture_files import capture_bytes
from zeroulp.conformance.files import make_folder, write_atomically
from zeroulp.conformance.results import Document, Result
from zeroulp.conformance.results_file import from_json, to_json
from zeroulp.reports.attachments import LIST_NAME, add_capture, ignore_in_git, is_attachment, replace_plots
from zeroulp.reports.junit import render_junit
from zeroulp.reports.ownership import DRAWN, EARLIER_RESULTS, FAULTS, REPORT, Marks, is_ours, withdraw
from zeroulp.reports.plot_files import plot_files
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode

MAX_COPY_BYTES = 128 << 20
_FILES = [*REPORT, *FAULTS, LIST_NAME, EARLIER_RESULTS]
_FOLDERS = ["captures", "plots", "pytest", "repeat", "verify"]


def claim(path: Path, marks: Marks) -> None:
    """Make the folder ready for these files: take down earlier ones, and refuse to overwrite a user's."""
    withdraw(path, marks)
    _prepare(path, marks)


def _prepare(path: Path, marks: Marks) -> None:
    make_folder(path)
    for name, mark in marks.items():
        file = path / name
        is_empty = os.path.isfile(file) and not os.path.getsize(file)
        if os.path.exists(file) and not is_empty and not is_ours(file, mark):
            raise InputError(
                f"{file} is not from such a report, and would be lost; give --out another folder"
            )
    # Among a user's files, a .gitignore is the user's to write. The folder of captures has its own.
    if {file.name for file in path.glob("*")} <= {*_FILES, *_FOLDERS}:
        plots_are_ours = (path / LIST_NAME).exists() or not (path / "plots").exists()
        patterns = [*_FILES, "captures/failed-*.safetensors", *(["plots/*.png"] if plots_are_ours else [])]
        ignore_in_git(path, [f"/{pattern}" for pattern in patterns])


def _unfinished(reason: str) -> Result:
    return Result("the whole run", None, "not run", "capture", message=reason)


class ReportFolder:
    """A report that has begun. The earlier one is gone, and junit.xml holds an error until `write`.

    Only failures get PNG files, unless `all_plots` asks for the rest.
    """

    def __init__(self, path: Path, all_plots: bool = False) -> None:
        claim(path, REPORT)
        self._path, self._all_plots = path, all_plots
        begun = Document(results=[_unfinished("the run did not finish, so there is no verdict; see its log")])
        write_atomically(path / "junit.xml", render_junit(begun))

    def keep(self, result: Result, capture: Capture, source: Path | None = None) -> Result:
        """Save a failure. `source` is a file that holds this very capture."""
        if source and is_attachment(source) and self._path.samefile(source.absolute().parent.parent):
            return replace(result, capture=f"captures/{source.name}")
        if sum(x.nbytes for x in capture.tensors.values()) > MAX_COPY_BYTES:
            reason = f"it is over {MAX_COPY_BYTES >> 20} MiB, and the command reads it where it is"
        else:
            try:
                return replace(result, capture=self.save(result.name, capture_bytes(capture)))
            except InputError as error:  # the verdict still stands
                reason = str(error)
        return replace(result, notes=[*result.notes, f"not saved in the report's folder: {reason}"])

    def save(self, name: str, capture: bytes) -> str:
        """Save the bytes of a failed case's capture. Gives their place, relative to the folder."""
        return add_capture(self._path, name, capture)

    @in_default_mode
    def write(self, document: Document, unfinished: str = "") -> Path:
        """Write results.json and all that is drawn from it. Returns the page's path.

        `unfinished` says why the results are only a part of the run. Then, or with none, it is no pass.
        """
        if unfinished or not document.results:
            rest = _unfinished(unfinished or "nothing was compared")
            document = replace(document, results=[*document.results, rest])
        saved = to_json(document)
        write_atomically(self._path / "results.json", saved)
        (self._path / EARLIER_RESULTS).unlink(missing_ok=True)
        return _draw(self._path, from_json(saved, Document), self._all_plots)

    def copy(self, document: Document, content: bytes, source: Path) -> Path:
        """Write the report of results that were read in `source`, with copies of their captures."""
        results = [self._copy_capture(result, source) for result in document.results]
        if results != document.results:  # the file is edited, so that the fields of later releases stay
            stored = json.loads(content)
            for result, entry in zip(results, stored["results"], strict=True):
                entry["capture"] = result.capture
            content = json.dumps(stored, indent=1).encode()
        write_atomically(self._path / "results.json", content)
        return _draw(self._path, replace(document, results=results), self._all_plots)

    def _copy_capture(self, result: Result, source: Path) -> Result:
        if not is_attachment(file := source / result.capture):
            return result
        return replace(result, capture=self.save(file.name.removeprefix("failed-"), file.read_bytes()))


def redraw(path: Path, document: Document, all_plots: bool = False) -> Path:
    """Draw results that lie in this folder again. Returns the page's path."""
    _prepare(path, REPORT)
    withdraw(path, DRAWN)
    return _draw(path, document, all_plots)


def _draw(path: Path, document: Document, all_plots: bool) -> Path:
    from zeroulp.reports.page import render_page  # most checks write no page, and Jinja is slow to import

    saved = {result.capture for result in document.results if is_attachment(path / result.capture)}
    page = render_page(document, saved)
    replace_plots(path, plot_files(document, all_plots))
    write_atomically(path / "index.html", page)
    write_atomically(path / "junit.xml", render_junit(document))
    return path / "index.html"
