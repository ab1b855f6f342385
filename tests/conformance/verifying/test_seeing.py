"""Who stored a wrong element, and the pages of `verify`, of `zeroulp simulate` and of pytest."""

import json
import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.inspecting import listeners
from zeroulp.conformance.inspecting.paths import shortened

pytestmark = pytest.mark.usefixtures("simulation")

SOURCE = """#include <cuda_fp16.h>
__global__ void flip(const float* x, float* y, int bug) {
  __shared__ float tile[32][32];  // <script>
  int i = blockIdx.y * 32 + threadIdx.y, j = blockIdx.x * 32 + threadIdx.x;
  tile[threadIdx.y][threadIdx.x] = __half2float(__float2half(x[j * 64 + i]));
  __syncthreads();
  float v = tile[threadIdx.x][threadIdx.y];
  if (bug == 1 && threadIdx.x >= 28 && blockIdx.x == 1) v *= 2;
  if (bug == 2 && threadIdx.y == 5) return;
  y[(blockIdx.x * 32 + threadIdx.y) * 64 + blockIdx.y * 32 + threadIdx.x + (bug == 3)] += v;
}"""
X = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)
PRELUDE = f"""import numpy as np, pytest, zeroulp
kernel = zeroulp.cuda_kernel({SOURCE!r}, "flip")
X = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)
def copy(x, bug):
    kernel((2, 2), (32, 32), (x, y := np.zeros_like(x), np.int32(bug)))
    return y
def check(bug, reference=lambda x, bug: x):
    return zeroulp.verify(copy, reference, x=X, bug=bug)
rounded = lambda x, bug: x.astype(np.float16)
"""


@cache
def kernel():
    return zeroulp.cuda_kernel(SOURCE, "flip")


def copy(x, bug):
    kernel()((2, 2), (32, 32), (x, y := np.zeros_like(x), np.int32(bug)))
    return y


def failure(launch=copy, bug=1, kind=zeroulp.MismatchError, x=X):
    with pytest.raises(kind) as caught:
        zeroulp.verify(launch, lambda x, bug: x, x=x, bug=bug)
    return caught.value


def difference(error):
    return error.result["outputs"]["out"]["differences"][0]


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())["results"]


