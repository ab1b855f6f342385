"""Results travel on pytest's reports, from any worker on any host, to the one process that sums them up."""

import base64
import json
import os
from pathlib import Path
from typing import Any

import pytest

_NOTED = pytest.StashKey[list[tuple[dict[str, Any], Any]]]()
_COMPARED = ("exact", "differs")


def note(item: pytest.Item, result: dict[str, Any], capture: Any = None) -> None:
    item.stash.setdefault(_NOTED, []).append((result, capture))
    if result["status"] in _COMPARED and result["device"] != "capture":
        item.user_properties.append(("zeroulp_device", result["device"]))


def attach(item: pytest.Item, report: pytest.TestReport) -> None:
    """Move what was noted onto the report, as plain text."""
    if noted := item.stash.get(_NOTED, None):
        del item.stash[_NOTED]
        from zeroulp.pytest_plugin.folder import packed

        report.zeroulp = [packed(item, *pair, report.failed) for pair in noted]  # type: ignore[attr-defined]


class Findings:
    def __init__(self, config: pytest.Config) -> None:
        self._chosen: Path | None = config.getoption("zeroulp_report")
        self._path = config.invocation_params.dir / (
            self._chosen or config.rootpath / "zeroulp-report/pytest"
        )
        self._results: list[dict[str, Any]] = []
        self._expected: list[dict[str, Any]] = []
        """Not exact, in tests that did not fail. They are counted, but are no part of the report."""
        self._folder: Any = None
        self._ending: list[str] = []

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for text, capture in vars(report).pop("zeroulp", ()):
            result = json.loads(text)
            (self._results if report.failed or result["status"] == "exact" else self._expected).append(result)
            if capture and (folder := self._open()):
                folder.keep_packed(result, base64.b64decode(capture))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Any:
        replayed = ("zeroulp_device", "recorded") in getattr(report, "user_properties", ())
        if replayed and report.when == "call" and report.passed and not hasattr(report, "wasxfail"):
            return "passed", ".", "PASSED (replayed)"
        return None

    def _open(self) -> Any:
        from zeroulp.pytest_plugin.folder import Folder
        from zeroulp.simulator.errors import InputError

        if not self._folder and not self._ending:
            try:
                self._folder = Folder(self._path)
            except InputError as error:
                self._ending = [f"no report: {str(error).replace('--out', '--zeroulp-report')}"]
        return self._folder

    def pytest_sessionfinish(self) -> None:
        failed = any(result["status"] != "exact" for result in self._results)
        earlier = os.path.exists(self._path / "results.json")  # it must not outlive its failures
        if self._results and (failed or earlier or self._chosen) and (folder := self._open()):
            self._ending = [folder.finish(self._results)]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        results = [result for result in self._results + self._expected if result["device"] != "capture"]
        lines = []
        if results:
            from zeroulp.reports.text import provenance

            devices = [result["device"] for result in results if result["status"] in _COMPARED]
            live, replayed = devices.count("gpu"), devices.count("recorded")
            lines = [f"{live} cases ran live on a GPU, {replayed} were replayed from recordings"]
            if rest := len(results) - len(devices):
                lines[0] += f", {rest} were stale or could not run"
            lines += provenance(results)
        for line in lines + self._ending:
            terminalreporter.write_line(f"zeroulp: {line}")
