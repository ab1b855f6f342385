"""What makes a user's recording stale, and what does not. CPU functions stand in for kernels."""

import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest

from zeroulp.conformance.dumps.readers.tensor_files import open_tensors, serialise
from zeroulp.conformance.observe.user import devices
from zeroulp.conformance.observe.user.sources import Part

pytest_plugins = ["pytester"]

FORMAT_1 = Path(__file__).parents[2] / "data" / "user_recordings_1"
H100 = {"gpu": "Fake H100", "capability": "9.0"}
KERNEL = "def scale(x):\n    return x * 1\n"
# Each project's kernel returns its input, and returns zeros once "* 1" becomes "* 0" in the file named.
READER = """
from pathlib import Path

def gain(path):
    return int(Path(path).read_text().split("* ")[-1][0])

HERE = Path(__file__).parent
"""
CU = "float scale(float x) { return x * 1; }\n"
C_LAUNCHER = """
import ctypes, functools, subprocess, tempfile
from pathlib import Path

@functools.cache
def library():
    here, out = Path(__file__).parent, tempfile.mkdtemp(dir=Path(__file__).parents[2]) + "/k.so"
    files = here.glob("*." + "c")
    subprocess.run(["gcc", "-shared", "-I", here.parent / "inc", *files, "-o", out], check=True)
    return ctypes.CDLL(out)

def scale(x):
    return x * library().gain()
"""
OPERATOR = """
import torch
from lab.core import scale

@torch.library.custom_op("lab::scale", mutates_args=())
def operator(x: torch.Tensor) -> torch.Tensor:
    return scale(x)
"""
JIT = """
class Jit:
    def __init__(self, fn):
        self.fn = fn

    def run(self, x):
        return x
"""


def a_test(kernel, head="", more="", name="it", fixtures=""):
    return (
        f"import numpy as np\n{head}\n\ndef test_{name}(zeroulp_check{fixtures}):\n"
        f"    zeroulp_check({kernel}, 'convert', x=np.ones(2, np.float32), oracle='numpy'{more})\n"
    )


