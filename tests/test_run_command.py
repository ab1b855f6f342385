"""What `run` does with several cores, and what the commands print."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer
from numba.core.caching import FunctionCache

import zeroulp
from zeroulp.cli import app
from zeroulp.commands.run import run_cases
from zeroulp.conformance.observe.cases import select
from zeroulp.conformance.observe.devices import DeviceChoice
from zeroulp.conformance.observe.recordings import SHIPPED_RECORDINGS, Recordings
from zeroulp.conformance.results import Result
from zeroulp.conformance.suites import all_cases, workers
from zeroulp.conformance.suites.runner import run_case
from zeroulp.reports.terminal import ResultPrinter
from zeroulp.simulator.fast.common import aligned
from zeroulp.simulator.models.registry import all_models
from zeroulp.simulator.oracles import get_oracle

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture
def waiting_caller(monkeypatch):
    """The caller takes no case until the workers have ended or taken all. Gives their deliveries."""
    delivered, feeders, thread, passed = {}, [], workers.Thread, workers.Backlog.passed

    def feeder(**arguments):
        feeders.append(thread(**arguments))
        return feeders[-1]

    def passed_later(backlog, name):
        for each in feeders:
            each.join()
        delivered[name] = passed(backlog, name)
        return delivered[name]

    monkeypatch.setattr(workers, "Thread", feeder)
    monkeypatch.setattr(workers.Backlog, "passed", passed_later)
    monkeypatch.setattr(workers, "_CASES_PER_WORKER", 1)
    monkeypatch.setenv("ZEROULP_THREADS", "2")
    return delivered


def test_workers_give_the_passes_and_the_caller_the_rest(cli, waiting_caller, tmp_path):
    cases = [case for case in all_cases() if case.name.startswith("layouts/swizzle")]
    shutil.copytree(SHIPPED_RECORDINGS / "layouts", tmp_path / "some" / "layouts")
    (tmp_path / "some" / "outputs").symlink_to(SHIPPED_RECORDINGS / "outputs")
    entry = tmp_path / "some" / f"{cases[1].name}.json"
    defect = '"faults": [{"kind": "guard", "text": "it wrote too far", "proved": true}]'
    entry.write_text(entry.read_text().replace('"faults": []', defect))
    flags = "--device", "recorded", "--recordings", "some", "--oracle", "numpy", "--json"
    done = cli("run", "-k", "layouts/swizzle", *flags)
    assert done.code == 1
    assert [(x["name"], x["status"]) for x in done.json["results"]] == [
        (case.name, "differs" if case is cases[1] else "exact") for case in cases
    ]
    for case in cases:
        alone = run_case(case, Recordings(), get_oracle("numpy"))
        assert waiting_caller[case.name] == (None if case is cases[1] else alone)


def test_the_case_of_a_worker_that_dies_is_run_again(cli, waiting_caller, monkeypatch):
    dying = "import os, pickle; os.write(1, pickle.dumps(None)); os.read(0, 1)"
    monkeypatch.setattr(workers, "_START", dying)
    done = cli("run", "--device", "recorded", "-k", "swizzle32", "--oracle", "numpy")
    assert done.code == 0
    assert waiting_caller
    assert not any(waiting_caller.values())


def test_compiled_code_is_saved_under_a_lock(monkeypatch):
    """Or two workers could give one file of Numba's cache to two signatures."""
    fcntl, cache = pytest.importorskip("fcntl"), aligned._cache
    handle = os.open(cache.cache_path, os.O_RDONLY)
    monkeypatch.setattr(
        FunctionCache, "save_overload", lambda *_: fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
    )
    with pytest.raises(BlockingIOError):
        cache.save_overload(None, None)
    os.close(handle)


def test_one_thread_means_no_worker():
    assert [workers.worker_count(400, threads) for threads in (1, 2, 4, 64)] == [0, 1, 3, 7]
    assert workers.worker_count(3, 64) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for processes in /proc")
def test_an_interruption_ends_the_run_and_its_workers(tmp_path):
    command = [sys.executable, "-m", "zeroulp", "run", "--device", "recorded", "--out", tmp_path]
    command += ["-k", "layouts/ or instructions/ or libraries/", "--oracle", "numpy"]
    environment = os.environ | {"ZEROULP_THREADS": "2"}
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        assert run.stdout.readline().startswith(b"instructions: ")  # so a pipe gets each line at once
        (worker,) = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130
    assert not Path("/proc", worker).exists()


def test_a_pipe_gets_one_line_for_each_suite(capsys):
    """These two suites take turns."""
    names = "(attention/ or append_kv/) and (/f16_f16 or /f16_u8) and not libraries"
    results = run_cases(select(all_cases(), names), DeviceChoice("recorded"), get_oracle(), False, [])
    assert [result.name.partition("/")[0] for result in results] == ["attention", "append_kv"] * 2
    assert capsys.readouterr().out.splitlines() == ["attention: 2 exact", "append_kv: 2 exact"]


def test_a_remark_is_said_once(cli, capsys):
    printer = ResultPrinter()
    for name, notes in (("a", ["odd"]), ("b", ["odd", "rare"]), ("c", ["rare"])):
        printer.print(Result(name, "gemm", "exact", "capture", elements=1, notes=notes))
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "exact a (1 element)",
        "[1] odd",
        "exact b (1 element) see [1]",
        "[2] rare",
        "exact c (1 element) see [2]",
    ]
    text = cli("run", "--device", "recorded", "-k", "swizzle32 or libraries/int_mm").out
    assert (text.count("replayed from"), text.count("no kernel ran here")) == (2, 1)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_an_example_that_parses(cli, name):
    examples = cli(name, "--help").out.partition("Example:\n")[2].splitlines()
    assert examples
    for example in examples:
        program, command, *arguments = shlex.split(example)
        assert (program, command) == ("zeroulp", name)
        COMMANDS[name].make_context(name, arguments)


def test_models_prints_a_line_for_each(cli):
    table = cli("models").out.partition("\n\n")[0]
    assert [line.split()[0] for line in table.splitlines()] == list(all_models())
    assert "promote_every" in cli("models", "--model", "gemm").out


def test_identify_sums_up_hundreds_of_ties(cli):
    ones = np.ones((2, 1024), np.float16)
    zeroulp.capture("ones.safetensors", "gemm", a=ones, b=ones, out=np.full((2, 2), 1024, np.float32))
    lines = cli("identify", "ones.safetensors").out.splitlines()
    assert int(lines[0].split()[0]) > 100
    assert len(lines) < 20


def test_uv_installs_no_group_unasked():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
    assert project["tool"]["uv"]["default-groups"] == []
