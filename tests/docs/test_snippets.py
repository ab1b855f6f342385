"""Follows the manual's pages as a reader would, and holds the output that they quote to the real one.

A `python` block whose first line is `# NAME.py` is saved under that name. A `diff` block edits the file
that its first line names. A `console` block is a command and its output, in which `...` stands for any text.
A comment before a block may say `exit 1`, or `not run:` and why.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pytest

import zeroulp

ROOT = Path(__file__).parents[2]
WITH_TRITON = ["README.md", "docs/tutorial.md", "docs/verify.md", "docs/simulate.md", "docs/ci.md"]
WITHOUT_TRITON = ["docs/cuda.md", "docs/own_models.md", "docs/pytest.md"]
QUOTED_TRITON = "3.6."
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
UV_RUN = re.compile(r"^uv run( --\w+ \S+)* ")
FLOAT64_NOISE = re.compile(r"\d\.\de-1[5-9]")  # it depends on the order of the reference's sums on this CPU


@dataclass(frozen=True)
class Block:
    comment: str
    language: str
    text: str


def blocks_to_run(page):
    blocks = [Block(*parts) for parts in BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))]
    return [block for block in blocks if not block.comment.startswith("not run: ")]


def save(block, folder):
    name = block.text.partition("\n")[0].removeprefix("# ")
    (folder / name).write_text(block.text, encoding="utf-8")


def edit(block, folder):
    header, *lines = block.text.splitlines(keepends=True)
    path = folder / header.removeprefix("--- ").strip()
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    text = path.read_text(encoding="utf-8")
    assert text.count(old) == 1, f"{path.name} must hold this once:\n{old}"
    path.write_text(text.replace(old, new), encoding="utf-8")


def quotes(quoted, real):
    """Whether the quoted lines are the real ones. `...` alone is any lines, and within a line any text."""
    pattern = "".join(
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r" *\n"
        for line in FLOAT64_NOISE.sub("noise", quoted).splitlines()
    )
    return re.fullmatch(pattern, FLOAT64_NOISE.sub("noise", real)) is not None


def run(block, folder):
    command, _, quoted = block.text.removeprefix("$ ").partition("\n")
    program, *arguments = shlex.split(UV_RUN.sub("", command))
    environment = {name: value for name, value in os.environ.items() if name != "ZEROULP_REPORT"} | {
        "PYTHONPATH": str(Path(zeroulp.__file__).parents[1]),
        "PYTHONUTF8": "1",
        "PYTEST_ADDOPTS": "-p zeroulp.pytest_plugin",
        "CUDA_VISIBLE_DEVICES": "",
        "COLUMNS": "200",
    }
    done = subprocess.run(
        [sys.executable, *([] if program == "python" else ["-m", program]), *arguments],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    real = done.stdout.replace(f"{folder.resolve()}{os.sep}", "")
    assert f"exit {done.returncode}" == (block.comment or "exit 0"), f"{command} printed:\n{real}"
    assert quotes(quoted, real), f"{command} printed:\n{real}"


STEPS = {"python": save, "diff": edit, "console": run}


def follow(page, folder):
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    for block in blocks_to_run(page):
        if block.language in STEPS:
            STEPS[block.language](block, folder)


@pytest.mark.parametrize("page", WITHOUT_TRITON)
def test_a_page_works_as_written(page, simulation, tmp_path):
    follow(page, tmp_path)


@pytest.mark.parametrize("page", WITH_TRITON)
def test_a_page_with_triton_works_as_written(page, simulation, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    if not version("triton").startswith(QUOTED_TRITON):
        pytest.skip(f"the pages quote threads and digits of Triton {QUOTED_TRITON}x")
    follow(page, tmp_path)


@pytest.mark.parametrize("page", WITH_TRITON + WITHOUT_TRITON)
def test_no_snippet_or_output_escapes_the_test(page):
    blocks = blocks_to_run(page)
    assert any(block.language == "console" for block in blocks)
    for at, block in enumerate(blocks):
        assert block.language in (*STEPS, "sh", "toml", "yaml"), block.text
        if block.language == "python":
            named = re.match(r"# (\w+)\.py\n", block.text)
            assert named, f"name its file, or say why it is not run:\n{block.text}"
            assert any(named[1] in later.text for later in blocks[at + 1 :]), f"nothing uses {named[1]}.py"


@pytest.mark.parametrize(
    ("quoted", "is_real"),
    [
        ("right\nresidual 3.6e-16, error 1.7e-03\n", True),
        ("...\nresidual ..., error 1.7e-03\n...\n", True),
        ("right\n", False),
        ("right\nresidual 3.6e-14, error 1.7e-03\n", False),
        ("...\nresidual 3.6e-16, error 1.8e-03\n", False),
        ("right...1.7e-03\n", False),
    ],
)
def test_only_dots_and_float64_noise_may_differ(quoted, is_real):
    assert quotes(quoted, "right\nresidual 2.2e-16, error 1.7e-03\n") == is_real
