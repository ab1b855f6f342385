"""Results travel on pytest's reports, from any worker on any host, to the one process that sums them up."""

from __future__ import annotations

import base64
import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pytest

if TYPE_CHECKING:
    from zeroulp.conformance.results import Result

# pytest 6, which loads this too, has no StashKey.
_NOTED = cast("pytest.StashKey[list[tuple[Result, Any]]]", object())
VERIFIES = cast("pytest.StashKey[bool]", object())
"""The test has called `verify`."""
FIXTURES = {"zeroulp_check", "zeroulp_case", "zeroulp_result"}
_COMPARED = ("exact", "differs")
_LABELS = {"recorded": "replayed", "simulated": "simulated"}


def note(item: pytest.Item, result: Result, capture: Any = None) -> None:
    item.stash.setdefault(_NOTED, []).append((result, capture))
    if result.status in _COMPARED and result.device != "capture":
        item.user_properties.append(("zeroulp_device", result.device))


def attach(item: pytest.Item, report: pytest.TestReport) -> None:
    """Move what was noted onto the report, as plain text."""
    noted = item.stash.get(_NOTED, [])
    is_ours = VERIFIES in item.stash or FIXTURES.intersection(getattr(item, "fixturenames", ()))
    if report.failed and is_ours and all(result.has_passed for result, _ in noted):
        report.zeroulp_uncompared = True  # type: ignore[attr-defined]
    if noted:
        del item.stash[_NOTED]
        from zeroulp.pytest_plugin.folder import packed

        report.zeroulp = [packed(item, *pair, report.failed) for pair in noted]  # type: ignore[attr-defined]


def report_path(config: pytest.Config, options: Namespace) -> Path:
    chosen: Path | None = options.zeroulp_report
    return config.invocation_params.dir / (chosen or config.rootpath / "zeroulp-report/pytest")


def is_asked_for(options: Namespace) -> bool:
    return bool(options.zeroulp_report or options.zeroulp_plots)


def _runs_no_tests(options: Namespace) -> bool:
    listings = "help version markers collectonly showfixtures show_fixtures_per_test setupplan cacheshow"
    return any(getattr(options, name, None) for name in listings.split())


def withdraw_report(config: pytest.Config, options: Namespace) -> None:
    """Take down the last run's verdict, so that it cannot pass for this one's."""
    if not _runs_no_tests(options) and (path := report_path(config, options)).is_dir():
        from zeroulp.reports.ownership import withdraw

        withdraw(path)


class Findings:
    def __init__(self, config: pytest.Config) -> None:
        withdraw_report(config, config.option)
        self._is_wanted = is_asked_for(config.option) and not _runs_no_tests(config.option)
        self._all_plots: bool = config.option.zeroulp_plots
        self._path = report_path(config, config.option)
        self._finished = 0
        self._uncompared: list[str] = []
        """Test files that did not load, and tests of kernels that failed without a result."""
        self._results: list[Result] = []
        self._expected: list[Result] = []
        """Not exact, in tests that did not fail. They are counted, but are no part of the report."""
        self._folder: Any = None
        self._ending: list[str] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._uncompared.append(report.nodeid)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown":
            self._finished += 1
        if vars(report).pop("zeroulp_uncompared", False):
            self._uncompared.append(report.nodeid)
        for text, capture in vars(report).pop("zeroulp", ()):
            from zeroulp.pytest_plugin.folder import unpacked

            result = unpacked(text)
            if capture and (folder := self._open()):
                result = folder.keep_packed(result, base64.b64decode(capture))
            (self._results if report.failed or result.has_passed else self._expected).append(result)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Any:
        properties = getattr(report, "user_properties", ())
        labels = [label for device, label in _LABELS.items() if ("zeroulp_device", device) in properties]
        if labels and report.when == "call" and report.passed and not hasattr(report, "wasxfail"):
            return "passed", ".", f"PASSED ({labels[0]})"
        return None

    def _open(self) -> Any:
        from zeroulp.pytest_plugin.folder import Folder
        from zeroulp.simulator.errors import InputError

        if not self._folder and not self._ending:
            try:
                self._folder = Folder(self._path, self._all_plots)
            except InputError as error:
                self._ending = [f"no report: {str(error).replace('--out', '--zeroulp-report')}"]
        return self._folder

    def pytest_sessionstart(self) -> None:
        if self._is_wanted:
            self._open()  # its junit.xml holds an error until the run ends

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not (self._results or self._is_wanted):
            return
        from zeroulp.reports.ownership import EARLIER_RESULTS

        failed = not all(result.has_passed for result in self._results)
        earlier = os.path.exists(self._path / EARLIER_RESULTS)
        if (failed or earlier or self._is_wanted) and (folder := self._open()):
            self._ending = [folder.finish(self._results, self._why_unfinished(session, exitstatus))]

    def _why_unfinished(self, session: pytest.Session, exitstatus: int) -> str:
        if self._uncompared:
            return f"{self._uncompared[0]} failed without a comparison that says why; see pytest's log"
        has_ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if has_ended and self._finished >= session.testscollected:
            return ""
        return "pytest did not run all its tests; see its log"

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        results = [x for x in self._results + self._expected if x.device != "capture" and not x.inspection]
        lines = []
        if results:
            from zeroulp.reports.text import provenance

            devices = [result.device for result in results if result.status in _COMPARED]
            live, replayed = devices.count("gpu"), devices.count("recorded")
            lines = [f"{live} cases ran live on a GPU, {replayed} were replayed from recordings"]
            if simulated := devices.count("simulated"):
                lines[0] += f", {simulated} were simulated on the CPU"
            if rest := len(results) - len(devices):
                lines[0] += f", {rest} were stale or could not run"
            lines += provenance(results)
        for line in lines + self._ending:
            terminalreporter.write_line(f"zeroulp: {line}")