def lines_of(result):
    return {x["number"]: x for x in result["inspection"]["listings"][0]["lines"]}


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """As outside pytest, with time for every line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(listeners, "_listeners", [])
    monkeypatch.delenv("ZEROULP_REPORT")
    monkeypatch.setenv("ZEROULP_REPORT_SECONDS", "inf")
    return tmp_path / "zeroulp-report" / "verify"


def test_a_failure_names_the_thread_and_the_few_that_stored_the_rest():
    found = difference(error := failure())
    (row, column), by = found["index"], found["stored_by"]
    thread, block = (column % 32, row % 32, 0), (row // 32, column // 32, 0)
    assert (by["thread"], by["block"], by["warp"], by["lane"]) == (thread, block, row % 32, column % 32)
    assert (by["kind"], by["kernel"], by["launch"], by["file"], by["line"]) == (
        "thread",
        "flip",
        0,
        "kernel.cu",
        10,
    )
    assert f"stored by: thread {thread} of block {block}" in str(error)
    assert found["place"].endswith("; stored only by the last block (1) along x; the last 4 lanes (28 to 31)")


def test_what_no_thread_stored_is_not_blamed_on_one():
    assert difference(failure(bug=2))["stored_by"]["kind"] == "nothing"

    def spoilt(x, bug):
        (y := copy(x, 0))[3, 4] = np.inf
        return y

    assert difference(failure(spoilt))["stored_by"]["kind"] == "host"


def test_pytorchs_line_is_named():
    torch = pytest.importorskip("torch")

    def launch(x, bug):
        kernel()((2, 2), (32, 32), (x, y := torch.zeros_like(x), np.int32(bug)))
        y[7] *= 1 + (bug == 0)
        return y * 1 if bug == 1 else y

    first = launch.__code__.co_firstlineno
    for bug, line in ((0, first + 2), (1, first + 3), (2, first + 1)):
        by = difference(failure(launch, bug, x=torch.from_numpy(X)))["stored_by"]
        assert (by["kind"], by["file"], by["line"]) == ("pytorch", __file__, line)


def test_a_failure_writes_its_page(alone, cli):
    error = failure()
    assert str(error).endswith("\nreport: zeroulp-report/verify/index.html")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    (result,) = results(alone)
    lines, (tensor,) = lines_of(result), result["inspection"]["tensors"]
    assert [x["text"] for x in lines.values()] == SOURCE.splitlines()[1:]
    assert [n for n, x in lines.items() if x["is_named"]] == [10]
    assert [*lines[5]["traffic"].values()] == [128, 128, 128 * 32, 128 * 4]
    assert [*lines[7]["traffic"].values()] == [128 * 32, 128, 0, 0]
    assert [(x["format"], round(x["share"], 2)) for x in lines[5]["rounding"]] == [("f16", 1)]
    assert sum(count for *_, count in tensor["map"]["cells"]) == 32 * 8
    window = tensor["window"]
    for row, runs in enumerate(window["rows"], window["origin"][0]):
        for column, (length, owner, is_wrong) in enumerate(runs, window["origin"][1]):
            assert (length, is_wrong) == (1, row >= 32 and column % 32 >= 28)
            assert [window["owners"][owner][x] for x in ("warp", "lane")] == [row % 32, column % 32]
    page = (alone / "index.html").read_text()
    assert ("&lt;script&gt;" in page, "<script" in page, "<b>3,968</b>" in page) == (True, False, True)
    assert not any(str(Path(__file__).parent) in x.read_text() for x in alone.glob("[irj]*.*"))
    assert 'failures="1"' in (alone / "junit.xml").read_text()
    assert cli("report", alone).code == 0
    assert (alone / "index.html").read_text() == page


def test_a_broken_rule_gets_a_page_and_lines_without_time_are_marked(alone, monkeypatch):
    error = failure(bug=3, kind=zeroulp.KernelError)
    assert (error.kind, str(error).splitlines()[-1]) == (
        "out_of_bounds",
        "report: zeroulp-report/verify/index.html",
    )
    assert (results(alone)[0]["status"], lines_of(results(alone)[0])[10]["is_named"]) == ("broken", True)
    monkeypatch.setenv("ZEROULP_REPORT_SECONDS", "0")
    failure()
    (result,) = results(alone)
    assert (lines_of(result)[5]["is_unmeasured"], lines_of(result)[5]["rounding"]) == (True, [])
    assert "ZEROULP_REPORT_SECONDS" in result["notes"][0]


def test_the_verdict_stands_whatever_becomes_of_the_page(alone, monkeypatch):
    monkeypatch.setenv("ZEROULP_REPORT", "off")
    verdict = str(failure())
    monkeypatch.delenv("ZEROULP_REPORT")
    zeroulp.verify(copy, lambda x, bug: x, x=X, bug=0)
    assert not alone.parent.exists()
    alone.parent.write_text("mine")
    assert str(failure()).startswith(f"{verdict}\nno report: cannot make the folder")
    alone.parent.unlink()
    alone.mkdir(parents=True)
    (alone / "index.html").write_text("mine")
    assert "index.html is not from such a report" in str(failure()).removeprefix(verdict)
    assert (alone / "index.html").read_text() == "mine"
    (alone / "index.html").unlink()
    monkeypatch.setattr("zeroulp.reports.page.render_page", lambda *_: 1 / 0)
    assert str(failure()) == f"{verdict}\nno report: division by zero"


def test_paths_are_cut_short(tmp_path, monkeypatch):
    (file := tmp_path / "my files" / "k.py").parent.mkdir()
    file.touch()
    text = f"a / b at {file}:3, called from /opt/env/site-packages/lib/ops.py:7 (/gone/x.cu:1)"
    assert shortened(text) == "a / b at k.py:3, called from lib/ops.py:7 (x.cu:1)"
    monkeypatch.chdir(tmp_path)
    assert shortened(text).startswith("a / b at my files/k.py:3,")


def test_simulate_shows_launches_and_calls_and_changes_no_result(alone, cli):
    script = "assert (copy(X, 0) == X.astype('f2')).all()\ncopy(X, 0), check(0)\n"
    Path("a.py").write_text(f"{PRELUDE}{script}with pytest.raises(AssertionError): check(1)")
    done = cli("simulate", "--out", "seen", "a.py", "--out", "other")
    assert (done.code, done.err, done.out.splitlines()[-1]) == (1, "", "Report: seen/index.html")
    right, wrong, launch = results("seen")
    assert [x["status"] for x in (right, wrong, launch)] == ["right", "wrong", "ran"]
    assert lines_of(launch)[7]["traffic"] == lines_of(right)[7]["traffic"]
    assert lines_of(launch)[5]["rounding"][0]["error"] == pytest.approx(
        lines_of(right)[5]["rounding"][0]["error"]
    )
    assert launch["inspection"]["tensors"][0]["name"] == "y"
    assert not alone.parent.exists()


@pytest.mark.parametrize(
    ("script", "code", "statuses"),
    [
        ("check(0)", 0, ["right"]),
        ("check(0, rounded)", 3, ["undecided"]),
        ("check(0, None)", 2, ["error"]),
        ("copy(X, 3)", 1, ["broken"]),
        ("assert not copy(X, 0).any()", 1, ["ran", "not run"]),
    ],
)
def test_the_report_of_a_script_agrees_with_its_exit_code(alone, cli, monkeypatch, script, code, statuses):
    monkeypatch.setattr(zeroulp, "cuda_kernel", lambda *_, made=kernel(): made, raising=False)  # noqa: B008
    Path("a.py").write_text(PRELUDE + script)
    assert cli("simulate", "a.py").code == code
    assert [x["status"] for x in results(alone.parent)] == statuses
    monkeypatch.setenv("ZEROULP_REPORT", "off")
    assert cli("simulate", "--out", "a.py", "a.py").code == code
    assert cli("simulate", "a.py").code == code
    assert [x["status"] for x in results(alone.parent)] == statuses


TESTS = """
def test_right(): check(0)
def test_wrong(): check(1)
def test_undecided(): check(0, rounded)
def test_broken(): check(3)
def test_expected():
    with pytest.raises(zeroulp.MismatchError): check(1)
