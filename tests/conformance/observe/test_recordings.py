"""A recording goes stale when anything that decides its outputs changes, and only then."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest

from zeroulp.conformance.observe import digests, reachable_code
from zeroulp.conformance.observe.digests import cuda_form, python_form
from zeroulp.conformance.observe.recordings import SHIPPED_RECORDINGS, Recordings
from zeroulp.conformance.results import Cause
from zeroulp.conformance.suites import all_cases
from zeroulp.conformance.suites.runner import run_case
from zeroulp.device import GemmFp8Config
from zeroulp.reports import text
from zeroulp.simulator.formats import bits
from zeroulp.simulator.oracles import get_oracle

CASE = next(case for case in all_cases() if case.name == "gemm_fp8/ties_f32")


def replay(case=CASE, recordings=None):
    return run_case(case, recordings or Recordings(), get_oracle())


@pytest.fixture
def copied(tmp_path):
    """A folder with the one case's recording."""
    recordings = Recordings(tmp_path)
    recordings.save(CASE, Recordings().observe(CASE))
    return recordings


def test_the_shipped_recordings_are_those_of_the_cases_on_an_h100():
    entries = {
        f"{path.parent.name}/{path.stem}": json.loads(path.read_text())
        for path in SHIPPED_RECORDINGS.glob("*/*.json")
    }
    assert sorted(entries) == sorted(case.name for case in all_cases())
    assert {entry["outputs"] for entry in entries.values()} == {
        path.stem for path in SHIPPED_RECORDINGS.glob("outputs/*")
    }
    assert all("H100" in entry["origin"]["gpu"] for entry in entries.values())


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"inputs": lambda: CASE.inputs() | {"a": -CASE.inputs()["a"]}}, "inputs"),
        ({"kernel": replace(CASE.kernel, target="sm_90")}, "flags"),
        ({"launch": partial(CASE.launch, config=GemmFp8Config(swizzle=0))}, "launcher"),
    ],
)
def test_a_changed_case_is_stale(change, part):
    result = replay(replace(CASE, **change))
    assert (result.status, result.elements) == ("stale", 0)
    assert f"recording: {part};" in result.message


@pytest.fixture
def checkout(tmp_path):
    """A copy of the package to edit, and a function that gives the cases which that makes stale."""
    root = tmp_path / "zeroulp"
    shutil.copytree(Path(__file__).parents[3] / "zeroulp", root, ignore=shutil.ignore_patterns("*.nb[ic]"))
    script = """
import sys
from zeroulp.conformance.observe.observations import NoObservation
from zeroulp.conformance.observe.recordings import Recordings
from zeroulp.conformance.suites import all_cases
for case in all_cases():
    try:
        if case.name in sys.argv:
            Recordings().observe(case)
    except NoObservation as error:
        print(case.name.partition("/")[0] if error.status == "stale" else error)
"""
    names = [CASE.name, "attention/f16_f16", "libraries/triton_f16", "split_k/one_element"]

    def stale_suites():
        command = [sys.executable, "-c", script, *names]
        return set(subprocess.check_output(command, cwd=tmp_path, text=True).split())

    return root, stale_suites


def edit(root, old, new):
    """Replace a text wherever the package has it."""
    paths = [path for pattern in ("*.py", "*.cu", "*.cuh") for path in root.rglob(pattern)]
    holders = [path for path in paths if old in path.read_text(encoding="utf-8")]
    assert holders, old
    for path in holders:
        path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("fma.rn.ftz.f32", "fma.rn.f32", {"gemm_fp8", "attention", "split_k"}),
        ("L2_256B", "L2_128B", {"gemm_fp8"}),
        ("arrays[name][place] = row", "arrays[name][place] = 0", {"attention"}),
        ("_UNUSED = 0xFF", "_UNUSED = 0", {"attention"}),
        ("def pack_nibbles(", "def pack_nibbles(_, ", {"attention"}),
        ("_GUARD_BYTES = 4096", "_GUARD_BYTES = 0", {"gemm_fp8", "attention", "split_k"}),
        ("total = tl.dot(x, y, total,", "total = tl.dot(x, y, None,", {"libraries"}),
        (
            "import launch, on_stream",
            "import on_stream, for_gpu as launch",
            {"gemm_fp8", "attention", "split_k"},
        ),
    ],
)
def test_an_edit_to_anything_that_a_launch_reaches_makes_its_recordings_stale(checkout, old, new, stale):
    root, stale_suites = checkout
    edit(root, old, new)
    assert stale_suites() == stale