NAMED = a_test("'lab.kernel:scale'")
ON_TORCH = "lambda x: torch.ops.lab.scale(torch.from_numpy(x))"
PROJECTS = {
    "re_export": (
        "lab/core.py",
        {
            "test_it.py": a_test("lambda x: lab.scale(x)", "import lab"),
            "lab/__init__.py": "from .core import scale",
            "lab/core.py": KERNEL,
        },
    ),
    "ini_in_tests": (
        "lab/core.py",
        {
            "tests/pytest.ini": "[pytest]\npythonpath = ..",
            "tests/test_it.py": NAMED,
            "lab/kernel.py": "from lab import core\n\ndef scale(x):\n    return core.scale(x)",
            "lab/core.py": KERNEL,
        },
    ),
    "read_on_import": (
        "lab/kernel.cu",
        {
            "lab/kernel.py": READER
            + "G = gain(Path(__file__).with_suffix('.cu'))\ndef scale(x): return x * G",
            "lab/kernel.cu": CU,
        },
    ),
    "read_at_launch": (
        "csrc/k.cu",
        {
            "pyproject.toml": "",
            "lab/kernel.py": READER + "def scale(x): return x * gain(HERE.parent / 'csrc' / 'k.cu')",
            "csrc/k.cu": CU,
        },
    ),
    "header": (
        "inc/deep/gain.h",
        {
            "test_it.py": a_test("'lab.kernel:scale'", more=", sources='lab/k.cu'"),
            "lab/kernel.py": "def scale(x): return x",
            "lab/k.cu": '#include <cuda_fp16.h>\n#include "tile.cuh"\n// #include "old.h"',
            "lab/tile.cuh": "#include <deep/gain.h>",
            "inc/deep/gain.h": CU,
        },
    ),
    "constant_of_a_device_function": (
        "lab/constants.py",
        {
            "lab/kernel.py": "from .device import f\n\ndef scale(x): return x",
            "lab/device.py": "from . import constants\n\ndef f(x): return x * constants.G",
            "lab/constants.py": "G = 1 * 1",
        },
    ),
    "partial": (
        "lab/core.py",
        {
            "test_it.py": a_test(
                "partial(scale, by=1)", "from functools import partial\nfrom lab.a import scale"
            ),
            "lab/a.py": "from lab import b\n\ndef scale(x, by): return b.scale(x)",
            "lab/b.py": "from lab.core import *",
            "lab/core.py": KERNEL,
        },
    ),
    "object": (
        "test_it.py",
        {
            "test_it.py": a_test("Scale(1 * 1)", "from lab.kernel import Scale"),
            "lab/kernel.py": "class Scale:\n    def __init__(self, g): self.g = g\n"
            "    def __call__(self, x): return x * self.g",
        },
    ),
    "fixture": (
        "conftest.py",
        {
            "test_it.py": a_test("lambda x: x * gain", fixtures=", gain"),
            "conftest.py": "import pytest\n\n@pytest.fixture\ndef gain(): return 1 * 1",
        },
    ),
    "package_effect": (
        "lab/__init__.py",
        {
            "lab/__init__.py": "from lab import kernel\nkernel.G = 1 * 1",
            "lab/kernel.py": "def scale(x): return x * G",
        },
    ),
    "custom_op": (
        "lab/core.py",
        {
            "test_it.py": a_test("operator", "from lab.ops import operator"),
            "lab/ops.py": OPERATOR,
            "lab/core.py": KERNEL,
            "conftest.py": "import torch\nfrom zeroulp.conformance.observe.user import kernels\n\n"
            "import pytest\n@pytest.fixture(autouse=True)\ndef on_cpu(monkeypatch):\n"
            "    monkeypatch.setattr(kernels, '_placed', lambda x, _: torch.from_numpy(x))",
        },
    ),
    "torch_ops": (
        "lab/core.py",
        {
            "test_it.py": a_test(ON_TORCH, "import torch"),
            "conftest.py": "import lab.ops",
            "lab/ops.py": OPERATOR,
            "lab/core.py": KERNEL,
        },
    ),
}
ONLY_TRACED = {
    "registry": (
        "lab/core.py",
        {
            "conftest.py": "from lab import core, kernel\nkernel.KERNELS.append(core.scale)",
            "lab/kernel.py": "KERNELS = []\ndef scale(x): return KERNELS[0](x)",
            "lab/core.py": KERNEL,
        },
    ),
    "registered_jit_function": (
        "lab/core.py",
        {
            "conftest.py": "from lab import core, kernel\nkernel.KERNELS.append(kernel.Jit(core.scale))",
            "lab/kernel.py": JIT + "KERNELS = []\ndef scale(x): return KERNELS[0].run(x)",
            "lab/core.py": KERNEL,
        },
    ),
    "computed_import": (
        "lab/sm90.py",
        {
            "conftest.py": "import lab.sm90",
            "lab/kernel.py": "from importlib import import_module\nG = import_module(f'lab.sm{90}').G\n"
            "def scale(x): return x * G",
            "lab/sm90.py": "G = 1 * 1",
        },
    ),
    "compiler": (
        "inc/gain.h",
        {
            "lab/kernel.py": C_LAUNCHER,
            "lab/k.c": "#include <gain.h>\nint gain(void) { return G; }",
            "inc/gain.h": "#define G (1 * 1)",
        },
    ),
}
FRESH_IN_FORMAT_1 = {
    "named": {
        "test_it.py": a_test("'lab.kernel:scale'", more=", sources='lab/k.cu'"),
        "lab/__init__.py": '"""Kernels."""\nfrom lab.other import unrelated',
        "lab/other.py": "def unrelated(): pass",
        "lab/kernel.py": READER
        + "def scale(x): return x * gain(HERE / 'k.cu')\ndef f(): gain(HERE / 'f.cu')",
        "lab/k.cu": "#include <cuda_fp16.h>\n" + CU,
        "lab/f.cu": CU,
    },
    "lambda": {
        "test_it.py": a_test("lambda x: scale(x)", "from lab.kernel import scale"),
        "lab/kernel.py": KERNEL,
    },
}