@pytest.mark.xfail
def test_known(): check(1)
def test_budget(): assert check(0).rounding_error < 1e-9
"""


def test_pytest_gathers_the_calls_of_its_workers(alone):
    Path("test_it.py").write_text(PRELUDE + TESTS)
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    command = (
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "zeroulp.pytest_plugin",
        "-n",
        "1",
        "--zeroulp-report",
        "all",
    )
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=300)
    found = {x["name"].removeprefix("test_it.py::test_"): x for x in results("all")}
    statuses = {
        "broken": "broken",
        "budget": "right",
        "right": "right",
        "undecided": "undecided",
        "wrong": "wrong",
    }
    assert {name: x["status"] for name, x in found.items()} == statuses | {"the whole run": "not run"}
    assert lines_of(found["wrong"])[5]["rounding"]
    assert "report: all/index.html" in done.stdout
    assert not alone.parent.exists()


def test_a_failure_that_a_test_expects_leaves_no_files(alone, monkeypatch):
    Path("test_inner.py").write_text(PRELUDE + TESTS)
    monkeypatch.setattr(zeroulp, "cuda_kernel", lambda *_, made=kernel(): made, raising=False)  # noqa: B008
    options = "-p", "zeroulp.pytest_plugin", "--import-mode=importlib", "-k"
    assert pytest.main([*options, "right or known or expected"]) == 0
    assert not alone.parent.exists()
    assert pytest.main([*options, "wrong"]) == 1
    assert [x.name for x in alone.parent.iterdir()] == ["pytest"]


def test_a_damaged_picture_is_refused(alone, cli):
    failure()
    stored = json.loads((file := alone / "results.json").read_text())
    stored["results"][0]["inspection"]["tensors"][0]["window"]["owners"].pop()
    file.write_text(json.dumps(stored))
    done = cli("report", alone)
    assert (done.code, "the runs do not fit the owners" in done.err) == (2, True)
