"""Exact tests of users' kernels, and zeroulp's own cases, as pytest items.

pytest loads this in every project where zeroulp is installed, so it imports nothing heavy until a test asks.
"""

from __future__ import annotations  # pytest 6 lacks the classes that the hooks name

import itertools
import os
import sys
import warnings
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from zeroulp.pytest_plugin import gpus
from zeroulp.pytest_plugin.findings import FIXTURES, Findings, attach, note, withdraw_report
from zeroulp.pytest_plugin.stand_in import replace_cupy
from zeroulp.pytest_plugin.verify_calls import VerifyCalls
from zeroulp.reports.notices import UNCAPTURED

_IS_SUPPORTED = hasattr(pytest, "StashKey")  # from pytest 7 on
_VERIFY_CALLS = "zeroulp-verify-calls"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("zeroulp").addoption
    add(
        "--zeroulp-device",
        choices=("auto", "gpu", "recorded", "simulated"),
        default="auto",
        help="auto runs kernels live where it can, and else replays them; simulated runs them on the CPU",
    )
    add("--zeroulp-record", action="store_true", help="run zeroulp_check's kernels live, and record them")
    add("--zeroulp-recordings", type=Path, metavar="DIR", help="keep recordings here")
    add("--zeroulp-report", type=Path, metavar="DIR", help="write the report here, even if nothing fails")
    add("--zeroulp-plots", action="store_true", help="write the report, with every plot as a PNG file")
    add(
        "--zeroulp-gpus",
        choices=("auto", "spread", "shared"),
        default="auto",
        help="give each xdist worker one GPU: if a test uses zeroulp, from the start, or never",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.zeroulp_gpus == "spread":
        gpus.take_own_gpu()
    if early_config.known_args_namespace.zeroulp_device == "simulated":
        replace_cupy(early_config)
    if early_config.known_args_namespace.zeroulp_record:
        _start_tracing(early_config)
    if _IS_SUPPORTED and "PYTEST_XDIST_WORKER" not in os.environ:
        withdraw_report(early_config, early_config.known_args_namespace)  # a conftest.py may end the run


def _start_tracing(config: pytest.Config) -> None:
    from zeroulp.conformance.observe.user.tracing import TRACER

    TRACER.start()
    config.add_cleanup(TRACER.stop)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "zeroulp_cases(model, formats, scaling, multiple_of, where): the hard cases for zeroulp_case",
    )
    device = config.getoption("zeroulp_device")
    if config.getoption("zeroulp_record") and device in ("recorded", "simulated"):
        raise pytest.UsageError(f"--zeroulp-record needs a live run; leave out --zeroulp-device={device}")
    if device == "simulated":
        _require_simulation()
        replace_cupy(config)  # for a conftest.py that names the plugin
    if config.getoption("zeroulp_record"):
        _start_tracing(config)  # for a conftest.py that names the plugin, and so loads it late
    if capture := config.pluginmanager.get_plugin("capturemanager"):
        config.add_cleanup(partial(UNCAPTURED.reset, UNCAPTURED.set(capture.global_and_fixture_disabled)))
    if _IS_SUPPORTED:
        config.pluginmanager.register(VerifyCalls(config), _VERIFY_CALLS)
    if _IS_SUPPORTED and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Findings(config))


def _require_simulation() -> None:
    """One message, instead of a failure for each test."""
    with _default_mode():
        from zeroulp.conformance.observe.simulated.compiling import compiler
        from zeroulp.simulator.errors import ToolUnavailable

    try:
        compiler()
    except ToolUnavailable as error:
        raise pytest.UsageError(f"zeroulp: {error}") from None


def _default_mode() -> Any:
    """The floating-point mode in which our modules must be imported."""
    from zeroulp.simulator.float_mode import default_mode

    return default_mode()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "zeroulp_result" in metafunc.fixturenames:
        with _default_mode():
            from zeroulp.conformance.suites import all_cases

            listed = all_cases()
        metafunc.parametrize("zeroulp_result", listed, ids=lambda case: case.name, indirect=True)
    if mark := metafunc.definition.get_closest_marker("zeroulp_cases"):
        with _default_mode():
            from zeroulp.conformance.suites.hard_cases import hard_cases
            from zeroulp.simulator.errors import InputError

        try:
            cases = hard_cases(*mark.args, **mark.kwargs)
        except (InputError, TypeError) as error:
            problem = f"{metafunc.definition.name}: zeroulp_cases: {error}"
            raise pytest.Collector.CollectError(problem) from None
        if "zeroulp_case" in metafunc.fixturenames:
            metafunc.parametrize("zeroulp_case", cases.values(), ids=list(cases), indirect=True)