class Checkout:
    """A user's project, whose modules are forgotten after each run. Libraries stay, as Numba must."""

    def __init__(self, pytester, monkeypatch):
        self._pytester, self._monkeypatch, self.path = pytester, monkeypatch, pytester.path / "checkout"

    def write(self, files):
        if any("import torch" in text for text in files.values()) and not find_spec("torch"):
            pytest.skip("needs PyTorch")
        if any('"gcc"' in text for text in files.values()) and not shutil.which("gcc"):
            pytest.skip("needs gcc")
        defaults = (
            {}
            if "tests/test_it.py" in files or self.path.exists()
            else {"test_it.py": NAMED, "pytest.ini": ""}
        )
        for name, text in ({} if self.path.exists() else {"lab/__init__.py": ""} | defaults).items():
            files = {name: text} | files
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(dedent(text))

    def edit(self, name, old="* 1", new="* 0"):
        text = (self.path / name).read_text()
        assert old in text
        (self.path / name).write_text(text.replace(old, new))

    def move(self):
        self.path = self.path.rename(self.path.with_name("elsewhere"))

    def pytest_unconfigure(self):
        theirs = ("lab", "conftest", "test_it", "test_other")
        self._libraries = {name: x for name, x in sys.modules.items() if name.split(".")[0] not in theirs}

    def run(self, *arguments):
        self._monkeypatch.setattr(
            devices, "first_gpu", lambda: H100 if "--zeroulp-record" in arguments else None
        )
        self._monkeypatch.chdir(self.path / "tests" if (self.path / "tests").exists() else self.path)
        done = self._pytester.runpytest_inprocess("-pzeroulp.pytest_plugin", *arguments, plugins=[self])
        sys.modules.update(self._libraries)
        return done

    def record(self, *arguments, passed=1):
        self.run("--zeroulp-record", *arguments).assert_outcomes(passed=passed)

    def assert_stale(self, name, *arguments):
        done = self.run(*arguments)
        done.assert_outcomes(failed=1)
        done.stdout.fnmatch_lines([f"*stale: changed since the recording: *{name}*"])

    def watched(self):
        paths = self.path.rglob("zeroulp-recordings/*/*")
        return {x.name: json.loads(open_tensors(x).metadata["zeroulp_recording"])["files"] for x in paths}

    def take_format_1(self, name):
        tests = next(self.path.rglob("test_it.py")).parent
        shutil.copytree(FORMAT_1 / name, tests / "zeroulp-recordings/test_it")


@pytest.fixture
def libraries():
    yield (kept := {})
    sys.modules.update(kept)


@pytest.fixture
def checkout(libraries, pytester, monkeypatch):  # in this order, so that `libraries` ends last
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("zeroulp.reports.page.render_page", lambda *_: "<title>zeroulp: ")
    yield Checkout(pytester, monkeypatch)
    libraries.update(sys.modules)


@pytest.mark.parametrize("name", [*PROJECTS, *ONLY_TRACED])
def test_breaking_the_kernel_makes_its_recording_stale_in_another_checkout(checkout, name):
    deciding, files = (PROJECTS | ONLY_TRACED)[name]
    checkout.write(files)
    checkout.record()
    checkout.move()
    checkout.edit(deciding, "* 1", "*  1")
    checkout.run().assert_outcomes(passed=1)
    checkout.edit(deciding, "*  1", "* 0")
    checkout.assert_stale(Path(deciding).stem.replace("__init__", "lab"))


def test_a_kernel_of_the_same_name_from_another_watched_module_is_stale(checkout):
    checkout.write(
        {"lab/kernel.py": "from lab import zeros\n" + KERNEL, "lab/zeros.py": "def scale(x): return x * 0"}
    )
    checkout.record()
    checkout.edit("test_it.py", "lab.kernel:", "lab.zeros:")
    checkout.assert_stale("the kernel's module")


def with_this_pytorch(recording):
    """Of a `custom_op`, format 1 holds only the digest of PyTorch's file, which each version changes."""
    from torch._library import custom_ops

    file = open_tensors(recording)
    entry = json.loads(file.metadata["zeroulp_recording"])
    entry["digests"]["custom_ops.py"] = Part().digest(Path(custom_ops.__file__))
    recording.write_bytes(serialise({"out": file.read("out")}, {"zeroulp_recording": json.dumps(entry)}))


@pytest.mark.parametrize("name", PROJECTS)
def test_a_recording_of_format_1_that_misses_a_file_is_stale(checkout, name):
    checkout.write(PROJECTS[name][1])
    checkout.take_format_1(name)
    if name == "custom_op":
        with_this_pytorch(*checkout.path.rglob("*.safetensors"))
    checkout.assert_stale("not watched then")


@pytest.mark.parametrize("name", FRESH_IN_FORMAT_1)
def test_a_recording_of_format_1_that_has_every_file_is_fresh(checkout, name):
    checkout.write(FRESH_IN_FORMAT_1[name])
    checkout.take_format_1(name)
    checkout.run().assert_outcomes(passed=1)
    checkout.edit("lab/kernel.py", "x * ", "x * 0 * ")
    checkout.assert_stale("kernel")


