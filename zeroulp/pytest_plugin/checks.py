"""`zeroulp_check`: a user's kernel, live, simulated or from its recording, against a model."""

import hashlib
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from zeroulp.api import check_call, mismatch_error
from zeroulp.conformance.dumps.own_models import load_model
from zeroulp.conformance.observe.observations import NoObservation, Observation
from zeroulp.conformance.observe.user.cases import UserCase
from zeroulp.conformance.observe.user.devices import choose_device
from zeroulp.conformance.observe.user.files import FRAMEWORKS
from zeroulp.conformance.observe.user.kernels import UserKernel, host_inputs
from zeroulp.conformance.observe.user.tracing import Code
from zeroulp.conformance.results import Result, Source
from zeroulp.conformance.verdict import Measure
from zeroulp.pytest_plugin.findings import is_asked_for, note
from zeroulp.reports.text import describe, provenance
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.models.model import Model


def check(
    item: pytest.Function,
    calls: Iterator[int],
    /,
    kernel: Any,
    model: str | Model,
    *,
    arrays: str = "numpy",
    options: Mapping[str, Any] | None = None,
    sources: str | Path | Iterable[str | Path] = (),
    oracle: str = "auto",
    **arguments: Any,
) -> None:
    __tracebackhide__ = True
    path = _recording_path(item, next(calls))
    try:
        model = load_model(model)
        inputs = host_inputs(model, arguments)
        named = [sources] if isinstance(sources, str | Path) else sources
        files = {Path(name).as_posix(): (item.path.parent / name).resolve() for name in named}
        launcher = UserKernel(kernel, arrays, options or {})
        case = UserCase(launcher, model, inputs, files, item.path.resolve(), *_test_code(item))
    except InputError as error:
        raise _plain_failure(error) from None
    record = item.config.getoption("zeroulp_record")
    choice = "gpu" if record else item.config.getoption("zeroulp_device")
    source: Source = "gpu"
    try:
        device = choose_device(choice, arrays, path, record)
        source = device.source
        seen = device.observe(case)
        _require_architecture(model, arguments, seen)
        outputs = [seen.outputs[name] for name in model.all_outputs if name in seen.outputs]
        got = tuple(outputs) if outputs[1:] else outputs[0]
        measure: Measure = "always" if is_asked_for(item.config.option) else "failures"
        result, capture = check_call(got, model, oracle, arguments | inputs, measure)
    except NoObservation as missing:
        result = Result(
            "", model.name, missing.status, source, message=missing.message, causes=missing.causes
        )
        note(item, result)
        raise _plain_failure(f"{missing.status}: " + "\n".join(describe(result))) from None
    except InputError as error:
        raise _plain_failure(error) from None
    result = replace(result, device=source, origin=seen.origin, notes=seen.notes + result.notes)
    if seen.defects:
        result = replace(result, status="differs", causes=[*seen.defects, *result.causes])
    if result.status == "exact":
        return note(item, result)
    note(item, result, replace(capture, origin={"source": item.nodeid, "gpu": seen.origin.get("gpu", "")}))
    raise mismatch_error(result, [*provenance([result]), *(f"note: {text}" for text in seen.notes)])


def _test_code(item: pytest.Function) -> tuple[list[Code], list[Code]]:
    """Give the code of a test and of the fixtures that it asks for, and that of all its fixtures."""
    info = item._fixtureinfo
    fixtures = info.name2fixturedefs
    asked = list(info.argnames)
    for name in asked:
        asked += [x for fixture in fixtures.get(name, ()) for x in fixture.argnames if x not in asked]

    def code(names: Iterable[str]) -> list[Code]:
        functions = (inspect.unwrap(x.func) for name in names for x in fixtures.get(name, ()))
        return [Code.of(x.__code__) for x in functions if x.__module__.partition(".")[0] not in FRAMEWORKS]

    return [Code.of(inspect.unwrap(item.function).__code__), *code(asked)], code(fixtures)


def _plain_failure(reason: object) -> BaseException:
    """No `MismatchError`, so that a test which expects one does not pass for another reason."""
    return pytest.fail.Exception(f"zeroulp: {reason}", pytrace=False)


def _require_architecture(model: Model, arguments: Mapping[str, Any], seen: Observation) -> None:
    if "arch" in model.parameters and not arguments.get("arch") and seen.origin.get("capability") != "9.0":
        raise InputError(f"{seen.origin.get('gpu')} is no Hopper GPU; name its architecture with arch")


def _recording_path(item: pytest.Function, call: int) -> Path:
    """A file of its own for each call, so that no two workers write the same one."""
    if chosen := item.config.getoption("zeroulp_recordings"):
        module = item.nodeid.partition("::")[0].removesuffix(".py") or item.path.stem
        folder = item.config.invocation_params.dir / chosen / module
    else:
        folder = item.path.parent / "zeroulp-recordings" / item.path.stem
    name = item.getmodpath()
    words = "-".join(re.findall("[a-z0-9_]+", name.lower()))[:80]
    mark = hashlib.sha256(f"{name} {call}".encode(errors="backslashreplace")).hexdigest()[:8]
    return Path(folder, f"{words}-{mark}.safetensors")
