"""The limit on a diagnosis's time. The clock here ticks once for each look, whatever the machine's speed."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance import verdict
from zeroulp.conformance.diagnosis import time_limit
from zeroulp.conformance.observe.recordings import Recordings

pytest_plugins = ["pytester"]
VARIABLE = "ZEROULP_DIAGNOSIS_SECONDS"


@pytest.fixture
def ticks(monkeypatch):
    counter = itertools.count()
    monkeypatch.setattr(time_limit, "monotonic", lambda: next(counter))
    return counter


@pytest.fixture
def inputs():
    a, b = np.random.default_rng(0).standard_normal((2, 16, 64)).astype(np.float16)
    return {"a": a, "b": b}


def failure(got, inputs):
    with pytest.raises(zeroulp.MismatchError) as caught:
        zeroulp.assert_exact(got, "gemm", **inputs)
    return caught.value


@pytest.mark.parametrize("is_disputed", [False, True])
def test_less_time_changes_no_verdict_and_proves_nothing_new(monkeypatch, ticks, inputs, is_disputed):
    got = zeroulp.predict("gemm", **inputs)
    if is_disputed:  # too few outputs for a proof
        got[0, 0] *= 2
    else:
        got = zeroulp.predict("gemm", **{name: x[:, :48] for name, x in inputs.items()})
    full, needed = failure(got, inputs).result, next(ticks)
    assert any(cause["proved"] for cause in full["causes"]) != is_disputed
    for limit in (0, needed // 2, needed - 3):
        monkeypatch.setenv(VARIABLE, str(limit))
        error = failure(got, inputs)
        assert all(error.result[key] == full[key] for key in ("status", "mismatches", "first", "place"))
        assert error.result["causes"][0]["kind"] == "cut_short"
        assert not any(cause["proved"] for cause in error.result["causes"])
        assert f"{VARIABLE}=inf" in str(error)
    monkeypatch.setenv(VARIABLE, str(needed))
    assert failure(got, inputs).result == full


def test_a_pass_needs_no_time(monkeypatch, inputs):
    monkeypatch.setenv(VARIABLE, "0")
    zeroulp.assert_exact(zeroulp.predict("gemm", **inputs), "gemm", **inputs)


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_bad_limit_is_refused(cli, monkeypatch, text):
    monkeypatch.setenv(VARIABLE, text)
    done = cli("run", "--device", "recorded", "-k", "swizzle32")
    assert (done.code, VARIABLE in done.err) == (2, True)


@pytest.fixture
def marked_diagnosis(monkeypatch):
    def with_rounding(*arguments, real=verdict.with_rounding):
        print("DIAGNOSIS")
        return real(*arguments)

    monkeypatch.setattr(verdict, "with_rounding", with_rounding)
    monkeypatch.setenv(VARIABLE, "0")


@pytest.mark.usefixtures("marked_diagnosis")
def test_check_prints_the_verdict_first_and_once(cli, inputs):
    zeroulp.capture("x.safetensors", "gemm", **inputs, out=-zeroulp.predict("gemm", **inputs))
    done = cli("check", "x.safetensors")
    before, _, after = done.out.partition("DIAGNOSIS")
    assert before.split()[:6] == ["differs", "x.safetensors", "256", "of", "256", "elements"]
    assert (done.code, "differ from" in after, "ran out of time" in after) == (1, False, True)


@pytest.mark.usefixtures("marked_diagnosis")
def test_run_prints_the_verdict_first(cli, monkeypatch):
    def observe(self, case, real=Recordings.observe):
        seen = real(self, case)
        return replace(seen, outputs={name: x[::-1].copy() for name, x in seen.outputs.items()})

    monkeypatch.setattr(Recordings, "observe", observe)
    done = cli("run", "--device", "recorded", "-k", "layouts/swizzle32")
    before, _, after = done.out.partition("DIAGNOSIS")
    assert before.split()[:2] == ["differs", "layouts/swizzle32"]
    assert (done.code, "ran out of time" in after, "layouts: 1 differs" in after) == (1, True, True)


def test_python_gives_the_verdict_early_only_if_the_diagnosis_is_slow(monkeypatch, ticks, inputs):
    notices = []
    monkeypatch.setattr("zeroulp.api.notify", notices.append)
    monkeypatch.setenv(VARIABLE, "20")
    for silent, lines in ((30, 0), (10, 1)):
        monkeypatch.setattr("zeroulp.api._SILENT_SECONDS", silent)
        failure(-zeroulp.predict("gemm", **inputs), inputs)
        assert sum(text.startswith("256 of 256 elements differ from gemm") for text in notices) == lines


def test_pytest_does_not_capture_that_line(pytester):
    pytester.makepyfile("from zeroulp.reports.notices import notify\ndef test_it(): notify('at once')")
    assert "zeroulp: at once" in pytester.runpytest("-p", "zeroulp.pytest_plugin").stderr.str()


def test_faults_has_no_limit(cli, monkeypatch):
    monkeypatch.setenv(VARIABLE, "0")
    (fault,) = cli("faults", "--device", "recorded", "-k", "b_unsigned", "--json").json["faults"]
    assert fault["named"] == "proved"
