"""The plugin as a user meets it. A CPU function stands in for the kernel, and a fixed record for the GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.dumps.capture_files import load_capture
from zeroulp.conformance.dumps.readers.tensor_files import open_tensors, serialise
from zeroulp.conformance.observe.digests import tensors_digest
from zeroulp.conformance.observe.user import devices
from zeroulp.conformance.suites.hard_cases import hard_cases
from zeroulp.pytest_plugin import gpus
from zeroulp.simulator import InputError

pytest_plugins = ["pytester"]

PINNED = json.loads((Path(__file__).parent / "data" / "hard_cases.json").read_text())
H100 = {"gpu": "Fake H100", "capability": "9.0"}
KERNEL = """
import numpy as np
from lab.tiles import TILE
from zeroulp.simulator import gemm

def matmul(a, b, gain: int = 1):
    return gemm(a, b) * np.float32(gain)
"""
TEST = """
import numpy as np

def test_it(zeroulp_check):
    a = np.arange(64, dtype=np.float16).reshape(2, 32)
    zeroulp_check("lab.kernel:matmul", "gemm", sources="kernel.cu", options={"gain": 1}, a=a, b=a)
"""
A = np.arange(64, dtype=np.float16).reshape(2, 32)


class Libraries:
    """pytester forgets all that a run imports, but Numba breaks if it is imported twice."""

    def __init__(self):
        self.modules = {}

    def pytest_unconfigure(self):
        self.modules = {
            name: x for name, x in sys.modules.items() if name.split(".")[0] not in ("lab", "test_it")
        }


@pytest.fixture
def libraries():
    yield (kept := Libraries())
    sys.modules.update(kept.modules)


@pytest.fixture
def project(libraries, pytester, monkeypatch):  # in this order, so that `libraries` ends last
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    pytester.makeini("[pytest]\naddopts = -p zeroulp.pytest_plugin")
    pytester.makepyfile(**{"lab/__init__": "", "lab/kernel": KERNEL, "lab/tiles": "TILE = 64"}, test_it=TEST)
    pytester.makefile(".cu", kernel="int tile = 64;")

    def run(*arguments, gpu=None):
        monkeypatch.setattr(devices, "first_gpu", lambda: gpu)
        done = pytester.runpytest_inprocess(*arguments, plugins=[libraries], no_reraise_ctrlc=True)
        sys.modules.update(libraries.modules)
        return done

    def edit(name, old, new):
        text = (pytester.path / name).read_text()
        assert old in text
        (pytester.path / name).write_text(text.replace(old, new))

    def record():
        run("--zeroulp-record", gpu=H100).assert_outcomes(passed=1)
        (path,) = pytester.path.glob("zeroulp-recordings/test_it/*")
        return path

    yield SimpleNamespace(run=run, edit=edit, record=record, report=pytester.path / "zeroulp-report/pytest")
    libraries.pytest_unconfigure()


def results(folder):
    return json.loads((folder / "results.json").read_text())["results"]


def fails_with(done, text):
    done.assert_outcomes(failed=1)
    assert text in done.stdout.str()


def test_a_replay_imports_no_kernel_and_says_that_it_is_a_replay(project, pytester):
    project.run(gpu=H100).stdout.fnmatch_lines(["zeroulp: 1 cases ran live on a GPU, 0 were replayed*"])
    assert not (pytester.path / "zeroulp-recordings").exists()
    project.record()
    project.edit("lab/kernel.py", "    return", "    # a comment\n\n    return")
    project.edit("kernel.cu", "64;", "64;  // a comment")
    pytester.makepyfile(**{"lab/__init__": "import a_gpu_library"})
    done = project.run("-v", "--junitxml=junit.xml")
    done.assert_outcomes(passed=1)
    done.stdout.fnmatch_lines(["*PASSED (replayed)*", "*0 cases ran live*1 were replayed*", "*Fake H100*"])
    assert 'name="zeroulp_device" value="recorded"' in (pytester.path / "junit.xml").read_text()
    assert not project.report.exists()


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("lab/kernel.py", "* np", "/ np", "kernel.py"),
        ("lab/kernel.py", "gain: int", "gain", "kernel.py"),
        ("lab/tiles.py", "64", "32", "lab.tiles"),
        ("kernel.cu", "64", "32", "kernel.cu"),
        ("test_it.py", 'sources="kernel.cu", ', "", "kernel.cu"),
        ("test_it.py", "b=a", "b=-a", "inputs"),
        ("test_it.py", '"gain": 1', '"gain": 2', "the kernel's name or options"),
    ],
)
def test_a_change_makes_the_recording_stale(project, undrawn, file, old, new, named):
    project.record()
    project.edit(file, old, new)
    fails_with(project.run(), f"stale: changed since the recording: {named};")
    assert results(project.report)[0]["status"] == "stale"


def test_a_kernel_in_the_test_file_is_not_stale_for_another_test(project, pytester, undrawn):
    project.edit("test_it.py", '"lab.kernel:matmul"', "matmul")
    project.edit("test_it.py", "import numpy as np", KERNEL)
    project.record()
    project.edit("test_it.py", "def test_it", "def test_other():\n    pass\n\ndef test_it")
    project.run().assert_outcomes(passed=2)
    project.edit("test_it.py", "* np", "/ np")
    fails_with(project.run("-k", "not other"), "changed since the recording: test_it.py;")


def test_what_did_not_run_never_passes(project, undrawn):
    fails_with(project.run(), "not run: no kernel ran, and there is no recording")
    path = project.record()
    for flag in ("--zeroulp-device=gpu", "--zeroulp-record"):
        fails_with(project.run(flag), "CUDA finds no GPU")
    assert project.run("--zeroulp-record", "--zeroulp-device=recorded").ret == pytest.ExitCode.USAGE_ERROR
    content, metadata = path.read_bytes(), open_tensors(path).metadata
    newer = {key: text.replace('"format": 2', '"format": 3') for key, text in metadata.items()}
    for damaged, text in (
        (content[:-1] + b"\x01", "its outputs are not the ones recorded"),
        (content[:40], "is damaged"),
        (serialise({"out": A}, newer), "has format 3; update zeroulp"),
    ):
        path.write_bytes(damaged)
        fails_with(project.run(), text)


def test_a_recording_holds_the_kernels_wrong_bits_and_a_mend_clears_the_report(project, cli, undrawn):
    project.edit("test_it.py", '"gain": 1', '"gain": 2')
    folder = f"--zeroulp-recordings={project.report.parents[1] / 'elsewhere'}"
    tests = project.report.parents[1]
    cause = "cause: exact if the result is multiplied by 2"
    fails_with(project.run(tests, folder, "--zeroulp-record", gpu=H100), cause)
    done = project.run(tests, folder)
    fails_with(done, cause)
    done.stdout.fnmatch_lines(["E*place: *", "E*no kernel ran here*", "zeroulp: report: *index.html"])
    (result,) = results(project.report)
    assert (result["name"], result["device"]) == ("test_it.py::test_it", "recorded")
    assert cli("check", project.report / result["capture"], "--json").json["results"][0]["mismatches"] == 4
    project.edit("test_it.py", '"gain": 2', '"gain": 1')
    project.run(tests, gpu=H100).assert_outcomes(passed=1)
    assert results(project.report)[0]["status"] == "exact"
    assert (project.report / result["capture"]).exists()


def is_green(report):
    junit = report / "junit.xml"
    return junit.exists() and "<error" not in junit.read_text() and "<failure" not in junit.read_text()


@pytest.mark.parametrize("flags", [[], ["--zeroulp-report=zeroulp-report/pytest"]], ids=["default", "named"])
@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({"test_later": "import pytest\ndef test_later(): pytest.exit('stopped', 0)"}, []),
        ({"test_later": "def test_later(): raise KeyboardInterrupt"}, []),
        ({"test_later": "def test_later(zeroulp_check): raise RuntimeError"}, []),
        ({"test_later": "import nowhere"}, ["--continue-on-collection-errors"]),
        ({"conftest": "import nowhere"}, []),
        ({}, ["-k", "nothing"]),
    ],
    ids=["exit", "ctrl_c", "crash", "collection", "conftest", "no_test"],
)
def test_no_green_verdict_outlives_its_run(project, pytester, undrawn, files, arguments, flags):
    project.run(f"--zeroulp-report={project.report}", gpu=H100).assert_outcomes(passed=1)
    project.run("--collect-only", *flags)
    assert is_green(project.report)
    for name, text in files.items():
        pytester.makepyfile(**{name: text})
    project.run(*arguments, *flags, gpu=H100)
    assert not is_green(project.report)


def test_no_later_run_deletes_a_capture(project, undrawn):
    saved = {}
    for old, new in ((1, 2), (2, 4), (4, 1)):
        project.edit("test_it.py", f'"gain": {old}', f'"gain": {new}')
        project.run(gpu=H100)
        project.run("-k", "nothing")
        now = {path: path.read_bytes() for path in project.report.glob("captures/*.safetensors")}
        assert saved.items() <= now.items()
        saved = now
    assert len(saved) == 2
    assert (project.report / ".gitignore").exists()


def test_launches_that_disagree_fail_in_the_replay_too(project, undrawn):
    project.edit("lab/kernel.py", "def matmul", "GAINS = [2, 1]\n\ndef matmul")
    project.edit("lab/kernel.py", "(gain)", "(GAINS.pop())")
    fails_with(project.run("--zeroulp-record", gpu=H100), "differs between two launches")
    fails_with(project.run(), "differs between two launches")


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ('"lab.kernel:matmul"', "a", "for an output, use assert_exact"),
        ("lab.kernel:", "lab.kernal:", "lab.kernal:matmul is not found"),
        ('"kernel.cu"', '"lost.cu"', "cannot read the source"),
        ("a=a", 'arrays="jax", a=a', "must be numpy, cupy or torch"),
        ('"gain": 1', '"gain": object()', "cannot be recorded"),
        (", b=a", "", "needs the tensor b"),
        ('"gemm"', '"gem"', "did you mean gemm?"),
        ("(zeroulp_check)", "(zeroulp_check, zeroulp_case)", "zeroulp_case needs a mark"),
    ],
)
def test_bad_arguments_get_a_short_message(project, old, new, text):
    project.edit("test_it.py", old, new)
    done = project.run(gpu=H100)
    assert done.ret == pytest.ExitCode.TESTS_FAILED
    assert text in done.stdout.str()
    assert "checks.py" not in done.stdout.str()
    assert "During handling" not in done.stdout.str()


def test_another_architecture_is_not_called_a_bug(project):
    fails_with(project.run(gpu={"gpu": "A100", "capability": "8.0"}), "A100 is no Hopper GPU")


def test_a_foreign_folder_is_left_alone(project, pytester):
    page = pytester.makefile(".html", index="mine")
    fails_with(project.run("--zeroulp-report=."), "give --zeroulp-report another folder")
    assert page.read_text() == "mine"


def test_hard_cases_become_parameters(project, pytester):
    test = """