def pytest_runtest_logstart(nodeid: str) -> None:
    if tracing := sys.modules.get("zeroulp.conformance.observe.user.tracing"):
        tracing.TRACER.test = nodeid


def pytest_collection_finish(session: pytest.Session) -> None:
    asked = any(FIXTURES.intersection(getattr(item, "fixturenames", ())) for item in session.items)
    if asked and session.config.getoption("zeroulp_gpus") == "auto" and not gpus.take_own_gpu():
        text = "CUDA started while tests were collected, so workers share a GPU; pass --zeroulp-gpus=spread"
        warning = warnings.WarningMessage(
            pytest.PytestWarning(f"zeroulp: {text}"), pytest.PytestWarning, __file__, 0
        )
        # Past the filters: one that makes it an error would end the run from inside this hook.
        session.config.hook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": warning, "when": "collect", "nodeid": "", "location": None}
        )


def _require_recent_pytest() -> None:
    if not _IS_SUPPORTED:
        pytest.fail(f"zeroulp needs pytest 7 or later, not {pytest.__version__}; upgrade it", pytrace=False)


@pytest.fixture
def zeroulp_case(request: pytest.FixtureRequest) -> dict[str, Any]:
    """A hard case, as keyword arguments for its model. The mark `zeroulp_cases` says which."""
    if not hasattr(request, "param"):
        pytest.fail('zeroulp_case needs a mark such as @pytest.mark.zeroulp_cases("gemm")', pytrace=False)
    return {name: x.copy() if hasattr(x, "copy") else x for name, x in request.param.items()}


@pytest.fixture
def zeroulp_check(request: pytest.FixtureRequest) -> Callable[..., None]:
    """zeroulp_check(kernel, model, **arguments) runs, replays or simulates a kernel, which must be exact."""
    _require_recent_pytest()
    with _default_mode():
        from zeroulp.pytest_plugin.checks import check

    return partial(check, request.node, itertools.count(1))


@pytest.fixture(scope="session")
def _zeroulp_devices(pytestconfig: pytest.Config) -> Any:
    _require_recent_pytest()
    with _default_mode():
        from zeroulp.conformance.observe.devices import DeviceChoice

    return DeviceChoice(
        pytestconfig.getoption("zeroulp_device"), pytestconfig.getoption("zeroulp_recordings")
    )


@pytest.fixture
def zeroulp_result(request: pytest.FixtureRequest, _zeroulp_devices: Any) -> dict[str, Any]:
    """A case's result, with the fields of an entry of results.json."""
    with _default_mode():
        from zeroulp.api import patience_of_a_call
        from zeroulp.conformance.gpu_oracle import choose_oracle
        from zeroulp.conformance.results import as_dict
        from zeroulp.conformance.suites.runner import run_case
        from zeroulp.reports.text import describe

    case, captures = request.param, []

    def keep(result: Any, capture: Any) -> Any:
        captures.append(capture)
        return result

    result = run_case(case, _zeroulp_devices.for_case(case), choose_oracle(), keep, patience_of_a_call())
    note(request.node, result, *captures)
    if result.status != "exact":
        print(*describe(result), sep="\n")
    return as_dict(result)


@pytest.hookimpl(hookwrapper=True)  # the older form, since other projects' pytest may be old
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if not _IS_SUPPORTED:
        return
    error: Any = call.excinfo and call.excinfo.value
    mismatch: Any = getattr(sys.modules.get("zeroulp.api"), "MismatchError", ())
    if isinstance(error, mismatch) and error._found:  # from assert_exact
        note(item, *error._found)
    calls: Any = item.config.pluginmanager.get_plugin(_VERIFY_CALLS)
    if report.failed and error is not None:
        calls.note_failures(item, error)
    if call.when != "setup" or not report.passed:
        attach(item, report)