@pytest.mark.parametrize(
    "loader",
    [
        "@functools.cache\ndef load(name): return gain(HERE / (name.lower() + '.' + 'cu'))",
        "KEPT = {}\ndef load(name):\n    if name not in KEPT:\n"
        "        KEPT[name] = gain(HERE / (name + '.' + 'cu'))\n    return KEPT[name]",
    ],
    ids=["functools", "dictionary"],
)
def test_a_source_kept_from_an_earlier_test_is_watched_in_any_order(checkout, loader):
    uses = {"a": "one", "b": "two", "c": "one"}
    checkout.write(
        {
            "test_it.py": "".join(a_test(f"'lab.kernel:{name}'", name=name) for name in uses),
            "lab/loading.py": f"import functools\n{READER}{loader}",
            "lab/kernel.py": "from lab.loading import load\n"
            + "".join(f"def {name}(x): return x * load('{file}')\n" for name, file in uses.items()),
            "lab/one.cu": CU,
            "lab/two.cu": CU,
        }
    )
    checkout.record(passed=3)
    together = checkout.watched()
    checkout.record(*(f"test_it.py::test_{name}" for name in "cba"), passed=3)
    assert checkout.watched() == together
    checkout.record("-k", "test_b")
    assert checkout.watched() == together
    checkout.edit("lab/one.cu")
    checkout.run().assert_outcomes(passed=1, failed=2)


def test_unrelated_edits_leave_a_recording_fresh(checkout):
    other = "from lab.other import unrelated\n\ndef test_other():\n    assert unrelated() == 1 * 1\n"
    checkout.write(
        {
            "test_it.py": a_test("lambda x: scale(x)", "from lab.kernel import scale") + other,
            "test_other.py": "from pathlib import Path\nTEXT = Path('lab/other.cu').read_text()\n" + other,
            "conftest.py": "import pytest\n\n@pytest.fixture(autouse=True)\ndef seed(): return 1 * 1",
            "lab/__init__.py": "from lab.other import unrelated",
            "lab/kernel.py": KERNEL,
            "lab/other.py": "def unrelated(): return 1 * 1",
            "lab/other.cu": CU,
        }
    )
    checkout.record("test_it.py::test_it")
    alone = checkout.watched()
    checkout.record("test_other.py", "test_it.py", passed=3)
    assert checkout.watched() == alone
    for name in ("test_it.py", "test_other.py", "conftest.py", "lab/other.py", "lab/other.cu"):
        checkout.edit(name)
    checkout.edit("test_it.py", "import numpy as np", "import json\nimport numpy as np  # a comment")
    checkout.run().assert_outcomes(passed=3)


def test_a_package_is_found_wherever_it_is_installed(checkout, monkeypatch):
    checkout.write(PROJECTS["read_on_import"][1])
    editable, site = checkout.path.with_name("src"), checkout.path.parent / "venv/site-packages"
    for folder in (editable, site):
        folder.mkdir(parents=True)
        monkeypatch.syspath_prepend(folder)
    (checkout.path / "lab").rename(editable / "lab")
    checkout.record()
    (editable / "lab").rename(site / "lab")
    checkout.run().assert_outcomes(passed=1)
    checkout.edit(site / "lab/kernel.cu")
    checkout.assert_stale("kernel.cu")


@pytest.mark.parametrize(
    ("launcher", "reason"),
    [
        ("import subprocess, sys\nsubprocess.run([sys.executable, '-c', 'pass'])", "it runs python"),
        ("open('lab/built.cubin').close()", "it loads the binary built.cubin"),
        ("if False: from lab import _C", "it loads the binary _C.so"),
        ("open('lab/lost.cu').close()", "lost.cu includes nowhere.h, which is not found"),
    ],
)
def test_what_cannot_be_known_is_not_recorded_without_sources(checkout, launcher, reason):
    files = {"lab/built.cubin": "", "lab/_C.so": "", "lab/lost.cu": '#include "nowhere.h"', "k.cu": CU}
    checkout.write(files | {"lab/kernel.py": f"{launcher}\n{KERNEL}"})
    done = checkout.run("--zeroulp-record")
    done.assert_outcomes(failed=1)
    done.stdout.fnmatch_lines([f"zeroulp: not recorded, *{reason}*sources=*"])
    assert not checkout.watched()
    checkout.edit("test_it.py", "oracle=", "sources='k.cu', oracle=")
    checkout.record()
    for name in ("built.cubin", "_C.so"):  # CI has built nothing
        (checkout.path / "lab" / name).unlink()
    checkout.run().assert_outcomes(passed=1)
    checkout.edit("k.cu")
    checkout.assert_stale("k.cu")