import pytest

@pytest.mark.zeroulp_cases("gemm", formats="f16", multiple_of={"k": 64})
def test_it(zeroulp_check, zeroulp_case):
    zeroulp_check("lab.kernel:matmul", "gemm", **zeroulp_case)
"""
    pytester.makepyfile(test_it=test)
    project.run("--zeroulp-record", "--strict-markers", gpu=H100).assert_outcomes(passed=8)
    project.run("-k", "cancellation_f16").assert_outcomes(passed=1)
    project.edit("test_it.py", '"f16"', '"f8"')
    done = project.run()
    done.assert_outcomes(errors=1)
    done.stdout.fnmatch_lines(["test_it: zeroulp_cases: formats is 'f8', but these cases come in e4m3*"])


@pytest.mark.parametrize("multiples", [{}, {"m": 64, "n": 256, "k": 256}])
@pytest.mark.parametrize(
    ("model", "scaling"),
    [
        *(("gemm", scaling) for scaling in (None, "tensor", "row", "block", "row_block", "block_row")),
        *(
            (model, None)
            for model in ("torch.scaled_mm", "lmdeploy.gemm_fp8", "sglang.gemm_int8", "torch.int_mm")
        ),
        *(("mx_gemm", scaling) for scaling in ("block32", "block16")),
    ],
)
def test_the_model_takes_every_product(model, scaling, multiples):
    for case in hard_cases(model, scaling=scaling, multiple_of=multiples).values():
        sizes = {"m": len(case["a"]), "n": len(case["b"]), "k": case["a"].shape[1]}
        assert all(sizes[axis] % step == 0 for axis, step in multiples.items())
        assert zeroulp.predict(model, rows=[-1], cols=[-1], **case).shape == (1, 1)


@pytest.mark.parametrize("pinned", PINNED, ids=lambda pinned: f"{pinned['model']} {pinned['options']}")
def test_hard_cases_keep_the_inputs_that_users_recorded(pinned):
    cases = hard_cases(pinned["model"], **pinned["options"])
    digests = {
        name: tensors_digest({key: x for key, x in case.items() if isinstance(x, np.ndarray)})[:12]
        for name, case in cases.items()
    }
    assert digests == pinned["digests"]


def test_growing_a_case_keeps_its_sums(same_bits):
    small, grown = (
        zeroulp.predict("gemm", **hard_cases("gemm", formats="e4m3", scaling="block", **options)["ties_e4m3"])
        for options in ({}, {"multiple_of": {"m": 64, "n": 128, "k": 512}})
    )
    same_bits(grown[:48, :136], small)


def test_other_models_get_their_suites_cases():
    cases = hard_cases("lmdeploy.decode_attention", formats="u4", where=lambda case: len(case["k"]) < 200)
    for case in cases.values():
        assert case["kv_format"] == "u4"
        assert zeroulp.predict("lmdeploy.decode_attention", **case).shape == case["q"].shape


@pytest.mark.parametrize(
    ("model", "options", "text"),
    [
        ("gemm", {"multiple_of": {"K": 16}}, "give m, n or k"),
        ("lmdeploy.gemm_fp8", {"scaling": "row"}, "must be 'block'"),
        ("lmdeploy.quantize_kv", {"multiple_of": {"m": 2}}, "with where"),
        ("quantize", {"multiple_of": {"n": 2}}, "give m or k"),
        ("sglang.gemm_int8", {"where": lambda case: False}, "nothing would be tested"),
    ],
)
def test_impossible_filters_are_refused(model, options, text):
    with pytest.raises(InputError, match=text):
        hard_cases(model, **options)


def test_workers_have_a_gpu_each_and_share_one_report(project, pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    pytester.makeconftest(
        """