def test_no_digest_reaches_the_executor(monkeypatch):
    opened, read = set(), reachable_code._module
    monkeypatch.setattr(reachable_code, "_module", lambda name: opened.add(name) or read(name))
    monkeypatch.setattr(digests, "_code_digest", cache(digests._code_digest.__wrapped__))
    monkeypatch.setattr(reachable_code, "_names_used", cache(reachable_code._names_used.__wrapped__))
    for case in all_cases():
        digests.case_digests(case, {})
    assert "zeroulp.device.stand_in" in opened
    assert not [name for name in opened if ".ptx" in name or ".simulated" in name]


def test_remarks_imports_and_the_places_of_files_make_nothing_stale(checkout):
    root, stale_suites = checkout
    edit(root, "struct Problem {", "// A remark.\nstruct   Problem /* here */\n{")
    edit(root, "from functools import cache\n", "import os\nfrom functools import cache  # remark\n\n")
    edit(root, "def shuffled_pages(", "def unused(): pass\ndef shuffled_pages(")
    for module in ("simulator.formats", "device.runtime"):
        path = root / f"{module.replace('.', '/')}.py"
        path.rename(path.with_stem("elsewhere"))
        edit(root, f"zeroulp.{module} import", f"zeroulp.{module.rpartition('.')[0]}.elsewhere import")
    edit(root, "import formats\n", "import elsewhere as formats\n")
    assert stale_suites() == set()


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("a + ++b", "a++ + b"),
        ("#define F(x) y", "#define F (x) y"),
        ("#define A\nint b;", "#define A int b;"),
        ('asm("a // b");', 'asm("a // c");'),
        ('asm("a  b");', 'asm("a b");'),
    ],
)
def test_white_space_that_matters_in_cuda(one, other):
    assert cuda_form(one) != cuda_form(other)


def test_python_digests_ignore_only_what_cannot_matter():
    plain = python_form("def f(x):\n if x: raise E('a')\n return g(x, '')")
    assert plain == python_form(
        'def f(x: int) -> int:\n """Doc."""\n if x:\n  raise E("b")\n return g(\n x, "")'
    )
    for changed in ("g(x, 0)", "g(x)", "g('', x)", "g(x, None)"):
        assert plain != python_form(f"def f(x):\n if x: raise E('a')\n return {changed}")


def test_a_recorded_fault_or_wrong_bit_stays_a_failure(copied):
    seen = copied.observe(CASE)
    copied.save(CASE, replace(seen, defects=[Cause("guard", "wrote outside out", True)]))
    assert (replay(recordings=copied).status, replay(recordings=copied).mismatches) == ("differs", 0)
    flawed = replay(recordings=copied)
    assert text.describe(flawed)[0].endswith("but the kernel has a defect")
    assert text.verdict([flawed]) == "Not a pass: of 1 case, 0 exact, 1 with the right output but a defect"
    bits(seen.outputs["out"])[1, 2] ^= 1
    copied.save(CASE, seen)
    assert replay(recordings=copied).first[0].index == [1, 2]
    copied.drop_unused_outputs()
    assert len([*copied.folder.glob("outputs/*")]) == 1
    assert replay(recordings=copied).mismatches == 1


@pytest.mark.parametrize("pattern", ["outputs/*", "gemm_fp8/*"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-1] + b"x", lambda data: b"[]"]
)
def test_a_damaged_recording_is_an_error(copied, pattern, damage):
    (path,) = copied.folder.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert replay(recordings=copied).status == "error"


def test_the_advice_to_record_names_the_folder(tmp_path):
    folder = tmp_path / "my recordings"
    assert replay(CASE, Recordings(folder)).message.endswith(f"-k {CASE.name} --recordings '{folder}'")


def test_an_output_of_another_shape_is_an_error_of_its_case_alone(copied):
    seen = copied.observe(CASE)
    copied.save(CASE, replace(seen, outputs={"out": seen.outputs["out"][1:]}))
    result = replay(CASE, copied)
    assert result.status == "error"
    assert result.message.startswith("the device gave out as float32 [")


def test_a_faults_missing_recording_names_the_command_that_makes_it(cli):
    Path("mine").mkdir()
    done = cli("faults", "-k", "b_unsigned", "--device", "recorded", "--recordings", "mine")
    assert "run: zeroulp faults --record --recordings mine\n" in done.err
