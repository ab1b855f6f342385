"""The report of a pytest run. Captures come as bytes, so a worker's models need not be known here."""

import base64
import os
from dataclasses import replace

import pytest

from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.dumps.capture_files import capture_bytes
from zeroulp.conformance.results import Document, Result
from zeroulp.conformance.results_file import from_json, to_json
from zeroulp.reports.folder import MAX_COPY_BYTES, ReportFolder
from zeroulp.reports.text import printable, shell_command
from zeroulp.simulator.errors import InputError


def packed(item: pytest.Item, result: Result, capture: Capture | None, failed: bool) -> list[str]:
    """The result under its test's name, as JSON, and a failure's capture in base 64."""
    result, content = replace(result, name=item.nodeid), b""
    if not result.has_passed:
        file = os.path.relpath(item.path, item.config.invocation_params.dir)
        test = f"{file}::{item.nodeid.partition('::')[2]}"
        flags = (
            ["--zeroulp-device=simulated"] if result.device == "simulated" and not result.inspection else []
        )
        result = replace(result, command=shell_command("pytest", test, *flags))
    if failed and capture and result.mismatches:
        try:
            if sum(x.nbytes for x in capture.tensors.values()) > MAX_COPY_BYTES:
                raise InputError(f"it is over {MAX_COPY_BYTES >> 20} MiB; use zeroulp.capture")
            content = capture_bytes(capture)
        except InputError as error:
            result = _not_saved(result, error)
    return [to_json(result), base64.b64encode(content).decode()]


def unpacked(text: str) -> Result:
    return from_json(text, Result)


def _not_saved(result: Result, error: InputError) -> Result:
    return replace(result, notes=[*result.notes, f"not saved in the report's folder: {error}"])


class Folder(ReportFolder):
    def keep_packed(self, result: Result, content: bytes) -> Result:
        try:
            return replace(result, capture=self.save(result.name, content))
        except InputError as error:
            return _not_saved(result, error)

    def finish(self, results: list[Result], unfinished: str) -> str:
        """Write the report. Gives a line that says where it is, or why there is none."""
        in_order = sorted(results, key=lambda result: result.name)
        try:
            return f"report: {printable(self.write(Document(results=in_order), unfinished))}"
        except Exception as error:  # the tests' verdicts still stand
            return f"no report: {printable(error)}"
