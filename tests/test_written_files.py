"""A command replaces only what it wrote, and a large output is written whole or not at all."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import zeroulp
from zeroulp.commands import bench, predict, semaphore, sfu_tables
from zeroulp.conformance.bench.timing import Measurement
from zeroulp.conformance.dumps.readers.tensor_files import open_tensors, write_tensors
from zeroulp.simulator.semaphore.protocol import FAULTS

A, B = np.ones((3, 16), np.float16), np.ones((5, 16), np.float16)
FAULT = next(iter(FAULTS))
COMMANDS = {
    "out.safetensors": ("predict", "in.safetensors", "-o", "out.safetensors"),
    **{f"out.{kind}": ("layout", "smem.plain", "-o", f"out.{kind}") for kind in ("svg", "png", "html")},
    "tables.npz": ("sfu-tables", "-o", "tables.npz"),
    "roofline.png": ("bench", "--plot", "roofline.png"),
    **dict.fromkeys(("index.html", f"{FAULT}.png"), ("semaphore", "--fault", FAULT, "--out", ".")),
}


@pytest.fixture
def lab(cli, monkeypatch):
    """The command line, with stand-ins for the measurements that need a GPU."""
    zeroulp.capture("in.safetensors", "gemm", a=A, b=B)
    tables = {name: np.arange(4, dtype=np.int32) for name in ("ex2", "rcp")}
    monkeypatch.setattr(sfu_tables, "measure_tables", lambda: tables)
    monkeypatch.setattr(sfu_tables, "table", tables.get)
    point = {"operations": 1e12, "bytes": 1e9, "seconds": 1e-3}
    monkeypatch.setattr(bench, "select", lambda benchmarks, *_: list(benchmarks)[:1])
    monkeypatch.setattr(
        bench, "measure", lambda x: Measurement("µs", 1.0, name=x.name, hardware="H100", roofline=point)
    )
    return cli


@pytest.mark.parametrize("name", COMMANDS)
def test_a_users_file_is_replaced_only_by_force(lab, monkeypatch, name):
    Path(name).write_text("mine")
    with monkeypatch.context() as patch:
        work = {predict: "load_file", sfu_tables: "measure_tables", bench: "measure", semaphore: "_search"}
        for module, function in work.items():
            patch.setattr(module, function, lambda *_: pytest.fail("the work began"))
        done = lab(*COMMANDS[name])
    assert (done.code, name in done.err, Path(name).read_text()) == (2, True, "mine")
    assert lab(*COMMANDS[name], "--force").code == 0
    assert Path(name).read_bytes() != b"mine"
    assert lab(*COMMANDS[name]).code == 0


def test_predict_keeps_captures(lab):
    command, out = COMMANDS["out.safetensors"], Path("out.safetensors")
    zeroulp.capture(out, "gemm", a=B, b=A)
    assert lab(*command).code == 2
    out.write_bytes(b"")  # as mktemp leaves it
    assert lab(*command).code == 0
    write_tensors(out, {"a": A, "out": open_tensors(out).read("out")}, open_tensors(out).metadata)
    assert "--force" in lab(*command).err
    assert "is an input file" in lab("predict", "in.safetensors", "-o", "in.safetensors", "--force").err


def test_pictures_are_valid_and_are_kept_once_edited_or_from_another_command(lab):
    for name in ("out.svg", "out.png", "out.html"):
        assert lab(*COMMANDS[name]).code == 0
    assert ElementTree.parse("out.svg").getroot().tag.endswith("svg")
    with Image.open("out.png") as image:
        image.verify()
    assert lab("bench", "--plot", "out.png").code == 2
    page = Path("out.html")
    page.write_bytes(page.read_bytes().replace(b"<body>", b"<body>My notes"))
    assert lab(*COMMANDS["out.html"]).code == 2
    assert b"My notes" in page.read_bytes()


def test_a_capture_has_the_usual_permissions(tmp_path):
    write_tensors(tmp_path / "x", {"a": A})
    (tmp_path / "y").touch()
    assert (tmp_path / "x").stat().st_mode == (tmp_path / "y").stat().st_mode


def test_an_output_too_large_for_the_disk_is_refused_at_once(lab, monkeypatch):
    usage = predict.shutil.disk_usage(".")._replace(free=59)
    monkeypatch.setattr(predict.shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(predict, "predict_with", lambda *_: pytest.fail("the work began"))
    done = lab("predict", "in.safetensors", "-o", "new/out.safetensors")
    assert (done.code, "needs 60 bytes" in done.err, os.listdir()) == (2, True, ["in.safetensors"])


_LIMITED = """
import resource, signal, sys
from pathlib import Path
import numpy as np
from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.dumps.capture_files import save_capture
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.models.registry import MODELS

capture = Capture(Problem(MODELS["gemm"], {}, {}), {"out": np.zeros((4096, 4096), np.float32)})
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (32 << 20),) * 2)
save_capture(Path("fits"), capture)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)
save_capture(Path("cut"), capture)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_saving_needs_no_copy_and_leaves_no_part(tmp_path):
    done = subprocess.run([sys.executable, "-c", _LIMITED], cwd=tmp_path, capture_output=True, text=True)
    assert "InputError: cannot write cut" in done.stderr
    assert os.listdir(tmp_path) == ["fits"]
    assert open_tensors(tmp_path / "fits").entries["out"]["shape"] == [4096, 4096]
    (tmp_path / "fits").unlink()
