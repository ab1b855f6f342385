"""`zeroulp simulate`, and the session that it reports on."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

import zeroulp
from zeroulp.conformance.observe.simulated.progress import progress
from zeroulp.conformance.observe.simulated.session import current_session
from zeroulp.simulator.errors import ToolUnavailable
from zeroulp.simulator.ptx.toolchain import require_tools

try:
    require_tools()
except ToolUnavailable as missing:
    pytest.skip(str(missing), allow_module_level=True)

KERNELS = """
import torch, triton, triton.language as tl

assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)

@triton.autotune([triton.Config({"BLOCK": n, "TYPE": tl.float32}) for n in (32, 64)], key=[])
@triton.jit
def fill(x, n, BLOCK: tl.constexpr, TYPE: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, i.to(TYPE), i < n)

def count_to(n, x=None):
    x = torch.empty(64, device="cuda") if x is None else x
    fill[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, n)
    return x
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    """Writes a script that has imported its neighbour's kernel."""
    pytest.importorskip("torch"), pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("scripts")
    (folder / "neighbour.py").write_text(KERNELS)

    def write(text):
        (folder / "script.py").write_text(f"import os, sys, torch\nfrom neighbour import count_to\n{text}\n")
        return folder / "script.py"

    yield write
    sys.modules.pop("neighbour", None)


def test_the_script_gets_its_arguments_and_each_launch_is_reported(cli, script):
    path, argv = script("count_to(64)\nprint(__name__, sys.argv[1:], count_to(64)[-1].item())"), [*sys.argv]
    done = cli("simulate", "--autotune", "fill=1", path, "--seed", "x")
    assert (done.code, sys.argv) == (0, argv)
    said, _, row, chosen, total, note, _ = done.out.splitlines()
    assert said == "__main__ ['--seed', 'x'] 63.0"
    assert row.split()[:5] == ["ran", "fill", "2", "1×1×1", "128×1×1"]
    assert chosen.split()[0] == "BLOCK=64,"
    assert total.startswith("Simulated 2 launches of 1 kernel, for sm_90a with ptxas")
    assert "PyTorch's own operations ran as CPU code" in note


def test_the_launches_of_a_scripts_own_block_are_listed(cli, script):
    path = script("import zeroulp\nwith zeroulp.simulate(), zeroulp.simulate():\n    count_to(64)")
    done = cli("simulate", "--json", path)
    assert (done.code, [x["kernel"] for x in done.json["launches"]]) == (0, ["fill"])


def test_json_is_all_that_reaches_standard_output(script):
    path = script("count_to(64)\nprint('one')\nos.write(1, b'two')\nsys.exit(0)")
    words = sys.executable, "-m", "zeroulp", "simulate", "--json", "--autotune", "all", "--seed", "5", path
    done = subprocess.run(words, capture_output=True, text=True, cwd=Path(__file__).parents[1], timeout=300)
    document = json.loads(done.stdout)
    assert (done.returncode, document["device"], document["seed"]) == (0, "simulated", 5)
    assert [(x["grid"][0], x["configuration"]["TYPE"]) for x in document["launches"]] == [
        (1, "fp32"),
        (2, "fp32"),
    ]
    assert "one\ntwo" in done.stderr


@pytest.mark.filterwarnings("ignore::zeroulp.UncertainBitsWarning")
@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("count_to(80)", 1, "script.py:3)"),
        ("try: count_to(80)\nexcept RuntimeError: pass", 1, "of x, which has 256"),
        ("assert count_to(64)[1] == 0", 1, "the script raised AssertionError"),
        ("count_to(64), sys.exit(7)", 1, "the script exited with 7"),
        ("count_to(64, torch.empty(64, device='meta'))", 2, "x is on meta"),
        ("count_to(64), 1 / 0", 3, 'script.py", line 3'),
        ("def", 3, "SyntaxError"),
        ("", 3, "launched no kernel"),
        ("count_to(64, torch.from_numpy(torch.ones(65).numpy()[1:]))", 3, "unsure"),
    ],
)
def test_exit_codes(cli, script, text, code, words):
    done = cli("simulate", script(text))
    assert done.code == code
    assert words in done.out + done.err


def test_bad_usage(cli):
    assert "absent.py is no file" in cli("simulate", "--json", "absent.py").json["error"]
    Path("empty.py").touch()
    done = cli("simulate", "--autotune", "fastest", "empty.py")
    assert (done.code, done.out) == (2, "")
    assert "must be first, all, or KERNEL=NUMBER" in done.err


def test_the_current_session_is_the_innermost():
    outside = current_session()
    with zeroulp.simulate(seed=1) as outer:
        with zeroulp.simulate(seed=2):
            assert current_session().seed == 2
        assert current_session() is outer
    assert (current_session(), outside.seed) == (outside, 0)
    with pytest.raises(zeroulp.InputError, match="must be an integer"), zeroulp.simulate(seed="1"):
        pass


@pytest.mark.parametrize(
    ("is_terminal", "shown"),
    [
        (False, "simulating k: 50% after 16 s\n"),
        (True, f"\rsimulating k: 50% after 16 s\rsimulating k: 75% after 17 s\r{'':28}\r"),
    ],
)
def test_only_a_long_launch_shows_progress(monkeypatch, capsys, is_terminal, shown):
    with monkeypatch.context() as patch:
        patch.setattr(sys.stderr, "isatty", lambda: is_terminal)
        patch.setattr(time, "monotonic", iter([0, 0.5, 16, 17]).__next__)
        with progress("k") as show:
            show(0.25), show(0.5), show(0.75)
    assert capsys.readouterr().err == shown


def test_a_race_fails_the_script_unless_the_checks_are_off(cli, tmp_path):
    source = "__global__ void k(int* x) { *x = blockIdx.x + 1; }"
    text = f"import numpy, zeroulp\nzeroulp.cuda_kernel({source!r}, 'k')((2,), (1,), (numpy.zeros(1, 'i4'),))"
    (path := tmp_path / "script.py").write_text(text)
    done = cli("simulate", "--json", path)
    assert (done.code, done.json["launches"][0]["broken_rule"]) == (1, "race")
    assert cli("simulate", "--no-checks", path).code == 0