from zeroulp.pytest_plugin import gpus
from zeroulp.conformance.observe.user import devices
devices.first_gpu, gpus.cuda_has_started = lambda: {"gpu": "Fake H100", "capability": "9.0"}, lambda: False
"""
    )
    test = """
import os, numpy as np, pytest, zeroulp

@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_it(zeroulp_check, worker_id, size):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == {"gw0": "5", "gw1": "3"}[worker_id]
    x = np.ones(size, np.float32)
    zeroulp_check(lambda x: x, "convert", x=x, oracle="numpy")
    zeroulp.assert_exact(x * (size > 2), "convert", x=x, oracle="numpy")
"""
    pytester.makepyfile(test_it=test)
    done = pytester.runpytest_subprocess("-p", "xdist.plugin", "-n", "2", "--zeroulp-record")
    done.assert_outcomes(passed=2, failed=2)
    done.stdout.fnmatch_lines(["zeroulp: 4 cases ran live on a GPU*"])
    assert len(list(pytester.path.glob("zeroulp-recordings/*/*"))) == 4
    saved = [result["capture"] for result in results(project.report) if result["status"] != "exact"]
    assert [load_capture(project.report / name).outputs["out"].size for name in saved] == [1, 2]
    assert "test_it[2]" in (project.report / "index.html").read_text()


def test_plots_on_request_bring_a_report_though_nothing_fails(project):
    project.run("--zeroulp-plots", gpu=H100).assert_outcomes(passed=1)
    assert len(list(project.report.glob("plots/*test_it-float64_error.png"))) == 1


@pytest.mark.parametrize(
    ("visible", "started", "flag", "fixture", "left"),
    [
        (None, False, "auto", "zeroulp_check", "1"),
        ("7,2,-1,4", False, "auto", "zeroulp_check", "7"),
        ("", False, "auto", "zeroulp_check", ""),
        ("0,1,2", False, "auto", "", "0,1,2"),
        ("0,1,2", False, "spread", "", "1"),
        ("0,1,2", False, "shared", "zeroulp_check", "0,1,2"),
        ("0,1,2", True, "auto", "zeroulp_check", "0,1,2"),
    ],
)
def test_which_gpu_the_fifth_worker_gets(
    project, pytester, monkeypatch, visible, started, flag, fixture, left
):
    listing = "".join(f"GPU {i}: NVIDIA H100 (UUID: GPU-{name})\n" for i, name in enumerate("abc"))
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=listing))
    monkeypatch.setattr(gpus, "cuda_has_started", lambda: started)
    monkeypatch.setenv("PYTEST_XDIST_WORKER", "gw4")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    pytester.makepyfile(test_it=f"def test_it({fixture}): pass")
    done = project.run(f"--zeroulp-gpus={flag}", "-o", "filterwarnings=error")
    done.assert_outcomes(passed=1)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == left
    assert os.environ["CUDA_DEVICE_ORDER"] == ("PCI_BUS_ID" if visible is None else "FASTEST_FIRST")
    assert ("pass --zeroulp-gpus=spread" in done.stdout.str()) == started


def test_a_card_with_mig_hides_no_whole_one(monkeypatch):
    listing = """\
