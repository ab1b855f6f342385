"""The examples' own tests, replayed from what an H100 gave, with the GPU libraries out of reach."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from zeroulp.conformance.dumps.capture_files import load_capture
from zeroulp.conformance.planted.tolerances import TOLERANCES
from zeroulp.simulator.formats import widen
from zeroulp.simulator.models.registry import get_model

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for library in ("cupy", "torch", "triton"):
        (folder / f"{library}.py").write_text("raise ImportError")
    flags = "--runxfail", "--zeroulp-device=recorded", f"--zeroulp-report={folder}", "-pno:cacheprovider"
    flags += ("--ignore=examples/triton_attention",)  # it has no recordings, and runs in CI beside PyTorch
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "examples", *flags, f"--junitxml={folder / 'pytest.xml'}"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )
    tests = list(ElementTree.parse(folder / "pytest.xml").iter("testcase"))
    failed = [test.get("name") for test in tests if {part.tag for part in test} != {"properties"}]
    assert failed == ["test_first_draft[ragged_e4m3]"], done.stdout
    return folder, json.loads((folder / "results.json").read_text())["results"]


def test_every_recording_is_replayed(replayed):
    _, results = replayed
    assert len(results) == len(list(ROOT.glob("examples/*/zeroulp-recordings/*/*")))
    assert {result["model"] for result in results} == {"gemm", "sglang.gemm_int8", "example.gemm_gelu"}
    assert all(result["device"] == "recorded" and "H100" in result["origin"]["gpu"] for result in results)


def test_the_triton_bug_is_proved_and_the_usual_tolerances_pass_it(replayed):
    folder, results = replayed
    (bug,) = (result for result in results if result["status"] != "exact")
    assert [(cause["kind"], cause["proved"]) for cause in bug["causes"]] == [("double_rounding", True)]
    assert "rounded to f16 before it becomes bf16" in bug["causes"][0]["text"]

    capture = load_capture(folder / bug["capture"])
    x = capture.problem.inputs
    problem, (n, k) = get_model("lmdeploy.gemm_fp8").bind(x, {}), x["b"].shape
    values = {
        "a": widen(x["a"]) * x["scale_a"].repeat(128, 1)[:, :k],
        "b": widen(x["b"]) * x["scale_b"].repeat(128, 0).repeat(128, 1)[:n, :k],
    }
    passing = {
        t.project
        for t in TOLERANCES
        if t.applies(problem) and t.passes(problem, capture.outputs["out"], values)
    }
    assert passing >= {"DeepGEMM", "vLLM", "SGLang", "FlashInfer", "LMDeploy"}
