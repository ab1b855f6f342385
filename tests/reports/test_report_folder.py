"""No verdict outlives its run, and no run loses a capture."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.results import Document, Result
from zeroulp.reports.folder import ReportFolder
from zeroulp.simulator.formats import bits

EXACT = Result("one", "convert", "exact", "capture", elements=1)
OUT = Path("zeroulp-report")
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def dump(wrong=None):
    x = np.linspace(1, 2, 12, dtype=np.float32)
    out = zeroulp.predict("convert", x=x, out_dtype="bf16")
    if wrong is not None:
        bits(out)[wrong] += 1
    zeroulp.capture("c.safetensors", "convert", x=x, out=out, source="a kernel", gpu="a card")
    return "c.safetensors"


def is_green(folder=OUT):
    file = Path(folder, "junit.xml")
    return file.exists() and not any(x.tag in ("failure", "error") for x in ElementTree.parse(file).iter())


def has_no_verdict():
    return not (is_green() or (OUT / "results.json").exists() or (OUT / "index.html").exists())


def captures(folder):
    return {file.name: file.read_bytes() for file in Path(folder, "captures").glob("*.safetensors")}


def untracked():
    command = "git", "-c", f"core.excludesFile={os.devnull}", "ls-files", "--others", "--exclude-standard"
    return set(subprocess.check_output(command, text=True).split())


@pytest.fixture
def green(cli):
    ReportFolder(OUT).write(Document(results=[EXACT]))
    assert is_green()


@pytest.mark.parametrize(
    "line",
    [
        "run -k no_such_case",
        "run --device tpu",
        "run --no-such-option",
        "run --oracle abacus --out=zeroulp-report",
        "check --out zeroulp-report",
        "check . --typo 1 --out zeroulp-report",
        "check . --set nonsense --out zeroulp-report",
        "report no_such_file --out zeroulp-report",
    ],
)
def test_bad_arguments_leave_no_earlier_verdict_but_lose_no_results(cli, green, line):
    assert cli(*line.split()).code == 2
    assert has_no_verdict()
    assert cli("report", OUT / ".zeroulp-earlier.json", "--out", "old").code == 0
    assert is_green("old")


@pytest.mark.parametrize(
    "line", ["run --help", "check nothing", "run -k nothing --out other", "faults -k nothing"]
)
def test_a_command_that_would_not_write_the_report_leaves_it(cli, green, line):
    cli(*line.split())
    assert is_green()
    assert os.listdir() == [OUT.name]


def test_a_check_that_compared_nothing_is_no_pass(cli, green):
    assert cli("check", "no_such_file", "--out", OUT).code == 2
    assert not is_green()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_an_error(green, stop):
    script = f"""
import signal
from zeroulp import cli
from zeroulp.commands import run
signal.signal(signal.SIGINT, signal.default_int_handler)
run.run_case = lambda *_: signal.raise_signal({stop.value})
cli.main()"""
    command = sys.executable, "-c", script, "run", "--device", "recorded", "--oracle", "numpy"
    environment = os.environ | {"PYTHONPATH": str(Path(zeroulp.__file__).parents[1])}
    assert subprocess.run(command, env=environment, capture_output=True).returncode
    assert has_no_verdict()
    assert "did not finish" in ElementTree.parse(OUT / "junit.xml").find(".//error").text


@pytest.mark.parametrize(("results", "reason"), [([], ""), ([EXACT], "interrupted")])
def test_an_empty_or_partial_run_is_no_pass_even_when_drawn_again(cli, green, results, reason):
    ReportFolder(OUT).write(Document(results=results), reason)
    assert not is_green()
    assert "Not a pass" in cli("report", OUT).out
    assert not is_green()


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("faults --device recorded -k b_unsigned", {"faults.json", "faults.png"}),
        ("semaphore --splits 2 --tiles 1", {"index.html"}),
    ],
)
def test_other_commands_take_down_their_own_files_and_spare_a_users(cli, line, names):
    cli(*line.split(), "--out", "r")
    assert names <= set(os.listdir("r"))
    assert cli(*line.split(), "--out", "r", "--typo").code == 2
    assert not names & set(os.listdir("r"))
    mine = Path("r", min(names))
    mine.write_text("mine")
    assert (cli(*line.split(), "--out", "r").code, mine.read_text()) == (2, "mine")


def test_notes_reach_junit(cli):
    noted = Result("one", "convert", "exact", "capture", notes=["only a sample\x1b"])
    ReportFolder(OUT).write(Document(results=[noted], notes=["Replayed."]))
    suite = ElementTree.parse(OUT / "junit.xml").find("testsuite")
    assert suite.find("system-out").text == "note: Replayed."
    assert suite.find("testcase/system-out").text == r"note: only a sample\x1b"


def test_each_distinct_failure_is_saved_once_and_for_good(cli):
    def fail(at):
        return cli("check", dump(at), "--out", "r", "--json").json["results"][0]["capture"]

    names = [fail(at) for at in (1, 2, 1, 2)]
    assert names == ["captures/failed-c.safetensors", "captures/failed-c-2.safetensors"] * 2
    saved = captures("r")
    assert cli("check", "no_such_file", "--out", "r").code == 2
    assert cli("check", dump(), "--out", "r").code == cli("report", "r").code == 0
    assert cli("check", ".", "--out", "r").code == 0  # they are still known as saved ones
    assert captures("r") == saved
    assert len(saved) == 2


def test_a_copied_report_spares_the_captures_at_its_new_place(cli):
    cli("check", dump(1), "--out", "old")
    cli("check", dump(2), "--out", "new")
    (old,), (new,) = captures("old").values(), captures("new").values()
    assert cli("report", "new", "--out", "old").code == 0
    assert captures("old") == {"failed-c.safetensors": old, "failed-c-2.safetensors": new}
    (result,) = json.loads(Path("old/results.json").read_text())["results"]
    assert result["capture"] == "captures/failed-c-2.safetensors"
    assert f"zeroulp check {result['capture']}" in Path("old/index.html").read_text()


@needs_git
def test_git_sees_nothing_of_a_report_but_all_that_the_user_puts_there(cli):
    subprocess.run(["git", "init", "-q"], check=True)
    cli("check", dump(1), "--out", "r")
    mine = {"r/notes.md", "r/captures/mine.safetensors"}
    for name in mine:
        Path(name).write_text("mine")
    assert untracked() == {"c.safetensors", *mine}


@needs_git
@pytest.mark.parametrize("ignored", [None, "*.o\n"])
def test_in_a_users_folder_only_the_captures_are_hidden_from_git(cli, ignored):
    subprocess.run(["git", "init", "-q"], check=True)
    if ignored:
        Path(".gitignore").write_text(ignored)
    cli("check", dump(1), "--out", ".")
    assert (Path(".gitignore").read_text() if os.path.exists(".gitignore") else None) == ignored
    assert captures(".")
    assert {name for name in untracked() if "safetensors" in name} == {"c.safetensors"}
