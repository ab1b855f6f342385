"""Runs zeroulp's cases as pytest items: a test that takes `zeroulp_result` runs once for each.

pytest loads this in every project where zeroulp is installed, so it imports nothing until a test asks.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("zeroulp")
    group.addoption(
        "--zeroulp-device",
        choices=("auto", "gpu", "recorded"),
        default="auto",
        help="as zeroulp run --device",
    )
    group.addoption("--zeroulp-recordings", type=Path, metavar="DIR", help="as zeroulp run --recordings")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "zeroulp_result" in metafunc.fixturenames:
        from zeroulp.conformance.suites import all_cases

        metafunc.parametrize("zeroulp_result", all_cases(), ids=lambda case: case.name, indirect=True)


@pytest.fixture(scope="session")
def _zeroulp_runner(pytestconfig: pytest.Config) -> Any:
    from zeroulp.conformance.runner import Runner
    from zeroulp.simulator.oracles import get_oracle

    return Runner(
        pytestconfig.getoption("zeroulp_device"), get_oracle(), pytestconfig.getoption("zeroulp_recordings")
    )


@pytest.fixture
def zeroulp_result(request: pytest.FixtureRequest, _zeroulp_runner: Any) -> dict[str, Any]:
    """A case's result, with the fields of an entry of results.json."""
    result = asdict(_zeroulp_runner.run(request.param))
    request.node.user_properties.append(("zeroulp_device", result["device"]))
    if result["status"] != "exact":
        from zeroulp.reports.text import describe

        print(*describe(result), sep="\n")
    return result


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    devices = [
        value
        for report in reports
        for name, value in getattr(report, "user_properties", ())
        if name == "zeroulp_device"
    ]
    if devices:
        live, replayed = devices.count("gpu"), devices.count("recorded")
        terminalreporter.write_line(
            f"zeroulp: {live} cases ran live on a GPU, {replayed} were replayed from recordings"
        )