GPU 0: NVIDIA H100 (UUID: GPU-a)
GPU 1: NVIDIA H100 (UUID: GPU-b)
  MIG 3g.40gb     Device  0: (UUID: MIG-x)
  MIG 3g.40gb     Device  1: (UUID: MIG-y)
GPU 2: NVIDIA H100 (UUID: GPU-c)
"""
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=listing))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert gpus.visible_gpus() == ["0", "MIG-x", "MIG-y", "2"]


def test_under_pytest_6_only_our_own_tests_fail(project, pytester):
    pytester.makepyfile(
        old_pytest="import pytest\n\ndel pytest.StashKey, pytest.Config, pytest.Parser, pytest.TestReport",
        test_other="def test_other(): pass",
    )
    pytester.makeini("[pytest]\naddopts = -p old_pytest -p zeroulp.pytest_plugin")
    done = pytester.runpytest_subprocess()
    done.assert_outcomes(passed=1, errors=1)
    done.stdout.fnmatch_lines(["zeroulp needs pytest 7 or later*"])


def test_other_projects_are_not_disturbed(project, pytester):
    pytester.makeconftest("import atexit, sys\natexit.register(lambda: print('numpy' in sys.modules))")
    pytester.makepyfile(test_it="def test_it():\n    assert 0")
    done = pytester.runpytest_subprocess("-q")
    done.assert_outcomes(failed=1)
    assert done.outlines[-1] == "False"
    assert "zeroulp" not in done.stdout.str()
    assert not project.report.exists()
